"""A cache whose rows keep their tokens in one pool of pages, and may share them."""

from __future__ import annotations

import dataclasses

import jax

from jquant.layers.cache import Scores
from jquant.layers.contiguous_cache import ContiguousCache, attend_one_token
from jquant.layers.rope import Positions
from pallas_kernels import Implementation, read_pages, rotate, write_pages


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PagedCache:
    """An `AttentionCache` for decode steps, whose page table is `Positions.pages`.

    Keys, after rope, and values are ``[pages, kv_heads, PAGE_SIZE, head_dim]``.
    """

    keys: jax.Array
    values: jax.Array
    max_length: int = dataclasses.field(metadata={"static": True})

    def grow(self, max_length: int) -> PagedCache:
        return dataclasses.replace(self, max_length=max_length)

    def attend(
        self,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        positions: Positions,
        scores: Scores,
        implementation: Implementation | None,
    ) -> tuple[jax.Array, PagedCache]:
        pages, offset = positions.pages, positions.offset
        assert pages is not None and offset is not None and q.shape[1] == 1
        if scores.sinks is None:
            arrays = q, k, v, self.keys, self.values
            mixed, keys, values = attend_one_token(*arrays, positions, scores, implementation)
            return mixed, PagedCache(keys, values, self.max_length)
        k = rotate(k, positions.cos, positions.sin)
        keys = write_pages(self.keys, pages, k[:, 0], offset[:, 0])
        values = write_pages(self.values, pages, v[:, 0], offset[:, 0])
        cache = PagedCache(keys, values, self.max_length)
        return cache.read(q, positions, scores, implementation), cache

    def read(
        self,
        q: jax.Array,
        positions: Positions,
        scores: Scores,
        implementation: Implementation | None,
    ) -> jax.Array:
        """As `ContiguousCache.read`."""
        assert positions.pages is not None
        rows = (read_pages(pool, positions.pages) for pool in (self.keys, self.values))
        return ContiguousCache(*rows).read(q, positions, scores, implementation)
