"""The passes that the kernel makes over a row. Each ends in one all-reduce.

Only `summarize` must read every value. It caches each group's maximum, with which later passes skip
the groups that cannot matter.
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
from pallas_kernels.sampling.all_reduce import AllReduce, Operation
from pallas_kernels.sampling.levels import level_of, top_level, value_of
from pallas_kernels.sampling.mass import FixedPoint, Limbs
from pallas_kernels.sampling.noise import LANES, SLOTS
from pallas_kernels.sampling.search import Point, Summary, Winner
from pallas_kernels.sampling.settings import Scale
from pallas_kernels.sampling.tiles import Tiles

f32, i32 = np.float32, np.int32
_INF = f32(np.inf)
_NO_ID = i32(2**31 - 1)


class _Tally(NamedTuple):
    """What each lane has seen above each of some cuts."""

    masses: list[Limbs]
    counts: list[jax.Array]  # In float32, so that they leave the integer pipeline free.
    least: jax.Array  # The least value above the first cut.


class Passes:
    """Implements `search.Row`."""

    def __init__(self, tiles: Tiles, maxima_smem: Any, all_reduce: AllReduce, key: noise.RowKey):
        self.vocab = tiles.vocab
        self._tiles, self._maxima_smem, self._all_reduce = tiles, maxima_smem, all_reduce
        self._key, self._fixed = key, FixedPoint(tiles.vocab)

    def summarize(self, scale: Scale) -> Summary:
        """The first pass. `scale` only serves to compare scores, so its top may be anything."""

        def visit(tile: Any, carry: tuple[Any, ...]) -> tuple[Any, ...]:
            top, low, score = carry
            least, holder = self._group_minimum(tile)
            gumbel = lax.optimization_barrier(-jnp.log2(least))  # Computed while the tile loads.
            self._tiles.await_tile(tile)
            maxima = _tree_max(self._tiles.read(tile))
            if self._maxima_smem is not None:
                self._maxima_ref(tile)[...] = maxima
            low = jnp.where(maxima > -_INF, jnp.minimum(low, maxima), low)
            own = scale.log2_weight(self._tiles.gather(tile, holder)) + gumbel
            return jnp.maximum(top, maxima), low, jnp.maximum(score, own)

        start = spread(-_INF), spread(_INF), spread(-_INF)
        top, low, score = self._tiles.fold(visit, start)
        top, low, score = self._all_reduce(
            [("max", top_level(top)), ("min", level_of(low)), ("max", level_of(score))]
        )
        return Summary(top, value_of(low), value_of(score) - scale.log2_weight(value_of(top)))

    def first_above(self, level: jax.Array) -> jax.Array:
        cut = value_of(level)

        def visit(tile: Any, first: jax.Array) -> jax.Array:
            tokens = self._slot_zero(tile)
            for slot, x in enumerate(self._tiles.read(tile)):
                first = jnp.minimum(first, jnp.where(x > cut, tokens + slot * LANES, _NO_ID))
            return first

        return self._all_reduce([("min", self._fold_above(cut, visit, spread(_NO_ID)))])[0]

    def gumbel_max(self, scale: Scale, floor: jax.Array, threshold: jax.Array) -> Winner:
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

        start = spread(-_INF), spread(_NO_ID), spread(-_INF)
        score, token, x = self._tiles.fold(visit, start)
        score, token, level = self._all_reduce(
            [("max", level_of(score)), ("tiebreak", token), ("tiebreak", level_of(x))]
        )
        return Winner(value_of(score), token, level)

    def count_groups(self, cuts: Sequence[jax.Array]) -> list[jax.Array]:
        def visit(tile: Any, counts: list[jax.Array]) -> list[jax.Array]:
            maxima = self._maxima(tile)
            return [n + (maxima > cut).astype(i32) for n, cut in zip(counts, cuts, strict=True)]

        counts = self._tiles.fold(visit, [spread(i32(0))] * len(cuts))
        return self._all_reduce([("add", count) for count in counts])

    def weigh(self, scale: Scale, level: jax.Array) -> tuple[jax.Array, jax.Array]:
        cut = value_of(level)

        def visit(tile: Any, carry: tuple[Limbs, Limbs]) -> tuple[Limbs, Limbs]:
            above = total = spread(f32(0))
            for x in self._tiles.read(tile):
                weight = scale.weight(x)
                above, total = lax.select(x > cut, above + weight, above), total + weight
            encode = self._fixed.encode
            return carry[0].plus(encode(above)), carry[1].plus(encode(total))

        above, total = self._tiles.fold(visit, (_no_mass(), _no_mass()))
        words = self._all_reduce([("add", limb) for limb in (*above.carried(), *total.carried())])
        return self._fixed.decode(Limbs(*words[:2])), self._fixed.decode(Limbs(*words[2:]))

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


def _tree_max(xs: list[jax.Array]) -> jax.Array:
    """The maximum, NaN if any is. In a tree, the comparisons can overlap."""
    while len(xs) > 1:
        xs = list(map(jnp.maximum, xs[::2], xs[1::2]))
    return xs[0]
