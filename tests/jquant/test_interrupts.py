"""Ctrl-C during start-up. A stand-in for jax sends the signal, so these processes are short."""

import os
import pathlib
import signal
import subprocess
import sys

import pytest

from jquant import interrupts

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="sends a POSIX signal")

ROOT = pathlib.Path(__file__).parents[2]
SCRIPT = "import sys\nfrom jquant.cli import main\nsys.exit(main())"
JAX = """import signal, sys
try:
    signal.raise_signal(signal.SIGINT)
except KeyboardInterrupt:
    sys.exit("KeyboardInterrupt was raised")
"""


@pytest.mark.parametrize(
    ("arguments", "status", "stderr"),
    [
        (["-m", "jquant", "inspect", "x"], 130, ""),
        (["bin/jquant", "inspect", "x"], 130, ""),
        (["bin/other", "jquant"], 1, "KeyboardInterrupt was raised\n"),
        (["-m", "package", "-m", "jquant"], 1, "KeyboardInterrupt was raised\n"),
    ],
)
def test_only_the_command_line_exits_while_jax_is_imported(tmp_path, arguments, status, stderr):
    files = dict.fromkeys(["bin/jquant", "bin/other", "package/__init__.py"], SCRIPT)
    for name, text in (files | {"jax.py": JAX}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    env = os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}"}
    # A process inherits an ignored signal, as in a background job, but never a handler.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        result = subprocess.run(
            [sys.executable, *arguments], cwd=tmp_path, env=env, capture_output=True, text=True
        )
    finally:
        signal.signal(signal.SIGINT, before)
    assert (result.returncode, result.stderr) == (status, stderr)


def test_a_command_can_clean_up_unless_python_discards_the_interrupt(monkeypatch):
    class Finalizer:
        def __del__(self):
            signal.raise_signal(signal.SIGINT)

    exits = []
    monkeypatch.setattr(os, "_exit", exits.append)
    monkeypatch.setattr(sys, "unraisablehook", sys.unraisablehook)
    before = signal.signal(signal.SIGINT, interrupts._exit)
    try:
        with pytest.raises(KeyboardInterrupt), interrupts.raising():
            signal.raise_signal(signal.SIGINT)
        with interrupts.raising():
            Finalizer()
        signal.raise_signal(signal.SIGINT)
    finally:
        signal.signal(signal.SIGINT, before)
    assert exits == [130, 130]
