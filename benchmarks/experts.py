"""Times expert layers on a Hopper GPU, beside `jax.lax.ragged_dot` on bfloat16 weights.

    python -m benchmarks.experts --out experts.json
    python -m benchmarks.experts --cpu

Each result on a GPU is checked first. "Products" are the two grouped products on sorted rows, and
`moe` is the whole layer, for gpt-oss with its biases and activation. A second table times a dense
gated product, with the activation inside the kernel and beside it. With --cpu, it gives the time of
a small layer on this CPU instead.
"""

import argparse
import functools
import json
import time
import timeit
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import runner, timing
from benchmarks.encodings import DISTINCT, VARIANTS, random_rows
from benchmarks.tables import grid, markdown
from jquant.ops.api import matmul
from jquant.ops.experts import Activation, ClampedSwiGLU, moe, ragged_dot
from pallas_kernels import TILE_N

TOKENS, ROUTINGS = (1, 4, 16, 128, 4096), ("uniform", "skewed")
# With more, the contenders that have no kernel would take most of the run.
MOST_TOKENS_FOR_XLA = 128
CLAMPED = ClampedSwiGLU()


class Layer(NamedTuple):
    experts: int
    chosen: int
    hidden: int
    width: int
    variant: str
    activation: Activation = "silu"
    has_biases: bool = False


LAYERS = {
    "Qwen3-30B-A3B": Layer(128, 8, 2048, 768, "4-bit"),
    "Qwen3.5-35B-A3B": Layer(256, 8, 2048, 512, "FP8"),
    "gpt-oss-20b": Layer(32, 4, 2880, 2880, "MXFP4", CLAMPED, has_biases=True),
    "Mixtral": Layer(8, 2, 4096, 14336, "4-bit"),
}
GRANITE_1B = Layer(32, 8, 1024, 512, "4-bit")
GEMMA_27B = Layer(1, 1, 5376, 21504, "4-bit", "gelu")


class Stack:
    """Row i of expert e is row ``(i + 64 e) % DISTINCT`` of one small random weight."""

    def __init__(self, layer: Layer, n: int, k: int) -> None:
        rows, self.exact = random_rows(VARIANTS[layer.variant], k)
        self.rows = (np.arange(n) + TILE_N * np.arange(layer.experts)[:, None]) % DISTINCT
        self.packed = jax.tree.map(lambda tiles: tiles[self.rows[:, ::TILE_N] // TILE_N], rows)

    def dense(self, dtype: str) -> jax.Array:
        return jnp.asarray(self.exact.astype(jnp.dtype(dtype)))[self.rows]

    def times(self, x: np.ndarray, experts: np.ndarray) -> np.ndarray:
        """Each row of x times its expert, in float64."""
        return np.take_along_axis(x.astype(np.float64) @ self.exact.T, self.rows[experts], axis=1)


def stacks_of(layer: Layer) -> tuple[Stack, Stack]:
    return Stack(layer, 2 * layer.width, layer.hidden), Stack(layer, layer.hidden, layer.width)


def route(layer: Layer, tokens: int, routing: str, seed: int = 0) -> np.ndarray:
    """Distinct experts for each token. If skewed, the e-th expert is drawn with weight 1 / e."""
    scores = np.random.default_rng(seed).gumbel(size=(tokens, layer.experts))
    scores -= (routing == "skewed") * np.log1p(np.arange(layer.experts))
    return np.argsort(-scores)[:, : layer.chosen].astype(np.int32)


def error(got: jax.Array, want: np.ndarray) -> float:
    return float(np.linalg.norm(np.asarray(got).astype(np.float64) - want) / np.linalg.norm(want))


def activated(activation: Activation, both: np.ndarray) -> np.ndarray:
    """The activation of gates and ups side by side, in float64."""
    gate, up = np.split(both, 2, axis=1)
    if isinstance(activation, ClampedSwiGLU):
        gate, up = np.minimum(gate, activation.limit), up.clip(-activation.limit, activation.limit)
        return (up + 1) * gate * (1 + np.tanh(activation.alpha * gate / 2)) / 2
    inner = np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3) if activation == "gelu" else gate / 2
    return up * gate * (1 + np.tanh(inner)) / 2


def cases(name: str, kernel: str = "mosaic_gpu") -> Iterator[runner.Case]:
    layer, rng = LAYERS[name], np.random.default_rng(0)
    first, last = stacks_of(layer)
    packed, dense = (
        (first.packed, last.packed),
        tuple(s.dense("bfloat16").mT for s in (first, last)),
    )
    shapes = (layer.experts, 2 * layer.width), (layer.experts, layer.hidden)
    biases = [layer.has_biases * rng.standard_normal(shape, np.float32) for shape in shapes]
    named = dict(zip(("gate_up_bias", "down_bias"), jax.device_put(biases), strict=True))

    def products(dot: Callable[..., jax.Array]) -> Callable[..., Any]:
        return jax.jit(
            lambda xs, ws, sizes: [dot(x, w, sizes) for x, w in zip(xs, ws, strict=True)]
        )

    ours = products(lambda x, w, sizes: ragged_dot(x, w.mT, sizes, implementation=kernel))
    theirs = products(jax.lax.ragged_dot)

    def cells(tokens: int, routing: str) -> Iterator[runner.Case]:
        # With few tokens the experts in use would stay in L2, so each call has its own routing.
        routings = [
            route(layer, tokens, routing, seed) for seed in range(16 if tokens < 1024 else 3)
        ]
        ids = jax.device_put(routings)
        sizes = jax.device_put([np.bincount(i.ravel(), minlength=layer.experts) for i in routings])
        host = [
            rng.standard_normal((tokens * layer.chosen, k), np.float32).astype(jnp.bfloat16)
            for k in (layer.hidden, layer.width)
        ]
        xs, x = jax.device_put((host, host[0][:tokens]))
        weights = jnp.full((tokens, layer.chosen), 1 / layer.chosen)

        def check_products(ys: list[jax.Array]) -> float:
            some = slice(None, None, max(len(host[0]) // 64, 1))
            experts = np.sort(routings[0].ravel())[some]
            wanted = (s.times(x[some], experts) for s, x in zip((first, last), host, strict=True))
            return max(
                runner.require(error(y[some], w), 5e-3) for y, w in zip(ys, wanted, strict=True)
            )

        def check_layer(y: jax.Array) -> float:
            experts = routings[0][:8].ravel()
            rows = host[0][:tokens][:8].repeat(layer.chosen, axis=0)
            inner = activated(layer.activation, first.times(rows, experts) + biases[0][experts])
            each = last.times(inner, experts) + biases[1][experts]
            want = each.reshape(-1, layer.chosen, layer.hidden).mean(1)
            return runner.require(error(y[:8], want), 1e-2)

        def case(
            who: str, call: Callable[[int], Any], check: Callable[[Any], float]
        ) -> runner.Case:
            labels = {"who": who, "layer": name, "tokens": tokens, "routing": routing}
            measure = functools.partial(timing.kernel_microseconds, call, len(routings))
            return runner.Case(labels, lambda: check(call(0)), measure)

        def whole(implementation: Any) -> Callable[[int], jax.Array]:
            jitted = jax.jit(
                functools.partial(moe, activation=layer.activation, implementation=implementation)
            )
            return lambda i: jitted(
                x, *packed, ids[i], weights, **named if layer.has_biases else {}
            )

        yield case("products", lambda i: ours(xs, packed, sizes[i]), check_products)
        yield case("moe", whole(kernel), check_layer)
        if tokens <= MOST_TOKENS_FOR_XLA:
            yield case("moe, jnp path", whole("xla"), check_layer)
            yield case("lax.ragged_dot", lambda i: theirs(xs, dense, sizes[i]), check_products)

    return (case for tokens in TOKENS for routing in ROUTINGS for case in cells(tokens, routing))


def gated_cases() -> Iterator[runner.Case]:
    """By name, the kernel applies the activation. By default, so far, jnp does."""
    layer, expert = GEMMA_27B, np.zeros(1, int)
    stack = Stack(layer, 2 * layer.width, layer.hidden)
    copies = timing.rotation(stack.packed[0])

    def case(tokens: int, implementation: Any) -> runner.Case:
        host = np.random.default_rng(0).standard_normal((tokens, layer.hidden)).astype(jnp.bfloat16)
        x, want = jnp.asarray(host), activated(layer.activation, stack.times(host, expert))
        product = jax.jit(
            lambda x, w: matmul(x, w.T, gated=layer.activation, implementation=implementation)
        )

        def call(i: int) -> jax.Array:
            return product(x, copies[i % len(copies)])

        labels = {
            "who": "by name" if implementation else "default",
            "gated": "gelu",
            "tokens": tokens,
        }
        measure = functools.partial(timing.kernel_microseconds, call, 16)
        return runner.Case(labels, lambda: runner.require(error(call(0), want), 1e-2), measure)

    return (case(tokens, choice) for tokens in (1, 16) for choice in ("mosaic_gpu", None))


def on_cpu() -> str:
    """CPU time over all cores, for float32 activations: the least of 7 calls."""
    layer, counts = GRANITE_1B, (1, 16, 512)
    stacks = stacks_of(layer)

    def milliseconds(ws: list[Any], tokens: int) -> str:
        x = jax.random.normal(jax.random.key(0), (tokens, layer.hidden))
        ids = jnp.asarray(route(layer, tokens, "uniform"))
        call = functools.partial(jax.jit(moe), x, *ws, ids, jnp.ones(ids.shape))
        timer = timeit.Timer(lambda: call().block_until_ready(), timer=time.process_time)
        return f"{1e3 * min(timer.repeat(7, 1)):.1f}"

    kinds = {"4-bit": [s.packed for s in stacks], "float32": [s.dense("float32") for s in stacks]}
    lines = ([kind, *(milliseconds(ws, n) for n in counts)] for kind, ws in kinds.items())
    return grid(["CPU time in ms, for tokens", *counts], lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, help="a JSON file for the results on a GPU")
    parser.add_argument("--cpu", action="store_true", help="time a layer of Granite 1B on the CPU")
    args = parser.parse_args()
    if args.cpu:
        jax.config.update("jax_platforms", "cpu")
        print(on_cpu())
        return
    jobs = [functools.partial(cases, name) for name in LAYERS]
    rows = runner.run([*jobs, gated_cases], time_seconds=120)
    if args.out:
        args.out.write_text(json.dumps({"card": timing.card(), "rows": rows}))
    layers = markdown([row for row in rows if "gated" not in row], ("layer", "routing", "tokens"))
    gated = markdown([row for row in rows if "gated" in row], ("gated", "tokens"))
    print(f"Kernel time in µs on an {timing.card()}.\n\n{layers}\n\n{gated}")


if __name__ == "__main__":
    main()
