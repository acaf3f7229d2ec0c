"""Sorts tokens by expert, runs the experts on them, and sums each token's results."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jquant.ops import grouped
from jquant.ops.gating import Activation, activate
from jquant.ops.grouped import Plan, Stack
from pallas_kernels import Implementation, cdiv, group_ends


class Experts(NamedTuple):
    """A layer's weights, as `jquant.moe` describes them. `gate_up` has one stack or two."""

    gate_up: tuple[Stack, ...]
    down: Stack
    gate_up_bias: jax.Array | None
    down_bias: jax.Array | None


@functools.partial(jax.jit, static_argnums=3)
def ragged_dot(
    x: jax.Array, w: Stack, sizes: jax.Array, implementation: Implementation | None
) -> jax.Array:
    if len(x) == 0:
        return jnp.zeros((0, w.shape[-1]), x.dtype)
    plan = Plan(cdiv(len(x), len(sizes)), implementation)
    return grouped.product(x, w, group_ends(sizes, len(x)), plan)


@functools.partial(jax.jit, static_argnums=(4, 5, 6))
def moe(
    x: jax.Array,
    layer: Experts,
    ids: jax.Array,
    weights: jax.Array,
    activation: Activation,
    batch_invariant: bool,
    implementation: Implementation | None,
) -> jax.Array:
    if ids.size == 0:
        return jnp.zeros_like(x)
    experts, (tokens, chosen) = layer.down.shape[0], ids.shape
    plan = Plan(1 if batch_invariant else cdiv(ids.size, experts), implementation)
    ids = ids.astype(jnp.int32).ravel()
    ids = jnp.where((ids >= 0) & (ids < experts), ids, experts)
    order = jnp.argsort(ids, stable=True)
    ends = jnp.sum(ids <= jnp.arange(experts)[:, None], axis=1, dtype=jnp.int32)

    def biased(y: jax.Array, bias: jax.Array | None) -> jax.Array:
        y = y.astype(jnp.float32)
        return y if bias is None else y + bias.at[ids[order]].get(mode="fill", fill_value=0)

    rows = x[order // chosen]
    both = jnp.concatenate([grouped.product(rows, w, ends, plan) for w in layer.gate_up], axis=1)
    inner = activate(activation, *jnp.split(biased(both, layer.gate_up_bias), 2, axis=1))
    y = biased(grouped.product(inner.astype(x.dtype), layer.down, ends, plan), layer.down_bias)
    terms = y[jnp.argsort(order)].reshape(tokens, chosen, -1) * weights[..., None]
    return sum((terms[:, i] for i in range(1, chosen)), terms[:, 0]).astype(x.dtype)
