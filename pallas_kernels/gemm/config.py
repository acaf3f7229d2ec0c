"""How a product is cut up over a GPU. No kernel code: this imports under any JAX."""

import dataclasses
from typing import Literal

import jax.numpy as jnp
import numpy as np

from pallas_kernels.layout.tiles import TILE_K, TILE_N, Layout
from pallas_kernels.sizes import cdiv

Math = Literal["mma", "wgmma", "wgmma_scaled"]
FEW_ROWS = 16  # Up to here, memory sets the pace.


@dataclasses.dataclass(frozen=True)
class Problem:
    """``[m, k]`` activations of `dtype` times a packed weight with `n` outputs.

    `gated` says whether the kernel does that step of `fusion.py`.
    """

    m: int
    k: int
    n: int
    dtype: np.dtype
    layout: Layout
    gated: bool = False

    @property
    def n_tiles(self) -> int:
        return cdiv(self.n, TILE_N)

    @property
    def k_tiles(self) -> int:
        return cdiv(self.k, TILE_K)

    @property
    def can_scale_weights(self) -> bool:
        """Whether the activations' dtype has the range for whatever the scales may give."""
        return self.dtype == jnp.bfloat16 or self.layout.scale_dtype == "float16"


@dataclasses.dataclass(frozen=True)
class Config:
    """A block's share of the work, and how it goes about it.

    Attributes:
        rows: Rows of x in a block; a multiple of 8.
        math: ``"mma"`` and ``"wgmma"`` multiply by the exact ``code - zero`` and scale each run's
            float32 sum. ``"wgmma_scaled"`` multiplies by weights rounded to the activations' dtype,
            which needs no second accumulator.
        n_workers: Warpgroups side by side along N,
        n_tiles: each with this many tiles.
        k_workers: Warpgroups along K,
        k_tiles: each with this many tiles in a pipeline step.
        stages: Steps in flight.
        split: Blocks along K. They form a cluster.
        producer: Whether a warpgroup of its own issues the copies.
        blocks: The size of a persistent grid, whose blocks take one job after another.
        columns: How many jobs share N, if more than need be. The later ones are then a tile
            narrower, which evens out the blocks' work.
    """

    rows: int = 8
    math: Math = "mma"
    n_workers: int = 1
    n_tiles: int = 1
    k_workers: int = 1
    k_tiles: int = 1
    stages: int = 2
    split: int = 1
    producer: bool = False
    blocks: int | None = None
    columns: int | None = None

    @property
    def workers(self) -> int:
        return self.n_workers * self.k_workers

    @property
    def width(self) -> int:
        """A block's tiles along N."""
        return self.n_workers * self.n_tiles

    @property
    def depth(self) -> int:
        """A step's tiles along K."""
        return self.k_workers * self.k_tiles

    @property
    def sources(self) -> int:
        """Partial sums that make up one output."""
        return self.split * self.k_workers

    @property
    def piece_rows(self) -> int:
        """Rows of y that a worker stores at a time through shared memory."""
        return 64 if self.rows <= 128 else 32

    def stage_bytes(self, layout: Layout) -> int:
        return self.depth * (4 * layout.words * self.width + 2 * TILE_K * self.rows)


@dataclasses.dataclass(frozen=True)
class Schedule:
    """What follows from a configuration for one problem. A job is one block of the output."""

    problem: Problem
    config: Config

    def __post_init__(self) -> None:
        if self.persistent and (self.config.sources > 1 or not self.config.producer):
            raise ValueError(f"A persistent grid needs a producer and a whole K: {self.config}.")
        if self.config.columns and (
            self.config.sources > 1 or not 0 <= self.wide_blocks <= self.n_blocks
        ):
            raise ValueError(f"The columns do not cover {self.problem}: {self.config}.")
        if self.problem.gated and (self.config.n_tiles != 2 or self.config.sources > 1):
            raise ValueError(f"The gate needs pairs of tiles and a whole K: {self.config}.")
        if self.config.stages < 2 and self.reuses_stages:
            raise ValueError(f"A pipeline that reuses its stages needs two: {self.config}.")

    @property
    def of_result(self) -> "Schedule":
        """The same jobs as the store sees them: a gated pair of tiles gives one."""
        if not self.problem.gated:
            return self
        problem = dataclasses.replace(self.problem, n=self.problem.n // 2, gated=False)
        return Schedule(problem, dataclasses.replace(self.config, n_tiles=1))

    @property
    def m_blocks(self) -> int:
        return cdiv(self.problem.m, self.config.rows)

    @property
    def n_blocks(self) -> int:
        return self.config.columns or cdiv(self.problem.n_tiles, self.config.width)

    @property
    def wide_blocks(self) -> int:
        """How many of `n_blocks` have the full width."""
        if self.config.columns is None:
            return self.n_blocks
        return self.problem.n_tiles - self.n_blocks * (self.config.width - 1)

    @property
    def jobs(self) -> int:
        return self.m_blocks * self.n_blocks

    @property
    def blocks(self) -> int:
        return min(self.config.blocks or self.jobs, self.jobs)

    @property
    def persistent(self) -> bool:
        return self.blocks < self.jobs

    @property
    def steps(self) -> int:
        """Pipeline steps in a job."""
        return cdiv(self.problem.k_tiles, self.config.depth * self.config.split)

    @property
    def stages(self) -> int:
        return self.config.stages if self.persistent else min(self.config.stages, self.steps)

    @property
    def reuses_stages(self) -> bool:
        return self.persistent or self.steps > self.stages

    @property
    def overhangs_k(self) -> bool:
        """Whether the steps pass the last tile. There, x reads as zero."""
        return self.steps * self.config.depth * self.config.split > self.problem.k_tiles
