"""The passes that fill a histogram: a census within the first pass, and surveys after it."""

import copy
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.mosaic import per_thread
from pallas_kernels.mosaic.per_thread import spread
from pallas_kernels.sampling.all_reduce import Reductions
from pallas_kernels.sampling.bins import Bins, grain_of
from pallas_kernels.sampling.census import Census, Grid
from pallas_kernels.sampling.histogram import Histogram
from pallas_kernels.sampling.levels import level_of, value_of
from pallas_kernels.sampling.mass import OFFSET, Limbs, nearest
from pallas_kernels.sampling.noise import LANES, SLOTS
from pallas_kernels.sampling.passes import Passes, lowest_bit, no_mass, summands, tree_max
from pallas_kernels.sampling.row import Summary, Survey, Winner, select
from pallas_kernels.sampling.settings import Scale, Settings

f32, i32 = np.float32, np.int32
_INF = f32(np.inf)


class HistogramPasses(Passes):
    """Implements `row.HistogramRow`. Each lane has one of the row's `census.sample_tokens`.

    A resident row's histogram lies where its maxima would. With room for both, one block fewer
    would fit on an SM.
    """

    def __init__(self, *common: Any, histogram: Histogram, samples: jax.Array, settings: Settings):
        super().__init__(*common)
        self._histogram, self._samples, self._temperature = histogram, samples, settings.temperature
        self._has_census = settings.uses_top_p_alone(self.vocab)

    def summarize_and_count(self, scale: Scale) -> tuple[Summary, Census]:
        levels, histogram = level_of(self._samples), self._histogram
        least, most = per_thread.warp_min(levels), -per_thread.warp_min(-levels)
        grid = Grid.around(value_of(least), value_of(most), self._temperature)
        factors = lax.optimization_barrier(histogram.factors(grid.step))  # While the row loads.

        def record(tile: Any, xs: list[jax.Array], maxima: jax.Array) -> None:
            @pl.when(self._has_census)
            def _() -> None:
                for x in xs:
                    histogram.count(grid.fraction(x))

            pl.when(~self._has_census | (not self._is_resident))(lambda: self._cache(tile, maxima))

        own = self._own_summary(scale, record)
        pl.when(self._has_census)(lambda: histogram.close(factors))
        summary = self._summary(scale, own)
        # Only the first survey uses the leaders. Kept for longer, they cost a block its registers.
        self._surveyor, self._leaders = copy.copy(self), None
        if self._is_resident:
            self._surveyor._maxima_smem = None
        return summary, Census(grid, histogram.find_share)

    def drop_histogram(self) -> None:
        def restore_maxima() -> None:
            self._histogram.release()
            read = self._tiles.read
            self._tiles.fold(lambda tile, _: self._cache(tile, tree_max(read(tile))), None)

        if self._is_resident:
            pl.when(self._has_census)(restore_maxima)

    def gumbel_max_and_survey(
        self, scale: Scale, threshold: jax.Array, bins: Bins
    ) -> tuple[Winner, Survey, jax.Array]:
        own = self._surveyor._own_winner(scale, bins.low, threshold)
        *_, grain, masses = self._own_survey(scale, bins, with_total=True)
        own = [*own, ("min", level_of(grain)), *summands(masses)]
        score, token, level, grain, *limbs = self._all_reduce(own)
        over_low, over_high, total = self._masses(limbs)
        inside = bins.low + 1, bins.high, value_of(grain)  # No words are left for the extremes.
        survey = Survey(over_low, over_high, *inside, self._histogram.find)
        return Winner(value_of(score), token, level), survey, total

    def survey(self, scale: Scale, bins: Bins) -> Survey:
        *extremes, masses = self._own_survey(scale, bins, with_total=False)
        least, most, grain = map(level_of, extremes)
        own: Reductions = [("min", least), ("max", most), ("min", grain), *summands(masses)]
        least, most, grain, *limbs = self._all_reduce(own)
        over_low, over_high = self._masses(limbs)
        return Survey(over_low, over_high, least, most, value_of(grain), self._histogram.find)

    def _own_survey(self, scale: Scale, bins: Bins, with_total: bool) -> tuple[Any, ...]:
        """Each lane's least and largest value in the bins, their grain, and its masses."""
        low, high, histogram = value_of(bins.low), value_of(bins.high), self._histogram
        histogram.clear()

        def add_one(tile: Any, carry: tuple[Any, ...]) -> tuple[Any, ...]:
            """Each lane takes one of its slots that are still `waiting`, a bit for each."""
            waiting, least, most, grain = carry
            inside, slot = waiting != 0, lowest_bit(waiting) & (SLOTS - 1)
            x = self._tiles.gather(tile, self._slot_zero(tile) + slot * LANES)
            histogram.add(
                jnp.where(inside, bins.place(x, OFFSET), -_INF),
                (scale.weight(x) * bins.units + f32(0.5)).astype(i32),
            )
            found = jnp.minimum(least, x), jnp.maximum(most, x), jnp.minimum(grain, grain_of(x))
            return waiting & (waiting - 1), *select(inside, found, (least, most, grain))

        def visit(tile: Any, carry: tuple[Any, ...]) -> tuple[Any, ...]:
            *extremes, masses = carry
            sums, slots = [spread(f32(0))] * len(masses), [spread(f32(0))] * 2
            for slot, x in enumerate(self._tiles.read(tile)):
                weight = scale.weight(x)
                sums[2:] = [total + weight for total in sums[2:]]
                for j, cut in enumerate((low, high)):
                    sums[j] = lax.select(x > cut, sums[j] + weight, sums[j])
                    slots[j] = lax.select(x > cut, slots[j] + f32(2**slot), slots[j])
            # Else the sums would move past the loop, and all their conditions would be kept for it.
            sums = lax.optimization_barrier(sums)
            _, *extremes = lax.while_loop(
                lambda carry: per_thread.warp_any(carry[0] != 0),
                functools.partial(add_one, tile),
                (nearest(slots[0] - slots[1]), *extremes),
            )
            return *extremes, list(map(Limbs.plus, masses, map(self._fixed.encode, sums)))

        start = spread(_INF), spread(-_INF), spread(_INF), [no_mass()] * (2 + with_total)
        skipping = functools.partial(self._surveyor._fold_above, low)
        own = (self._tiles.fold if with_total else skipping)(visit, start)
        histogram.close()
        return own
