"""One warpgroup's products for one iteration of the pipeline, on tensor cores.

They compute ``y.T = w @ x.T``: dequantized weights are the left operand, in registers, and the few
rows of x are the narrow right operand. A sum is float32 ``[64 outputs, rows]``, one for each tile.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import target
from pallas_kernels.gemm.place import Place
from pallas_kernels.layout.tiles import TILE_K, TILE_N
from pallas_kernels.mosaic.helpers import SLAB, Index
from pallas_kernels.mosaic.operands import InterpretedTile, Tile

Sums = list[jax.Array]


class Products:
    """`x_slab(stage, slab)` is the shared memory ``[rows, SLAB]`` of a stage's activations.

    It multiplies the first `rows` of those.
    """

    def __init__(
        self, place: Place, x_slab: Callable[[Index, Index], Any], w_smem: Any, rows: int
    ) -> None:
        self.problem = place.schedule.problem
        self.config = dataclasses.replace(place.schedule.config, rows=rows)
        self.n_worker, self.k_worker = place.n_worker, place.k_worker
        self.x_slab, self.w_smem = lambda *at: x_slab(*at).at[:rows], w_smem

    def zeros(self) -> jax.Array:
        zeros = jnp.zeros((TILE_N, self.config.rows), jnp.float32)
        return plgpu.layout_cast(zeros, plgpu.Layout.WGMMA)

    def with_accumulators(self, body: Callable[..., Sums], count: int) -> Sums:
        """Runs `body` on `count` wgmma accumulators that start at zero."""
        shape = TILE_N, self.config.rows
        if count == 0:
            return body()
        if not target.interpreting():
            return pl.run_scoped(body, *[plgpu.ACC(shape, jnp.float32)] * count)

        def fallback(*refs: Any) -> Sums:
            for ref in refs:
                ref[...] = self.zeros()
            return body(*refs)

        return pl.run_scoped(fallback, *[plgpu.MemorySpace.REGS(shape, jnp.float32)] * count)

    def add_by_mma(self, stage: Index, sums: Sums) -> Sums:
        """Synchronous, with little overhead: the fastest for up to 16 rows."""
        c, dtype, block = self.config, self.problem.dtype, self.problem.layout.scale_block
        sums, width = list(sums), min(block, SLAB)
        for k_tile in range(c.k_tiles):
            slabs = [self._load_x(stage, self._slab(k_tile, at)) for at in range(0, TILE_K, SLAB)]
            x = [slab[i : i + width] for slab in slabs for i in range(0, SLAB, width)]
            for n_tile in range(len(sums)):
                tile = self._tile(stage, n_tile, k_tile)
                for first in range(0, TILE_K, block):
                    part = self.zeros()
                    for start in range(first, first + block, width):
                        unscaled = tile.operand(start, width, False, plgpu.Layout.MMA_LHS(dtype))
                        part = _mma(part, unscaled, x[start // width])
                    sums[n_tile] += part * tile.scales(first // block, c.rows)
        return sums

    def add_by_wgmma(self, stage: Index, sums: Sums) -> Sums:
        """Each scale block is dequantized while the wgmmas of the one before are in flight."""
        c, block, totals = self.config, self.problem.layout.scale_block, list(sums)

        def add(part_ref: Any) -> Sums:
            pending = None
            for k_tile, n_tile in np.ndindex(c.k_tiles, len(sums)):
                tile = self._tile(stage, n_tile, k_tile)
                for first in range(0, TILE_K, block):
                    starts = range(first, first + block, SLAB)
                    slabs = [tile.operand(at, SLAB, False, plgpu.Layout.WGMMA) for at in starts]
                    if pending is not None:
                        totals[pending[0]] += part_ref[...] * pending[1]
                        part_ref[...] = self.zeros()
                    for start, operand in zip(starts, slabs, strict=True):
                        _wgmma(part_ref, operand, self._x(stage, k_tile, start))
                    pending = n_tile, tile.scales(first // block, c.rows)
            assert pending is not None
            totals[pending[0]] += part_ref[...] * pending[1]
            return totals

        return self.with_accumulators(add, 1)

    def add_scaled(
        self, stage: Index, sum_refs: Sequence[Any], release_previous: Callable[[], None]
    ) -> None:
        """Leaves a wgmma in flight. Calls `release_previous` once the last call's has finished."""
        if not sum_refs:
            release_previous()
        scaled = not self.problem.layout.has_row_scales
        for k_tile, n_tile in np.ndindex(self.config.k_tiles, len(sum_refs)):
            tile = self._tile(stage, n_tile, k_tile)
            for start in range(0, TILE_K, SLAB):
                weights = tile.operand(start, SLAB, scaled, plgpu.Layout.WGMMA)
                _wgmma(sum_refs[n_tile], weights, self._x(stage, k_tile, start))
                plgpu.wgmma_wait(1)  # The next slab is dequantized while this one runs.
                if k_tile == n_tile == start == 0:
                    release_previous()

    def finish_scaled(self, stage: Index, sums: Sums) -> Sums:
        """Applies the scales that `add_scaled` leaves out: those that hold for a whole row."""
        if not self.problem.layout.has_row_scales:
            return sums
        scales = (self._tile(stage, i, 0).scales(0, self.config.rows) for i in range(len(sums)))
        return [total * scale for total, scale in zip(sums, scales, strict=True)]

    def tile_ref(self, stage: Index, n_tile: int, k_tile: int) -> Any:
        """One of this warpgroup's tiles, in shared memory."""
        c = self.config
        at = stage, self.n_worker * c.n_tiles + n_tile, self.k_worker * c.k_tiles + k_tile
        return self.w_smem.at[at]

    def _tile(self, *at: Index) -> Any:
        kind = InterpretedTile if target.interpreting() else Tile
        return kind(self.tile_ref(*at), self.problem.layout, self.problem.dtype)

    def _slab(self, k_tile: int, start: int) -> Index:
        return (self.k_worker * self.config.k_tiles + k_tile) * (TILE_K // SLAB) + start // SLAB

    def _x(self, stage: Index, k_tile: int, start: int) -> Any:
        return self.x_slab(stage, self._slab(k_tile, start)).T

    def _load_x(self, stage: Index, slab: Index) -> jax.Array:
        layout = plgpu.Layout.MMA_RHS(self.problem.dtype)
        return plgpu.load(self.x_slab(stage, slab).T, layout=layout)


def _mma(total: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
    if target.interpreting():
        return total + jnp.dot(a, b, preferred_element_type=jnp.float32)
    return plgpu.mma(total, a, b)


def _wgmma(total_ref: Any, a: jax.Array, b_smem: Any) -> None:
    if target.interpreting():  # Before jax 0.12.1, its wgmma takes no operand from registers.
        total_ref[...] = _mma(total_ref[...], a, b_smem[...])
    else:
        plgpu.wgmma(total_ref, a, b_smem)
