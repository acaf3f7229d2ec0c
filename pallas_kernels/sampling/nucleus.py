"""How the kernel finds the mass that top_p keeps, which a log-probability needs.

The first pass's census shows roughly where the sum from the top reaches ``top_p * total``. A survey
then weighs the row at both ends of a range around that place, exactly, and fills a histogram of the
mass between them. One of its bins holds the cut.

The kept mass is at least ``top_p * total``, and at most the sum down to that bin. In a long
nucleus, these bounds are usually as good as equal. In a short one, the bin usually has a single
value. Otherwise another survey divides it.

The histogram may also show that the winner is kept, which saves `search.py` a pass.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.sampling.bins import BINS, FULL, REACH, Bins
from pallas_kernels.sampling.census import Census
from pallas_kernels.sampling.levels import level_of, value_of
from pallas_kernels.sampling.row import (
    SCORE_ERROR,
    THRESHOLD_MARGIN,
    HistogramRow,
    Point,
    Summary,
    Survey,
    select,
)
from pallas_kernels.sampling.settings import Scale

f32, i32 = np.float32, np.int32

_TOLERANCE = f32(1.5e-5)  # Bounds this close, relatively, end the search; it returns their mean.
_ROUNDING = f32(1e-6)  # The histogram aims this much past the limit, to allow for rounding.
_MAX_SURVEYS = 6  # After these, `search.py` finds the cut with its own probes.
_OVERFULL = f32(1.99) * FULL  # An int32 holds little more.
_LOST_UNITS = f32(1024)  # What a bin may lack, where its values were rounded down to nothing.
_NOT_TWO = f32(1.9)  # Less than this many times the least weight is the mass of a single value.


class Nucleus(NamedTuple):
    out: Point  # As in `search.py`.
    sure: Point
    mass: jax.Array  # Of the kept set, or 0 while it is not found.


class NucleusSearch:
    """Making this object makes the first survey, which also draws.

    Levels up to `floor` are rejected already, and the summary's token scores over `hint`.
    """

    def __init__(
        self,
        row: HistogramRow,
        scale: Scale,
        summary: Summary,
        top_p: jax.Array,
        floor: jax.Array,
        census: Census,
        hint: jax.Array,
    ):
        self.row, self.scale, self.top_p = row, scale, top_p
        self._start = Nucleus(Point(floor), Point(summary.top, i32(0), f32(0)), jnp.float32(0))
        suits, bins, total = census.guess(scale, summary.top, top_p)
        one = jnp.float32(1)  # The least that the total can be.
        whole = Bins(self._lowest(one), summary.top, FULL / (16 * one))
        bins, total = select(suits, (bins, total), (whole, one))
        self._bins = bins = _within(self._start, bins)

        likely = jnp.log2(jnp.maximum(top_p * total, f32(1))) - THRESHOLD_MARGIN
        threshold = jnp.where(summary.level > bins.low, jnp.maximum(hint, likely), likely)
        winner, self._survey, self.total = row.gumbel_max_and_survey(
            scale, threshold - SCORE_ERROR, bins
        )
        self.limit = jnp.maximum(top_p * self.total, f32(0.5))  # The largest value is always kept.
        # It counts only if no better token was skipped, for its score or for its level.
        is_out = (self._survey.over_low >= self.limit) | (bins.low == floor)
        counts = (winner.score >= threshold) & is_out
        self.winner = winner._replace(level=jnp.where(counts, winner.level, floor))

    def run(self, *, exact: bool) -> Nucleus:
        """With `exact`, it finds the cut."""

        def narrow(found: Nucleus, bins: Bins, survey: Survey) -> tuple[Nucleus, Bins]:
            found = self._classify(found, bins, survey)
            return lax.cond(
                found.out.level + 1 >= found.sure.level,
                lambda: (found._replace(mass=found.out.mass), bins),
                lambda: self._look_inside(found, bins, survey, exact),
            )

        def again(carry: tuple[Nucleus, Bins, jax.Array]) -> tuple[Nucleus, Bins, jax.Array]:
            found, bins, surveys = carry
            bins = _within(found, bins)
            return *narrow(found, bins, self.row.survey(self.scale, bins)), surveys + 1

        def unfinished(carry: tuple[Nucleus, Bins, jax.Array]) -> jax.Array:
            return (carry[0].mass == 0) & (carry[2] < _MAX_SURVEYS)

        start = *narrow(self._start, self._bins, self._survey), jnp.int32(1)
        return lax.while_loop(unfinished, again, start)[0]

    def _classify(self, found: Nucleus, bins: Bins, survey: Survey) -> Nucleus:
        """Moves the bracket to the ends of the bins, or on to the nearest values inside them."""
        low = Point(jnp.minimum(survey.least - 1, bins.high), i32(0), survey.over_low)
        high = Point(jnp.maximum(survey.most, bins.low), i32(0), survey.over_high)
        # If the bins hold one value, all levels from the least to the most are as good as its own.
        lightest = self.scale.weight(value_of(survey.least))
        is_alone = (low.mass - high.mass < _NOT_TWO * lightest) & (lightest > f32(1e-4) * low.mass)
        low_is_out, high_is_out = low.mass >= self.limit, high.mass >= self.limit
        high = high._replace(level=jnp.where(is_alone, low.level + 1, high.level))
        out = select(low_is_out | (bins.low == found.out.level), low, found.out)
        sure = select(high_is_out, found.sure, high)
        return found._replace(
            out=select(high_is_out, high._replace(level=bins.high), out),
            sure=select(low_is_out, sure, low._replace(level=bins.low)),
        )

    def _look_inside(
        self, found: Nucleus, bins: Bins, survey: Survey, exact: bool
    ) -> tuple[Nucleus, Bins]:
        """Finds the kept mass, or else the next bins."""
        limit, between = self.limit, survey.over_low - survey.over_high
        missed = (survey.over_low < limit) | (survey.over_high >= limit)
        holds_cut = ~missed & (between * bins.units < _OVERFULL)
        lightest = self.scale.weight(value_of(survey.least))
        # The histogram is good enough if the bins' values, each half a unit off, are few.
        few = 2 * _ROUNDING * limit * bins.units * lightest
        is_precise = holds_cut & (between < few) & (not exact)
        wanted = (limit * (1 + _ROUNDING) - survey.over_high) * bins.units + 1
        slack = jnp.where(is_precise, (_TOLERANCE - 2 * _ROUNDING) * limit * bins.units, f32(0))
        place, reached, over, _ = survey.find(wanted, slack)

        def go_on() -> tuple[Nucleus, Bins]:
            left = jnp.maximum(jnp.minimum(found.out.mass, self.total) - found.sure.mass, _ROUNDING)
            whole = Bins(self._lowest(self.total), found.sure.level, FULL / left)
            # Among many values, a miss is by little. The bracket cuts off the wrong side.
            low, high = (level_of(bins.value(f32(n * BINS))) for n in (-3, 4))
            wider = Bins(low, high, FULL / jnp.minimum(8 * between, left))
            whole = select(missed & (between > 64 * lightest), wider, whole)
            return found, select(holds_cut, _divide(bins, place, reached - over), whole)

        if exact:
            return go_on()
        most, above = (survey.over_high + units / bins.units for units in (reached, over))
        # A bin with a single value, or with ties of one, is kept as a whole.
        one = self.scale.weight(bins.value(place - REACH)) * bins.units
        is_single = (reached - over < _NOT_TWO * one) | (f32(1.1) * bins.width < survey.grain)
        is_single &= above < limit * (1 - 4 * _ROUNDING)
        is_close = most - limit < _TOLERANCE * limit

        def stop() -> tuple[Nucleus, Bins]:
            mass = jnp.maximum(jnp.where(is_close, f32(0.5) * (most + limit), most), f32(1))
            # With that much room for rounding, the histogram may also tell that the winner is kept.
            level = self.winner.level
            is_kept = ~is_close & (bins.place(value_of(level)) > place - f32(0.49))
            sure = jnp.where(is_kept, jnp.minimum(level, found.sure.level), found.sure.level)
            return Nucleus(found.out, found.sure._replace(level=sure), mass), bins

        return lax.cond(is_precise & (most >= limit) & (is_close | is_single), stop, go_on)

    def _lowest(self, total: jax.Array) -> jax.Array:
        """All values up to this level weigh less than top_p rejects, of at least this total."""
        weight = (1 - self.top_p) * f32(0.5 / self.row.vocab) * total
        return level_of(self.scale.value(jnp.log2(weight))) - 1


def _divide(bins: Bins, place: jax.Array, own: jax.Array) -> Bins:
    """Finer bins for one bin, which holds `own` units."""
    low, high = (level_of(bins.value(place + side * REACH)) for side in (-1, 1))
    return Bins(low - 1, high, FULL * bins.units / (own + _LOST_UNITS))


def _within(found: Nucleus, bins: Bins) -> Bins:
    """Keeps the bins inside the bracket, and at least one level wide."""
    low = jnp.minimum(jnp.maximum(bins.low, found.out.level), found.sure.level - 1)
    return Bins(low, jnp.maximum(jnp.minimum(bins.high, found.sure.level), low + 1), bins.units)
