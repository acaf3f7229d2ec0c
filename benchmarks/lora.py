"""What a LoRA adapter costs on a whole model of Llama-3.1-8B's shape, with random weights.

python -m benchmarks.lora [--suites train decode] [--out FILE]

The adapter is on all seven projections of every block. Training needs optax.
"""

import argparse
import functools
import json
import pathlib
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
import optax

import jquant
from benchmarks import timing
from benchmarks.decode_models import TOP_P, Quantized, Shape
from benchmarks.tables import grid

OPTIMIZER = optax.adamw(1e-4)
RANDOM = np.random.default_rng(0)
Rows = dict[str, dict[str, float]]


@functools.partial(jax.jit, donate_argnums=1)
def step(model: jquant.LanguageModel, state: Any, ids: jax.Array) -> tuple[Any, jax.Array]:
    adapter, moments = state
    loss_of = jax.value_and_grad(lambda adapter: model.with_adapter(adapter).loss(ids, remat=True))
    loss, gradient = loss_of(adapter)
    updates, moments = OPTIMIZER.update(gradient, moments, adapter)
    return (optax.apply_updates(adapter, updates), moments), loss


def dequantized(model: jquant.LanguageModel) -> jquant.LanguageModel:
    def is_quantized(w: Any) -> bool:
        return isinstance(w, jquant.QuantizedArray)

    def dense(w: Any) -> Any:
        return w.dequantize(model.dtype) if is_quantized(w) else w

    return jax.tree.map(dense, model, is_leaf=is_quantized)


def train(model: jquant.LanguageModel, args: argparse.Namespace) -> Rows:
    """A step is both passes and AdamW. The dense model is made after the peak is read."""
    ids = jax.device_put(RANDOM.integers(256, size=(1, 2048 // args.shrink), dtype=np.int32))

    def start() -> Any:
        adapter = jquant.Adapter.create(model, 0, rank=args.rank)
        return adapter, OPTIMIZER.init(adapter)

    shapes = {"4-bit": model, "bfloat16": jax.eval_shape(dequantized, model)}
    state = jax.eval_shape(start)
    with ThreadPoolExecutor() as pool:  # Each thread lowers in an MLIR context of its own.
        compiled = pool.map(lambda m: step.lower(m, state, ids).compile(), shapes.values())
    programs, models = dict(zip(shapes, compiled, strict=True)), {}
    states, rows = {}, Rows()

    def run(name: str) -> None:
        states[name], loss = programs[name](models[name], states[name], ids)
        rows[name]["loss"] = float(loss)

    for name, program in programs.items():
        models[name] = model if name == "4-bit" else dequantized(model)
        states[name] = start()
        rows[name] = {"weights, GB": models[name].nbytes / 1e9}
        memory = program.memory_analysis()  # The results take the place of the donated state.
        rows[name]["in all, GB"] = (memory.argument_size_in_bytes + memory.temp_size_in_bytes) / 1e9
        run(name)
        if name == "4-bit":
            rows[name]["peak, GB"] = timing.peak_gigabytes()
    seconds = timing.median_seconds([functools.partial(run, name) for name in rows], args.rounds)
    return {
        name: {"ms a step": 1e3 * own, "of bfloat16": own / seconds[-1]} | row
        for (name, row), own in zip(rows.items(), seconds, strict=True)
    }


def decode(model: jquant.LanguageModel, args: argparse.Namespace) -> Rows:
    """One request. A step's time is what 248 more new tokens take, in a cache of the same size."""
    adapter = jquant.Adapter.create(model, 0, rank=args.rank)
    adapter = jax.tree.map(lambda x: np.float32(RANDOM.normal(0, 0.01, x.shape)), adapter)
    models = {"no adapter": model, f"rank {args.rank}": model.with_adapter(adapter)}
    prompt = RANDOM.integers(256, size=512 // args.shrink).tolist()
    counts, options = (5, 5 + 248 // args.shrink), {"top_p": TOP_P, "stop": []}
    calls = [
        functools.partial(each.generate, prompt, max_new_tokens=n, prefix_cache=False, **options)
        for each in models.values()
        for n in counts
    ]
    for call in calls:
        call()
    seconds = np.diff(np.reshape(timing.median_seconds(calls, args.rounds), (-1, 2)))[:, 0]
    seconds /= counts[1] - counts[0]
    return {
        name: {"ms a step": 1e3 * own, "of no adapter": own / seconds[0]}
        for name, own in zip(models, seconds.tolist(), strict=True)
    }


def main() -> None:
    parser, suites = (
        argparse.ArgumentParser(description=__doc__),
        {"train": train, "decode": decode},
    )
    parser.add_argument("--suites", nargs="+", choices=list(suites), default=list(suites))
    for name, default in {"rank": 16, "rounds": 5, "layers": 32, "shrink": 1}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--out", type=pathlib.Path, help="a JSON file for the results")
    args = parser.parse_args()

    print(f"{timing.card()}, jax {jax.__version__}; medians of {args.rounds} rounds", end="\n\n")
    model = Quantized(Shape(args.layers, args.shrink), tables_too=False).model
    results: dict[str, Any] = {"card": timing.card(), "jax": jax.__version__, "rank": args.rank}
    for suite in filter(args.suites.__contains__, suites):
        rows = results[suite] = suites[suite](model, args)
        columns = list(next(iter(rows.values())))
        lines = (
            [name, *(f"{row[c]:.3f}" if c in row else "–" for c in columns)]
            for name, row in rows.items()
        )
        print(grid([suite, *columns], lines), end="\n\n", flush=True)
    if args.out:
        args.out.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
