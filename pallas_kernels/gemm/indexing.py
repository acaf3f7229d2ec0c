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

from pallas_kernels.gemm.config import Schedule
from pallas_kernels.gemm.layout import TILE_K

Index = Any  # A Python integer or a traced int32.
SLAB = 64  # Columns of x in one 128-byte swizzle pattern, and in one wgmma.
# Shared memory in this form is read by tensor cores without bank conflicts.
SWIZZLED = plgpu.TilingTransform((8, SLAB)), plgpu.SwizzleTransform(128)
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


def stage_buffers(schedule: Schedule, stages: int) -> dict[str, Any]:
    """The shared memory for activations and weights."""
    c, p = schedule.config, schedule.problem
    return {
        "x_smem": plgpu.SMEM((stages, c.rows, c.depth * TILE_K), p.dtype, transforms=SWIZZLED),
        "w_smem": plgpu.SMEM((stages, c.width, c.depth, p.layout.words), jnp.uint32),
    }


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

    def corner(self, job: Index) -> tuple[Index, Index]:
        """The first row of x and the first tile along N of the block's `job`."""
        s = self.schedule
        job = self.block + job * s.blocks
        if s.m_blocks == 1:
            return 0 * job, job * s.config.width  # Traced: a static slice may not pass row M.
        size = max(size for size in range(1, _BAND + 1) if s.m_blocks % size == 0)
        across, in_band = divide(job, size)
        band, n_block = divide(across, s.n_blocks)
        return (band * size + in_band) * s.config.rows, n_block * s.config.width

    def own_corner(self, job: Index) -> tuple[Index, Index]:
        """The same for this warpgroup's part of the job."""
        row, tile = self.corner(job)
        return row, tile + self.n_worker * self.schedule.config.n_tiles

    def locate(self, step: Index) -> tuple[Index, Index, Index]:
        """The first row of x, tile along N and tile along K of a step."""
        s = self.schedule
        job, step = divide(step, s.steps) if s.persistent else (0, step)
        return *self.corner(job), (self.rank * s.steps + step) * s.config.depth
