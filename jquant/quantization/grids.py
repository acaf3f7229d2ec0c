"""A group's grid: the ``2**bits`` evenly spaced levels that its scale and zero point give."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from pallas_kernels import INTEGER

_TOLERANCE = 2**-7  # A level that was rounded to bfloat16 is within this share of itself.


def fit_grid(
    low: jax.Array, high: jax.Array, bits: int, symmetric: bool, scale_dtype: DTypeLike
) -> tuple[jax.Array, jax.Array]:
    """The scale and the float32 zero point of the finest grid that holds 0 and `low` to `high`."""
    low, high, levels = jnp.minimum(low, 0), jnp.maximum(high, 0), 2**bits - 1
    if symmetric:
        scale = _round_up(jnp.maximum(-low, high) / (levels / 2), scale_dtype)
        return scale, jnp.full_like(low, 2 ** (bits - 1))
    scale = _round_up(high / levels - low / levels, scale_dtype)
    return scale, jnp.round(-low / scale.astype(jnp.float32))


def find_grid(
    groups: jax.Array, bits: int, symmetric: bool, scale_dtype: DTypeLike
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """A scale and zero point for each of `groups` ``[..., size]``, and whether it lies on them.

    `fit_grid` would give weights that were quantized before a slightly different grid, and so
    move them all again. On a grid, the smallest weight is a whole number of scales from 0: try the
    largest number that still lets the levels reach both ends of the group.
    """
    low, high = jnp.minimum(groups.min(-1), 0), jnp.maximum(groups.max(-1), 0)
    half = 2 ** (bits - 1)
    finest = (
        jnp.maximum(-low / half, high / (half - 1)) if symmetric else (high - low) / (2**bits - 1)
    )
    smallest = jnp.where(groups == 0, jnp.inf, jnp.abs(groups)).min(-1)
    scale = cast_scale(smallest / jnp.floor(smallest / finest * (1 + _TOLERANCE)), scale_dtype)
    wide = scale.astype(jnp.float32)
    zero = jnp.full_like(low, half) if symmetric else jnp.round(-low / wide).clip(0, 2**bits - 1)
    step, offset = wide[..., None], zero[..., None]
    rounded = INTEGER.decode(nearest_codes(groups, step, offset, bits), step, offset)
    error = jnp.abs(rounded - groups)
    return scale, zero, (error <= jnp.minimum(_TOLERANCE * jnp.abs(groups), step / 2)).all(-1)


def nearest_codes(x: jax.Array, scale: jax.Array, zero: jax.Array, bits: int) -> jax.Array:
    """The code of the level nearest to each value, in float32."""
    return jnp.clip(jnp.round(x / scale.astype(jnp.float32)) + zero, 0, 2**bits - 1)


def _round_up(scale: jax.Array, dtype: DTypeLike) -> jax.Array:
    """The least positive 16-bit number at or above `scale`: rounding down would clip the range."""
    info = jnp.finfo(dtype)
    # bfloat16's subnormals are float32's too, which a CPU reads as zero.
    scale = jnp.maximum(
        scale, float(info.tiny if dtype == jnp.bfloat16 else info.smallest_subnormal)
    )
    nearest = cast_scale(scale, dtype)
    short = (nearest.astype(jnp.float32) < scale).astype(jnp.uint16)
    return lax.bitcast_convert_type(lax.bitcast_convert_type(nearest, jnp.uint16) + short, dtype)


def cast_scale(scale: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Through the bit pattern, since XLA may skip a rounding that is widened again at once."""
    pattern = lax.optimization_barrier(lax.bitcast_convert_type(scale.astype(dtype), jnp.uint16))
    return lax.bitcast_convert_type(pattern, dtype)
