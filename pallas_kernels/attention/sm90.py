"""Hopper's `Pipeline`: TMA and wgmma.

Pallas's automatic barriers stay on. They delay a copy into a stage, or a store of the next weights,
until all four warps have finished the wgmmas that read the old contents.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention.pipeline import KEYS, VALUES, Slabs
from pallas_kernels.attention.plan import TILE, WIDEST_WITH_STAGES
from pallas_kernels.attention.share import Share
from pallas_kernels.attention.slabs import slab_starts
from pallas_kernels.mosaic.helpers import SLAB, SWIZZLED, Index, divide, loop, tma_buffer, views


class Sm90Pipeline:
    """Keys and values have a ring each, in which iteration ``i`` uses stage ``i % stages``."""

    name = "decode_attention"

    @staticmethod
    def scratch(cache: jax.Array, stages: int, heads: int) -> dict[str, Any]:
        count = len(slab_starts(cache.shape[-1]))
        full = plgpu.Barrier(num_arrivals=count, num_barriers=stages)
        ring = tma_buffer((stages, count, TILE, SLAB), cache.dtype), full
        weights = plgpu.SMEM((heads, TILE), cache.dtype, transforms=SWIZZLED)
        return {"keys_ring": ring, "values_ring": ring, "weights_smem": weights}

    def __init__(self, share: Share, cache_gmem: tuple[Any, Any], scratch: dict[str, Any]) -> None:
        self.share, self.cache_gmem, self.weights_smem = share, cache_gmem, scratch["weights_smem"]
        rings = scratch["keys_ring"], scratch["values_ring"]
        self.rings_smem, self.targets = zip(*(views(buffer) for buffer, _ in rings), strict=True)
        self.full = [full for _, full in rings]
        self.stages, self.slab_count = self.rings_smem[KEYS].shape[:2]
        self.head_dim = cache_gmem[KEYS].shape[-1]

    def start(self) -> None:
        self._fetch_both(0)

    def fill(self) -> None:
        loop(1, jnp.minimum(self.share.iterations, self.stages), self._fetch_both)

    def acquire(self, kind: int, i: Index) -> Slabs:
        stage = divide(i, self.stages)[1]
        plgpu.barrier_wait(self.full[kind].at[stage])
        if self.head_dim > WIDEST_WITH_STAGES:
            # Given a constant, the compiler keeps every wgmma's address in registers, and spills.
            stage = lax.optimization_barrier(jnp.int32(stage))
        return [self.rings_smem[kind].at[stage, slab] for slab in range(self.slab_count)]

    def release(self, kind: int, i: Index) -> None:
        later = i + self.stages
        pl.when(later < self.share.iterations)(lambda: self._fetch(kind, later))

    def drain(self) -> None:
        if self.share.splits > 1:

            @pl.when(self.share.iterations == 0)
            def _() -> None:
                for full in self.full:
                    plgpu.barrier_wait(full.at[0])

    def publish(self) -> None:
        plgpu.commit_smem()

    def scores(self, keys_smem: Slabs, queries_smem: Any) -> jax.Array:
        def multiply(scores_ref: Any) -> jax.Array:
            for slab, slab_smem in enumerate(keys_smem):
                plgpu.wgmma(scores_ref, slab_smem, queries_smem.at[slab].T)
            return scores_ref[...]

        return pl.run_scoped(multiply, plgpu.ACC((TILE, queries_smem.shape[1]), jnp.float32))

    def mix(self, values_smem: Slabs, weights: jax.Array) -> list[jax.Array]:
        def multiply(*sum_refs: Any) -> list[jax.Array]:
            for sum_ref, slab_smem in zip(sum_refs, values_smem, strict=True):
                plgpu.wgmma(sum_ref, slab_smem.T, self.weights_smem.T)
            return [sum_ref[...] for sum_ref in sum_refs]

        self.weights_smem.T[...] = weights
        self.publish()
        accumulator = plgpu.ACC((SLAB, weights.shape[1]), jnp.float32)
        return pl.run_scoped(multiply, *[accumulator] * len(values_smem))

    def _fetch_both(self, i: Index) -> None:
        self._fetch(KEYS, i)
        self._fetch(VALUES, i)

    def _fetch(self, kind: int, i: Index) -> None:
        stage, to, full = divide(i, self.stages)[1], self.targets[kind], self.full[kind]
        slots_gmem, start, _ = self.share.locate(self.cache_gmem[kind], self.share.first_slot(i))
        for slab, feature in enumerate(slab_starts(self.head_dim)):
            source = slots_gmem.at[pl.ds(start, TILE), pl.ds(feature, SLAB)]
            plgpu.copy_gmem_to_smem(source, to.at[stage, slab], full.at[stage])
