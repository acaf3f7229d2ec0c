"""A census counts a row's values in bins while the row loads, and so shows where top_p cuts.

It only guides the search: a poor guess costs another pass.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.sampling.bins import BINS, FULL, REACH, Bins, Choice, find_bin
from pallas_kernels.sampling.levels import level_of, value_of
from pallas_kernels.sampling.settings import Scale

f32, i32 = np.float32, np.int32

SAMPLES = 32
# A grid reaches this many times the samples' range below and above the largest of them.
_BELOW, _ABOVE = f32(2), f32(3)
_WIDEST_RANGE = f32(12)  # In logits, up to temperature 1. Masked samples make the range wider.
_SPARE_BITS = 2**13 - 1  # These bits of a float32 are 0 if it was once rounded to 16 bits.


class Grid(NamedTuple):
    """The bins of a census. A whole place is the middle of that bin.

    Values beyond the ends count as the ends. The first bin has no weight: masked values are in it.
    """

    first: jax.Array
    span: jax.Array
    step: jax.Array  # From one bin's log2 weight to the next.

    @classmethod
    def around(cls, least: jax.Array, most: jax.Array, temperature: jax.Array) -> Self:
        """From the extremes of a few logits, since the row's largest is not yet known."""
        size = jnp.minimum(most - least, _WIDEST_RANGE * jnp.maximum(temperature, f32(1)))
        span, slope = (_BELOW + _ABOVE) * size, f32(np.log2(np.e) / (BINS - 1)) / temperature
        return cls(most - _BELOW * size, span, span * slope)

    def fraction(self, x: jax.Array) -> jax.Array:
        inverse = f32(1) / self.span
        return x * inverse - self.first * inverse

    def value(self, place: jax.Array | int) -> jax.Array:
        return self.first + place * (self.span * f32(1 / (BINS - 1)))


class Census(NamedTuple):
    grid: Grid
    find_share: Callable[[jax.Array, jax.Array, jax.Array], Choice]  # Call it once.

    def guess(
        self, scale: Scale, top: jax.Array, top_p: jax.Array
    ) -> tuple[jax.Array, Bins, jax.Array]:
        """Whether the grid suits the row, bins that then most likely hold the cut, and the mass."""
        grid, rejected = self.grid, 1 - top_p
        last = scale.log2_weight(grid.value(BINS - 1))
        place, reached, above, total = self.find_share(top_p, last, grid.step)
        own, tail = reached - above, rejected * total
        # Roots and inverses go through logarithms, which take one instruction.
        log_weight, log_own = last + (place - (BINS - 1)) * grid.step, jnp.log2(own)
        inverse = lax.exp2(-log_own)
        scatter = lax.exp2(f32(0.5) * (log_weight - log_own))  # 1 / sqrt(the bin's count)

        # Each value is taken to be at the middle of its bin, so the total and the tail are off.
        error = rejected * lax.exp2(f32(0.3) * jnp.log2(total))
        error += 2 * lax.exp2(f32(0.5) * (log_weight + jnp.log2(tail)))
        # Values that were rounded to 16 bits come in ties, whose errors do not cancel.
        is_coarse = lax.bitcast_convert_type(value_of(top), i32) & _SPARE_BITS == 0
        error = jnp.where(is_coarse & (scatter < f32(0.3)), error + f32(0.5) * tail, error)

        # From here on, lengths are in bins. `centre` is the cut if the values are evenly spaced.
        centre = (reached - top_p * total) * inverse - f32(0.5)
        shift = error * grid.step * f32(np.log(2) / 2) * inverse
        reach = shift + jnp.where(is_coarse, f32(1), 2 * scatter + f32(0.01))

        def end(centre: jax.Array) -> jax.Array:
            """Beyond the bin, the next value may be far away if there are few."""
            inside = jnp.minimum(centre + reach, REACH)
            return jnp.where(centre + shift < f32(0.5), inside, centre + reach * (1 + 8 * scatter))

        down, up = end(-centre), end(centre)
        low, high = (level_of(grid.value(place + offset)) for offset in (-down, up))
        most = jnp.minimum(own * (2 + down + up) * 4, 2 * total)
        suits = (last >= 0) & (place > 0) & (total > f32(0.5)) & (down + up < BINS)
        return suits, Bins(low - 1, high, FULL / most), total


def sample_tokens(lanes: jax.Array, vocab: int) -> jax.Array:
    """The tokens for `Grid.around`. They are mid-row, since a vocabulary's first are unusual."""
    return jnp.minimum((lanes & (SAMPLES - 1)) + vocab // (2 * SAMPLES) * SAMPLES, vocab - 1)


def find_share(counts: jax.Array, share: jax.Array, last: jax.Array, step: jax.Array) -> Choice:
    """Where counts reach a share of their mass, in jnp. `last` is the last bin's log2 weight."""
    weights = lax.exp2(jnp.minimum(last + step * jnp.arange(1 - BINS, 1, dtype=f32), 64))
    masses = counts.at[0].set(0).astype(f32) * weights
    return find_bin(masses, jnp.maximum(share * masses.sum(), 0.5))
