"""The `Pipeline` for every card since Ampere: `cp.async` and `mma`, within 99 KB of shared memory.

Keys and values take turns in one ring, so that a head of 512 can do with a single stage:

    tile    keys 0   values 0   keys 1   values 1   keys 2 ...
    stage   0        1          2        0          1             with three stages

Each tile is one batch of copies, which is empty past the block's last iteration. So whenever a tile
is acquired, exactly ``stages - 1`` batches have been committed after its own.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import target
from pallas_kernels.attention.pipeline import KEYS, Slabs
from pallas_kernels.attention.plan import TILE
from pallas_kernels.attention.share import Share
from pallas_kernels.attention.slabs import slab_starts
from pallas_kernels.attention.softmax import zeros
from pallas_kernels.mosaic import cp_async
from pallas_kernels.mosaic.helpers import SLAB, SWIZZLED, Index, divide


class Sm80Pipeline:
    """Pallas's automatic barriers surround the block's own stores to shared memory."""

    name = "decode_attention_sm80"

    @staticmethod
    def scratch(cache: jax.Array, stages: int, heads: int) -> dict[str, Any]:
        shape = stages, len(slab_starts(cache.shape[-1])), TILE, SLAB
        # Only Hopper can transpose as it stores, so the weights are transposed as they are loaded.
        in_eights = (plgpu.TilingTransform((8, 8)),)  # type: ignore[abstract]
        weights = plgpu.SMEM((TILE, heads), cache.dtype, transforms=in_eights)
        return {"ring": plgpu.SMEM(shape, cache.dtype, transforms=SWIZZLED), "weights": weights}

    def __init__(self, share: Share, cache_gmem: tuple[Any, Any], scratch: dict[str, Any]) -> None:
        self.share, self.cache_gmem = share, cache_gmem
        self.ring_smem, self.weights_smem = scratch["ring"], scratch["weights"]
        self.stages, self.slab_count = self.ring_smem.shape[:2]
        self.features = slab_starts(cache_gmem[KEYS].shape[-1])

    def start(self) -> None:
        for tile in range(min(2, self.stages)):
            self._fetch(tile, 0)
            cp_async.commit()

    def fill(self) -> None:
        for tile in range(2, self.stages):
            self._fetch_if_any(tile % 2, tile // 2)

    def acquire(self, kind: int, i: Index) -> Slabs:
        cp_async.wait(pending=self.stages - 1)
        stage = self._stage(kind, i)
        return [self.ring_smem.at[stage, slab] for slab in range(self.slab_count)]

    def release(self, kind: int, i: Index) -> None:
        cp_async.sync()  # Every warp has read the stage.
        ahead, later_kind = divmod(kind + self.stages, 2)
        self._fetch_if_any(later_kind, i + ahead)

    def drain(self) -> None:
        cp_async.wait(pending=0)

    def publish(self) -> None:
        pass

    def scores(self, keys_smem: Slabs, queries_smem: Any) -> jax.Array:
        total = zeros(TILE, queries_smem.shape[1])
        for slab, slab_smem in enumerate(keys_smem):
            total = _mma(total, slab_smem, _right_operand(queries_smem.at[slab].T))
        return total

    def mix(self, values_smem: Slabs, weights: jax.Array) -> list[jax.Array]:
        self.weights_smem[...] = weights  # Each warp has a quarter of them, and needs all.
        every = _right_operand(self.weights_smem)
        return [_mma(zeros(SLAB, every.shape[1]), slab_smem.T, every) for slab_smem in values_smem]

    def _stage(self, kind: int, i: Index) -> Index:
        return divide(2 * i + kind, self.stages)[1]

    def _fetch_if_any(self, kind: int, i: Index) -> None:
        pl.when(i < self.share.iterations)(lambda: self._fetch(kind, i))
        cp_async.commit()

    def _fetch(self, kind: int, i: Index) -> None:
        slots_gmem, start, _ = self.share.locate(self.cache_gmem[kind], self.share.first_slot(i))
        cp_async.copy_rows(slots_gmem, start, self.features, self.ring_smem, self._stage(kind, i))


def _right_operand(smem: Any) -> jax.Array:
    return plgpu.load(smem, layout=plgpu.Layout.MMA_RHS(smem.dtype))


def _mma(total: jax.Array, left_smem: Any, right: jax.Array) -> jax.Array:
    left = plgpu.load(left_smem, layout=plgpu.Layout.MMA_LHS(right.dtype))
    if target.interpreting():  # The interpreter has no mma.
        return total + jnp.dot(left, right, preferred_element_type=jnp.float32)
    return plgpu.mma(total, left, right)
