"""Where a block's data lies, for both GEMM kernels.

A block's steps are numbered from 0 across all of its jobs. Step ``i`` uses stage ``i % stages``.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import target
from pallas_kernels.gemm.config import Schedule
from pallas_kernels.gemm.layout import TILE_K

Index = Any  # A Python integer or a traced int32.
SLAB = 64  # Columns of x in one 128-byte swizzle pattern, and in one wgmma.
# Shared memory in this form is read by tensor cores without bank conflicts.
SWIZZLED = plgpu.TilingTransform((8, SLAB)), plgpu.SwizzleTransform(128)  # type: ignore[abstract]
_BAND = 8  # Up to this many blocks of rows go through the weights together, and stay in L2.


def divide(a: Index, b: int) -> tuple[Index, Index]:
    """`divmod` for indices that are never negative, where it needs no sign corrections."""
    if b == 1:
        return a, 0
    return (
        divmod(a, b) if isinstance(a, int) else (lax.div(a, np.int32(b)), lax.rem(a, np.int32(b)))
    )


def loop(start: Index, stop: Index, body: Callable[[Index], None]) -> None:
    """A loop with an int32 counter, whether x64 is on or off."""
    pl.loop(jnp.int32(start), jnp.int32(stop))(body)


def store(gmem: Any, value: Any) -> None:
    """Writes to global memory. jax 0.12 refuses ``gmem[...] = value`` for part of a cache line."""
    if hasattr(plgpu, "store") and not target.interpreting():
        plgpu.store(gmem, value, optimized=False)
    else:
        gmem[...] = value


def stage_shapes(schedule: Schedule, stages: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shapes of the shared memory for activations and for weights."""
    c, words = schedule.config, schedule.problem.layout.words
    return (stages, c.depth * TILE_K // SLAB, c.rows, SLAB), (stages, c.width, c.depth, words)


def tma_buffer(shape: tuple[int, ...], dtype: Any) -> Any:
    """Shared memory ``[..., rows, SLAB]`` with two views, which `views` hands out.

    Tensor cores want it tiled by 8 rows, but TMA could then not stop at a row M that is no
    multiple of 8. For a single slab the bytes lie alike with and without the tiling.
    """
    tiled = plgpu.SMEM(shape, dtype, transforms=SWIZZLED)
    if target.interpreting():
        return [tiled]
    return plgpu.RefUnion(tiled, plgpu.SMEM(shape, dtype, transforms=SWIZZLED[1:]))


def views(buffer: Any) -> tuple[Any, Any]:
    """A `tma_buffer` as tensor cores see it, and as TMA does."""
    return buffer[0], buffer[-1]


@dataclasses.dataclass
class Place:
    """One warpgroup's place in the grid."""

    schedule: Schedule
    block: Index
    rank: Index  # The block's place along K.
    worker: Index

    @classmethod
    def here(cls, schedule: Schedule) -> "Place":
        rank = lax.axis_index("rank") if schedule.config.split > 1 else 0
        return cls(schedule, lax.axis_index("block"), rank, lax.axis_index("worker"))

    @property
    def k_worker(self) -> Index:
        c = self.schedule.config
        return divide(self.worker, c.n_workers)[0] if c.k_workers > 1 else 0

    @property
    def n_worker(self) -> Index:
        c = self.schedule.config
        return divide(self.worker, c.n_workers)[1] if c.k_workers > 1 else self.worker

    def job_count(self) -> Index:
        s = self.schedule
        return divide(s.jobs - self.block + s.blocks - 1, s.blocks)[0] if s.persistent else 1

    def _cell(self, job: Index) -> tuple[Index, Index]:
        """The job's place among the blocks of rows and the columns of tiles."""
        s = self.schedule
        job = self.block + job * s.blocks
        if s.m_blocks == 1:
            return 0 * job, job  # Traced: a static slice may not pass row M.
        size = max(size for size in range(1, _BAND + 1) if s.m_blocks % size == 0)
        across, in_band = divide(job, size)
        band, column = divide(across, s.n_blocks)
        return band * size + in_band, column

    def is_wide(self, job: Index) -> Any:
        """Whether the block's `job` has its last tile; see `Config.columns`."""
        return self._cell(job)[1] < self.schedule.wide_blocks

    def corner(self, job: Index) -> tuple[Index, Index]:
        """The first row of x and the first tile along N of the block's `job`."""
        c, (m_block, column) = self.schedule.config, self._cell(job)
        tile = column * c.width
        if c.columns:
            tile -= jnp.maximum(column - self.schedule.wide_blocks, 0)
        return m_block * c.rows, tile

    def own_corner(self, job: Index) -> tuple[Index, Index]:
        """The same for this warpgroup's part of the job."""
        row, tile = self.corner(job)
        return row, tile + self.n_worker * self.schedule.config.n_tiles

    def weight_tile(self, job: Index, i: int) -> Index:
        """Where the `job`'s i-th tile lies along N. A gated pair has one in each half."""
        p, tile = self.schedule.problem, self.corner(job)[1] + i
        if not p.gated:
            return tile
        pair, half = divide(tile, 2)
        return pair + half * (p.n_tiles // 2)

    def locate(self, step: Index) -> tuple[Index, Index, Index]:
        """The first row of x, tile along N and tile along K of a step."""
        s, (job, step) = self.schedule, self.job_of(step)
        return *self.corner(job), (self.rank * s.steps + step) * s.config.depth

    def job_of(self, step: Index) -> tuple[Index, Index]:
        """The job that a step belongs to, and its number within it."""
        return divide(step, self.schedule.steps) if self.schedule.persistent else (0, step)
