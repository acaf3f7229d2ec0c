"""A block's keys or values: tiles from the cache through a ring of stages, and the new token."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention.new_token import Vector, repeat
from pallas_kernels.attention.plan import TILE, WIDEST_WITH_STAGES
from pallas_kernels.attention.share import Share
from pallas_kernels.attention.slabs import slab_starts, slabs
from pallas_kernels.mosaic.helpers import SLAB, Index, divide, store, tma_buffer, views


class Stream:
    """Iteration ``i`` uses stage ``i % stages``. Every tile that is fetched must be awaited."""

    @staticmethod
    def scratch(cache: jax.Array, stages: int) -> tuple[Any, Any]:
        count = len(slab_starts(cache.shape[-1]))
        full = plgpu.Barrier(num_arrivals=count, num_barriers=stages)
        return tma_buffer((stages, count, TILE, SLAB), cache.dtype), full

    def __init__(self, share: Share, cache_gmem: Any, buffer: Any, full: Any) -> None:
        self.share, self.cache_gmem, self.full = share, cache_gmem, full
        self.smem, self._target = views(buffer)
        self.stages, self.slab_count = self.smem.shape[:2]

    def fetch(self, i: Index) -> None:
        """Starts an iteration's copies. Slots past the end of the cache arrive as zeros."""
        stage = divide(i, self.stages)[1]
        slots_gmem, start, _ = self.share.locate(self.cache_gmem, self.share.first_slot(i))
        for slab, feature in enumerate(slab_starts(self.cache_gmem.shape[-1])):
            source = slots_gmem.at[pl.ds(start, TILE), pl.ds(feature, SLAB)]
            plgpu.copy_gmem_to_smem(source, self._target.at[stage, slab], self.full.at[stage])

    def wait(self, i: Index) -> Index:
        """Waits for an iteration's copies, and returns its stage."""
        stage = divide(i, self.stages)[1]
        plgpu.barrier_wait(self.full.at[stage])
        return stage

    def acquire(self, i: Index, new: Vector | None) -> list[Any]:
        """Waits for a tile, puts any `new` in its slot, and returns its slabs ``[TILE, SLAB]``."""
        stage = self.wait(i)
        if self.cache_gmem.shape[-1] > WIDEST_WITH_STAGES:
            # Given a constant, the compiler keeps every wgmma's address in registers, and spills.
            stage = lax.optimization_barrier(jnp.int32(stage))
        tile_smem = [self.smem.at[stage, slab] for slab in range(self.slab_count)]
        if new is not None:
            offset = self.share.newest - self.share.first_slot(i)
            pl.when(offset < TILE)(lambda: self._append(tile_smem, offset, new))
        return tile_smem

    def release(self, i: Index) -> None:
        """Refills an iteration's stage, once the wgmmas that read it have been awaited."""
        later = i + self.stages
        pl.when(later < self.share.iterations)(lambda: self.fetch(later))

    def _append(self, tile_smem: list[Any], offset: Index, new: Vector) -> None:
        """Puts the new token in the tile and in the cache, once the tile has been copied."""
        index = plgpu.broadcasted_iota(jnp.int32, (TILE, SLAB), 0, layout=new.layout)
        for slab_smem, features in zip(tile_smem, slabs(new.features), strict=True):
            # It fills the unused slots too: they may hold NaN, which a weight of 0 would not hide.
            stored = plgpu.load(slab_smem, layout=new.layout)
            slab_smem[...] = lax.select(index < offset, stored, repeat(features, TILE, new.layout))
        plgpu.commit_smem()
        slots_gmem, slot, exists = self.share.locate(self.cache_gmem, self.share.newest)
        pl.when(exists)(lambda: store(slots_gmem.at[slot], new.features))
