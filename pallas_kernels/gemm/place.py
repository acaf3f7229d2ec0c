"""Where a block's data lies, for the sm90 and sm80 kernels.

A block's pipeline iterations are numbered from 0 across all of its jobs. Iteration ``i`` uses stage
``i % stages``.
"""

import dataclasses
from typing import Any, Self

import jax.numpy as jnp
from jax import lax

from pallas_kernels.gemm.config import Schedule
from pallas_kernels.mosaic.helpers import SLAB, Index, divide

BAND = 8  # Up to this many blocks of rows go through the weights together, and so stay in L2.


def stage_shapes(schedule: Schedule, stages: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shapes of the shared memory for activations and for weights."""
    c, words = schedule.config, schedule.problem.layout.words
    return (stages, c.depth * c.x_columns // SLAB, c.rows, SLAB), (stages, c.width, c.depth, words)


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

    def at(self, job: Index) -> Self:
        """This place, with whatever it must look up for a `job`."""
        return self

    def _cell(self, job: Index) -> tuple[Index, Index]:
        """The job's place among the blocks of rows and the columns of tiles."""
        s = self.schedule
        job = self.block + job * s.blocks
        if s.m_blocks == 1:
            return 0 * job, job  # The 0 is traced, as a static slice may not pass row M.
        size = max(size for size in range(1, BAND + 1) if s.m_blocks % size == 0)
        across, in_band = divide(job, size)
        band, column = divide(across, s.n_blocks)
        return band * size + in_band, column

    def is_wide(self, job: Index) -> Any:
        """Whether the block's `job` has its last tile; see `Config.columns`."""
        return self._cell(job)[1] < self.schedule.wide_blocks

    def shared_half(self, job: Index) -> Index:
        """The half of the rows that the `job` takes: 0 of its last tile, or 1 of its first."""
        return divide(self._cell(job)[1], 2)[1]

    def corner(self, job: Index) -> tuple[Index, Index]:
        """The first row of x and the first tile along N of the block's `job`."""
        c, (m_block, column) = self.schedule.config, self._cell(job)
        tile = divide(column * (2 * c.width - 1), 2)[0] if c.shares_tile else column * c.width
        if c.columns:
            tile -= jnp.maximum(column - self.schedule.wide_blocks, 0)
        return m_block * c.rows, tile

    def stop(self, job: Index) -> Index:
        """The first row that the `job` must not write."""
        return self.schedule.problem.m

    def own_weight(self, job: Index, gmem: Any) -> Any:
        """The part of the weights, or of their biases, that the `job` takes."""
        return gmem

    def own_corner(self, job: Index) -> tuple[Index, Index]:
        """The same for this warpgroup's part of the job."""
        row, tile = self.corner(job)
        return row, tile + self.n_worker * self.schedule.config.n_tiles

    def weight_tile(self, job: Index, i: Index) -> Index:
        """Where the `job`'s i-th tile lies along N. A gated pair has one in each half."""
        p, tile = self.schedule.problem, self.corner(job)[1] + i
        if not p.gated:
            return tile
        pair, half = divide(tile, 2)
        return pair + half * (p.n_tiles // 2)

    def locate(self, i: Index) -> tuple[Index, Index, Index]:
        """The first row of x, tile along N and tile along K of iteration `i`."""
        s, (job, in_job) = self.schedule, self.job_of(i)
        return *self.corner(job), (self.rank * s.iterations + in_job) * s.config.depth

    def job_of(self, i: Index) -> tuple[Index, Index]:
        """The job that iteration `i` belongs to, and its number within that job."""
        return divide(i, self.schedule.iterations) if self.schedule.persistent else (0, i)


@dataclasses.dataclass
class HalfPlace(Place):
    """That of the warpgroup with a shared tile, whose rows start `skipped` after its block's."""

    skipped: Index

    def own_corner(self, job: Index) -> tuple[Index, Index]:
        row, tile = super().own_corner(job)
        return row + self.skipped, tile
