"""A cache whose rows keep their tokens in one pool of pages, and may share them."""

from __future__ import annotations

import dataclasses

import jax

from jquant.layers.cache import Scores
from jquant.layers.contiguous_cache import attend_one_token
from jquant.layers.rope import Positions
from pallas_kernels import Implementation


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
        k: jax.Array | None,
        v: jax.Array | None,
        positions: Positions,
        scores: Scores,
        implementation: Implementation | None,
    ) -> tuple[jax.Array, PagedCache]:
        arrays, pages = (q, k, v, self.keys, self.values), positions.pages
        assert pages is not None
        mixed, keys, values = attend_one_token(*arrays, positions, scores, implementation, pages)
        return mixed, PagedCache(keys, values, self.max_length)
