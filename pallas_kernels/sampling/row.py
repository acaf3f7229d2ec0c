"""What the kernel's searches can ask about a row, and the answers. `passes` implements it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.sampling.levels import value_of
from pallas_kernels.sampling.settings import Scale

f32, i32 = np.float32, np.int32
Tree = TypeVar("Tree")

UNKNOWN_COUNT, _UNKNOWN_MASS = i32(2**31 - 1), f32(np.inf)
# A score is a token's log2 weight plus its noise. To save time, Gumbel-max skips the scores under a
# threshold. Among tokens of mass z, the best score is under log2(z) - 3 only once in 256 times.
THRESHOLD_MARGIN = f32(3)
SCORE_ERROR = f32(1e-3)  # Allows for approximate logarithms in a group's bound.
BINS = 512
SMALL = f32(2**23)  # The limit of `round_small`.
OFFSET = f32(1.5) * SMALL  # Around this, float32 numbers are whole, and their bits count them.

# Call it once, with a number of units. It returns the highest bin at which the sum from the top
# reaches that number (or else bin 0), that sum, and the bin's own share of it.
Finder = Callable[[jax.Array], Sequence[jax.Array]]


class Summary(NamedTuple):
    top: jax.Array  # The level of the largest value.
    low: jax.Array  # The least group maximum above -inf.
    score: jax.Array  # Roughly the score of some token, and usually near the best.
    level: jax.Array  # That token's level.


class Winner(NamedTuple):
    score: jax.Array
    token: jax.Array
    level: jax.Array


class Point(NamedTuple):
    """How many values lie above a level, and their mass."""

    level: jax.Array
    count: Any = UNKNOWN_COUNT
    mass: Any = _UNKNOWN_MASS

    @property
    def measured(self) -> jax.Array:
        return self.mass < _UNKNOWN_MASS


class Bins(NamedTuple):
    """Equal parts of the values above the level `low` and up to `high`, for a histogram of mass."""

    low: jax.Array
    high: jax.Array
    units: jax.Array  # What a weight of 1 adds to its bin, which is an int32.

    @property
    def width(self) -> jax.Array:
        return (value_of(self.high) - value_of(self.low)) * f32(1 / (BINS - 1))

    def placer(self) -> Callable[[jax.Array], jax.Array]:
        """The function from a value up to `high` to its bin, as a float32 `OFFSET` too large."""
        end, density = value_of(self.high), f32(1) / self.width
        return lambda x: (x - end) * density + (OFFSET + f32(BINS - 1))

    def value(self, place: jax.Array) -> jax.Array:
        """A whole place is the middle of that bin."""
        return value_of(self.high) + (place - f32(BINS - 1)) * self.width


class Survey(NamedTuple):
    """The masses above both ends of some `Bins`, and what lies between."""

    over_low: jax.Array
    over_high: jax.Array
    least: jax.Array  # The levels of the least and the largest value in the bins.
    most: jax.Array
    find: Finder


class Row(Protocol):
    """The passes over a row."""

    vocab: int

    def summarize(self, scale: Scale) -> Summary: ...

    def first_above(self, level: jax.Array) -> jax.Array:
        """The first token above a level."""

    def gumbel_max(self, scale: Scale, floor: jax.Array, threshold: jax.Array) -> Winner:
        """The best token above the level `floor`. It may skip scores under `threshold`."""

    def count_groups(self, cuts: Sequence[jax.Array]) -> list[jax.Array]:
        """How many groups have a value above each of these values."""

    def weigh(self, scale: Scale, level: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The mass above a level, and that of the whole row."""

    def gumbel_max_and_weigh(
        self, scale: Scale, floor: jax.Array, threshold: jax.Array, level: jax.Array
    ) -> tuple[Winner, jax.Array, jax.Array]:
        """Both passes, with one all-reduce."""

    def probe(self, scale: Scale, levels: Sequence[jax.Array]) -> tuple[list[Point], jax.Array]:
        """Measures at three levels, and finds the level of the least value above the first."""

    def sketch(self, scale: Scale, bins: Bins) -> tuple[jax.Array, Finder]:
        """The row's mass, and its first histogram, which ends at the top. Units must be `SMALL`."""

    def gumbel_max_and_survey(
        self, scale: Scale, threshold: jax.Array, bins: Bins, turn: jax.Array
    ) -> tuple[Winner, Survey]:
        """The floor is that of the bins, which should hold few values. `turn` counts histograms."""


def round_small(x: jax.Array) -> jax.Array:
    """The nearest int32 to a number from 0 to `SMALL`, without the slow conversion instruction."""
    return lax.bitcast_convert_type(x + SMALL, i32) - SMALL.view(i32)


def select(condition: jax.Array, yes: Tree, no: Tree) -> Tree:
    return jax.tree.map(functools.partial(jnp.where, condition), yes, no)


def bin_sums(places: jax.Array, amounts: jax.Array) -> jax.Array:
    """A histogram in jnp, from what a `Bins.placer` gave. It leaves out places below the bins."""
    bins = jnp.where(
        places >= OFFSET, lax.bitcast_convert_type(places, i32) - OFFSET.view(i32), BINS
    )
    return jnp.zeros(BINS, i32).at[bins].add(amounts, mode="drop")


def find_bin(bins: jax.Array, wanted: jax.Array) -> Sequence[jax.Array]:
    """A `Finder` in jnp."""
    sums = jnp.cumsum(bins[::-1])[::-1]
    place = jnp.where(sums >= wanted, jnp.arange(BINS), 0).max()
    return place, sums[place], bins[place]
