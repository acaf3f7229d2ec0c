"""Which tokens a block attends to.

The tiles that hold a row's visible tokens go to its blocks in turn. With three splits:

    slots   | before the window | visible tokens ...... new | unused
    tiles   |      |      |  0   |  1   |  2   |  0   |  1   |      |   <- the split that takes it

So one block alone reads the tile of the new token's slot, and that block writes the token.

A block takes one tile in each iteration. It starts with its oldest, which it can fetch before it
knows the row's length. It then goes backwards from its newest, so that it writes the token while
later copies are in flight.
"""

from typing import Any

import jax.numpy as jnp
from jax import lax

from pallas_kernels.attention.plan import TILE, Plan
from pallas_kernels.attention.reference import Options
from pallas_kernels.mosaic.helpers import Index, divide


class Share:
    """The current block's part of the work."""

    def __init__(
        self,
        lengths_gmem: Any,
        pages_gmem: Any | None,
        rows_shape: tuple[int, ...],
        plan: Plan,
        options: Options,
    ) -> None:
        (_, kv_heads, max_length, _), window = rows_shape, options.window
        self.pages_gmem, splits, block = pages_gmem, plan.splits, lax.axis_index("block")
        row_and_head, self.split = divide(block, 1 if plan.clustered else splits)
        if plan.clustered:
            self.split = lax.axis_index("rank")
        self.row, self.kv_head = divide(row_and_head, kv_heads)
        self.splits, length = splits, lengths_gmem[self.row]
        # The last and the first slot that the new token sees, clamped into the cache.
        self.newest = jnp.minimum(jnp.maximum(length, 0), max_length - 1)
        self.oldest = 0 if window is None else jnp.maximum(self.newest - (window - 1), 0)
        # The new token's own slot. `fits` is False if that lay outside the cache.
        self.slot, self.fits = self.newest, self.newest == length
        if options.ring:
            self.slot, self.fits = divide(jnp.maximum(length, 0), max_length)[1], length >= 0
        self._first_tile = divide(self.oldest, TILE)[0] + self.split
        last_tile = divide(self.newest, TILE)[0]
        self.iterations = divide(last_tile - self._first_tile + splits, splits)[0]

    def first_slot(self, i: Index) -> Index:
        """Where the tile of iteration `i` starts."""
        if not isinstance(i, int) or i > 0:
            i = jnp.where(i == 0, 0, self.iterations - i)
        # Always traced: Pallas refuses a static slice that passes the end of a short cache.
        return (self._first_tile + i * self.splits + 0 * self.row) * TILE

    def locate(self, cache_gmem: Any, slot: Index) -> tuple[Any, Index, Any]:
        """The row or page ``[slots, head_dim]`` with `slot`, the place there, and if it exists.

        A page that does not exist is clamped into the pool, so it is safe to read.
        """
        if self.pages_gmem is None:
            return cache_gmem.at[self.row, self.kv_head], slot, self.fits
        index, place = divide(slot, TILE)
        listed = self.pages_gmem[self.row, jnp.minimum(index, self.pages_gmem.shape[1] - 1)]
        page = jnp.minimum(jnp.maximum(listed, 0), cache_gmem.shape[0] - 1)
        return cache_gmem.at[page, self.kv_head], place, self.fits & (page == listed)
