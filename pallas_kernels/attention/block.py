"""What one block of the attention kernel does, on any card.

A block is one warpgroup. It takes one row, one key head with its group of query heads, and a share
of the row's tokens (share.py). The few heads are the narrow right operand of both products:

    scores[token, head]  = keys[token, :] @ queries[head, :].T      pipeline.py, new_token.py
    weights              = 2 ** (scores - peak)                     softmax.py
    sums[feature, head] += values[:, feature].T @ weights[:, head]
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention.head_ops import apply_gate
from pallas_kernels.attention.new_token import NewToken, Vector, repeat
from pallas_kernels.attention.pipeline import KEYS, VALUES, Pipeline, Slabs
from pallas_kernels.attention.plan import TILE
from pallas_kernels.attention.reference import Inputs, Options
from pallas_kernels.attention.share import Share
from pallas_kernels.attention.slabs import slab_starts, slabs
from pallas_kernels.attention.softmax import LOG2_E, MATRIX, Sums
from pallas_kernels.mosaic import overlap
from pallas_kernels.mosaic.helpers import SLAB, Index, store


@dataclasses.dataclass
class Block:
    share: Share
    pipeline: Pipeline
    gmem: Inputs
    options: Options
    group: int
    queries_smem: Any  # [slabs, padded group, SLAB]

    def attend(self) -> Sums:
        """Goes through the block's tokens."""
        share, pipeline, (slab_count, heads, _) = self.share, self.pipeline, self.queries_smem.shape
        pipeline.start()
        token = NewToken(share, self.group, self.gmem, self.options.append)
        # Rope comes after the first copies have started, and runs while they are in flight.
        pipeline.fill()
        for slab, queries in enumerate(token.query_slabs()):
            self.queries_smem[slab] = queries
        pipeline.publish()
        if overlap.is_early():
            overlap.start_next()
        add_tile = functools.partial(self._add_tile, token.key(), token.value())
        sums = Sums.empty(heads, slab_count)
        if self.gmem.sinks is not None:
            sums = sums.with_sinks(self.gmem.sinks.at[share.kv_head], share.split == 0)
        sums = lax.fori_loop(jnp.int32(0), share.iterations, add_tile, sums)
        pipeline.drain()
        return sums

    def store_means(self, heads_gmem: Any, means: jax.Array) -> None:
        """Stores a head for each column. Pallas cannot slice one, so a masked sum gets it."""
        column = plgpu.broadcasted_iota(jnp.int32, means.shape, 1, layout=MATRIX)
        results = []
        for i in range(self.group):
            mean = lax.select(column == i, means, jnp.zeros_like(means)).sum(axis=1)
            for place, piece in _pieces(mean, heads_gmem.shape[1]):
                results.append((heads_gmem.at[i, place], self._gated(piece, i, place)))
        for gmem, result in results:  # Each store would delay the gate's next load.
            store(gmem, result.astype(gmem.dtype))

    def _gated(self, mean: jax.Array, i: int, place: Any) -> jax.Array:
        if self.gmem.gate is None:
            return mean
        gate_gmem: Any = self.gmem.gate.at[
            self.share.row, self.share.kv_head * self.group + i, place
        ]
        return apply_gate(mean, plgpu.load(gate_gmem, layout=MATRIX.reduce(1), optimized=False))

    def _add_tile(self, key: Vector | None, value: Vector | None, i: Index, sums: Sums) -> Sums:
        pipeline, scale = self.pipeline, self.options.scale or self.gmem.qkv.shape[-1] ** -0.5
        scores = pipeline.scores(self._acquire(KEYS, i, key), self.queries_smem) * (LOG2_E * scale)
        pipeline.release(KEYS, i)
        sums, weights = sums.weigh(self._mask(i, scores))
        values_smem = self._acquire(VALUES, i, value)
        rounded = plgpu.layout_cast(weights.astype(self.queries_smem.dtype), MATRIX)
        sums = sums.add(pipeline.mix(values_smem, rounded))
        pipeline.release(VALUES, i)
        return sums

    def _mask(self, i: Index, scores: jax.Array) -> jax.Array:
        offset = plgpu.broadcasted_iota(jnp.int32, scores.shape, 0, layout=MATRIX)
        slot = offset + self.share.first_slot(i)
        seen = (slot >= self.share.oldest) & (slot <= self.share.newest)
        return lax.select(seen, scores, jnp.full_like(scores, -jnp.inf))

    def _acquire(self, kind: int, i: Index, new: Vector | None) -> Slabs:
        """An iteration's keys or values, with any `new` one in its slot."""
        tile_smem = self.pipeline.acquire(kind, i)
        if new is not None:
            offset = self.share.slot - self.share.first_slot(i)
            is_inside = (offset < TILE) & (offset >= 0) if self.options.ring else offset < TILE
            pl.when(is_inside)(lambda: self._append(kind, tile_smem, offset, new))
        return tile_smem

    def _append(self, kind: int, tile_smem: Slabs, offset: Index, new: Vector) -> None:
        """Puts the new token in the tile and in the cache, once the tile has been copied."""
        index = plgpu.broadcasted_iota(jnp.int32, (TILE, SLAB), 0, layout=new.layout)
        # It fills the unused slots too: they may hold NaN, which a weight of 0 would not hide.
        stays = index < offset
        if self.options.ring:
            stays = (index != offset) & (index <= offset + self.share.newest - self.share.slot)
        for slab_smem, features in zip(tile_smem, slabs(new.features), strict=True):
            stored = plgpu.load(slab_smem, layout=new.layout)
            slab_smem[...] = lax.select(stays, stored, repeat(features, TILE, new.layout))
        self.pipeline.publish()
        cache_gmem = self.gmem.keys if kind == KEYS else self.gmem.values
        slots_gmem, slot, exists = self.share.locate(cache_gmem, self.share.slot)
        pl.when(exists)(lambda: store(slots_gmem.at[slot], new.features))


def _pieces(mean: jax.Array, head_dim: int) -> list[tuple[Any, jax.Array]]:
    """A head's mean comes slab after slab. Where slabs overlap, each goes to its own place."""
    if len(mean) == head_dim:
        return [(slice(None), mean)]
    places = (pl.ds(start, SLAB) for start in slab_starts(head_dim))
    return list(zip(places, slabs(mean), strict=True))
