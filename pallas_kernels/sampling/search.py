"""How the kernel finds a row's token in a few passes, mostly without finding the cut.

The kept set is everything above some cut. If the Gumbel-max winner among a larger set turns out to
be kept, it is also the winner among the kept set. So the search takes the winner among all tokens
that are not yet known to be rejected, and tests whether it is kept. If it is not, neither is any
token below it, and Gumbel-max is repeated among the rest, with the same noise. At top_p 0.95 the
first winner is kept 19 times in 20.

Two brackets hold what is known, and they are narrowed only as far as that test needs:

    k_low < the k-th largest value <= k_high     bounds the mass that top_p is a share of
    out < the least kept value <= sure           `out` is surely rejected, and `sure` surely kept

A log-probability also needs the kept set's mass. With top_p alone, `nucleus.py` finds it; with
top_k, the brackets are narrowed down to the cut.

Where to look next is a guess, which affects only the time. The test rests on exact counts and on
the sums of `mass.py`. All of this is scalar code, which every thread runs alike.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.sampling.census import Census
from pallas_kernels.sampling.levels import level_of, midpoint, value_of
from pallas_kernels.sampling.mass import FixedPoint
from pallas_kernels.sampling.nucleus import NucleusSearch
from pallas_kernels.sampling.row import (
    SCORE_ERROR,
    THRESHOLD_MARGIN,
    UNKNOWN_COUNT,
    HistogramRow,
    Point,
    Row,
    Summary,
    select,
)
from pallas_kernels.sampling.settings import (
    NO_TOKEN,
    Draw,
    Extra,
    Scale,
    Settings,
    has_token,
    min_p_cut,
)

f32, i32 = np.float32, np.int32

_THRESHOLD_DROP = f32(4)  # How far a threshold is lowered when no token reaches it.
_LOWEST_THRESHOLD = f32(-8)  # The largest value always clears this: noise is never below -5.3.

_WIDEST_SPAN = f32(56)  # In log2 units. A value further below the top is likely masked.
_COUNT_CUTS, _COUNT_ROUNDS = 10, 2  # For `_bound_top_k`.
_SMALL_TOP_P = f32(0.7)  # Below this, the winner among all tokens is rejected too often.
_TIGHT = f32(1.3)  # Gumbel-max is worth trying among up to this many times the kept mass.
_EARLY_PROBES = 3  # The most before the first Gumbel-max: a tie can keep a bracket wide for ever.
_GUESSED_PROBES = 6  # After these, each probe also halves its bracket.
_MAX_ITERATIONS = 256  # No row needs half as many, but a fault should not hang the GPU.


class _State(NamedTuple):
    k_low: Point
    k_high: Point
    out: Point
    sure: Point
    candidate: Point  # The last winner's level. If that is at or below `out`, there is no winner.
    token: jax.Array
    threshold: jax.Array  # For the next Gumbel-max, unless `out` is measured.
    bound_due: jax.Array  # 1 until `_bound_top_k` has run, if the row needs it.
    probes: jax.Array
    iterations: jax.Array
    cut_due: jax.Array  # 1 if the search must go on until it has found the cut.

    @property
    def has_candidate(self) -> jax.Array:
        return self.candidate.level > self.out.level

    @property
    def undecided(self) -> jax.Array:
        return self.has_candidate & (self.candidate.level < self.sure.level)

    @property
    def cut_is_open(self) -> jax.Array:
        return self.out.level + 1 < self.sure.level


def sample_row(row: Row, settings: Settings, scale_type: type[Scale], extra: Extra) -> Draw:
    """The row's token, and its cut or log-probability if `extra` asks a `HistogramRow` for one."""
    scale, census = scale_type(jnp.float32(1), settings.temperature), None
    if extra is None:
        summary = row.summarize(scale)
    else:
        summary, census = cast(HistogramRow, row).summarize_and_count(scale)
    top = summary.top

    def greedy() -> Draw:
        if census is not None:
            cast(HistogramRow, row).drop_histogram()
        valid = has_token(scale_type, top)
        return Draw(
            jnp.where(valid, row.first_above(top - 1), NO_TOKEN),
            top - 1 if extra == "cut" else None,
            jnp.where(valid, f32(0), f32(np.nan)) if extra == "logprob" else None,
        )

    return lax.cond(
        has_token(scale_type, top) & ~settings.is_greedy(top),
        lambda: _Search(row, settings, scale_type, summary, extra).run(census),
        greedy,
    )


class _Search:
    def __init__(
        self, row: Row, settings: Settings, scale: type[Scale], summary: Summary, extra: Extra
    ):
        self.row, self.settings, self.summary, self.extra = row, settings, summary, extra
        self.scale = scale(value_of(summary.top), settings.temperature)
        # Guesses interpolate between "positions", which are log2 weights at temperature 1.
        self.untempered = scale(value_of(summary.top), jnp.float32(1))
        self.uses_k, self.uses_p = settings.uses_top_k(row.vocab), settings.uses_top_p()
        self.top_k = jnp.where(self.uses_k, settings.top_k, UNKNOWN_COUNT)

    def run(self, census: Census | None) -> Draw:
        s, top_p_alone = self._start(), self.settings.uses_top_p_alone(self.row.vocab)
        if census is None:
            s = _when(top_p_alone & self._can_guess_winner(s), self._draw_and_weigh, s)
            return Draw(lax.while_loop(self._is_unfinished, self._iterate, s).token)

        row = cast(HistogramRow, self.row)
        find_nucleus = functools.partial(self._find_nucleus, row, census)
        s, mass = lax.cond(top_p_alone, find_nucleus, lambda s: (s, f32(0)), s)

        def finish() -> Draw:
            row.drop_histogram()
            end = lax.while_loop(self._is_unfinished, self._iterate, s)
            if self.extra == "cut":
                return self._result(end, mass)
            weigh = functools.partial(self.row.weigh, self.scale, end.out.level)
            return self._result(end, lax.cond(mass > 0, lambda: mass, lambda: weigh()[0]))

        return lax.cond((mass > 0) & ~self._is_unfinished(s), lambda: self._result(s, mass), finish)

    def _is_unfinished(self, s: _State) -> jax.Array:
        return (~s.has_candidate | self._needs_narrowing(s)) & (s.iterations < _MAX_ITERATIONS)

    def _result(self, s: _State, mass: jax.Array) -> Draw:
        if self.extra == "cut":
            return Draw(s.token, s.out.level)
        log2_weight = self.scale.log2_weight(value_of(s.candidate.level))
        return Draw(s.token, logprob=(log2_weight - jnp.log2(mass)) * f32(np.log(2)))

    def _find_nucleus(
        self, row: HistogramRow, census: Census, s: _State
    ) -> tuple[_State, jax.Array]:
        """Brackets top_p's cut, and draws. Also returns the kept mass, or 0 if it was not found."""
        nucleus = NucleusSearch(
            row, self.scale, self.summary, self.settings.top_p, s.out.level, census, s.threshold
        )
        found = nucleus.run(exact=self.extra == "cut")
        return s._replace(
            candidate=Point(nucleus.winner.level),
            token=nucleus.winner.token,
            k_low=Point(s.k_low.level, i32(0), nucleus.total),
            out=found.out,
            sure=found.sure,
            cut_due=(found.mass == 0).astype(i32),
        ), found.mass

    def _can_guess_winner(self, s: _State) -> jax.Array:
        """In a row that is not peaked, the first pass has most likely seen the winner."""
        level = self.summary.level
        is_open = (level > s.out.level) & (level < s.sure.level)
        return is_open & (s.threshold >= 0) & (self.settings.top_p >= _SMALL_TOP_P)

    def _draw_and_weigh(self, s: _State) -> _State:
        """Tests the likely winner in the same pass that finds the real one."""
        level, threshold = self.summary.level, s.threshold - SCORE_ERROR
        winner, mass, total = self.row.gumbel_max_and_weigh(
            self.scale, s.out.level, threshold, level
        )
        # Under the threshold, a better token may have been skipped, so there is no candidate.
        candidate = Point(jnp.where(winner.score >= s.threshold, winner.level, s.out.level))
        s = s._replace(candidate=candidate, token=winner.token)
        return self._apply_top_p(s, Point(level, i32(0), mass), total)

    def _iterate(self, s: _State) -> _State:
        """Makes each kind of pass at most once, so that the kernel holds one copy of each."""
        bound_now = (s.bound_due == 1) & (s.has_candidate | ~self._draw_first(s))
        s = _when(bound_now, self._bound_top_k, s)
        s = _when(~s.has_candidate & ~self._too_wide_to_draw(s), self._gumbel_max, s)
        s = _when(s.undecided & ~self.uses_k, self._weigh_candidate, s)
        wanted = jnp.where(s.has_candidate, self._needs_narrowing(s), self._too_wide_to_draw(s))
        probed = _when(wanted & (s.bound_due == 0), self._probe, s)
        return probed._replace(iterations=s.iterations + 1)

    def _draw_first(self, s: _State) -> jax.Array:
        """A low score suggests a peaked row. Its largest value often wins, and is always kept."""
        return (s.iterations == 0) & (self.summary.score < 0)

    def _needs_narrowing(self, s: _State) -> jax.Array:
        return s.undecided | (s.cut_is_open & (s.cut_due == 1))

    def _too_wide_to_draw(self, s: _State) -> jax.Array:
        top_p = self.settings.top_p
        kept = jnp.maximum(top_p * self._top_k_mass(s)[0], f32(1))
        worthwhile = (top_p < _SMALL_TOP_P) & (s.probes < _EARLY_PROBES) & s.cut_is_open
        return worthwhile & (s.out.mass > _TIGHT * kept) & ~self._draw_first(s)

    def _start(self) -> _State:
        top, bottom, min_p = self.summary.top, jnp.int32(self.scale.bottom), self.settings.min_p
        hint = jnp.where(self.summary.score < 64, self.summary.score - 10 * SCORE_ERROR, f32(0))
        out = lax.cond(min_p > 0, lambda: min_p_cut(self.scale, top, min_p), lambda: bottom)
        sure = jnp.where(self.uses_k | self.uses_p, top, out + 1)
        return _State(
            k_low=Point(bottom),
            k_high=Point(top, i32(0), f32(0)),
            out=Point(out),
            sure=Point(sure, i32(0), f32(0)),
            candidate=Point(bottom),
            token=jnp.int32(NO_TOKEN),
            threshold=jnp.maximum(hint, -THRESHOLD_MARGIN),
            bound_due=self.uses_k.astype(i32),
            probes=jnp.int32(0),
            iterations=jnp.int32(0),
            cut_due=jnp.int32(self.extra is not None),
        )

    def _bound_top_k(self, s: _State) -> _State:
        """Raises `k_low` to just under the k-th largest group maximum, which is cheap to find."""

        def refine(_: Any, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            level, start, span = carry
            spacing = span * f32(1 / (_COUNT_CUTS + 1))
            cuts = [self.untempered.value(start + spacing * f32(j + 1)) for j in range(_COUNT_CUTS)]
            highest, below = value_of(level), jnp.float32(0)
            for cut, groups in zip(cuts, self.row.count_groups(cuts), strict=True):
                enough = groups >= self.top_k
                highest = jnp.where(enough, cut, highest)
                below = jnp.where(enough, below + f32(1), below)
            # A subnormal cut may have counted values that share its level.
            return jnp.maximum(level, level_of(highest) - 1), start + spacing * below, spacing

        low = self._low_position()
        start = jnp.int32(self.scale.bottom), low, -low
        level = lax.fori_loop(0, _COUNT_ROUNDS, refine, start)[0]
        log2_mass = jnp.log2(self.top_k.astype(f32)) + self.scale.log2_weight(value_of(level))
        return s._replace(
            k_low=Point(level),
            out=Point(jnp.maximum(s.out.level, level)),
            threshold=jnp.maximum(log2_mass, f32(0)) - THRESHOLD_MARGIN,
            bound_due=jnp.int32(0),
        )

    def _gumbel_max(self, s: _State) -> _State:
        def run(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            threshold = carry[1]
            winner = self.row.gumbel_max(self.scale, s.out.level, threshold - SCORE_ERROR)
            done = (winner.score >= threshold) | (threshold <= _LOWEST_THRESHOLD)
            lower = jnp.maximum(winner.score, threshold - _THRESHOLD_DROP)
            lower = jnp.maximum(lower, _LOWEST_THRESHOLD)
            return done.astype(i32), lower, winner.token, winner.level

        threshold = jnp.where(s.out.measured, jnp.log2(s.out.mass) - THRESHOLD_MARGIN, s.threshold)
        start = i32(0), threshold, s.token, s.candidate.level
        _, _, token, level = lax.while_loop(lambda carry: carry[0] == 0, run, start)
        token = jnp.where(level > s.out.level, token, NO_TOKEN)
        return s._replace(candidate=Point(level), token=token)

    def _weigh_candidate(self, s: _State) -> _State:
        """Without top_k, one cheap pass decides whether the candidate is kept."""
        mass, total = self.row.weigh(self.scale, s.candidate.level)
        candidate = Point(s.candidate.level, i32(0), mass)
        return self._apply_top_p(s._replace(candidate=candidate), candidate, total)

    def _apply_top_p(self, s: _State, point: Point, total: jax.Array) -> _State:
        s = s._replace(k_low=Point(s.k_low.level, i32(0), total))
        return self._check_top(self._classify(s, point, point.level, total, total), total)

    def _probe(self, s: _State) -> _State:
        (first, under, over), following = self.row.probe(self.scale, self._choose_levels(s))
        # No value lies between `first` and `following`, so a bracket's low end can move up to it.
        reaches = [(first, following - 1), (under, under.level), (over, over.level)]
        for point, reach in reaches:
            s = self._narrow_top_k(s, point, reach)
        s = s._replace(candidate=select(over.level == s.candidate.level, over, s.candidate))

        least, most = self._top_k_mass(s)
        for point, reach in [*reaches, (s.candidate, s.candidate.level)]:
            s = self._classify(s, point, reach, least, most)
        return self._check_top(s, most)._replace(probes=s.probes + 1)

    def _check_top(self, s: _State, most: jax.Array) -> _State:
        """Rejects all but the largest values if their weight of 1 fills the nucleus."""
        fills = self.uses_p & (self.settings.top_p * most < f32(0.999))
        return s._replace(out=select(fills, Point(self.summary.top - 1, i32(1), f32(1)), s.out))

    def _narrow_top_k(self, s: _State, point: Point, reach: jax.Array) -> _State:
        # A row may have fewer than k values in all; then k_low is where they start.
        is_low = (point.count >= self.top_k) | (point.level <= s.k_low.level)
        low = point._replace(level=reach)
        return s._replace(
            k_low=select(is_low & (low.level >= s.k_low.level), low, s.k_low),
            k_high=select(~is_low & (point.level < s.k_high.level), point, s.k_high),
        )

    def _classify(
        self, s: _State, point: Point, reach: jax.Array, least: jax.Array, most: jax.Array
    ) -> _State:
        """Moves `out` or `sure` to a point, if the bounds on top_k's mass tell if it is kept."""
        top_p, in_top_k = self.settings.top_p, point.count < self.top_k
        rejected = point.measured & (~in_top_k | (self.uses_p & (point.mass >= top_p * most)))
        kept = in_top_k & (~self.uses_p | (point.mass < top_p * least))
        out = point._replace(level=reach)
        return s._replace(
            out=select(rejected & (out.level >= s.out.level), out, s.out),
            sure=select(kept & (point.level < s.sure.level), point, s.sure),
        )

    def _top_k_is_exact(self, s: _State) -> jax.Array:
        no_gap = (s.k_low.count <= self.top_k) | (s.k_low.level + 1 >= s.k_high.level)
        return s.k_low.measured & no_gap

    def _top_k_mass(self, s: _State) -> tuple[jax.Array, jax.Array]:
        """Bounds on the mass that top_k keeps."""
        low, high = s.k_low, s.k_high
        # top_k keeps the bracket's heaviest values, which weigh at least the bracket's average.
        share = (self.top_k - high.count).astype(f32) / (low.count - high.count).astype(f32)
        least = high.mass + jnp.where(low.measured, share * (low.mass - high.mass), f32(0))
        least = least * f32(1 - 3 * FixedPoint(self.row.vocab).error)
        return jnp.where(self._top_k_is_exact(s), low.mass, least), low.mass

    def _choose_levels(self, s: _State) -> list[jax.Array]:
        """Two levels around where a bracket's cut seems to be, and one more."""
        least, most = self._top_k_mass(s)
        for_top_k = ~self._top_k_is_exact(s) & self.uses_k
        for_top_k &= s.has_candidate | (most > _TIGHT * least)
        low, high = select(for_top_k, (s.k_low, s.k_high), (s.out, s.sure))
        sizes = select(
            for_top_k,
            (low.count.astype(f32), self.top_k.astype(f32), high.count.astype(f32)),
            (low.mass, self.settings.top_p * least, high.mass),
        )
        under, centre, over = self._interpolate(low, high, *sizes)

        # Only a probe at the least value in a bracket can show that all the rest are tied with it.
        first = jnp.where(s.has_candidate, low.level + 1, centre)
        first = jnp.where(s.k_low.measured, first, s.k_low.level)
        under = jnp.where(s.probes < _GUESSED_PROBES, under, midpoint(low.level, high.level))
        over = jnp.where(s.undecided & ~s.candidate.measured, s.candidate.level, over)
        return [jnp.minimum(level, self.summary.top - 1) for level in (first, under, over)]

    def _interpolate(
        self, low: Point, high: Point, at_low: jax.Array, wanted: jax.Array, at_high: jax.Array
    ) -> list[jax.Array]:
        """Levels under, at and over the wanted count or mass, taking its logarithm to be linear."""
        log_low = jnp.log2(at_low)
        fall = log_low - jnp.log2(jnp.maximum(at_high, f32(0.5)))
        fraction = jnp.where(low.measured, (log_low - jnp.log2(wanted)) / fall, f32(0.5))
        # The guess is less sure if the bracket has few values, or the logarithm falls a lot in it.
        between = jnp.maximum(low.count - high.count, 1).astype(f32)
        margin = jnp.minimum(f32(0.6) * lax.rsqrt(between) + f32(0.04) * fall, f32(0.14))

        end, floor = self.untempered.log2_weight(value_of(high.level)), self._low_position()
        start = self.untempered.log2_weight(value_of(low.level))
        start = jnp.maximum(start, jnp.minimum(floor, end + floor * f32(1 / 3)))
        guesses = [fraction - margin, fraction, fraction + margin]
        levels = [level_of(self.untempered.value(start + f * (end - start))) for f in guesses]
        return [jnp.maximum(jnp.minimum(level, high.level - 1), low.level) for level in levels]

    def _low_position(self) -> jax.Array:
        return jnp.maximum(self.untempered.log2_weight(self.summary.low), -_WIDEST_SPAN)


def _when(condition: jax.Array, change: Callable[[_State], _State], s: _State) -> _State:
    return lax.cond(condition, change, lambda s: s, s)
