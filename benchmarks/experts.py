"""Times expert layers on a Hopper GPU, beside other people's kernels.

    python -m benchmarks.experts --out experts.json
    python -m benchmarks.experts --cpu

Each result on a GPU is checked first. "Products" are the two grouped products on sorted rows, and
`moe` is the whole layer, for gpt-oss with its biases and activation. Humming and PyTorch are
timed if they are installed. With --cpu, it gives the time of a small layer on this CPU instead.
"""

import argparse
import functools
import importlib.util
import json
import os
import statistics
import time
import timeit
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import runner, timing
from benchmarks.expert_layers import (
    GRANITE_1B,
    LAYERS,
    ROUTINGS,
    TOKENS,
    route,
    routings,
    stacks_of,
)
from benchmarks.tables import cells, grid, markdown
from jquant.ops.experts import Activation, ClampedSwiGLU, moe, ragged_dot

# With more, or with a skewed routing, `lax.ragged_dot` would take most of the run.
MOST_TOKENS_FOR_XLA = 128
PEERS = {"Humming indexed": "humming", "Humming grouped": "humming", "_grouped_mm": "torch"}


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


def cases(name: str) -> Iterator[runner.Case]:
    layer, rng = LAYERS[name], np.random.default_rng(0)
    first, last = stacks_of(layer)
    packed, dense = (
        (first.packed, last.packed),
        tuple(s.dense("bfloat16").mT for s in (first, last)),
    )
    shapes = (layer.experts, 2 * layer.width), (layer.experts, layer.hidden)
    biases = [layer.has_biases * rng.standard_normal(shape, np.float32) for shape in shapes]
    named = dict(zip(("gate_up_bias", "down_bias"), jax.device_put(biases), strict=True))
    named = named if layer.has_biases else {}

    def products(dot: Callable[..., jax.Array]) -> Callable[..., Any]:
        return jax.jit(
            lambda xs, ws, sizes: [dot(x, w, sizes) for x, w in zip(xs, ws, strict=True)]
        )

    ours = products(lambda x, w, sizes: ragged_dot(x, w.mT, sizes, implementation="mosaic_gpu"))
    whole = jax.jit(
        functools.partial(moe, activation=layer.activation, implementation="mosaic_gpu")
    )
    theirs = products(jax.lax.ragged_dot)

    def contenders(tokens: int, routing: str) -> Iterator[runner.Case]:
        chosen = routings(layer, tokens, routing)
        counts = [np.bincount(one.ravel(), minlength=layer.experts) for one in chosen]
        ids, sizes = jax.device_put((chosen, counts))
        host = [
            rng.standard_normal((tokens * layer.chosen, k), np.float32).astype(jnp.bfloat16)
            for k in (layer.hidden, layer.width)
        ]
        xs, x = jax.device_put((host, host[0][:tokens]))
        weights = jnp.full((tokens, layer.chosen), 1 / layer.chosen)

        def check_products(ys: list[jax.Array]) -> float:
            some = slice(None, None, max(len(host[0]) // 64, 1))
            experts = np.sort(chosen[0].ravel())[some]
            wanted = (s.times(x[some], experts) for s, x in zip((first, last), host, strict=True))
            return max(
                runner.require(error(y[some], w), 5e-3) for y, w in zip(ys, wanted, strict=True)
            )

        def check_layer(y: jax.Array) -> float:
            experts = chosen[0][:8].ravel()
            rows = host[0][:tokens][:8].repeat(layer.chosen, axis=0)
            inner = activated(layer.activation, first.times(rows, experts) + biases[0][experts])
            each = last.times(inner, experts) + biases[1][experts]
            want = each.reshape(-1, layer.chosen, layer.hidden).mean(1)
            return runner.require(error(y[:8], want), 1e-2)

        def case(
            who: str, call: Callable[[int], Any], check: Callable[[Any], float]
        ) -> runner.Case:
            labels = {"who": who, "layer": name, "tokens": tokens, "routing": routing}
            measure = functools.partial(timing.kernel_microseconds, call, len(chosen))
            return runner.Case(labels, lambda: check(call(0)), measure)

        yield case("products", lambda i: ours(xs, packed, sizes[i]), check_products)
        yield case("moe", lambda i: whole(x, *packed, ids[i], weights, **named), check_layer)
        if tokens <= MOST_TOKENS_FOR_XLA and routing == "uniform":
            yield case("lax.ragged_dot", lambda i: theirs(xs, dense, sizes[i]), check_products)

    return (
        case for tokens in TOKENS for routing in ROUTINGS for case in contenders(tokens, routing)
    )


def peer_cases(who: str, names: Sequence[str]) -> Iterator[runner.Case]:
    from benchmarks import expert_peers  # Only the peers' processes import PyTorch.

    return (case for name in names for case in expert_peers.cases(who, name))


def summary(rows: Sequence[runner.Row]) -> str:
    """Geometric means over the layers."""
    table = cells(rows, ("routing", "tokens", "layer"))

    def speed_up(times: dict[str, float]) -> float:
        return min(times.get(who, np.inf) for who in PEERS) / times["products"]

    def overhead(times: dict[str, float]) -> float:
        return times["moe"] / times["products"]

    def line(routing: str, figure: Callable[[dict[str, float]], float]) -> Iterator[str]:
        for tokens in TOKENS:
            values = [figure(table[routing, tokens, name]) for name in LAYERS]
            yield f"{statistics.geometric_mean(values):.2f}×"

    figures = {
        "the products' speed-up over the fastest peer": speed_up,
        "moe's time over theirs": overhead,
    }
    lines = ([name, r, *line(r, figure)] for name, figure in figures.items() for r in ROUTINGS)
    return grid(["", "routing", *(f"{tokens} tokens" for tokens in TOKENS)], lines)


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
    os.environ.setdefault("XLA_PYTHON_CLIENT_ALLOCATOR", "cuda_async")
    jobs: list[runner.Job] = [functools.partial(cases, name) for name in LAYERS]
    installed = [who for who, package in PEERS.items() if importlib.util.find_spec(package)]
    halves = list(LAYERS)[::2], list(LAYERS)[1::2]
    jobs += [functools.partial(peer_cases, who, names) for who in installed for names in halves]
    rows = runner.run(jobs)
    if args.out:
        args.out.write_text(json.dumps({"card": timing.card(), "rows": rows}))
    print(f"Kernel time in µs on an {timing.card()}.", end="\n\n")
    print(markdown(rows, ("layer", "routing", "tokens")), end="\n\n")
    if installed and not any("failure" in row for row in rows):
        print(summary(rows))


if __name__ == "__main__":
    main()
