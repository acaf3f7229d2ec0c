"""The new token's queries, key and value: from global memory, through norms and rope."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention.head_ops import rotate_pairs
from pallas_kernels.attention.reference import Inputs
from pallas_kernels.attention.share import Share
from pallas_kernels.attention.slabs import slabs
from pallas_kernels.mosaic.helpers import SLAB, Index
from pallas_kernels.norm import rescale, with_offset
from pallas_kernels.sizes import cdiv


def _blocks(width: int, *warp_dims: Any) -> Any:
    tiling = plgpu.Tiling(((8, width), (8, 8), (2,)))
    return plgpu.Layout.TILED(tiling, warp_dims=warp_dims, lane_dims=(-3, -2), vector_dim=-1)


# A layout for [vectors, features], in blocks of 8 by 32. The warps lie side by side, so a thread
# holds a sixteenth of a vector's features, and with each one the feature that rope pairs it with.
_WIDE = _blocks(32, -4)
# The same for a rope whose pairs lie an odd multiple of 16 apart. Two warps repeat the other two.
_NARROW = _blocks(16, plgpu.Replicated(2), -4)
# A layout in which each warp holds a whole vector, and so can sum it with no barrier.
_IN_EACH_WARP = plgpu.Layout.TILED(
    plgpu.Tiling(((32,), (1,))), warp_dims=(plgpu.Replicated(4),), lane_dims=(-2,), vector_dim=-1
)


class Vector(NamedTuple):
    """A key or a value in registers, and the layout in which `repeat` can stack it."""

    features: jax.Array
    layout: Any


class _Head(NamedTuple):
    gmem: Any
    features: jax.Array


class NewToken:
    """Loads the part of the token that belongs to a block's key head."""

    def __init__(self, share: Share, group: int, gmem: Inputs, append: bool) -> None:
        row, kv_heads, self._norms = share.row, gmem.keys.shape[1], gmem.norms
        self._layout = _NARROW if gmem.cos.shape[1] % 32 else _WIDE
        key_head = kv_heads * group + share.kv_head
        self._queries = [self._head(gmem, row, share.kv_head * group + i) for i in range(group)]
        self._key = self._head(gmem, row, key_head) if append else None
        self._value = self._head(gmem, row, key_head + kv_heads) if append else None
        self._cos, self._sin = self._load(gmem.cos.at[row]), self._load(gmem.sin.at[row])

    def key(self) -> Vector | None:
        """After its norm and rope; None if there is nothing to append."""
        if self._key is None:
            return None
        key = self._normed(self._key, self._norms.key)
        return Vector(rotate_pairs(key, self._cos, self._sin), self._layout)

    def value(self) -> Vector | None:
        if self._value is None:
            return None
        return Vector(self._normed(self._value, self._norms.value), self._layout)

    def query_slabs(self) -> list[jax.Array]:
        """``[padded(group), SLAB]`` each, after their norm and rope."""
        count, layout = padded(len(self._queries)), self._layout
        stacked = self._stack([query.features for query in self._queries])
        if self._norms.query is not None:
            like = self._queries[0].features.shape
            factors = [jnp.full(like, self._inverse_rms(query)) for query in self._queries]
            weight = repeat(self._factor(self._norms.query), count, layout)
            stacked = rescale(stacked, self._stack(factors), weight)
        angles = (repeat(x, count, layout) for x in (self._cos, self._sin))
        *others, last = slabs(rotate_pairs(stacked, *angles))
        if overlap := -stacked.shape[1] % SLAB:
            feature = plgpu.broadcasted_iota(jnp.int32, last.shape, 1, layout=layout)
            last = lax.select(feature < overlap, jnp.zeros_like(last), last)
        return [*others, last]

    def _stack(self, vectors: list[jax.Array]) -> jax.Array:
        """``[padded(group), head_dim]``. The padding repeats the first vector."""
        count, layout = padded(len(vectors)), self._layout
        stacked = repeat(vectors[0], count, layout)
        index = plgpu.broadcasted_iota(jnp.int32, stacked.shape, 0, layout=layout)
        for i, vector in enumerate(vectors[1:], 1):
            stacked = lax.select(index == i, repeat(vector, count, layout), stacked)
        return stacked

    def _normed(self, head: _Head, weight_gmem: Any | None) -> jax.Array:
        if weight_gmem is None:
            return head.features
        return rescale(head.features, self._inverse_rms(head), self._factor(weight_gmem))

    def _factor(self, weight_gmem: Any) -> jax.Array:
        return with_offset(self._load(weight_gmem), self._norms.offset)

    def _inverse_rms(self, head: _Head) -> jax.Array:
        """Loads the head again, in two pieces: Mosaic would merge equal loads, in one layout."""
        size = len(head.features)
        pieces = (head.gmem.at[place] for place in (pl.ds(0, 32), pl.ds(32, size - 32)))
        loaded = [plgpu.load(piece, layout=_IN_EACH_WARP, optimized=False) for piece in pieces]
        whole = jnp.concatenate(loaded).astype(jnp.float32)
        return lax.rsqrt((whole * whole).sum() / size + self._norms.epsilon)

    def _head(self, gmem: Inputs, *at: Index) -> _Head:
        return _Head(gmem.qkv.at[at], self._load(gmem.qkv.at[at]))

    def _load(self, vector_gmem: Any) -> jax.Array:
        return plgpu.load(vector_gmem, layout=self._layout.reduce(0), optimized=False)


def padded(group: int) -> int:
    """The heads that a block computes: a tensor core's columns come in eights."""
    return cdiv(group, 8) * 8


def repeat(vector: jax.Array, count: int, layout: Any) -> jax.Array:
    """``[count, features]``."""
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, (count, len(vector)), (1,)), layout)
