"""How the kernel finds the mass that top_p keeps, which a log-probability needs.

A first pass sketches a histogram of the row's mass. The bin in which the sum from the top reaches
``top_p * total`` most likely holds the cut. Each later pass weighs the row at both ends of such a
bin, exactly, and fills a finer histogram between them. The search ends when a single value is left.

In a long nucleus it ends sooner. The kept mass is at least ``top_p * total``, and at most the sum
down to that bin. After two passes, these bounds are usually as good as equal.

Only the exact sums move the bracket of `search.py`, so the histogram never decides a token.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.sampling.levels import level_of, value_of
from pallas_kernels.sampling.row import (
    SCORE_ERROR,
    SMALL,
    THRESHOLD_MARGIN,
    Bins,
    Finder,
    Point,
    Row,
    Summary,
    Survey,
    Winner,
    select,
)
from pallas_kernels.sampling.settings import Scale

f32, i32 = np.float32, np.int32

_TOLERANCE = f32(1.5e-5)  # Bounds this close, relatively, end the search; it returns their mean.
_ROUNDING = f32(1e-6)  # The histogram aims this much past the limit, to allow for rounding.
_MAX_PASSES = 6  # After these, `search.py` finds the cut with its own probes.
_FULL = f32(2**30)  # The units that a histogram's mass should come to.
_OVERFULL = f32(1.99) * _FULL  # An int32 holds little more.
_LOST_UNITS = f32(1024)  # What a bin may lack, where its values were rounded down to nothing.
_REACH = f32(0.51)  # Finer bins reach a little past their bin, since its ends are rounded.
# Before the first pass, the total is guessed from a score. That is seldom 32 times too much, or 12
# times too little, but it may miss the few large values of a peaked row.
_OVER, _UNDER, _PEAKED_TOTAL = f32(32), f32(12), 2 * _FULL / SMALL


class Nucleus(NamedTuple):
    out: Point  # As in `search.py`.
    sure: Point
    winner: Winner  # Among all tokens above `out`; or else its level is not above `out`.
    mass: jax.Array  # Of the kept set, or 0 while it is not found.


class NucleusSearch:
    """Making this object makes the first pass. Levels up to `floor` are rejected already."""

    def __init__(
        self, row: Row, scale: Scale, summary: Summary, top_p: jax.Array, floor: jax.Array
    ):
        self.row, self.scale, self.summary, self.top_p, self.floor = (
            row,
            scale,
            summary,
            top_p,
            floor,
        )
        guess = lax.exp2(jnp.where(summary.score > 0, summary.score, f32(0)))
        guess = jnp.minimum(guess, f32(row.vocab))
        most = jnp.maximum(jnp.minimum(guess * _UNDER, f32(1.1 * row.vocab)), _PEAKED_TOTAL)
        low = jnp.maximum(self._lowest(jnp.maximum(guess * (1 / _OVER), f32(1))), floor)
        bins = Bins(jnp.minimum(low, summary.top - 1), summary.top, 2 * _FULL / most)
        self.total, finder = row.sketch(scale, bins)
        self.limit = jnp.maximum(top_p * self.total, f32(0.5))  # The largest value is always kept.
        place, _, own = _find(bins, finder, self.limit)
        self._first_bins = _divide(bins, place, own)

    def run(self, hint: jax.Array, *, exact: bool) -> Nucleus:
        """It also draws; the summary's token scores over `hint`. With `exact`, it finds the cut."""

        def narrow(carry: tuple[Nucleus, Bins, jax.Array]) -> tuple[Nucleus, Bins, jax.Array]:
            found, bins, turn = carry
            bins = _within(found, bins)
            found, survey = self._survey(found, bins, hint, turn)
            mass, bins = lax.cond(
                found.out.level + 1 >= found.sure.level,
                lambda: (found.out.mass, bins),
                lambda: self._look_inside(found, bins, survey, exact),
            )
            return found._replace(mass=mass), bins, turn + 1

        def unfinished(carry: tuple[Nucleus, Bins, jax.Array]) -> jax.Array:
            return (carry[0].mass == 0) & (carry[2] < _MAX_PASSES)

        zero, sure = jnp.float32(0), Point(self.summary.top, i32(0), f32(0))
        start = Nucleus(Point(self.floor), sure, Winner(zero, jnp.int32(0), self.floor), zero)
        return lax.while_loop(unfinished, narrow, (start, self._first_bins, jnp.int32(1)))[0]

    def _survey(
        self, found: Nucleus, bins: Bins, hint: jax.Array, turn: jax.Array
    ) -> tuple[Nucleus, Survey]:
        likely = jnp.log2(self.limit) - THRESHOLD_MARGIN
        threshold = jnp.where(self.summary.level > bins.low, jnp.maximum(hint, likely), likely)
        winner, survey = self.row.gumbel_max_and_survey(
            self.scale, threshold - SCORE_ERROR, bins, turn
        )
        found = _classify(found, bins, survey, self.limit)
        # It counts only if no better token was skipped, for its score or for its level.
        counts = (winner.score >= threshold) & (bins.low <= found.out.level)
        winner = winner._replace(level=jnp.where(counts, winner.level, self.floor))
        return found._replace(winner=winner), survey

    def _look_inside(
        self, found: Nucleus, bins: Bins, survey: Survey, exact: bool
    ) -> tuple[jax.Array, Bins]:
        """The kept mass, or else 0 and the next bins."""
        limit, between = self.limit, survey.over_low - survey.over_high
        place, reached, own = _find(bins, survey.find, limit * (1 + _ROUNDING) - survey.over_high)
        holds_cut = (survey.over_low >= limit) & (survey.over_high < limit)
        holds_cut &= between * bins.units < _OVERFULL

        def go_on() -> tuple[jax.Array, Bins]:
            left = jnp.maximum(jnp.minimum(found.out.mass, self.total) - found.sure.mass, _ROUNDING)
            whole = Bins(self._lowest(self.total), found.sure.level, _FULL / left)
            return jnp.float32(0), select(holds_cut, _divide(bins, place, own), whole)

        if exact:
            return go_on()
        # The histogram is good enough if the bins' values, each half a unit off, are few.
        slack = 2 * _ROUNDING * limit * bins.units * self.scale.weight(value_of(survey.least))
        most = survey.over_high + reached / bins.units
        most = jnp.where(holds_cut & (between < slack) & (most >= limit), most, found.out.mass)
        mean = jnp.maximum(f32(0.5) * (most + limit), f32(1))
        return lax.cond(most - limit < _TOLERANCE * limit, lambda: (mean, bins), go_on)

    def _lowest(self, total: jax.Array) -> jax.Array:
        """All values up to this level weigh less than top_p rejects, of at least this total."""
        weight = (1 - self.top_p) * f32(0.5 / self.row.vocab) * total
        return level_of(self.scale.value(jnp.log2(weight))) - 1


def _find(bins: Bins, finder: Finder, mass: jax.Array) -> list[jax.Array]:
    wanted = jnp.minimum(jnp.maximum(mass * bins.units, f32(0)), _OVERFULL)
    return [word.astype(f32) for word in finder(wanted.astype(i32) + 1)]


def _divide(bins: Bins, place: jax.Array, own: jax.Array) -> Bins:
    """Finer bins for one bin, which holds `own` units."""
    low, high = (level_of(bins.value(place + side * _REACH)) for side in (-1, 1))
    return Bins(low - 1, high, _FULL * bins.units / (own + _LOST_UNITS))


def _within(found: Nucleus, bins: Bins) -> Bins:
    """Keeps the bins inside the bracket, and at least one level wide."""
    low = jnp.minimum(jnp.maximum(bins.low, found.out.level), found.sure.level - 1)
    return Bins(low, jnp.maximum(jnp.minimum(bins.high, found.sure.level), low + 1), bins.units)


def _classify(found: Nucleus, bins: Bins, survey: Survey, limit: jax.Array) -> Nucleus:
    """Moves the bracket to the ends of the bins, or on to the nearest values inside them."""
    low = Point(jnp.minimum(survey.least - 1, bins.high), i32(0), survey.over_low)
    high = Point(jnp.maximum(survey.most, bins.low), i32(0), survey.over_high)
    low_is_out, high_is_out = low.mass >= limit, high.mass >= limit
    out = select(low_is_out | (bins.low == found.out.level), low, found.out)
    sure = select(high_is_out, found.sure, high)
    return found._replace(
        out=select(high_is_out, high._replace(level=bins.high), out),
        sure=select(low_is_out, sure, low._replace(level=bins.low)),
    )
