"""Generation at batch 1 with the shapes of gpt-oss, Qwen3, Qwen3.5 and Gemma 4, and random weights.

python -m benchmarks.decode_families [--suites speed memory] [--models NAME ...] [--out FILE.json]

On a CPU, `--layers 2 --shrink 32` shows that it runs.
"""

import argparse
import functools
import json
import os
import statistics
import sys
import timeit
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jquant
from benchmarks import runner, timing
from benchmarks.decode import BYTES_PER_SECOND, in_new_process, seconds, workload
from benchmarks.decode_family_models import MODELS, FamilyShape, random_model, step_bytes
from benchmarks.decode_models import Streamed
from benchmarks.runner import Row
from benchmarks.tables import grid
from jquant.layers.linear import Compute, Linear, linear

# A row's key, its column's heading, and its format.
COLUMNS = (
    ("model", "model", "{}"),
    ("weights_gb", "weights, GB", "{:.1f}"),
    ("tokens_per_second", "tokens/s", "{:.0f}"),
    ("bandwidth_share", "share of bandwidth", "{:.0%}"),
    ("prefill_ms", "prefill of 2048, ms", "{:.1f}"),
    ("prefill_over_products", "over its products", "{:.2f}×"),
    ("one_pass_over_products", "with no prefix cache", "{:.2f}×"),
)
LONG_PROMPTS = 8192, 16384, 32768


def speed_cases(shape: FamilyShape) -> Iterator[runner.Case]:
    model = random_model(shape)
    prompts, count = workload("batch 1", shape)
    sizes = {"weights": model.nbytes, "step_bytes": step_bytes(model, prompts.size + count // 2)}

    def case(part: str, microseconds: Callable[[], float], run: Callable[[], Any]) -> runner.Case:
        def compile_and_check() -> None:
            jax.block_until_ready(run())

        labels = {"model": shape.name, "part": part, **sizes}
        return runner.Case(labels, compile_and_check, microseconds)

    def streaming(part: str, name: str, prefix_cache: bool = True) -> runner.Case:
        run = functools.partial(seconds, Streamed(model, prefix_cache), *workload(name, shape))
        return case(part, lambda: 1e6 * statistics.median(run() for _ in range(3)), run)

    yield streaming("step", "batch 1")
    yield streaming("prefill", "prefill")
    yield streaming("one pass", "prefill", prefix_cache=False)
    run = products(model, workload("prefill", shape)[0].size)
    yield case("products", functools.partial(_device_microseconds, run), run)


def _device_microseconds(run: Callable[[], Any]) -> float:
    """On a GPU, without the gaps between kernels: they would flatter the prefill."""
    if jax.default_backend() == "gpu":
        return timing.kernel_microseconds(lambda _: run(), calls=1)
    return 1e6 * timeit.timeit(lambda: jax.block_until_ready(run()), number=1)


def speed(rows: list[Row]) -> Row:
    """One model's figures, from the rows of its `speed_cases`."""
    if failures := [row for row in rows if "failure" in row]:
        return {"failure": failures}
    us, rated = {row["part"]: row["us"] for row in rows}, BYTES_PER_SECOND.get(timing.card())
    return {
        "weights_gb": rows[0]["weights"] / 1e9,
        "step_gb": rows[0]["step_bytes"] / 1e9,
        "tokens_per_second": 1e6 / us["step"],
        "bandwidth_share": rated and rows[0]["step_bytes"] * 1e6 / us["step"] / rated,
        "prefill_ms": us["prefill"] / 1e3,
        "prefill_over_products": us["prefill"] / us["products"],
        "one_pass_over_products": us["one pass"] / us["products"],
    }


def products(model: jquant.LanguageModel, tokens: int) -> Callable[[], Any]:
    """Runs the blocks' products alone. Every expert gets as many tokens as any other."""

    @functools.cache
    def activations(rows: int, k: int) -> jax.Array:
        return jax.random.normal(jax.random.key(0), (rows, k), model.dtype)

    calls = []
    for block, spec in zip(model.decoder.blocks, model.config.blocks, strict=True):
        nodes = jax.tree.leaves(block, is_leaf=lambda node: isinstance(node, Linear))
        ws = [node.weight for node in nodes if isinstance(node, Linear)]
        chosen = spec.experts.chosen if spec.experts else 1
        xs = [activations(tokens * (chosen if w.ndim == 3 else 1), w.shape[-1]) for w in ws]
        calls.append(functools.partial(_products, xs, ws))

    def run() -> Any:
        for call in calls:
            results = call()
        return results

    return run


@jax.jit
def _products(xs: Any, ws: Any) -> list[jax.Array]:
    def product(x: jax.Array, w: Any) -> jax.Array:
        if w.ndim == 2:
            return linear(x, Linear(w), Compute())
        sizes = np.bincount(np.arange(len(x)) % len(w), minlength=len(w))
        return jquant.ragged_dot(x, w.mT, sizes)

    return list(map(product, xs, ws))


def memory(shape: FamilyShape) -> Row:
    """In a process of its own, whose peak only rises: so longer prompts come later."""
    model, row = random_model(shape), {}
    for length in LONG_PROMPTS:
        size = 1, length // shape.shrink
        prompts = np.random.default_rng(0).integers(model.config.vocab_size, size=size, dtype="i4")
        seconds(Streamed(model), prompts, 1)
        model.clear_prefix_cache()
        peak = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
        row[f"peak_gb_{length}"] = peak and (peak - model.nbytes) / 1e9
    return row


def table(rows: list[Row]) -> str:
    peaks = ((f"peak_gb_{n}", f"extra for {n} tokens, GB", "{:.1f}") for n in LONG_PROMPTS)
    columns = [column for column in (*COLUMNS, *peaks) if any(column[0] in row for row in rows)]
    lines = (
        ["–" if row.get(key) is None else form.format(row[key]) for key, _, form in columns]
        for row in rows
    )
    failures = [f"\nFAILED {row}" for row in rows if "failure" in row]
    return "\n".join([grid([heading for _, heading, _ in columns], lines), *failures])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    suites = ["speed", "memory"]
    parser.add_argument("--suites", nargs="+", choices=suites, default=suites)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--layers", type=int, help="by default, all")
    parser.add_argument("--shrink", type=int, default=1, help="divides widths and lengths")
    parser.add_argument("--out", type=Path, help="a JSON file for the results")
    args = parser.parse_args()

    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    rows: list[Row] = []
    for name in args.models:
        row, shape = {"model": name}, FamilyShape(name, args.layers, args.shrink)
        if "speed" in args.suites:
            row |= speed(runner.run([functools.partial(speed_cases, shape)], time_seconds=120))
        if "memory" in args.suites:
            row |= in_new_process(memory, shape)
        rows.append(row)
        print(row, file=sys.stderr, flush=True)
    print(f"On an {timing.card()}\n\n{table(rows)}")
    if args.out:
        settings = {"card": timing.card(), "jax": jax.__version__}
        settings |= {"layers": args.layers, "shrink": args.shrink}
        args.out.write_text(json.dumps(settings | {"rows": rows}, indent=1) + "\n")


if __name__ == "__main__":
    main()
