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
from pallas_kernels.gemm.sm90 import stage_ring
from pallas_kernels.gemm.sm90.stage_ring import EMPTY, W_FULL, X_FULL, StageRing
from pallas_kernels.layout.tiles import TILE_K
from pallas_kernels.mosaic.helpers import SLAB, Index, divide, loop


@dataclasses.dataclass
class TmaPipeline:
    """One block's view of the stream."""

    place: Place
    x_gmem: Any
    w_gmem: Any
    ring: StageRing

    def __post_init__(self) -> None:
        self.schedule = self.place.schedule
        self.total_steps = self.place.job_count() * self.schedule.steps

    def produce(self) -> None:
        """All that a producer warpgroup does."""
        total = self.total_steps

        def stream(fetch: Callable[[Index], None]) -> None:
            first: Index = self.schedule.stages
            first = jnp.minimum(first, total) if first > self.schedule.steps else first
            loop(0, first, fetch)
            if self.schedule.reuses_stages:
                loop(first, total, functools.partial(self._refill, fetch))

        self._in_copy_warps(stream)

    def fill(self) -> None:
        """With no producer, the first warpgroup starts the copies, and later calls `top_up`."""
        self._in_copy_warps(lambda fetch: loop(0, self.schedule.stages, fetch))

    def top_up(self, step: Index) -> None:
        """Refills a stage after `step`, where there is no producer to do it."""
        s = self.schedule
        if s.config.producer or not s.reuses_stages:
            return
        in_use = s.config.workers > 1 or s.config.math == "wgmma_scaled"
        next_step = step - int(in_use) + s.stages

        @pl.when((self.place.worker == 0) & (next_step >= s.stages) & (next_step < s.steps))
        def _() -> None:
            self._in_copy_warps(lambda fetch: self._refill(fetch, next_step))

    def acquire(self, step: Index) -> Index:
        """Waits for a step's data, and returns its stage."""
        self.ring.wait(X_FULL, step)
        self.ring.wait(W_FULL, step)
        return self._stage(step)

    def x_slab(self, stage: Index, slab: Index) -> Any:
        """One slab ``[rows, SLAB]`` of a stage's activations."""
        if stage_ring.x_in_one_copy(self.schedule):
            return self.ring.x_smem.at[stage, :, pl.ds(slab * SLAB, SLAB)]
        return self.ring.x_smem.at[stage, slab]

    def release(self, step: Index, when: Any = True) -> None:
        """Hands a step's stage back, if a later step is to use it."""
        if self.schedule.reuses_stages:
            is_needed = step + self.schedule.stages < self.total_steps
            self.ring.release(self._stage(step), when & is_needed)

    def _stage(self, step: Index) -> Index:
        return divide(step, self.schedule.stages)[1]

    def _in_copy_warps(self, run: Callable[[Callable[[Index], None]], None]) -> None:
        """Warp 0 copies weights and warp 1 activations.

        Each has a barrier of its own. Two warps that issue copies on one barrier have crashed
        with an illegal instruction, so no barrier here is ever shared between issuing warps.
        """

        @plgpu.warp_map
        def _(warp: Index) -> None:
            pl.when(warp == 0)(lambda: run(self._fetch_weights))
            pl.when(warp == 1)(lambda: run(self._fetch_activations))

    def _refill(self, fetch: Callable[[Index], None], step: Index) -> None:
        self.ring.wait(EMPTY, step - self.schedule.stages)
        fetch(step)

    def _fetch_activations(self, step: Index) -> None:
        row, _, k_tile = self.place.locate(step)
        self.ring.copy_rows(self.x_gmem, row, k_tile * TILE_K, self._stage(step))

    def _fetch_weights(self, step: Index) -> None:
        """Past either edge it reloads the last tile: x is zero there, or the result is dropped."""
        s, stage = self.schedule, self._stage(step)
        c, p = s.config, s.problem
        job, first_k = self.place.job_of(step)[0], self.place.locate(step)[2]
        for i, j in np.ndindex(c.width, c.depth // stage_ring.tiles_per_copy(s)):
            n_tile = self.place.weight_tile(job, i)
            if s.n_blocks * c.width > p.n_tiles:
                n_tile = jnp.minimum(n_tile, p.n_tiles - 1)
            k_tile = jnp.minimum(first_k + j, p.k_tiles - 1) if s.overhangs_k else first_k
            is_used = self.place.is_wide(job) if c.columns and i == c.width - 1 else True
            self.ring.copy_tiles(self.w_gmem, (n_tile, k_tile), (stage, i, j), is_used)
