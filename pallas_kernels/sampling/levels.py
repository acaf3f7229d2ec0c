"""Levels: int32 values that order like float32 ones, so that a cut can be searched for exactly.

Neighbouring floats have neighbouring levels, except that both zeros and all subnormal numbers
share level 0. XLA's CPU code reads subnormals as zero and a GPU does not; this way they agree.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_SIGN = np.int32(-(2**31))
_LARGEST_SUBNORMAL = np.int32(0x007FFFFF)

INFINITY = np.int32(0x7F800000) - _LARGEST_SUBNORMAL
BOTTOM = -INFINITY
NAN = INFINITY + np.int32(1)


def level_of(x: jax.Array) -> jax.Array:
    """The level of a float32. A NaN's lies beyond the infinity of its sign."""
    bits = lax.bitcast_convert_type(x, jnp.int32)
    magnitude = jnp.maximum((bits & ~_SIGN) - _LARGEST_SUBNORMAL, 0)
    return jnp.where(bits < 0, -magnitude, magnitude)


def top_level(maximum: jax.Array) -> jax.Array:
    """The level of a maximum, with every NaN above all numbers."""
    return jnp.where(maximum == maximum, level_of(maximum), NAN)


def value_of(level: jax.Array) -> jax.Array:
    """The largest float32 at a level: ``x > value_of(n)`` is ``level_of(x) > n``."""
    bits = jnp.where(level < 0, (_LARGEST_SUBNORMAL - level) | _SIGN, _LARGEST_SUBNORMAL + level)
    return lax.bitcast_convert_type(bits, jnp.float32)


def midpoint(low: jax.Array, high: jax.Array) -> jax.Array:
    """The mean rounded down, without overflow."""
    return (low & high) + ((low ^ high) >> 1)
