"""The passes that the kernel makes over a row. Each ends in one all-reduce.

Only `summarize` must read every value. It caches each group's maximum, and each lane's best bounds
on a score, with which later passes skip the groups that cannot matter.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.mosaic import per_thread
from pallas_kernels.mosaic.per_thread import spread
from pallas_kernels.sampling import noise
from pallas_kernels.sampling.all_reduce import AllReduce, Operation, Reductions
from pallas_kernels.sampling.histogram import Histogram
from pallas_kernels.sampling.levels import level_of, top_level, value_of
from pallas_kernels.sampling.mass import FixedPoint, Limbs
from pallas_kernels.sampling.noise import LANES, SLOTS
from pallas_kernels.sampling.row import Bins, Finder, Point, Summary, Survey, Winner, round_small
from pallas_kernels.sampling.settings import Scale
from pallas_kernels.sampling.tiles import SharedTiles, Tiles

f32, i32 = np.float32, np.int32
_INF = f32(np.inf)
_NO_ID = i32(2**31 - 1)


class _Tally(NamedTuple):
    """What each lane has seen above each of some cuts."""

    masses: list[Limbs]
    counts: list[jax.Array]  # In float32, so that they leave the integer pipeline free.
    least: jax.Array  # The least value above the first cut.


class _Leaders(NamedTuple):
    """Of each lane's groups, the two highest bounds on a score, and the tile that has the first."""

    first: jax.Array
    second: jax.Array
    tile: jax.Array

    def including(self, bound: jax.Array, tile: Any) -> "_Leaders":
        second = jnp.maximum(self.second, jnp.minimum(self.first, bound))
        tile = lax.select(bound > self.first, spread(tile, jnp.int32), self.tile)
        return _Leaders(jnp.maximum(self.first, bound), second, tile)

    def raised(self, amount: jax.Array) -> "_Leaders":
        return _Leaders(self.first + amount, self.second + amount, self.tile)

    def may_reach(self, threshold: jax.Array, tile: Any) -> jax.Array:
        """Whether a group of the tile may, in this warp. A bound that is NaN may."""
        bound = lax.select(self.tile == tile, self.first, self.second)
        return per_thread.warp_any(~(bound < threshold))


class Passes:
    """Implements `row.Row`."""

    def __init__(
        self,
        tiles: Tiles,
        maxima_smem: Any,
        all_reduce: AllReduce,
        histogram: Histogram,
        key: noise.RowKey,
    ):
        self.vocab = tiles.vocab
        self._tiles, self._maxima_smem, self._all_reduce = tiles, maxima_smem, all_reduce
        self._histogram, self._key, self._fixed = histogram, key, FixedPoint(tiles.vocab)

    def summarize(self, scale: Scale) -> Summary:
        """The first pass. `scale` only serves to compare scores, so its top may be anything."""

        def visit(tile: Any, carry: tuple[Any, ...]) -> tuple[Any, ...]:
            top, low, score, best, leaders = carry
            least, holder = self._group_minimum(tile)
            gumbel = lax.optimization_barrier(-jnp.log2(least))  # Computed while the tile loads.
            self._tiles.await_tile(tile)
            maxima = _tree_max(self._tiles.read(tile))
            if self._maxima_smem is not None:
                self._maxima_ref(tile)[...] = maxima
            low = jnp.where(maxima > -_INF, jnp.minimum(low, maxima), low)
            x = self._tiles.gather(tile, holder)
            own = scale.log2_weight(x) + gumbel
            best = lax.select(own > score, x, best)
            leaders = leaders.including(scale.log2_weight(maxima) + gumbel, tile)
            return jnp.maximum(top, maxima), low, jnp.maximum(score, own), best, leaders

        none = spread(-_INF)
        start = none, spread(_INF), none, none, _Leaders(none, none, spread(i32(0)))
        top, low, score, best, leaders = self._tiles.fold(visit, start)
        extremes: Reductions = [("max", top_level(top)), ("min", level_of(low))]
        top, low, score, best = self._all_reduce(
            [*extremes, ("max", level_of(score)), ("tiebreak", level_of(best))]
        )
        shift = scale.log2_weight(value_of(top))
        margin = jnp.abs(shift) * f32(1e-6) + f32(1e-3)  # For rounding, which grows with the shift.
        # Reading from global memory leaves no registers for them.
        is_resident = isinstance(self._tiles, SharedTiles)
        self._leaders = leaders.raised(margin - shift) if is_resident else None
        return Summary(top, value_of(low), value_of(score) - shift, best)

    def first_above(self, level: jax.Array) -> jax.Array:
        cut = value_of(level)

        def visit(tile: Any, first: jax.Array) -> jax.Array:
            tokens = self._slot_zero(tile)
            for slot, x in enumerate(self._tiles.read(tile)):
                first = jnp.minimum(first, jnp.where(x > cut, tokens + slot * LANES, _NO_ID))
            return first

        return self._all_reduce([("min", self._fold_above(cut, visit, spread(_NO_ID)))])[0]

    def gumbel_max(self, scale: Scale, floor: jax.Array, threshold: jax.Array) -> Winner:
        score, token, level = self._all_reduce(self._own_winner(scale, floor, threshold))
        return Winner(value_of(score), token, level)

    def gumbel_max_and_weigh(
        self, scale: Scale, floor: jax.Array, threshold: jax.Array, level: jax.Array
    ) -> tuple[Winner, jax.Array, jax.Array]:
        own = [*self._own_winner(scale, floor, threshold), *self._own_masses(scale, level)]
        score, token, level, *limbs = self._all_reduce(own)
        above, total = self._masses(limbs)
        return Winner(value_of(score), token, level), above, total

    def _own_winner(self, scale: Scale, floor: jax.Array, threshold: jax.Array) -> Reductions:
        cut, lane = value_of(floor), per_thread.lane_ids(jnp.int32)

        def score_group(tile: Any, carry: tuple[Any, ...]) -> tuple[Any, ...]:
            """The whole warp scores one lane's group: each of its lanes takes one slot."""
            chosen, waiting, best = carry
            tokens = (lane & (SLOTS - 1)) * LANES + (self._tiles.first_token(tile) + chosen)
            x = self._tiles.gather(tile, tokens)
            score = scale.log2_weight(x) + noise.gumbel(self._key, tokens)
            wins = (x > cut) & (score > best[0])
            best = jax.tree.map(functools.partial(lax.select, wins), (score, tokens, x), best)
            waiting = jnp.where(lane != chosen, waiting, LANES)
            return per_thread.warp_min(waiting), waiting, best

        def visit(tile: Any, best: tuple[Any, ...]) -> tuple[Any, ...]:
            maxima = self._maxima(tile)
            bound = scale.log2_weight(maxima) - jnp.log2(self._group_minimum(tile)[0])
            waiting = jnp.where((maxima > cut) & (bound >= threshold), lane, LANES)
            start = per_thread.warp_min(waiting), waiting, best
            body = functools.partial(score_group, tile)
            return lax.while_loop(lambda carry: carry[0] < LANES, body, start)[2]

        def visit_if_needed(tile: Any, best: tuple[Any, ...]) -> tuple[Any, ...]:
            if self._leaders is None:
                return visit(tile, best)
            needed = self._leaders.may_reach(threshold, tile)
            return lax.cond(needed, lambda: visit(tile, best), lambda: best)

        start = spread(-_INF), spread(_NO_ID), spread(-_INF)
        score, token, x = self._tiles.fold(visit_if_needed, start)
        return [("max", level_of(score)), ("tiebreak", token), ("tiebreak", level_of(x))]

    def count_groups(self, cuts: Sequence[jax.Array]) -> list[jax.Array]:
        def visit(tile: Any, counts: list[jax.Array]) -> list[jax.Array]:
            maxima = self._maxima(tile)
            return [n + (maxima > cut).astype(i32) for n, cut in zip(counts, cuts, strict=True)]

        counts = self._tiles.fold(visit, [spread(i32(0))] * len(cuts))
        return self._all_reduce([("add", count) for count in counts])

    def weigh(self, scale: Scale, level: jax.Array) -> tuple[jax.Array, jax.Array]:
        above, total = self._masses(self._all_reduce(self._own_masses(scale, level)))
        return above, total

    def _own_masses(self, scale: Scale, level: jax.Array) -> Reductions:
        cut = value_of(level)

        def visit(tile: Any, carry: tuple[Limbs, Limbs]) -> tuple[Limbs, Limbs]:
            above = total = spread(f32(0))
            for x in self._tiles.read(tile):
                weight = scale.weight(x)
                above, total = lax.select(x > cut, above + weight, above), total + weight
            encode = self._fixed.encode
            return carry[0].plus(encode(above)), carry[1].plus(encode(total))

        return _sums(self._tiles.fold(visit, (_no_mass(), _no_mass())))

    def _masses(self, limbs: Sequence[jax.Array]) -> list[jax.Array]:
        return list(map(self._fixed.decode, map(Limbs, limbs[::2], limbs[1::2])))

    def sketch(self, scale: Scale, bins: Bins) -> tuple[jax.Array, Finder]:
        place, histogram = bins.placer(), self._histogram.open(jnp.int32(0))

        def visit(tile: Any, mass: Limbs) -> Limbs:
            total = spread(f32(0))
            for x in self._tiles.read(tile):
                weight = scale.weight(x)
                total = total + weight
                histogram.add(place(x), round_small(weight * bins.units))
            return mass.plus(self._fixed.encode(total))

        mass = self._tiles.fold(visit, _no_mass())
        histogram.close()
        return self._masses(self._all_reduce(_sums([mass])))[0], histogram.find

    def gumbel_max_and_survey(
        self, scale: Scale, threshold: jax.Array, bins: Bins, turn: jax.Array
    ) -> tuple[Winner, Survey]:
        low, high, histogram = value_of(bins.low), value_of(bins.high), self._histogram.open(turn)
        place = bins.placer()

        def count_one(tile: Any, carry: tuple[Any, ...]) -> tuple[Any, ...]:
            """Each lane takes one of its slots that are still `waiting`, a bit for each."""
            waiting, least, most = carry
            bit, inside = waiting & -waiting, waiting != 0
            exponent = lax.bitcast_convert_type(bit.astype(f32), i32) >> 23
            x = self._tiles.gather(
                tile, self._slot_zero(tile) + ((exponent + 1) & (SLOTS - 1)) * LANES
            )
            histogram.add(
                jnp.where(inside, place(x), -_INF),
                (scale.weight(x) * bins.units + f32(0.5)).astype(i32),
            )
            least = lax.select(inside, jnp.minimum(least, x), least)
            return waiting ^ bit, least, lax.select(inside, jnp.maximum(most, x), most)

        def visit(tile: Any, carry: tuple[Any, ...]) -> tuple[Any, ...]:
            masses, *extremes = carry
            sums, slots = [spread(f32(0))] * 2, [spread(f32(0))] * 2
            for slot, x in enumerate(self._tiles.read(tile)):
                weight = scale.weight(x)
                for j, cut in enumerate((low, high)):
                    sums[j] = lax.select(x > cut, sums[j] + weight, sums[j])
                    slots[j] = lax.select(x > cut, slots[j] + f32(2**slot), slots[j])
            # Else the sums would move past the loop, and all their conditions would be kept for it.
            sums = lax.optimization_barrier(sums)
            _, *extremes = lax.while_loop(
                lambda carry: per_thread.warp_any(carry[0] != 0),
                functools.partial(count_one, tile),
                (round_small(slots[0] - slots[1]), *extremes),
            )
            return list(map(Limbs.plus, masses, map(self._fixed.encode, sums))), *extremes

        start = [_no_mass()] * 2, spread(_INF), spread(-_INF)
        masses, least, most = self._fold_above(low, visit, start)
        extremes: Reductions = [("min", level_of(least)), ("max", level_of(most))]
        own = [*self._own_winner(scale, bins.low, threshold), *extremes, *_sums(masses)]
        histogram.close()
        score, token, level, least, most, *limbs = self._all_reduce(own)
        over_low, over_high = self._masses(limbs)
        survey = Survey(over_low, over_high, least, most, histogram.find)
        return Winner(value_of(score), token, level), survey

    def probe(self, scale: Scale, levels: Sequence[jax.Array]) -> tuple[list[Point], jax.Array]:
        cuts, n = [value_of(level) for level in levels], len(levels)
        lowest = functools.reduce(jnp.minimum, cuts)

        def visit(tile: Any, tally: _Tally) -> _Tally:
            xs = self._tiles.read(tile)
            survivors = spread(f32(0))
            for x in xs:
                survivors = lax.select(x > lowest, survivors + f32(1), survivors)
            # Under a high cut, a group seldom has more survivors than its maximum.
            return lax.cond(
                per_thread.warp_any(survivors > 1),
                lambda: self._add(tally, scale, xs, cuts),
                lambda: self._add(tally, scale, [self._maxima(tile)], cuts),
            )

        start = _Tally([_no_mass()] * n, [spread(f32(0))] * n, spread(_INF))
        tally = self._fold_above(lowest, visit, start)
        reductions: list[tuple[Operation, jax.Array]] = [("min", level_of(tally.least))]
        for mass, count in zip(tally.masses, tally.counts, strict=True):
            reductions += [("add", word) for word in (count.astype(i32), *mass.carried())]
        least, *words = self._all_reduce(reductions)
        masses = map(self._fixed.decode, map(Limbs, words[1::3], words[2::3]))
        return list(map(Point, levels, words[::3], masses)), least

    def _add(
        self, tally: _Tally, scale: Scale, xs: list[jax.Array], cuts: list[jax.Array]
    ) -> _Tally:
        sums, counts, least = [spread(f32(0))] * len(cuts), list(tally.counts), tally.least
        for x in xs:  # Each select compiles to one predicated instruction.
            weight = scale.weight(x)
            least = lax.select(x > cuts[0], jnp.minimum(least, x), least)
            for j, cut in enumerate(cuts):
                sums[j] = lax.select(x > cut, sums[j] + weight, sums[j])
                counts[j] = lax.select(x > cut, counts[j] + f32(1), counts[j])
        masses = list(map(Limbs.plus, tally.masses, map(self._fixed.encode, sums)))
        return _Tally(masses, counts, least)

    def _fold_above(self, cut: jax.Array, visit: Any, carry: Any) -> Any:
        """Like `Tiles.fold`, but a warp skips a tile in which it has nothing above `cut`."""

        def visit_if_needed(tile: Any, carry: Any) -> Any:
            needed = per_thread.warp_any(self._maxima(tile) > cut)
            return lax.cond(needed, lambda: visit(tile, carry), lambda: carry)

        return self._tiles.fold(visit_if_needed, carry)

    def _slot_zero(self, tile: Any) -> jax.Array:
        return per_thread.lane_ids(jnp.int32) + self._tiles.first_token(tile)

    def _group_minimum(self, tile: Any) -> tuple[jax.Array, jax.Array]:
        return noise.group_minimum(self._key, self._slot_zero(tile))

    def _maxima_ref(self, tile: Any) -> Any:
        return self._maxima_smem.at[pl.ds(self._tiles.place(tile) * LANES, LANES)]

    def _maxima(self, tile: Any) -> jax.Array:
        if self._maxima_smem is None:
            return _tree_max(self._tiles.read(tile))
        return per_thread.load_consecutive(self._maxima_ref(tile))


def _no_mass() -> Limbs:
    return Limbs(spread(i32(0)), spread(i32(0)))


def _sums(masses: Sequence[Limbs]) -> Reductions:
    return [("add", limb) for mass in masses for limb in mass.carried()]


def _tree_max(xs: list[jax.Array]) -> jax.Array:
    """The maximum, NaN if any is. In a tree, the comparisons can overlap."""
    while len(xs) > 1:
        xs = list(map(jnp.maximum, xs[::2], xs[1::2]))
    return xs[0]
