"""Runs the experts on the tokens that chose them, and sums each token's results.

On a mesh, each device does that for its own tokens and its own share of the stacks. It skips the
experts that it does not hold, and one sum across devices ends the layer.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jquant.ops import grouped
from jquant.ops.choices import SortedChoices, UnsortedChoices
from jquant.ops.expert_meshes import DenseSplit, Sides, Spread, first_of, resplit, shared
from jquant.ops.fusion import with_rules_of
from jquant.ops.grouped import Plan, Stack
from jquant.ops.transforms import sum_across
from jquant.packed.weight import PackedWeight
from pallas_kernels import (
    Activation,
    Fusion,
    Implementation,
    activate,
    bias_of_each,
    cdiv,
    group_ends,
    takes_grouped_kernel,
)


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
            own = jnp.diff(ends, prepend=0) if spread.rows else sizes
            return sum_across(grouped.product(x, w, own, plan), inputs)
        # The rows of this device's experts go to the top, and their results back.
        count = w.shape[0]
        bounds = lax.dynamic_slice(
            jnp.pad(ends, (1, 0)), [first_of(count, spread.experts)], [count + 1]
        )
        y = grouped.product(jnp.roll(x, -bounds[0], axis=0), w, jnp.diff(bounds), plan)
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
    plain, fused = (functools.partial(_on_devices, options, fuses) for fuses in (False, True))
    arrays = x, stacks, biases, ids, weights
    can_fuse = all(isinstance(w, PackedWeight) for w in stacks) and not options.batch_invariant
    if can_fuse and takes_grouped_kernel(x, options.implementation):
        return with_rules_of(plain, fused, *arrays)
    return plain(*arrays)


def _on_devices(
    options: Options,
    fuses: bool,
    x: jax.Array,
    stacks: list[Stack],
    biases: tuple[jax.Array | None, jax.Array | None],
    ids: jax.Array,
    weights: jax.Array,
) -> jax.Array:
    spread = Spread.of(x, stacks, options.dense)
    return spread.run(
        functools.partial(_layer, spread, options, fuses),
        *((array, [spread.rows]) for array in (x, ids, weights)),
        (biases[0], [spread.experts]),
        (biases[1], [spread.experts, spread.sides[-1].outputs]),
    )


def _layer(
    spread: Spread,
    options: Options,
    fuses: bool,
    stacks: list[Stack],
    x: jax.Array,
    ids: jax.Array,
    weights: jax.Array,
    gate_up_bias: jax.Array | None,
    down_bias: jax.Array | None,
) -> jax.Array:
    """One device's part of `moe`. With `fuses`, the kernels do all that they can."""
    experts, all_experts = stacks[0].shape[0], spread.stacks[0].shape[0]
    ids, width = ids - first_of(experts, spread.experts), spread.sides[-1].inputs
    plan = Plan(cdiv(ids.size, all_experts), options.batch_invariant, options.implementation)
    are_few = fuses and all(grouped.takes_gemv(w, ids.size, all_experts) for w in stacks)
    choices = (
        UnsortedChoices(ids, options.implementation)
        if are_few
        else SortedChoices(ids, experts, plan, fuses)
    )

    def first_product(w: Stack, sides: Sides) -> jax.Array:
        tokens = shared(resplit(x, (), sides.inputs), spread.experts + sides.outputs)
        y = sum_across(choices.to_rows(tokens, w).astype(jnp.float32), sides.inputs)
        return resplit(y, sides.outputs, width if len(stacks) == 3 else ())

    def halves(both: jax.Array) -> list[jax.Array]:
        return [resplit(half, (), width) for half in jnp.split(both, 2, axis=1)]

    if fuses and len(stacks) == 2 and not any(spread.sides[0]) and grouped.can_gate(stacks[0]):
        fusion = Fusion(bias=gate_up_bias, gated=options.activation)
        inner = resplit(choices.to_rows(x, stacks[0], fusion), (), width)
    else:
        parts = list(map(first_product, stacks[:-1], spread.sides))
        gate, up = parts if len(parts) == 2 else halves(*parts)
        if gate_up_bias is not None:
            biases = (bias_of_each(half, choices.ids) for half in halves(gate_up_bias))
            gate, up = map(jnp.add, (gate, up), biases)
        inner = activate(options.activation, gate, up).astype(x.dtype)
    if down_bias is not None and width:  # Of the devices that share the width, the first adds it.
        down_bias = jnp.where(first_of(1, width) == 0, down_bias.astype(jnp.float32), 0)
    dtype = jnp.dtype(jnp.float32 if spread.experts + width else x.dtype)  # Rounded only once.
    total = choices.to_tokens(inner, stacks[-1], down_bias, weights, dtype)
    return sum_across(total, spread.experts + width).astype(x.dtype)
