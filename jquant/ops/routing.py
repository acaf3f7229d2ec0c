"""Sorts tokens by expert, runs the experts on them, and sums each token's results.

On a mesh, each device does that for its own tokens and its own share of the stacks. It skips the
experts that it does not hold, and one sum across devices ends the layer.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jquant.ops import grouped
from jquant.ops.expert_meshes import DenseSplit, Sides, Spread, first_of, resplit, shared
from jquant.ops.grouped import Plan, Stack
from jquant.ops.transforms import sum_across
from pallas_kernels import Activation, Implementation, activate, cdiv, group_ends


class Options(NamedTuple):
    """How a layer is computed: see `jquant.moe`."""

    activation: Activation
    batch_invariant: bool
    implementation: Implementation | None
    dense: DenseSplit


@functools.partial(jax.jit, static_argnums=3)
def ragged_dot(
    x: jax.Array, w: Stack, sizes: jax.Array, implementation: Implementation | None
) -> jax.Array:
    if len(x) == 0:
        return jnp.zeros((0, w.shape[-1]), x.dtype)
    spread, plan = Spread.of(x, [w]), Plan(cdiv(len(x), len(sizes)), False, implementation)
    ((outputs, inputs),), m = spread.sides, len(x)

    def on_each_device(stacks: list[Stack], x: jax.Array, sizes: jax.Array) -> jax.Array:
        x, (w,) = shared(x, spread.experts + outputs), stacks
        ends = jnp.clip(group_ends(sizes, m) - first_of(len(x), spread.rows), 0, len(x))
        if not spread.experts:
            return sum_across(grouped.product(x, w, ends, plan), inputs)
        # The rows of this device's experts go to the top, and their results back.
        count = w.shape[0]
        bounds = lax.dynamic_slice(
            jnp.pad(ends, (1, 0)), [first_of(count, spread.experts)], [count + 1]
        )
        y = grouped.product(jnp.roll(x, -bounds[0], axis=0), w, bounds[1:] - bounds[0], plan)
        return sum_across(jnp.roll(y, bounds[0], axis=0), spread.experts + inputs)

    return spread.run(on_each_device, (x, [spread.rows, inputs]), (sizes, []))


@functools.partial(jax.jit, static_argnums=5)
def moe(
    x: jax.Array,
    stacks: list[Stack],
    biases: tuple[jax.Array | None, jax.Array | None],
    ids: jax.Array,
    weights: jax.Array,
    options: Options,
) -> jax.Array:
    """`stacks` are gate_up, or gate and up, and then down. `biases` are gate_up's and down's."""
    if ids.size == 0:
        return jnp.zeros_like(x)
    spread = Spread.of(x, stacks, options.dense)
    return spread.run(
        functools.partial(_layer, spread, options),
        *((array, [spread.rows]) for array in (x, ids, weights)),
        (biases[0], [spread.experts]),
        (biases[1], [spread.experts, spread.sides[-1].outputs]),
    )


def _layer(
    spread: Spread,
    options: Options,
    stacks: list[Stack],
    x: jax.Array,
    ids: jax.Array,
    weights: jax.Array,
    gate_up_bias: jax.Array | None,
    down_bias: jax.Array | None,
) -> jax.Array:
    """One device's part of `moe`. A row is one token's choice of one expert."""
    (tokens, chosen), experts, width = ids.shape, stacks[0].shape[0], spread.sides[-1].inputs
    rows_per_group = cdiv(ids.size, spread.stacks[0].shape[0])
    plan = Plan(rows_per_group, options.batch_invariant, options.implementation)
    ids = ids.ravel() - first_of(experts, spread.experts)
    ids = jnp.where((ids >= 0) & (ids < experts), ids, experts)  # These rows come after all groups.
    ends = jnp.sum(ids <= jnp.arange(experts)[:, None], axis=1, dtype=jnp.int32)
    ids, order = lax.sort_key_val(ids, jnp.arange(len(ids), dtype=jnp.int32))

    def first_product(w: Stack, sides: Sides) -> jax.Array:
        rows = shared(resplit(x, (), sides.inputs), spread.experts + sides.outputs)[order // chosen]
        y = sum_across(grouped.product(rows, w, ends, plan).astype(jnp.float32), sides.inputs)
        return resplit(y, sides.outputs, width if len(stacks) == 3 else ())

    def halves(both: jax.Array) -> list[jax.Array]:
        return [resplit(half, (), width) for half in jnp.split(both, 2, axis=1)]

    def of_each_row(bias: jax.Array) -> jax.Array:
        return bias.astype(jnp.float32).at[ids].get(mode="fill", fill_value=0)

    parts = list(map(first_product, stacks[:-1], spread.sides))
    gate, up = parts if len(parts) == 2 else halves(*parts)
    if gate_up_bias is not None:
        gate, up = map(jnp.add, (gate, up), map(of_each_row, halves(gate_up_bias)))
    inner = activate(options.activation, gate, up).astype(x.dtype)
    y = grouped.product(inner, stacks[-1], ends, plan).astype(jnp.float32)
    if down_bias is not None:  # Of the devices that share the width, the first adds it.
        y += jnp.where(first_of(1, width) == 0, of_each_row(down_bias), 0)
    places = jnp.zeros_like(order).at[order].set(jnp.arange(len(order), dtype=jnp.int32))
    terms = y[places].reshape(tokens, chosen, -1) * weights.astype(jnp.float32)[..., None]
    total = sum((terms[:, i] for i in range(1, chosen)), terms[:, 0])
    return sum_across(total, spread.experts + width).astype(x.dtype)
