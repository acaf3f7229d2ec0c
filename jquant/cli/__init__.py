"""The command line: results go to stdout, progress and errors to stderr.

Each command is a module of its name, whose one-line docstring is the command's help. It defines
``add_arguments(parser)`` and ``run(args)``, and is listed in `COMMANDS`. For a user's
mistake, `run` raises ValueError, TypeError or OSError, which is printed with no traceback.
"""

import argparse
import contextlib
import importlib.metadata
import io
import os
import pathlib
import re
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import jax

from jquant import interrupts
from jquant.cli import convert, evaluate, generate, inspect, quantize
from jquant.formats.messages import printable

COMMANDS = (generate, quantize, evaluate, convert, inspect)

_PIPE_CLOSED = 141  # As a shell reports SIGPIPE.


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"jquant: error: {message} (see `{self.prog} --help`)\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command and returns the exit status."""
    args = _build_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A model writes more than a terminal may show.
    try:
        keep_compiled_programs()
        jax.devices()  # JAX swallows a KeyboardInterrupt while it starts its back ends.
        with interrupts.raising(), warnings.catch_warnings():
            warnings.showwarning = _show_warning
            args.run(args)
        sys.stdout.flush()
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return interrupts.STATUS
    except BrokenPipeError:
        # Python flushes stdout once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    except (ValueError, TypeError, OSError) as error:
        return _fail(str(error))
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if not isinstance(error, MemoryError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return _fail(f"out of memory. {error}")
    return 0


def _build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="jquant", description="Run quantized language models in JAX.")
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):  # Run from a bare checkout.
        version = f"jquant {importlib.metadata.version('jquant')}, jax {jax.__version__}"
        parser.add_argument("--version", action="version", version=version)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in COMMANDS:
        name = command.__name__.rpartition(".")[2]
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        add = subparser.add_argument
        add("model", metavar="MODEL", help="a Hub id, a folder or a .safetensors file")
        add("--revision", help="MODEL's branch, tag or commit on the Hub")
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    return parser


def keep_compiled_programs() -> None:
    """Turns on JAX's persistent compilation cache, unless the user has set it up already."""
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    with contextlib.suppress(OSError, RuntimeError):  # No writable cache folder, or no home.
        root = os.environ.get("XDG_CACHE_HOME") or pathlib.Path.home() / ".cache"
        folder = pathlib.Path(root, "jquant", "compiled")
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            jax.config.update("jax_compilation_cache_dir", str(folder))
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    if re.match("Error (reading|writing) persistent compilation cache", str(message)):
        # JAX never replaces an entry that a full disk cut short, and does not say where it is.
        folder = jax.config.values["jax_compilation_cache_dir"]
        message = f"{message}. To mend it, delete {folder}, which holds only compiled programs."
    _say(f"warning: {message}")


def _fail(message: str) -> int:
    _say(f"error: {message}")
    return 1


def _say(message: str) -> None:
    """A message may quote a file, so its control characters are escaped."""
    print("jquant:", "\n".join(map(printable, message.split("\n"))), file=sys.stderr)
