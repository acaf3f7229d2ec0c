"""Generation at batch 1 with the shapes of gpt-oss, Qwen3, Qwen3.5 and Gemma 4, and random weights.

python -m benchmarks.decode_families [--models NAME ...] [--implementations default mosaic_gpu xla]

On a CPU, `--layers 2 --shrink 32` shows that it runs.
"""

import argparse
import functools
import itertools
import json
import os
import statistics
import sys
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jquant
from benchmarks import timing
from benchmarks.decode import BYTES_PER_SECOND, in_new_process, seconds, workload
from benchmarks.decode_family_models import MODELS, FamilyShape, random_model, step_bytes
from benchmarks.decode_models import Streamed
from benchmarks.runner import Row
from benchmarks.tables import grid
from jquant.layers.linear import Compute, Linear, linear
from pallas_kernels import Implementation

IMPLEMENTATIONS = {"default": None, "mosaic_gpu": "mosaic_gpu", "xla": "xla"}
# A row's key, its column's heading, and its format.
COLUMNS = (
    ("tokens_per_second", "tokens/s", "{:.0f}"),
    ("bandwidth_share", "share of bandwidth", "{:.0%}"),
    ("compile_seconds", "compiling, s", "{:.1f}"),
    ("prefill_ms", "prefill of 2048, ms", "{:.1f}"),
    ("prefill_over_products", "over its products", "{:.2f}×"),
    ("weights_gb", "weights, GB", "{:.1f}"),
)


def decoding(model: jquant.LanguageModel, shape: FamilyShape) -> Row:
    streamed, (prompts, count) = Streamed(model), workload("batch 1", shape)
    first, second = timeit.repeat(lambda: list(streamed.steps(prompts, count)), number=1, repeat=2)
    step = statistics.median(seconds(streamed, prompts, count) for _ in range(3))
    read, rated = step_bytes(model, prompts.size + count // 2), BYTES_PER_SECOND.get(timing.card())
    return {
        "tokens_per_second": 1 / step,
        "step_bytes": read,
        "bandwidth_share": rated and read / step / rated,
        "compile_seconds": first - second,
    }


def prefill(model: jquant.LanguageModel, shape: FamilyShape) -> Row:
    prompts, count = workload("prefill", shape)
    whole = warm_median(functools.partial(seconds, Streamed(model), prompts, count))
    products = warm_median(products_timer(model, prompts.size))
    return {"prefill_ms": 1e3 * whole, "prefill_over_products": whole / products}


def warm_median(run: Callable[[], float]) -> float:
    run()
    return statistics.median(run() for _ in range(5))


def products_timer(model: jquant.LanguageModel, tokens: int) -> Callable[[], float]:
    """Times the blocks' products alone. Every expert gets as many tokens as any other."""
    implementation = model.decoder.implementation

    @functools.cache
    def activations(rows: int, k: int) -> jax.Array:
        return jax.random.normal(jax.random.key(0), (rows, k), model.dtype)

    calls = []
    for block, spec in zip(model.decoder.blocks, model.config.blocks, strict=True):
        nodes = jax.tree.leaves(block, is_leaf=lambda node: isinstance(node, Linear))
        ws = [node.weight for node in nodes if isinstance(node, Linear)]
        chosen = spec.experts.chosen if spec.experts else 1
        xs = [activations(tokens * (chosen if w.ndim == 3 else 1), w.shape[-1]) for w in ws]
        calls.append(functools.partial(_products, xs, ws, implementation))

    def run() -> float:
        time.sleep(0.2)  # As `seconds` does.
        start = time.perf_counter()
        for call in calls:
            results = call()
        jax.block_until_ready(results)
        return time.perf_counter() - start

    return run


@functools.partial(jax.jit, static_argnums=2)
def _products(xs: Any, ws: Any, implementation: Implementation | None) -> list[jax.Array]:
    def product(x: jax.Array, w: Any) -> jax.Array:
        if w.ndim == 2:
            return linear(x, Linear(w), Compute(implementation))
        sizes = np.bincount(np.arange(len(x)) % len(w), minlength=len(w))
        return jquant.ragged_dot(x, w.mT, sizes, implementation=implementation)

    return list(map(product, xs, ws))


def long_prompt(model: jquant.LanguageModel, shape: FamilyShape, length: int) -> Row:
    """The process's peak only rises, so longer prompts must come later."""
    size = 1, length // shape.shrink
    prompts = np.random.default_rng(0).integers(model.config.vocab_size, size=size, dtype="i4")
    seconds(Streamed(model), prompts, 1)
    peak = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
    return {f"peak_gb_{length}": peak and (peak - model.nbytes) / 1e9}


def measure(shape: FamilyShape, implementation: str, lengths: list[int]) -> Row:
    """In a process of its own. A part that fails, as for lack of memory, spares the others."""
    model = random_model(shape).with_implementation(IMPLEMENTATIONS[implementation])
    row = {"card": timing.card(), "weights_gb": jax.block_until_ready(model).nbytes / 1e9}
    parts = {"decoding": decoding, "prefill": prefill}
    parts |= {f"{n} tokens": functools.partial(long_prompt, length=n) for n in sorted(lengths)}
    failures = {}
    for name, part in parts.items():
        try:
            row |= part(model, shape)
        except Exception as error:
            failures[name] = f"{type(error).__name__}: {error}"[:300]
    return row | {"failure": failures} if failures else row


def table(rows: list[Row], lengths: list[int]) -> str:
    peaks = ((f"peak_gb_{n}", f"extra for {n} tokens, GB", "{:.1f}") for n in sorted(lengths))
    columns = ("model", "model", "{}"), ("implementation", "implementation", "{}"), *COLUMNS, *peaks
    lines = (
        ["–" if row.get(key) is None else form.format(row[key]) for key, _, form in columns]
        for row in rows
    )
    failures = [f"\nFAILED {row}" for row in rows if "failure" in row]
    return "\n".join([grid([heading for _, heading, _ in columns], lines), *failures])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument(
        "--implementations", nargs="+", choices=IMPLEMENTATIONS, default=["default"]
    )
    parser.add_argument("--long", nargs="*", type=int, default=[32768], help="prompts' lengths")
    parser.add_argument("--layers", type=int, help="by default, all")
    parser.add_argument("--shrink", type=int, default=1, help="divides widths and lengths")
    parser.add_argument("--out", type=Path, help="a JSON file for the results")
    args = parser.parse_args()

    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.95")
    rows: list[Row] = []
    for name, implementation in itertools.product(args.models, args.implementations):
        row = {"model": name, "implementation": implementation}
        shape = FamilyShape(name, args.layers, args.shrink)
        try:
            row |= in_new_process(measure, shape, implementation, args.long)
        except Exception as error:  # The process may have crashed.
            row["failure"] = repr(error)[:300]
        rows.append(row)
        print(row, file=sys.stderr, flush=True)
        if args.out:  # After each model, so that a run that is cut short leaves its results.
            settings = {"jax": jax.__version__, "layers": args.layers, "shrink": args.shrink}
            args.out.write_text(json.dumps(settings | {"rows": rows}, indent=1) + "\n")
    print(table(rows, args.long))


if __name__ == "__main__":
    main()
