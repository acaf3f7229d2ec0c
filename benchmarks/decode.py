"""Generation with a model of Llama-3.1-8B's shape and random weights, against plain bfloat16 JAX.

python -m benchmarks.decode [--suites speed start fp8] [--out FILE.json]

On a CPU, `--layers 2 --shrink 32` shows that it runs.
"""

import argparse
import functools
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks import runner, timing
from benchmarks.decode_family_models import FamilyShape
from benchmarks.decode_models import Plain, Quantized, Shape, Streamed
from benchmarks.tables import grid, markdown
from jquant.cli import keep_compiled_programs
from jquant.generation.steps import bucket

Model = Plain | Streamed

# (batch, prompt tokens, new tokens)
WORKLOADS = {
    "batch 1": (1, 512, 389),
    "batch 16": (16, 512, 389),
    "long": (1, 8192, 389),
    "prefill": (1, 2048, 1),
}
BYTES_PER_SECOND = {"NVIDIA H100 80GB HBM3": 3.35e12, "NVIDIA H200": 4.8e12}  # Their data sheets'.


def contenders(on_gpu: bool) -> dict[str, Callable[[Shape], Model]]:
    models: dict[str, Callable[[Shape], Model]] = {}
    for attention in ("xla", "cudnn") if on_gpu else ("xla",):
        models[f"bfloat16, {attention} attention"] = functools.partial(Plain, attention=attention)
    for name, tables_too in ("4-bit layers, bfloat16 head", False), ("4-bit throughout", True):
        models[name] = functools.partial(Quantized, tables_too=tables_too)
    return models


def fp8_contenders(on_gpu: bool) -> dict[str, Callable[[Shape], Model]]:
    dense = functools.partial(Plain, attention="cudnn" if on_gpu else "xla")
    rounding = functools.partial(Quantized, tables_too=False, activations="fp8")
    fp8 = functools.partial(rounding, encoding="fp8")
    return {"bfloat16": dense, "4-bit layers, FP8 x": rounding, "FP8 layers, FP8 x": fp8}


def workload(name: str, shape: Shape | FamilyShape) -> tuple[np.ndarray, int]:
    """The prompts, and the number of new tokens."""
    batch, length, count = WORKLOADS[name]
    size = batch, length // shape.shrink
    # With one seed, a shorter prompt would begin a longer one, and come from the prefix cache.
    random = np.random.default_rng(length)
    prompts = random.integers(shape.config["vocab_size"], size=size, dtype="i4")
    return prompts, -(-count // shape.shrink)


def seconds(model: Model, prompts: np.ndarray, count: int) -> float:
    """For each step after the first; or, if there is only one, until its token."""
    time.sleep(0.2)  # Hard work lowers the clock for a while.
    times = [time.perf_counter()]
    for token in model.steps(prompts, count):
        times.append(time.perf_counter())
        if token < 0:
            raise AssertionError("The logits are not finite.")
    return times[1] - times[0] if count == 1 else (times[-1] - times[1]) / (count - 1)


def speed_cases(
    who: str, build: Callable[[Shape], Model], shape: Shape, names: Iterable[str] = WORKLOADS
) -> Iterator[runner.Case]:
    model = build(shape)

    def case(name: str) -> runner.Case:
        prompts, count = workload(name, shape)
        run = functools.partial(seconds, model, prompts, count)
        cache_bytes = (prompts.size + len(prompts) * count // 2) * shape.token_bytes
        labels = {"who": who, "workload": name, "bytes": model.bytes_read + cache_bytes}

        def compile_and_check() -> None:
            run()

        def microseconds() -> float:
            return 1e6 * statistics.median(run() for _ in range(7 if count == 1 else 3))

        return runner.Case(labels, compile_and_check, microseconds)

    return map(case, names)


def start_up(build: Callable[[Shape], Any], shape: Shape, folder: str) -> dict[str, Any]:
    """In a new process: what the first call costs beyond the second, and the memory in use."""
    os.environ["XDG_CACHE_HOME"] = folder
    keep_compiled_programs()  # As the command line does.
    model, (prompts, count) = build(shape), workload("batch 1", shape)
    jax.block_until_ready(model.model)
    spent = []
    for _ in range(2):
        start = time.perf_counter()
        list(model.steps(prompts, count))
        spent.append(time.perf_counter() - start)
    stats = (jax.devices()[0].memory_stats() or {} for _ in model.steps(prompts, count))
    in_use = max(stat.get("bytes_in_use", 0) for stat in stats)
    needed = model.model.nbytes + bucket(prompts.size + count, 1) * shape.token_bytes
    return {"compile_seconds": spent[0] - spent[1], "memory": in_use / needed or None}


def in_new_process(f: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(f, *args).result()


def speed_table(rows: list[runner.Row], card: str) -> str:
    """Ratios are to the faster bfloat16 row of each workload."""
    timed = {(row["who"], row["workload"]): row for row in rows if "us" in row}
    bandwidth = BYTES_PER_SECOND.get(card)

    def cell(who: str, name: str) -> str:
        dense = [r["us"] for (w, n), r in timed.items() if n == name and w.startswith("bfloat16")]
        if not dense or (row := timed.get((who, name))) is None:
            return "–"
        if name == "prefill":
            return f"{row['us'] / 1e3:.1f} ({row['us'] / min(dense):.2f}× the time)"
        text = f"{WORKLOADS[name][0] * 1e6 / row['us']:.0f} ({min(dense) / row['us']:.2f}×"
        share = f", {row['bytes'] / (row['us'] / 1e6) / bandwidth:.0%}" if bandwidth else ""
        return f"{text}{share})"

    def long_context(who: str) -> str:
        short, long = timed.get((who, "batch 1")), timed.get((who, "long"))
        if not (short and long and bandwidth):
            return "–"
        least = 1e6 * (long["bytes"] - short["bytes"]) / bandwidth
        return f"{(long['us'] - short['us']) / least:.2f}×"

    header = ["weights", "batch 1", "batch 16", "8192 tokens of context", "prefill of 2048, ms"]
    lines = (
        [who, *(cell(who, name) for name in WORKLOADS), long_context(who)]
        for who in dict.fromkeys(who for who, _ in timed)
    )
    table = grid([*header, "long context's extra time, over its bytes'"], lines)
    failures = [f"FAILED {row}" for row in rows if "failure" in row]
    return "\n\n".join(["Tokens/s (speed-up, share of the card's bandwidth)", table, *failures])


def start_table(runs: list[dict[str, Any]]) -> str:
    memory = f"{runs[0]['memory']:.3f}×" if runs[0]["memory"] else "–"
    line = [*(f"{run['compile_seconds']:.1f}" for run in runs), memory]
    return grid(["compiling, s", "from the cache, s", "memory, of weights plus cache"], [line])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    suites = ["speed", "start", "fp8"]
    parser.add_argument("--suites", nargs="+", choices=suites, default=suites)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--shrink", type=int, default=1, help="divides widths and lengths")
    parser.add_argument("--at-once", action="store_true", help="sooner done; needs 110 GB")
    parser.add_argument("--out", type=Path, help="a JSON file for the results")
    args = parser.parse_args()

    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The processes share the card.
    on_gpu = jax.default_backend() == "gpu"
    shape, models = Shape(args.layers, args.shrink), contenders(on_gpu)
    results: dict[str, Any] = {"card": timing.card(), "jax": jax.__version__, **vars(shape)}
    print(f"Random weights, top_p 0.9, {results}\n", flush=True)
    if "speed" in args.suites:
        jobs = [functools.partial(speed_cases, *item, shape) for item in models.items()]
        # All four models, each with a prefill's temporaries, do not fit in 80 GB.
        turns = [jobs] if args.at_once else [jobs[::2], jobs[1::2]]
        results["rows"] = [row for some in turns for row in runner.run(some, time_seconds=120)]
        print(speed_table(results["rows"], results["card"]), end="\n\n", flush=True)
    if "start" in args.suites:
        with tempfile.TemporaryDirectory() as folder:
            arguments = start_up, models["4-bit throughout"], shape, folder
            results["starts"] = [in_new_process(*arguments) for _ in range(2)]
        print(start_table(results["starts"]), end="\n\n", flush=True)
    if "fp8" in args.suites:
        items = fp8_contenders(on_gpu).items()
        jobs = [functools.partial(speed_cases, *item, shape, ["prefill"]) for item in items]
        results["fp8_rows"] = runner.run(jobs)
        print(f"Wall time in µs\n\n{markdown(results['fp8_rows'], ['workload'])}")
    if args.out:
        args.out.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
