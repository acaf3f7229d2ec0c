"""GPTQ for a layer's experts, one at a time, each on the tokens that are routed to it.

A token counts by its routing weight. The damping grows as an expert's tokens get fewer, so one that
saw few comes out close to rounding, and one that saw none is rounded.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jquant.layers.experts import Experts
from jquant.layers.linear import Compute, Linear, linear
from jquant.layers.module import Block
from jquant.models import streams
from jquant.models.joining import Modules
from jquant.models.streams import Batch
from jquant.ops.experts import Activation, activate
from jquant.quantization.hessian import Moments
from jquant.quantization.solver import Solution

_ROWS = 256  # Tokens are summed this many at a time, so that one program serves every expert.

# From layers' names, their weights, the moments of their inputs and the number of tokens.
Solve = Callable[[tuple[str, ...], tuple[jax.Array, ...], Moments, int], tuple[Solution, ...]]


class _Tokens(NamedTuple):
    """The experts' inputs ``[tokens, hidden]`` in both streams, and the quantized one's routing."""

    dense: jax.Array
    quantized: jax.Array
    ids: jax.Array
    weights: jax.Array


def fit_experts(
    modules: Modules, experts: Experts, batches: Sequence[Batch], solve: Solve
) -> Iterator[tuple[Solution, ...]]:
    """Yields each expert's gate, up and down."""
    routed = (_route(modules, batch, experts) for batch in batches)
    tokens = jax.tree.map(lambda *parts: jnp.concatenate(parts), *routed)
    ids, weights = np.asarray(tokens.ids), np.asarray(tokens.weights)
    stacks = [modules[name] for name in (*experts.readers, experts.writer)]
    for index in range(experts.count):
        rows, slots = np.nonzero(ids == index)
        count, chunks = max(len(rows), 1), list(_chunks(tokens, rows, weights[rows, slots]))
        gate, up, down = _pick(stacks, index)

        total = streams.no_moments(experts.hidden_size, experts.hidden_size)
        for chunk in chunks:
            total = streams.add_input_moments(total, *chunk)
        both = gate.weight, up.weight
        readers = solve(experts.readers, both, streams.through(total, both), count)

        rounded = [
            Linear(s.rounded, layer.bias) for s, layer in zip(readers, (gate, up), strict=True)
        ]
        total = streams.no_moments(experts.width, experts.width)
        for dense, quantized, weight in chunks:
            dense = _units(dense, gate, up, experts.activation)
            quantized = _units(quantized, *rounded, experts.activation)
            total = streams.add_input_moments(total, dense, quantized, weight)
        one = (down.weight,)
        yield readers + solve((experts.writer,), one, streams.through(total, one), count)


@functools.partial(jax.jit, static_argnums=2)
def _route(modules: Modules, batch: Batch, experts: Experts) -> _Tokens:
    """Padding goes to no expert."""
    x, dense, quantized = (
        x.reshape(-1, experts.hidden_size)
        for x in (batch.quantized.x, *streams.normed(modules, batch, experts.norm))
    )
    _, ids, weights = experts.route(Block(**modules), x, Compute())
    ids = jnp.where(batch.mask.reshape(-1, 1), ids, -1)
    return _Tokens(dense, quantized, ids, weights * streams.token_weights(batch).reshape(-1, 1))


def _chunks(
    tokens: _Tokens, rows: np.ndarray, weights: np.ndarray
) -> Iterator[tuple[jax.Array, jax.Array, np.ndarray]]:
    """Both streams' inputs at `rows`, and their weights. Rows of weight 0 fill the last chunk."""
    rows, weights = (np.pad(x, (0, -len(x) % _ROWS)).reshape(-1, _ROWS) for x in (rows, weights))
    for chosen, weight in zip(rows, weights, strict=True):
        dense, quantized = _pick((tokens.dense, tokens.quantized), chosen)
        yield dense, quantized, weight


@jax.jit
def _pick(tree: Sequence[jax.Array | Linear], index: jax.Array) -> Any:
    return jax.tree.map(lambda leaf: leaf[index], tree)


@functools.partial(jax.jit, static_argnums=3)
def _units(x: jax.Array, gate: Linear, up: Linear, activation: Activation) -> jax.Array:
    return activate(activation, linear(x, gate, Compute()), linear(x, up, Compute()))
