"""The passes that the kernel makes over a row. Each ends in one all-reduce.

Only `summarize` must read every value. It caches each group's maximum, and each lane's best bounds
on a score, with which later passes skip the groups that cannot matter.
"""

import functools
from collections.abc import Callable, Sequence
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
from pallas_kernels.sampling.levels import level_of, top_level, value_of
from pallas_kernels.sampling.mass import FixedPoint, Limbs
from pallas_kernels.sampling.noise import LANES, SLOTS
from pallas_kernels.sampling.row import Point, Summary, Winner, select
from pallas_kernels.sampling.settings import Scale
from pallas_kernels.sampling.tiles import SharedTiles, Tiles

f32, i32 = np.float32, np.int32
_INF = f32(np.inf)
_NO_ID = i32(2**31 - 1)
_LANE_BITS = LANES.bit_length() - 1


class _Tally(NamedTuple):
    """What each lane has seen above each of some cuts."""

    masses: list[Limbs]
    counts: list[jax.Array]  # In float32, so that they leave the integer pipeline free.
    least: jax.Array  # The least value above the first cut.


class _Leaders(NamedTuple):
    """Of each lane's groups, the two highest bounds on a score, and the group with the first."""

    first: jax.Array
    second: jax.Array
    tile: jax.Array  # As a bit.
    maximum: jax.Array

    def including(self, bound: jax.Array, tile: Any, maximum: jax.Array) -> "_Leaders":
        second = jnp.maximum(self.second, jnp.minimum(self.first, bound))
        group = select(bound > self.first, (_bit(tile), maximum), (self.tile, self.maximum))
        return _Leaders(jnp.maximum(self.first, bound), second, *group)

    def raised(self, amount: jax.Array) -> "_Leaders":
        return self._replace(first=self.first + amount, second=self.second + amount)


class Passes:
    """Implements `row.Row`."""

    def __init__(self, tiles: Tiles, maxima_smem: Any, all_reduce: AllReduce, key: noise.RowKey):
        self.vocab, self._is_resident = tiles.vocab, isinstance(tiles, SharedTiles)
        self._tiles, self._maxima_smem, self._all_reduce = tiles, maxima_smem, all_reduce
        self._key, self._fixed = key, FixedPoint(tiles.vocab)

    def summarize(self, scale: Scale) -> Summary:
        return self._summary(
            scale, self._own_summary(scale, lambda tile, _, maxima: self._cache(tile, maxima))
        )

    def _cache(self, tile: Any, maxima: jax.Array) -> None:
        if self._maxima_smem is not None:
            self._maxima_ref(tile)[...] = maxima

    def _own_summary(self, scale: Scale, record: Callable[..., None]) -> tuple[Any, ...]:
        """It calls ``record(tile, values, maxima)`` for each tile."""

        def visit(tile: Any, carry: tuple[Any, ...]) -> tuple[Any, ...]:
            top, low, score, best, leaders = carry
            least, holder = self._group_minimum(tile)
            gumbel = lax.optimization_barrier(-jnp.log2(least))  # Computed while the tile loads.
            self._tiles.await_tile(tile)
            if self._is_resident:
                x, xs = self._tiles.gather(tile, holder), self._tiles.read(tile)
            else:  # In that order, the reads of global memory would wait for the gather.
                xs, x = self._tiles.read(tile), self._tiles.gather(tile, holder)
            maxima = tree_max(xs)
            record(tile, xs, maxima)
            low = jnp.where(maxima > -_INF, jnp.minimum(low, maxima), low)
            own = scale.log2_weight(x) + gumbel
            best = lax.select(own > score, x, best)
            leaders = leaders.including(scale.log2_weight(maxima) + gumbel, tile, maxima)
            return jnp.maximum(top, maxima), low, jnp.maximum(score, own), best, leaders

        none = spread(-_INF)
        start = none, spread(_INF), none, none, _Leaders(none, none, spread(i32(0)), none)
        return self._tiles.fold(visit, start)

    def _summary(self, scale: Scale, own: tuple[Any, ...]) -> Summary:
        top, low, score, best, leaders = own
        extremes: Reductions = [("max", top_level(top)), ("min", level_of(low))]
        top, low, score, best = self._all_reduce(
            [*extremes, ("max", level_of(score)), ("tiebreak", level_of(best))]
        )
        shift = scale.log2_weight(value_of(top))
        margin = jnp.abs(shift) * f32(1e-6) + f32(1e-3)  # For rounding, which grows with the shift.
        # Reading from global memory leaves no registers for them.
        self._leaders = leaders.raised(margin - shift) if self._is_resident else None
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

        def score_groups(first_tile: Any, waiting: jax.Array, best: Any) -> Any:
            """Each lane has a bit in `waiting` for each of its groups, from `first_tile` on."""

            def choose(waiting: jax.Array) -> jax.Array:
                return per_thread.warp_min(
                    jnp.where(waiting != 0, lowest_bit(waiting) * LANES + lane, _NO_ID)
                )

            def score_one(carry: tuple[Any, ...]) -> tuple[Any, ...]:
                """The whole warp scores one lane's group: each of its lanes takes one slot."""
                chosen, waiting, best = carry
                tile, owner = first_tile + (chosen >> _LANE_BITS), chosen & (LANES - 1)
                waiting = jnp.where(lane == owner, waiting & (waiting - 1), waiting)
                following = choose(waiting)
                tokens = (lane & (SLOTS - 1)) * LANES + (self._tiles.first_token(tile) + owner)
                x = self._tiles.gather(tile, tokens)
                score = scale.log2_weight(x) + noise.gumbel(self._key, tokens)
                best = select((x > cut) & (score > best[0]), (score, tokens, x), best)
                return following, waiting, best

            start = choose(waiting), waiting, best
            return lax.while_loop(lambda carry: carry[0] < _NO_ID, score_one, start)[2]

        def may_win(tile: Any) -> jax.Array:
            maxima = self._maxima(tile)
            bound = scale.log2_weight(maxima) - jnp.log2(self._group_minimum(tile)[0])
            return (maxima > cut) & (bound >= threshold)

        def mark(tile: Any, waiting: jax.Array) -> jax.Array:
            return jnp.where(may_win(tile), waiting | _bit(tile), waiting)

        best = spread(-_INF), spread(_NO_ID), spread(-_INF)
        if (leaders := self._leaders) is None:
            score, token, x = self._tiles.fold(
                lambda tile, best: score_groups(tile, may_win(tile).astype(i32), best), best
            )
        else:
            # Under a high threshold, only a lane's leading group may win. A bound that is NaN may.
            leads = ~(leaders.first < threshold) & (leaders.maximum > cut)
            waiting = lax.cond(
                per_thread.warp_any(~(leaders.second < threshold)),
                lambda: self._tiles.fold(mark, spread(i32(0))),
                lambda: jnp.where(leads, leaders.tile, 0),
            )
            score, token, x = score_groups(0, waiting, best)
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

        return summands(self._tiles.fold(visit, (no_mass(), no_mass())))

    def _masses(self, limbs: Sequence[jax.Array]) -> list[jax.Array]:
        return list(map(self._fixed.decode, map(Limbs, limbs[::2], limbs[1::2])))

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

        start = _Tally([no_mass()] * n, [spread(f32(0))] * n, spread(_INF))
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
            return tree_max(self._tiles.read(tile))
        return per_thread.load_consecutive(self._maxima_ref(tile))


def _bit(place: Any) -> jax.Array:
    return spread(jnp.int32(1) << place)


def lowest_bit(words: jax.Array) -> jax.Array:
    """The place of each int32's lowest set bit, read from its exponent as a float32."""
    exponent = lax.bitcast_convert_type((words & -words).astype(f32), i32) >> 23
    return (exponent + 1) & 31


def no_mass() -> Limbs:
    return Limbs(spread(i32(0)), spread(i32(0)))


def summands(masses: Sequence[Limbs]) -> Reductions:
    return [("add", limb) for mass in masses for limb in mass.carried()]


def tree_max(xs: list[jax.Array]) -> jax.Array:
    """The maximum, NaN if any is. In a tree, the comparisons can overlap."""
    while len(xs) > 1:
        xs = list(map(jnp.maximum, xs[::2], xs[1::2]))
    return xs[0]
