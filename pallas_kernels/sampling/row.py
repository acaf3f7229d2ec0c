"""What the kernel's searches can ask about a row, and the answers. The passes implement it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.sampling.bins import Bins, Choice
from pallas_kernels.sampling.census import Census
from pallas_kernels.sampling.settings import Scale

f32, i32 = np.float32, np.int32
Tree = TypeVar("Tree")

UNKNOWN_COUNT, _UNKNOWN_MASS = i32(2**31 - 1), f32(np.inf)
# A score is a token's log2 weight plus its noise. To save time, Gumbel-max skips the scores under a
# threshold. Among tokens of mass z, the best score is under log2(z) - 3 only once in 256 times.
THRESHOLD_MARGIN = f32(3)
SCORE_ERROR = f32(1e-3)  # Allows for approximate logarithms in a group's bound.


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


class Survey(NamedTuple):
    """The masses above both ends of some `Bins`, and what lies between."""

    over_low: jax.Array
    over_high: jax.Array
    least: jax.Array  # No value in the bins has a level outside these two.
    most: jax.Array
    grain: jax.Array  # Any two values in the bins are equal, or at least this far apart.
    find: Callable[[jax.Array, jax.Array], Choice]  # Call it once. See `Histogram.find`.


class Row(Protocol):
    """The passes over a row."""

    vocab: int

    def summarize(self, scale: Scale) -> Summary:
        """The first pass. `scale` only serves to compare scores, so its top may be anything."""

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


class HistogramRow(Row, Protocol):
    """With these further passes, a search can find the mass that top_p keeps."""

    def summarize_and_count(self, scale: Scale) -> tuple[Summary, Census]:
        """The first pass, which also takes a census if the row uses top_p without top_k.

        Only the two kinds of survey may follow it, until `drop_histogram`.
        """

    def drop_histogram(self) -> None: ...

    def gumbel_max_and_survey(
        self, scale: Scale, threshold: jax.Array, bins: Bins
    ) -> tuple[Winner, Survey, jax.Array]:
        """Both passes, and the whole row's mass. The floor is that of the bins."""

    def survey(self, scale: Scale, bins: Bins) -> Survey:
        """The bins should hold few values. Here `least` and `most` are levels of such values."""


def select(condition: jax.Array, yes: Tree, no: Tree) -> Tree:
    return jax.tree.map(functools.partial(jnp.where, condition), yes, no)
