"""A LoRA training step over 4-bit layers, against the same step over dense bfloat16.

The model is a few blocks of Llama-3.1-8B's shape with random weights, and an adapter on each of a
block's seven projections. A step is the forward pass, the backward pass and AdamW. Needs optax.
"""

import argparse
import functools
import json
import pathlib
import statistics
import time
from typing import Any

import jax
import jax.numpy as jnp
import optax

import jquant
from benchmarks import timing

HEAD_DIM, QUERIES_PER_KEY = 128, 4
OPTIMIZER = optax.adamw(1e-4)


def block_shapes(hidden: int) -> dict[str, tuple[int, int]]:
    keys, wide = hidden // QUERIES_PER_KEY, hidden * 7 // 2
    attention = {"q": (hidden, hidden), "k": (keys, hidden), "v": (keys, hidden)}
    mlp = {"gate": (wide, hidden), "up": (wide, hidden), "down": (hidden, wide)}
    return attention | {"o": (hidden, hidden)} | mlp


@functools.partial(jax.jit, static_argnums=(1, 2))
def random_matrix(seed: int, shape: tuple[int, int], dtype: Any) -> jax.Array:
    return (jax.random.uniform(jax.random.key(seed), shape, minval=-1) * shape[1] ** -0.5).astype(
        dtype
    )


def make_adapters(shapes: dict[str, tuple[int, int]], rank: int) -> dict[str, Any]:
    return {
        name: (random_matrix(seed, (rank, k), jnp.float32), jnp.zeros((n, rank), jnp.float32))
        for seed, (name, (n, k)) in enumerate(shapes.items())
    }


def norm(x: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt((wide * wide).mean(-1, keepdims=True) + 1e-5)).astype(x.dtype)


def rotate(x: jax.Array) -> jax.Array:
    frequencies = 500_000.0 ** -(jnp.arange(0, HEAD_DIM, 2) / HEAD_DIM)
    angles = jnp.arange(len(x))[:, None, None] * frequencies
    (a, b), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


@functools.partial(jax.jit, static_argnums=3)
def block(x: jax.Array, weights: Any, adapters: Any, attention: Any) -> jax.Array:
    def project(name: str, x: jax.Array) -> jax.Array:
        a, b = (matrix.astype(x.dtype) for matrix in adapters[name])
        return x @ weights[name].T + (x @ a.T) @ b.T

    h = norm(x)
    q, k, v = (project(name, h).reshape(len(x), -1, HEAD_DIM) for name in "qkv")
    mixed = jax.nn.dot_product_attention(
        rotate(q), rotate(k), v, is_causal=True, implementation=attention
    )
    x += project("o", mixed.reshape(x.shape))
    h = norm(x)
    return x + project("down", jax.nn.silu(project("gate", h)) * project("up", h))


@functools.partial(jax.jit, static_argnums=3)
def step(state: Any, weights: Any, x: jax.Array, attention: str) -> tuple[Any, jax.Array]:
    def loss(adapters: Any) -> jax.Array:
        y = x
        for pair in zip(weights, adapters, strict=True):
            y = block(y, *pair, attention)
        return jnp.square(y.astype(jnp.float32)).mean()

    adapters, moments = state
    value, grads = jax.value_and_grad(loss)(adapters)
    updates, moments = OPTIMIZER.update(grads, moments, adapters)
    return (optax.apply_updates(adapters, updates), moments), value


def time_steps(
    program: Any, state: Any, weights: Any, x: jax.Array, steps: int
) -> tuple[float, float]:
    """Milliseconds for one of `steps` steps in a row, by the wall clock; and the last loss."""
    start = time.perf_counter()
    for _ in range(steps):
        state, loss = program(state, weights, x)
    jax.block_until_ready(state)
    return 1e3 * (time.perf_counter() - start) / steps, float(loss)


def measure(args: argparse.Namespace) -> dict[str, dict[str, Any]]:
    shapes = block_shapes(args.hidden)
    dense = [
        {
            name: random_matrix(7 * i + j, shapes[name], jnp.bfloat16)
            for j, name in enumerate(shapes)
        }
        for i in range(args.blocks)
    ]
    models = {"bfloat16": dense, "4-bit": jax.tree.map(jquant.quantize, dense)}
    adapters = [make_adapters(shapes, args.rank) for _ in dense]
    state = adapters, OPTIMIZER.init(adapters)
    x = random_matrix(0, (args.tokens, args.hidden), jnp.bfloat16) * args.hidden**0.5
    programs = {who: step.lower(state, w, x, args.attention).compile() for who, w in models.items()}
    runs: dict[str, list[tuple[float, float]]] = {who: [] for who in models}
    for _ in range(args.rounds + 1):  # The first round warms up.
        for who, weights in models.items():
            runs[who].append(time_steps(programs[who], state, weights, x, args.steps))
    return {
        who: {
            "ms": statistics.median(ms for ms, _ in runs[who][1:]),
            "rounds_ms": [ms for ms, _ in runs[who][1:]],
            "loss": runs[who][-1][1],
            "weight_bytes": sum(leaf.nbytes for leaf in jax.tree.leaves(weights)),
            "temporary_bytes": programs[who].memory_analysis().temp_size_in_bytes,
        }
        for who, weights in models.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    sizes = {"blocks": 4, "hidden": 4096, "tokens": 2048, "rank": 16, "steps": 10, "rounds": 7}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    fastest = "cudnn" if jax.default_backend() == "gpu" else "xla"
    parser.add_argument("--attention", choices=["cudnn", "xla"], default=fastest)
    parser.add_argument("--out", type=pathlib.Path, help="a JSON file for the results")
    args = parser.parse_args()

    rows = measure(args)
    settings = {name: getattr(args, name) for name in (*sizes, "attention")}
    print(f"{timing.card()}, jax {jax.__version__}, {settings}")
    for who, row in rows.items():
        print(
            f"{who:>8}: {row['ms']:.2f} ms a step, {row['weight_bytes'] / 1e6:.0f} MB of weights, "
            f"{row['temporary_bytes'] / 1e6:.0f} MB of temporaries, loss {row['loss']:.4f}"
        )
    ratios = {key: rows["4-bit"][key] / rows["bfloat16"][key] for key in ("ms", "weight_bytes")}
    print(
        f"4-bit takes {ratios['ms']:.3f}× the time and {ratios['weight_bytes']:.1%} of the weights"
    )
    if args.out:
        result = {"card": timing.card(), "jax": jax.__version__, **settings}
        args.out.write_text(json.dumps(result | {"rows": rows, "ratios": ratios}, indent=1) + "\n")


if __name__ == "__main__":
    main()
