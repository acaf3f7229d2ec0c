"""How a product is cut up over a GPU. It has no kernel code, so any JAX can import it."""

import dataclasses
from typing import Literal

import jax.numpy as jnp
import numpy as np

from pallas_kernels.layout.tiles import TILE_K, TILE_N, Layout
from pallas_kernels.sizes import cdiv

Math = Literal["mma", "wgmma", "wgmma_scaled", "fp8"]
FEW_ROWS = 16  # Up to this many rows, a product is bound by memory bandwidth.


@dataclasses.dataclass(frozen=True)
class Problem:
    """``[m, k]`` activations of `dtype` times a packed weight with `n` outputs.

    `gated` says whether the kernel applies the gate of `fusion.py`. With `row_tiles`, the weight is
    a stack, and a table of so many tiles says which rows each expert takes: see `groups.py`.
    """

    m: int
    k: int
    n: int
    dtype: np.dtype
    layout: Layout
    gated: bool = False
    row_tiles: int | None = None

    @property
    def n_tiles(self) -> int:
        return cdiv(self.n, TILE_N)

    @property
    def k_tiles(self) -> int:
        return cdiv(self.k, TILE_K)

    @property
    def has_simple_weights(self) -> bool:
        """Integers of up to 4 bits, with one scale in a tile's row. They take fewest registers."""
        layout = self.layout
        return layout.encoding == "int" and layout.bits <= 4 and layout.scales_per_row == 1

    @property
    def can_scale_weights(self) -> bool:
        """Whether the activations' dtype has the range for whatever the scales may give."""
        has_range = self.dtype == jnp.bfloat16 or self.layout.scale_dtype == "float16"
        return has_range or self.layout.has_row_scales  # Those are applied to the sums.


@dataclasses.dataclass(frozen=True)
class Config:
    """A block's share of the work. A worker is a warpgroup that multiplies.

    Attributes:
        rows: Rows of x in a block; a multiple of 8.
        math: ``"mma"`` and ``"wgmma"`` multiply by the unscaled weights, and then scale each
            scale block's float32 sum. ``"wgmma_scaled"`` multiplies by weights rounded to the
            activations' dtype, which needs no second accumulator. ``"fp8"`` is as ``"wgmma"``, with
            x rounded to FP8.
        n_workers: Workers side by side along N.
        n_tiles: Each worker's tiles along N.
        k_workers: Workers along K.
        k_tiles: Each worker's tiles along K in one iteration of the pipeline.
        stages: The iterations whose data is in shared memory or in flight.
        split: Blocks along K. They form a cluster.
        producer: Whether a warpgroup of its own issues the copies.
        blocks: The size of a persistent grid, whose blocks take one job after another.
        columns: How many jobs share N, if more than the minimum. The later ones are then one
            tile narrower, which evens out the blocks' work.
        piece: `piece_rows`, if not the usual. Fewer may leave room for another stage.
        heights: With a stack, lesser heights than `rows`, rising. A job multiplies the least that
            holds its rows.
        segment: With unscaled weights, the tile along K at which a second sum starts from zero.
            That gives the bits of a `split` in two.
        shares_tile: Whether two neighbouring blocks take the tile between them, each for half the
            rows. Blocks of 3½ tiles may fill a card that blocks of 4 do not.
        fine: Whether the wgmmas are started one by one, and not by Pallas a slab at a time: see
            `sm90/fine_products.py` and `sm90/exact_products.py`.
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
    piece: int | None = None
    heights: tuple[int, ...] = ()
    segment: int | None = None
    shares_tile: bool = False
    fine: bool = False

    @property
    def workers(self) -> int:
        return self.n_workers * self.k_workers

    @property
    def width(self) -> int:
        """A block's tiles along N."""
        return self.n_workers * self.n_tiles

    @property
    def depth(self) -> int:
        """An iteration's tiles along K."""
        return self.k_workers * self.k_tiles

    @property
    def sources(self) -> int:
        """Partial sums that make up one output."""
        return self.split * self.k_workers

    @property
    def piece_rows(self) -> int:
        """Rows of y that a worker stores at a time through shared memory."""
        return self.piece or (64 if self.rows <= 128 else 32)

    @property
    def takes_turns(self) -> bool:
        """Whether the workers use the tensor cores in strict turns: see `sm90/turns.py`."""
        if self.math == "wgmma":
            return self.fine and self.workers == 2
        return self.math == "fp8" and self.rows > 128

    @property
    def registers(self) -> tuple[int, int] | None:
        """For a thread of the producer and of a worker, if the workers take over the producer's."""
        if self.workers == 4 and self.fine:
            return 32, 112
        if self.workers != 2 or self.rows * (self.n_tiles + bool(self.segment)) < 128:
            return None
        return (24, 240) if self.takes_turns or self.segment else (40, 232)

    @property
    def x_columns(self) -> int:
        """The 16-bit columns of x that go with a tile. FP8 values are copied in pairs."""
        return TILE_K // 2 if self.math == "fp8" else TILE_K

    def stage_bytes(self, layout: Layout) -> int:
        return self.depth * (4 * layout.words * self.width + 2 * self.x_columns * self.rows)


class Schedule:
    """What follows from a configuration for one problem. A job is one block of the output."""

    def __init__(self, problem: Problem, config: Config) -> None:
        p, c = self.problem, self.config = problem, config
        self.m_blocks = p.row_tiles or cdiv(p.m, c.rows)
        self.n_blocks = c.columns or cdiv(2 * p.n_tiles, 2 * c.width - c.shares_tile)
        # How many of `n_blocks` have the full width.
        self.wide_blocks = p.n_tiles - c.columns * (c.width - 1) if c.columns else self.n_blocks
        self.jobs = self.m_blocks * self.n_blocks
        self.blocks = min(c.blocks or self.jobs, self.jobs)
        self.persistent = self.blocks < self.jobs
        self.iterations = cdiv(p.k_tiles, c.depth * c.split)  # Of the pipeline, in one job.
        self.stages = c.stages if self.persistent else min(c.stages, self.iterations)
        self.reuses_stages = self.persistent or self.iterations > self.stages
        # Whether the iterations pass the last tile. There, x reads as zero.
        self.overhangs_k = self.iterations * c.depth * c.split > p.k_tiles

        if self.persistent and (c.sources > 1 or not c.producer):
            raise ValueError(f"A persistent grid needs a producer and a whole K: {c}.")
        if c.columns and (c.sources > 1 or not 0 <= self.wide_blocks <= self.n_blocks):
            raise ValueError(f"The columns do not cover {p}: {c}.")
        pair = c.width if c.math == "fp8" else c.n_tiles  # See `sm90/fp8_gate.py`.
        if p.gated and (pair != 2 or c.sources > 1 or c.columns):
            raise ValueError(f"The gate needs pairs of tiles and a whole K: {c}.")
        if c.math == "fp8" and c.n_tiles * c.depth * p.layout.scales_per_row > 1:
            raise ValueError(f"With FP8, a worker takes one scale block in an iteration: {c}.")
        if c.takes_turns and (c.workers != 2 or not c.producer or c.columns):
            raise ValueError(f"Turns need a producer, two workers and full columns: {c}.")
        if c.shares_tile and (c.n_tiles * c.sources > 1 or c.rows % 16 or c.columns):
            raise ValueError(f"To share a tile, a worker needs one, and halves of 8 rows: {c}.")
        if c.fine and (c.n_tiles * c.k_workers > 1 or not c.producer):
            raise ValueError(f"Fine products need a producer, and one tile for each worker: {c}.")
        if c.fine and c.math == "wgmma_scaled" and (c.k_tiles > 1 or p.layout.has_row_scales):
            raise ValueError(f"Scaled fine products take one tile, and no row scales: {c}.")
        if c.segment and (c.sources > 1 or c.segment % c.depth):
            raise ValueError(f"A segment needs a whole K, and whole iterations: {c}.")
        if c.stages < 2 and self.reuses_stages:
            raise ValueError(f"A pipeline that reuses its stages needs two: {c}.")

    def after_gate(self) -> "Schedule":
        """The same jobs as the store sees them: the gate turns each pair of tiles into one."""
        if not self.problem.gated:
            return self
        problem = dataclasses.replace(self.problem, n=self.problem.n // 2, gated=False)
        c = self.config
        if c.math == "fp8":  # Both workers write to one tile.
            c = dataclasses.replace(c, math="wgmma", n_workers=1)
        return Schedule(problem, dataclasses.replace(c, n_tiles=1))
