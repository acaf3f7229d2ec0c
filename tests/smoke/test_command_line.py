"""The README's first command, twice, each time in a new process with a clean environment."""

import os
import pathlib
import shlex
import subprocess
import sys

import pytest

ROOT = pathlib.Path(__file__).parents[2]
# What finds Python's packages, the GPU and the model. No setting of JAX or XLA is passed on.
INHERITED = ("PATH", "PYTHONPATH", "HOME", "LD_LIBRARY_PATH", "CUDA_", "HF_", "SSL_")


@pytest.mark.gpu
@pytest.mark.timeout(280)
def test_it_names_paris_through_the_kernels_twice(tmp_path, request):
    if request.config.getoption("lower_only"):
        pytest.skip("its kernels run in other processes")
    command = (ROOT / "README.md").read_text().partition(".venv/bin/jquant ")[2].partition("\n")[0]
    environment = {name: value for name, value in os.environ.items() if name.startswith(INHERITED)}
    environment |= {
        "XDG_CACHE_HOME": str(tmp_path),
        "HF_HOME": os.environ.get("HF_HOME", os.path.expanduser("~/.cache/huggingface")),
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # The other tests share the card.
    }
    kept = []
    for _ in range(2):
        arguments = [sys.executable, "-m", "jquant", *shlex.split(command)]
        result = subprocess.run(
            arguments, env=environment, cwd=ROOT, capture_output=True, text=True, timeout=135
        )
        assert result.returncode == 0, result.stderr
        assert "Paris" in result.stdout
        assert "on NVIDIA" in result.stderr
        assert "slower jnp path" not in result.stderr
        kept.append({path: path.stat().st_mtime for path in tmp_path.glob("**/jquant-traced/*")})
    assert kept[0] == kept[1] != {}  # The second process ran kernels that it never traced.
