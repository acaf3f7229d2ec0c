"""Hopper's stream of weights and activations into shared memory, through a ring of stages."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import target
from pallas_kernels.gemm.config import Schedule
from pallas_kernels.gemm.indexing import (
    SLAB,
    SWIZZLED,
    Index,
    Place,
    divide,
    loop,
    stage_shapes,
    tma_buffer,
    views,
)
from pallas_kernels.gemm.layout import TILE_K

_SHORTEST_COPY = 32  # Words. Mosaic copies multiples of 128 bytes.


@dataclasses.dataclass
class TmaPipeline:
    """One block's view of the stream."""

    place: Place
    x_gmem: Any
    w_gmem: Any
    x_buffer: Any
    w_smem: Any
    x_full: Any
    w_full: Any
    empty: Any

    @staticmethod
    def scratch(schedule: Schedule) -> dict[str, Any]:
        c, stages = schedule.config, schedule.stages
        copies = c.width * (c.depth if schedule.overhangs_k else 1)
        x_shape, w_shape = stage_shapes(schedule, stages)
        x_buffer: Sequence[Any]
        if _x_in_one_copy(schedule):
            x_shape, x_copies = (stages, c.rows, c.depth * TILE_K), 1
            x_buffer = [plgpu.SMEM(x_shape, schedule.problem.dtype, transforms=SWIZZLED)]
        else:
            x_buffer, x_copies = tma_buffer(x_shape, schedule.problem.dtype), x_shape[1]
        return {
            "x_buffer": x_buffer,
            "w_smem": plgpu.SMEM(w_shape, jnp.uint32),
            "x_full": plgpu.Barrier(num_arrivals=x_copies, num_barriers=stages),
            "w_full": plgpu.Barrier(num_arrivals=copies, num_barriers=stages),
            "empty": plgpu.Barrier(num_arrivals=c.workers, num_barriers=stages),
        }

    def __post_init__(self) -> None:
        self.schedule = self.place.schedule
        self._x_smem, self._x_target = views(self.x_buffer)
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
        stage = self._stage(step)
        plgpu.barrier_wait(self.x_full.at[stage])
        plgpu.barrier_wait(self.w_full.at[stage])
        return stage

    def x_slab(self, stage: Index, slab: Index) -> Any:
        """One slab ``[rows, SLAB]`` of a stage's activations."""
        if _x_in_one_copy(self.schedule):
            return self._x_smem.at[stage, :, pl.ds(slab * SLAB, SLAB)]
        return self._x_smem.at[stage, slab]

    def release(self, step: Index, when: Any = True) -> None:
        """Hands a step's stage back, if a later step is to use it."""
        if not self.schedule.reuses_stages:
            return
        if target.interpreting():  # It cannot see that the loads were consumed before this point.
            plgpu.commit_smem()
        when &= step + self.schedule.stages < self.total_steps
        # A predicate, not pl.when: a branch between wgmmas in flight makes ptxas serialize them.
        plgpu.barrier_arrive(self.empty.at[self._stage(step)], predicate=when)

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
        plgpu.barrier_wait(self.empty.at[self._stage(step)])
        fetch(step)

    def _fetch_activations(self, step: Index) -> None:
        """Rows past M and columns past K arrive as zeros."""
        c, stage = self.schedule.config, self._stage(step)
        row, _, k_tile = self.place.locate(step)
        if _x_in_one_copy(self.schedule):
            parts = [self._x_target.at[stage]]
        else:
            parts = [self._x_target.at[stage, slab] for slab in range(self._x_smem.shape[1])]
        for i, part in enumerate(parts):
            columns = pl.ds(k_tile * TILE_K + i * SLAB, part.shape[1])
            source = self.x_gmem.at[pl.ds(row, c.rows), columns]
            plgpu.copy_gmem_to_smem(source, part, self.x_full.at[stage])

    def _fetch_weights(self, step: Index) -> None:
        """Past either edge, the last tile stands in: it meets zeros, or its result is dropped."""
        s, stage = self.schedule, self._stage(step)
        c, p = s.config, s.problem
        job, first_k = self.place.job_of(step)[0], self.place.locate(step)[2]
        length = 1 if s.overhangs_k else c.depth
        for i, j in np.ndindex(c.width, c.depth // length):
            n_tile = self.place.weight_tile(job, i)
            if s.n_blocks * c.width > p.n_tiles:
                n_tile = jnp.minimum(n_tile, p.n_tiles - 1)
            k_tile = jnp.minimum(first_k + j, p.k_tiles - 1) if s.overhangs_k else first_k
            copy = functools.partial(
                self._copy_words,
                self.w_gmem.at[n_tile, pl.ds(k_tile, length)],
                self.w_smem.at[stage, i, pl.ds(j, length)],
                stage,
            )
            if c.columns and i == c.width - 1:
                # A narrow job has no use for this tile, but the barrier counts every copy, so a
                # few words stand in for it. A predicate would not do: a copy that it skips arrives
                # at its barrier under jax 0.11, and from 0.12 on does not.
                lax.cond(self.place.is_wide(job), copy, functools.partial(copy, _SHORTEST_COPY))
            else:
                copy()

    def _copy_words(self, gmem: Any, smem: Any, stage: Index, count: int | None = None) -> None:
        """Copies tiles, or only the first `count` words of the first."""
        if count is not None:
            gmem, smem = gmem.at[0, :count], smem.at[0, :count]
        in_bounds = plgpu.OOBFillMode.PROMISE_IN_BOUNDS  # This selects a plain bulk copy.
        plgpu.copy_gmem_to_smem(gmem, smem, self.w_full.at[stage], oob_mode=in_bounds)


def _x_in_one_copy(schedule: Schedule) -> bool:
    """Whether a step's activations come as one tiled copy, rather than as one for each slab.

    With few rows, steps are short and many copies hold them up. But a tiled copy takes whole slabs,
    and either at most 8 rows or a multiple of 8.
    """
    p = schedule.problem
    return schedule.config.math == "mma" and p.k % SLAB == 0 and (p.m <= 8 or p.m % 8 == 0)
