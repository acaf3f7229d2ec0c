"""The bins of a survey, which weighs the few values near a cut, and searches of bins in jnp."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.sampling.levels import value_of
from pallas_kernels.sampling.mass import OFFSET

f32, i32 = np.float32, np.int32

BINS = 512
FULL = f32(2**30)  # The units that a survey's bins should come to.
REACH = f32(0.51)  # Finer bins reach a little past their bin, since its ends are rounded.


class Bins(NamedTuple):
    """Equal parts of the values above the level `low` and up to `high`.

    A whole place is the middle of that bin.
    """

    low: jax.Array
    high: jax.Array
    units: jax.Array  # What a weight of 1 adds to its bin, which is an int32.

    @property
    def width(self) -> jax.Array:
        return (value_of(self.high) - value_of(self.low)) * f32(1 / (BINS - 1))

    def place(self, x: jax.Array, offset: np.floating | int = 0) -> jax.Array:
        """An offset of `OFFSET` rounds the place to a bin."""
        return (x - value_of(self.high)) * (f32(1) / self.width) + f32(offset + BINS - 1)

    def value(self, place: jax.Array | np.floating) -> jax.Array:
        return value_of(self.high) + (place - f32(BINS - 1)) * self.width


class Choice(NamedTuple):
    """The highest bin at which the sum from the top reaches some amount, or else bin 0."""

    place: jax.Array
    reached: jax.Array  # That sum.
    above: jax.Array  # The sum without this bin.
    total: jax.Array  # The sum of all bins.


def grain_of(x: jax.Array) -> jax.Array:
    """At most the largest power of two that divides a float32."""
    bits = lax.bitcast_convert_type(jnp.abs(x), i32)
    return jnp.abs(x) - lax.bitcast_convert_type(bits & (bits - 1), f32)


def bin_sums(places: jax.Array, amounts: jax.Array) -> jax.Array:
    """A histogram, from places with `OFFSET`. It leaves out places below the bins."""
    bins = jnp.where(
        places >= OFFSET, lax.bitcast_convert_type(places, i32) - OFFSET.view(i32), BINS
    )
    return jnp.zeros(BINS, i32).at[bins].add(amounts, mode="drop")


def find_bin(bins: jax.Array, wanted: jax.Array) -> Choice:
    sums = jnp.cumsum(jnp.append(bins, 0)[::-1])[::-1].astype(f32)
    place = jnp.where(sums[:BINS] >= wanted, jnp.arange(BINS), 0).max()
    return Choice(place.astype(f32), sums[place], sums[place + 1], sums[0])
