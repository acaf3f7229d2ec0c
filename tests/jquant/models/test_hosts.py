"""Tests that need processes of their own."""

import os
import pathlib
import socket
import subprocess
import sys

import numpy as np
import pytest

from tests.support import host, reference_model, tiny
from tests.support.isolation import fresh_cache  # noqa: F401
from tests.support.meshes import HAVE_DEVICES
from tests.support.weights import TOLERANCE, relative_error

HERE = pathlib.Path(__file__).parent


def start(*arguments):
    # JAX would send even loopback traffic to a proxy.
    env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    return subprocess.Popen(
        [sys.executable, "-m", *map(str, arguments)],
        cwd=HERE.parents[2],
        env=env | {"JAX_PLATFORMS": "cpu"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(*processes):
    try:
        for process in processes:
            output, _ = process.communicate(timeout=900)
            assert process.returncode == 0, output
    finally:
        for process in processes:
            process.kill()


def test_two_hosts_load_their_shares_and_agree(tmp_path):
    config = tiny.config(vocab_size=260, num_hidden_layers=1)
    model = tiny.model(config, bits=4, group_size=16)
    model.save_pretrained(tmp_path / "model", format="gptq")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    finish(*(start(host.__name__, port, rank, tmp_path) for rank in range(2)))
    want = np.stack(
        [reference_model.logits(config, tiny.dense_weights(model), row) for row in host.IDS]
    )
    for rank in range(2):
        with np.load(tmp_path / f"{rank}.npz") as result:
            assert result["held"] == 0.5
            assert relative_error(result["logits"], want) < TOLERANCE["float32"]
            assert result["tokens"].tolist() == [want[0, -1].argmax()]


@pytest.mark.skipif(HAVE_DEVICES, reason="this process has the devices, and runs those tests")
@pytest.mark.parametrize("marks", ["not kernel", pytest.param("kernel", marks=pytest.mark.kernel)])
def test_everything_that_needs_eight_devices(marks):
    files = HERE.parent / "packed" / "test_sharding.py", HERE / "test_parallel.py"
    finish(start("pytest", "-q", "-m", marks, *files))
