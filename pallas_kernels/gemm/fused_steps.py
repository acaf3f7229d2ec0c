"""The Hopper kernel's side of `fusion.py`, for a few rows.

Both steps here run while the first weights are on their way, when a block would otherwise idle.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gemm.config import Schedule
from pallas_kernels.gemm.fusion import Fusion, rms_norm
from pallas_kernels.gemm.indexing import SLAB, Index, Place
from pallas_kernels.gemm.layout import TILE_K, TILE_N


@dataclasses.dataclass
class NormedRow:
    """The one row of x, normed, in shared memory. It stands in for the stream of activations."""

    place: Place
    row_smem: Any

    @staticmethod
    def scratch(schedule: Schedule) -> Any:
        c = schedule.config
        return plgpu.SMEM((schedule.steps * c.depth * c.split * TILE_K,), schedule.problem.dtype)

    def fill(self, x_gmem: Any, gain_gmem: Any, epsilon: float) -> None:
        """The block's one computing warpgroup calls this first."""
        k = self.place.schedule.problem.k
        layout = _strided(k)
        x = plgpu.load(x_gmem.at[0], layout=layout, optimized=False)
        gain = plgpu.load(gain_gmem, layout=layout, optimized=False)
        self.row_smem[:k] = rms_norm(x, gain, epsilon)
        if overhang := self.row_smem.shape[0] - k:
            self.row_smem[k:] = plgpu.layout_cast(jnp.zeros(overhang, x.dtype), _strided(overhang))
        plgpu.commit_smem()  # For its barrier: every warp reads what the others wrote.

    def operand(self, step: Index, slab: Index) -> jax.Array:
        """A slab of a step as the right operand of `mma`, with the row in each of its columns."""
        layout = plgpu.Layout.MMA_RHS(self.row_smem.dtype)
        start = self.place.locate(step)[2] * TILE_K + slab * SLAB
        source = self.row_smem.at[pl.ds(start, SLAB)]
        values = plgpu.load(source, layout=layout.reduce(1), optimized=False)
        shape = SLAB, self.place.schedule.config.rows
        return plgpu.layout_cast(lax.broadcast_in_dim(values, shape, (0,)), layout)


def initial_sums(place: Place, fusion: Fusion, zeros: jax.Array, count: int) -> list[jax.Array]:
    """Bias plus residual, for `count` tiles. Where K is split, only the first part has them."""
    if fusion.bias is None and fusion.residual is None:
        return [zeros] * count
    addends = functools.partial(_addends, place, fusion, zeros)
    if place.schedule.config.sources == 1:
        return [addends(i) for i in range(count)]
    is_first = (place.rank == 0) & (place.k_worker == 0)
    return lax.cond(is_first, lambda: [addends(i) for i in range(count)], lambda: [zeros] * count)


def _addends(place: Place, fusion: Fusion, zeros: jax.Array, i: int) -> jax.Array:
    outputs, total = pl.ds(place.weight_tile(0, i) * TILE_N, TILE_N), zeros
    if fusion.residual is not None:
        row = plgpu.broadcasted_iota(jnp.int32, zeros.shape, 1, layout=plgpu.Layout.WGMMA)
        for j in range(place.schedule.problem.m):
            total = jnp.where(row == j, _spread(fusion.residual.at[j, outputs], zeros), total)
    return total if fusion.bias is None else total + _spread(fusion.bias.at[outputs], zeros)


def _spread(outputs_gmem: Any, like: jax.Array) -> jax.Array:
    """A value for each of a tile's outputs, in each column of a sum."""
    values = plgpu.load(outputs_gmem, layout=plgpu.Layout.WGMMA.reduce(1), optimized=False)
    spread = lax.broadcast_in_dim(values.astype(jnp.float32), like.shape, (0,))
    return plgpu.layout_cast(spread, plgpu.Layout.WGMMA)


def _strided(size: int) -> Any:
    """Up to 8 adjacent values a thread, which make one load."""
    per_thread = size // 128
    return plgpu.Layout.WG_STRIDED((size,), vec_size=min(per_thread & -per_thread, 8))
