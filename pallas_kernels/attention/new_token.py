"""The new token's queries, key and value: from global memory, through rope, into registers."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention.reference import rotate_pairs
from pallas_kernels.attention.share import Share
from pallas_kernels.mosaic.helpers import SLAB, Index
from pallas_kernels.sizes import cdiv

# A layout for [vectors, features], in blocks of 8 by 32. The warps lie side by side, so a thread
# holds a sixteenth of a vector's features, and with each one the feature that rope pairs it with.
VECTORS = plgpu.Layout.TILED(
    plgpu.Tiling(((8, 32), (8, 8), (2,))), warp_dims=(-4,), lane_dims=(-3, -2), vector_dim=-1
)
FEATURES = VECTORS.reduce(0)


class NewToken:
    """Loads the part of the token that belongs to a block's key head, before rope."""

    def __init__(self, share: Share, group: int, qkv_gmem: Any, cos_gmem: Any, sin_gmem: Any):
        row, kv_heads = share.row, qkv_gmem.shape[1] // (group + 2)
        key_head = kv_heads * group + share.kv_head
        self.queries = [_load(qkv_gmem, row, share.kv_head * group + i) for i in range(group)]
        self.key = _load(qkv_gmem, row, key_head)
        self.value = _load(qkv_gmem, row, key_head + kv_heads)
        self.cos, self.sin = _load(cos_gmem, row), _load(sin_gmem, row)

    def rotated_key(self) -> jax.Array:
        return rotate_pairs(self.key, self.cos, self.sin)

    def rotated_queries(self) -> jax.Array:
        """``[padded(group), head_dim]``. The padding repeats the first query."""
        count = padded(len(self.queries))
        stacked = repeat(self.queries[0], count)
        index = plgpu.broadcasted_iota(jnp.int32, stacked.shape, 0, layout=VECTORS)
        for i, query in enumerate(self.queries[1:], 1):
            stacked = lax.select(index == i, repeat(query, count), stacked)
        return rotate_pairs(stacked, repeat(self.cos, count), repeat(self.sin, count))


def padded(group: int) -> int:
    """The heads that a block computes: a wgmma's columns come in eights."""
    return cdiv(group, 8) * 8


def slabs(x: jax.Array) -> list[jax.Array]:
    """The features of `x`, cut as they are in shared memory."""
    return [x[..., start : start + SLAB] for start in range(0, x.shape[-1], SLAB)]


def repeat(vector: jax.Array, count: int) -> jax.Array:
    """``[count, features]``."""
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, (count, len(vector)), (1,)), VECTORS)


def _load(gmem: Any, *at: Index) -> jax.Array:
    return plgpu.load(gmem.at[at], layout=FEATURES, optimized=False)
