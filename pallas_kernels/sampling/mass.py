"""Sums of weights that do not depend on how the work was split.

The 16 weights of a group are added in float32, in slot order. That sum is rounded to fixed point,
as two int32 limbs, and every later addition is an integer one. So the mass above a cut never grows
as the cut rises, and it has the same bits for every batch size and launch plan.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.sampling.noise import SLOTS

f32, i32 = np.float32, np.int32

# After `carried`, 2^14 low limbs can be added in an int32; a row never has more lanes than that.
_LOW_BITS = 17
MAX_VOCAB = 2**24
OFFSET = f32(1.5 * 2**23)  # Within 2^22 of this, float32 numbers are whole, and their bits count.


class Limbs(NamedTuple):
    high: jax.Array
    low: jax.Array

    def plus(self, other: "Limbs") -> "Limbs":
        return Limbs(self.high + other.high, self.low + other.low)

    def carried(self) -> "Limbs":
        return Limbs(self.high + (self.low >> _LOW_BITS), self.low & (2**_LOW_BITS - 1))


@dataclasses.dataclass(frozen=True)
class FixedPoint:
    """The format for sums of up to `vocab` weights, none above 1."""

    vocab: int

    @property
    def _high_unit(self) -> float:
        """Large enough that a row's sum fits an int32, and a group's is at most 2^22."""
        return 2.0 ** (max(self.vocab.bit_length(), 13) - 31)

    @property
    def error(self) -> float:
        """A bound on the relative error of a sum that includes a weight of 1."""
        groups = self.vocab / SLOTS + 128
        return groups * self._high_unit * 2.0 ** -(_LOW_BITS + 1) + 1e-5

    def encode(self, group_sums: jax.Array) -> Limbs:
        scaled = group_sums * f32(1 / self._high_unit)
        high = nearest(scaled)
        return Limbs(high, nearest((scaled - high.astype(f32)) * f32(2**_LOW_BITS)))

    def decode(self, total: Limbs) -> jax.Array:
        high, low = total.carried()
        return (high.astype(f32) + low.astype(f32) * f32(2.0**-_LOW_BITS)) * f32(self._high_unit)


def nearest(x: jax.Array) -> jax.Array:
    """The nearest int32. The conversion instruction would wait for the unit that computes exp2."""
    return lax.bitcast_convert_type(x + OFFSET, jnp.int32) - OFFSET.view(i32)
