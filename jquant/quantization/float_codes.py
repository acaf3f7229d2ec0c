"""The nearest code of FP8, NVFP4, MXFP4 and NF4, for a given scale.

All of it is float32 arithmetic: not every device casts to E4M3 or E2M1, and XLA may skip a cast
that is widened again at once.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels import NF4_LEVELS


class SmallFloat(NamedTuple):
    """A float with a sign and subnormals. Its least normal number is ``2**least_exponent``."""

    bits: int
    mantissa_bits: int
    least_exponent: int
    largest: float

    def codes(self, x: jax.Array, scale: jax.Array | float = 1.0) -> jax.Array:
        """The int32 bit pattern nearest to ``x / scale``. Ties go to even, and it saturates."""
        magnitude = jnp.minimum(jnp.abs(x) / scale, self.largest)
        exponent = self._exponent(magnitude)
        below = jnp.floor(magnitude * power_of_two(self.mantissa_bits - exponent))
        # A device's quotient may be off in its last place, so a product decides the direction.
        middle = (below + 0.5) * power_of_two(exponent - self.mantissa_bits) * scale
        code = ((exponent - self.least_exponent) << self.mantissa_bits) + below.astype(jnp.int32)
        goes_up = jnp.where(code & 1 == 1, jnp.abs(x) >= middle, jnp.abs(x) > middle)
        code += goes_up & (magnitude < self.largest)
        return code | (jnp.signbit(x).astype(jnp.int32) << (self.bits - 1))

    def nearest(self, magnitude: jax.Array) -> jax.Array:
        """The nearest value to a number from 0 up. It takes fewer operations than `codes`."""
        exponent = self._exponent(magnitude := jnp.minimum(magnitude, self.largest))
        whole = jnp.rint(magnitude * power_of_two(self.mantissa_bits - exponent))
        return whole * power_of_two(exponent - self.mantissa_bits)

    def _exponent(self, magnitude: jax.Array) -> jax.Array:
        return jnp.maximum(exponent_of(magnitude), self.least_exponent)


E4M3 = SmallFloat(8, 3, -6, 448.0)
E2M1 = SmallFloat(4, 1, 0, 6.0)


def nearest_float_codes(x: jax.Array, scale: jax.Array, encoding: str) -> jax.Array:
    """The int32 code whose value, times `scale`, is nearest to each of `x`. Both are float32."""
    if encoding != "nf4":
        return (E4M3 if encoding == "fp8" else E2M1).codes(x, scale)
    codes = jnp.zeros(x.shape, jnp.int32)
    for middle in (NF4_LEVELS[:-1] + NF4_LEVELS[1:]) / 2:
        # Ties go towards zero, so that a group whose scale is 0 gets the code of 0.
        codes += x >= middle * scale if middle < 0 else x > middle * scale
    return codes


def exponent_of(magnitude: jax.Array) -> jax.Array:
    """``floor(log2(magnitude))`` of a float32, and -127 for 0."""
    return (lax.bitcast_convert_type(magnitude, jnp.int32) >> 23) - 127


def power_of_two(exponent: jax.Array) -> jax.Array:
    """``2**exponent`` in float32, exactly, for exponents from -126 to 127."""
    return lax.bitcast_convert_type((exponent + 127) << 23, jnp.float32)
