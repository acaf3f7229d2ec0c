"""A cache for a sliding window, whose size does not grow past it.

Its slots are a ring: token p lies in slot ``p % window``. Keys are stored after rope, so their
order does not matter, and a decode step runs on the same kernel as that of a `ContiguousCache`.
"""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp

from jquant.layers.cache import Scores
from jquant.layers.contiguous_cache import ContiguousCache
from jquant.layers.rope import Positions
from pallas_kernels import Implementation


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class WindowCache:
    """An `AttentionCache` with ``min(window, max_length)`` slots."""

    slots: ContiguousCache
    window: int = dataclasses.field(metadata={"static": True})
    max_length: int = dataclasses.field(metadata={"static": True})

    def grow(self, max_length: int) -> WindowCache:
        return WindowCache(self.slots.grow(min(max_length, self.window)), self.window, max_length)

    def attend(
        self,
        q: jax.Array,
        k: jax.Array | None,
        v: jax.Array | None,
        positions: Positions,
        scores: Scores,
        implementation: Implementation | None,
    ) -> tuple[jax.Array, WindowCache]:
        assert k is not None and v is not None  # A cache that layers share holds every token.
        if self.max_length < self.window:  # The ring never wraps around.
            mixed, slots = self.slots.attend(q, k, v, positions, scores, implementation)
        elif q.shape[1] == 1 and positions.offset is not None:
            scores = scores._replace(window=None, ring=True)
            mixed, slots = self.slots.attend(q, k, v, positions, scores, implementation)
        else:
            mixed, slots = self._many(q, k, v, positions, scores, implementation)
        return mixed, dataclasses.replace(self, slots=slots)

    def _many(
        self,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        positions: Positions,
        scores: Scores,
        implementation: Implementation | None,
    ) -> tuple[jax.Array, ContiguousCache]:
        """Unrolls the ring, attends with the new tokens after it, and rolls the newest up again."""
        ring, (batch, time) = self.window, q.shape[:2]
        positions = positions.fitting(self.max_length)
        if positions.offset is None:
            before = dropped = jnp.zeros((batch, 1), jnp.int32)
            unrolled = ContiguousCache(*(jnp.zeros_like(x.swapaxes(1, 2)) for x in (k, v)))
        else:
            before = positions.offset[:, :1]
            dropped = (before - ring).clip(0)
            unrolled = _take(self.slots, (dropped + jnp.arange(ring)) % ring).grow(ring + time)
            positions = positions._replace(offset=positions.offset - dropped)
        mixed, unrolled = unrolled.attend(q, k, v, positions, scores, implementation)
        added = time if positions.mask is None else positions.mask.sum(axis=1, keepdims=True)
        newest = before + added - 1
        tokens = newest - (newest - jnp.arange(ring)) % ring
        return mixed, _take(unrolled, tokens - dropped)


def _take(cache: ContiguousCache, slots: jax.Array) -> ContiguousCache:
    """The slots ``[batch, count]`` of each row. One that does not exist gets the nearest."""
    index = slots.clip(0, cache.max_length - 1)[:, None, :, None]
    return ContiguousCache(*(jnp.take_along_axis(x, index, 2, mode="clip") for x in cache))
