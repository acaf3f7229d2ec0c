"""Hopper's stream of weights and activations into shared memory, through a ring of stages."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gemm.place import Place
from pallas_kernels.gemm.sm90.stage_ring import EMPTY, W_FULL, X_FULL, StageRing, tiles_per_copy
from pallas_kernels.mosaic.helpers import Index, divide, loop


@dataclasses.dataclass
class TmaPipeline:
    """One block's view of the stream. `i` numbers its iterations, as in `place.py`."""

    place: Place
    x_gmem: Any
    w_gmem: Any
    ring: StageRing

    def __post_init__(self) -> None:
        self.schedule = self.place.schedule
        self.all_iterations = self.place.job_count() * self.schedule.iterations

    def produce(self) -> None:
        """All that a producer warpgroup does."""
        total = self.all_iterations

        def stream(fetch: Callable[[Index], None]) -> None:
            first: Index = self.schedule.stages
            first = jnp.minimum(first, total) if first > self.schedule.iterations else first
            loop(0, first, fetch)
            if self.schedule.reuses_stages:
                loop(first, total, functools.partial(self._refill, fetch))

        self._in_copy_warps(stream)

    def fill(self) -> None:
        """With no producer, the first warpgroup starts the copies, and later calls `top_up`."""
        self._in_copy_warps(lambda fetch: loop(0, self.schedule.stages, fetch))

    def top_up(self, i: Index) -> None:
        """Refills a stage after iteration `i`, where there is no producer to do it."""
        s = self.schedule
        if s.config.producer or not s.reuses_stages:
            return
        in_use = s.config.workers > 1 or s.config.math == "wgmma_scaled"
        later = i - int(in_use) + s.stages

        @pl.when((self.place.worker == 0) & (later >= s.stages) & (later < s.iterations))
        def _() -> None:
            self._in_copy_warps(lambda fetch: self._refill(fetch, later))

    def acquire(self, i: Index) -> Index:
        """Waits for an iteration's data, and returns its stage."""
        self.ring.wait(X_FULL, i)
        self.ring.wait(W_FULL, i)
        return self.stage(i)

    def release(self, i: Index, when: Any = True) -> None:
        """Hands an iteration's stage back, if a later one is to use it."""
        if self.schedule.reuses_stages:
            is_needed = i + self.schedule.stages < self.all_iterations
            self.ring.release(self.stage(i), when & is_needed)

    def stage(self, i: Index) -> Index:
        return divide(i, self.schedule.stages)[1]

    def _in_copy_warps(self, run: Callable[[Callable[[Index], None]], None]) -> None:
        """Warp 0 copies weights and warp 1 activations.

        Each has a barrier of its own. Two warps that issue TMA copies on one barrier have crashed
        with an illegal instruction, so no such barrier is ever shared between issuing warps.
        """

        @plgpu.warp_map
        def _(warp: Index) -> None:
            pl.when(warp == 0)(lambda: run(self._fetch_weights))
            pl.when(self._copies_activations(warp))(lambda: run(self._fetch_activations))

    def _copies_activations(self, warp: Index) -> Index:
        return warp == 1

    def _refill(self, fetch: Callable[[Index], None], i: Index) -> None:
        self.ring.wait(EMPTY, i - self.schedule.stages)
        fetch(i)

    def _fetch_activations(self, i: Index) -> None:
        row, _, k_tile = self.place.locate(i)
        column = k_tile * self.schedule.config.x_columns
        self.ring.copy_rows(self.x_gmem, row, column, self.stage(i))

    def _fetch_weights(self, i: Index) -> None:
        """Past the end of K or N, it reloads the last tile.

        Past K, x is zero, so the tile adds nothing. Past N, its sums are not stored.
        """
        s, stage = self.schedule, self.stage(i)
        c, p = s.config, s.problem
        job, first_k = self.place.job_of(i)[0], self.place.locate(i)[2]
        w_gmem = self.place.own_weight(job, self.w_gmem)
        for n, k in np.ndindex(c.width, c.depth // tiles_per_copy(s)):
            n_tile = self.place.weight_tile(job, n)
            if s.n_blocks * c.width > p.n_tiles:
                n_tile = jnp.minimum(n_tile, p.n_tiles - 1)
            k_tile = jnp.minimum(first_k + k, p.k_tiles - 1) if s.overhangs_k else first_k
            is_used = self.place.is_wide(job) if c.columns and n == c.width - 1 else True
            self.ring.copy_tiles(w_gmem, (n_tile, k_tile), (stage, n, k), is_used)
