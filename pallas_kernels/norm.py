"""RMSNorm in jnp, for the GEMM's prologue and for the heads of attention and the delta net."""

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.sizes import pad_to_multiple


def rms_norm(
    x: jax.Array, weight: jax.Array, epsilon: float, batch_invariant: bool = False
) -> jax.Array:
    """``weight * x / rms(x)`` over the last axis, in float32 and rounded once."""
    return rescale(x, inverse_rms(x, epsilon, batch_invariant), weight)


def inverse_rms(x: jax.Array, epsilon: float, batch_invariant: bool = False) -> jax.Array:
    wide = x.astype(jnp.float32)
    squares = wide * wide
    mean = _mean_in_fixed_order(squares) if batch_invariant else squares.mean(-1, keepdims=True)
    return lax.rsqrt(mean + epsilon)


def with_offset(weight: jax.Array, offset: float) -> jax.Array:
    """A norm's factor. Gemma 3 and Qwen3.5 store one less than it."""
    return weight.astype(jnp.float32) + offset if offset else weight


def rescale(x: jax.Array, factor: jax.Array, weight: jax.Array) -> jax.Array:
    """The norm's last step, which the attention kernel runs too."""
    return (x.astype(jnp.float32) * factor * weight.astype(jnp.float32)).astype(x.dtype)


def _mean_in_fixed_order(x: jax.Array) -> jax.Array:
    """Adds halves. With `jnp.mean`, XLA would pick an order that depends on the batch size."""
    count = x.shape[-1]
    while x.shape[-1] > 1:
        x = jnp.add(*jnp.split(pad_to_multiple(x, 2), 2, axis=-1))
    return x / count
