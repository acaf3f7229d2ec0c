"""Time and peak memory of loading a generated 4-bit GPTQ checkpoint. Linux only.

    python -m benchmarks.load [--shape tinyllama|8b] [--repeats 5] [--folder DIR]

Every load runs in a fresh process, with the files in the operating system's page cache. The clock
starts after the imports and stops when every array is on the device. Memory is the process's peak
resident set, less that of a process that only imports jquant.
"""

import argparse
import json
import os
import pathlib
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import safetensors
import safetensors.numpy

import jquant

GROUP_SIZE = 128
SETTINGS = {"bits": 4, "group_size": GROUP_SIZE, "sym": True, "desc_act": False}


class Shape(NamedTuple):
    layers: int
    hidden: int
    intermediate: int
    key_values: int
    vocabulary: int


SHAPES = {
    "tinyllama": Shape(22, 2048, 5632, 256, 32000),
    "8b": Shape(32, 4096, 14336, 1024, 128256),
}


class Result(NamedTuple):
    seconds: float
    peak_bytes: float


def generate(folder: pathlib.Path, shape: Shape) -> None:
    """Writes random weights as AutoGPTQ would: symmetric, with a float16 embedding and head."""
    folder.mkdir(parents=True)
    safetensors.numpy.save_file(dict(_tensors(shape)), folder / "model.safetensors")
    (folder / "quantize_config.json").write_text(json.dumps(SETTINGS))


def _tensors(shape: Shape) -> Iterator[tuple[str, np.ndarray]]:
    rng = np.random.default_rng(0)
    hidden, wide, narrow = shape.hidden, shape.intermediate, shape.key_values
    linears = {
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (narrow, hidden),
        "self_attn.v_proj": (narrow, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "mlp.gate_proj": (wide, hidden),
        "mlp.up_proj": (wide, hidden),
        "mlp.down_proj": (hidden, wide),
    }
    yield "model.embed_tokens.weight", halves(rng, shape.vocabulary, hidden)
    yield "lm_head.weight", halves(rng, shape.vocabulary, hidden)
    yield "model.norm.weight", halves(rng, hidden)
    for layer in (f"model.layers.{i}" for i in range(shape.layers)):
        yield f"{layer}.input_layernorm.weight", halves(rng, hidden)
        yield f"{layer}.post_attention_layernorm.weight", halves(rng, hidden)
        for name, (n, k) in linears.items():
            for part, array in gptq_tensors(rng, n, k).items():
                yield f"{layer}.{name}.{part}", array


def gptq_tensors(rng: np.random.Generator, n: int, k: int) -> dict[str, np.ndarray]:
    groups = k // GROUP_SIZE
    return {
        "qweight": rng.integers(-(2**31), 2**31, (k // 8, n), np.int32),
        "qzeros": np.full((groups, n // 8), 0x77777777, np.int32),
        "scales": halves(rng, groups, n),
        "g_idx": np.arange(k, dtype=np.int32) // GROUP_SIZE,
    }


def halves(rng: np.random.Generator, *sizes: int) -> np.ndarray:
    """From 2**-7 to 2**-6."""
    return rng.integers(0x2000, 0x2400, sizes, np.uint16).view(np.float16)


def read_with_safetensors(folder: pathlib.Path, backend: str) -> dict[str, Any]:
    with safetensors.safe_open(folder / "model.safetensors", "numpy", backend=backend) as file:
        return {name: jax.device_put(file.get_tensor(name)) for name in file.offset_keys()}


def step(action: str, folder: pathlib.Path) -> None:
    """One measurement, in this process."""
    start = time.perf_counter()
    if action in ("mmap", "pread"):
        jax.block_until_ready(read_with_safetensors(folder, action))
    elif action == "load":
        jax.block_until_ready(jquant.load(folder))
    elif action == "save":
        jquant.save(jquant.load(folder), folder.with_name("saved"))
    seconds = time.perf_counter() - start
    print(json.dumps([seconds, peak_bytes()]))


def peak_bytes() -> int:
    """This process's resident memory. `getrusage` would count its parent's peak too."""
    status = pathlib.Path("/proc/self/status").read_text()
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+) kB", status)[0])


def in_fresh_process(action: str, folder: pathlib.Path) -> Result:
    os.sync()  # So that no step shares the machine with the writing of an earlier one's files.
    for path in [*folder.iterdir(), *folder.with_name("cache").rglob("*.safetensors")]:
        subprocess.run(["cat", path], check=True, stdout=subprocess.DEVNULL)  # Into the page cache.
    command = [sys.executable, "-m", "benchmarks.load", "--step", action, "--folder", str(folder)]
    env = os.environ | {
        "HF_ASSETS_CACHE": str(folder.with_name("cache")),
        "JQUANT_NO_CACHE": "0",
        "JAX_ENABLE_COMPILATION_CACHE": "false",
    }
    output = subprocess.run(command, env=env, check=True, stdout=subprocess.PIPE).stdout
    return Result(*json.loads(output))


def measure(root: pathlib.Path, repeats: int) -> dict[str, list[Result]]:
    """Runs each kind of load in turn, `repeats` times over."""
    gptq, saved = root / "gptq", root / "saved"
    steps = {
        "import": ("import", gptq),
        "safetensors, mmap": ("mmap", gptq),
        "safetensors, pread": ("pread", gptq),
        "first load": ("load", gptq),
        "from the cache": ("load", gptq),
        "from a saved folder": ("load", saved),
    }
    runs: dict[str, list[Result]] = {name: [] for name in steps}
    for _ in range(repeats):
        shutil.rmtree(root / "cache", ignore_errors=True)
        for name, (action, folder) in steps.items():
            if not folder.exists():
                in_fresh_process("save", gptq)
            runs[name].append(in_fresh_process(action, folder))
    return runs


def report(runs: dict[str, list[Result]], size: int) -> None:
    """Prints median times, with their range, and the highest peak."""
    processor = re.findall(r"model name\s*: (.*)", pathlib.Path("/proc/cpuinfo").read_text())
    print(
        f"{size / 1e9:.2f} GB onto {jax.devices()[0].device_kind}; {os.cpu_count()} cores of "
        f"{processor[0] if processor else 'an unnamed processor'}; jax {jax.__version__}\n"
    )
    bare = min(result.peak_bytes for result in runs.pop("import"))
    times = {name: sorted(result.seconds for result in results) for name, results in runs.items()}
    medians = {name: statistics.median(seconds) for name, seconds in times.items()}
    plain = min(seconds for name, seconds in medians.items() if "safetensors" in name)
    print(f"{'':20} seconds         range   s/GB  /first  /safetensors  memory/size")
    for name, seconds in medians.items():
        spread = f"{times[name][0]:.2f}-{times[name][-1]:.2f}"
        peak = max(result.peak_bytes for result in runs[name]) - bare
        print(
            f"{name:20} {seconds:7.2f} {spread:>13} {seconds / size * 1e9:6.2f} "
            f"{seconds / medians['first load']:7.2f} {seconds / plain:13.2f} {peak / size:12.2f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--shape", choices=SHAPES, default="tinyllama")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--folder", type=pathlib.Path, help="keep the files here, for another run")
    parser.add_argument("--step", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.step:
        step(args.step, args.folder)
        return
    with tempfile.TemporaryDirectory() as temporary:
        root = (args.folder or pathlib.Path(temporary)) / args.shape
        if not (root / "gptq").exists():
            generate(root / "gptq", SHAPES[args.shape])
        report(measure(root, args.repeats), (root / "gptq" / "model.safetensors").stat().st_size)


if __name__ == "__main__":
    main()
