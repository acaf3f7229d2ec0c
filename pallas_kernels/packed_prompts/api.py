"""Attention over packed prompts: the jnp reference, and the choice of implementation."""

import functools

import jax
import jax.numpy as jnp

from pallas_kernels import target
from pallas_kernels.dispatch import Implementation, dispatch
from pallas_kernels.packed_prompts.plan import why_no_kernel


@functools.partial(jax.jit, static_argnames=("scale", "implementation"))
def packed_attention(
    q: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    first: jax.Array,
    scale: float,
    implementation: Implementation | None = None,
) -> jax.Array:
    """``softmax(scale * q k) v``, where token t sees the tokens from ``first[t]`` to t.

    Scores, the softmax and sums are in float32. The kernel has no derivative.

    Args:
        q: ``[time, heads, head_dim]``.
        keys: ``[kv_heads, time, head_dim]``.
        values: Like `keys`.
        first: int32 ``[time]``. It never falls, and ``first[t] <= t``.
        scale: Multiplies the scores.
        implementation: None, ``"xla"`` or ``"mosaic_gpu"``.
    """

    def on_kernel(*arrays: jax.Array) -> jax.Array:
        from pallas_kernels.packed_prompts import kernel

        return kernel.attend(*arrays, scale=scale)

    paths = functools.partial(_reference, scale=scale), on_kernel
    run = dispatch("Attention over packed prompts", implementation, *paths, why_no_kernel(q))
    return run(q, keys, values, first)


def has_packed_attention_kernel(q: jax.Array) -> bool:
    return target.has_gpu() and target.jax_has_kernels() and why_no_kernel(q) is None


def _reference(
    q: jax.Array, keys: jax.Array, values: jax.Array, first: jax.Array, scale: float
) -> jax.Array:
    einsum = functools.partial(jnp.einsum, precision="highest", preferred_element_type=jnp.float32)
    grouped, places = q.reshape(len(q), len(keys), -1, q.shape[2]), jnp.arange(len(q))
    is_seen = (first[:, None] <= places) & (places <= places[:, None])
    weights = jax.nn.softmax(scale * einsum("tkgd,ksd->kgts", grouped, keys), where=is_seen)
    mixed = einsum("kgts,ksd->tkgd", weights.astype(q.dtype), values)
    return mixed.reshape(q.shape).astype(q.dtype)
