"""Which tokens a block attends to.

The tiles that hold a row's visible tokens are dealt to its blocks in turn. With three splits:

    slots   | before the window | visible tokens ...... new | unused
    tiles   |      |      |  0   |  1   |  2   |  0   |  1   |      |   <- the split that takes it

So one block alone reads the tile of the new token's slot, and that block writes the token.

A block starts with its oldest tile, which it can ask for before it knows the row's length. It then
goes back from its newest, so that it writes the token while later copies are on their way.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.attention.plan import TILE
from pallas_kernels.mosaic.helpers import Index, divide


@dataclasses.dataclass
class Share:
    """One block's part of the work."""

    row: Index
    kv_head: Index
    split: Index
    splits: int
    oldest: Index  # The first slot that the new token sees.
    newest: Index  # The new token's slot, moved into the cache if it lies outside.
    fits: jax.Array  # Whether it lay inside.

    @classmethod
    def here(
        cls, lengths_gmem: Any, cache_shape: tuple[int, ...], splits: int, window: int | None
    ) -> "Share":
        _, kv_heads, max_length, _ = cache_shape
        row_and_head, split = divide(lax.axis_index("block"), splits)
        row, kv_head = divide(row_and_head, kv_heads)
        length = lengths_gmem[row]
        newest = jnp.minimum(jnp.maximum(length, 0), max_length - 1)
        oldest = 0 if window is None else jnp.maximum(newest - (window - 1), 0)
        return cls(row, kv_head, split, splits, oldest, newest, fits=newest == length)

    def __post_init__(self) -> None:
        self._first_tile = divide(self.oldest, TILE)[0] + self.split
        last_tile = divide(self.newest, TILE)[0]
        self.steps = divide(last_tile - self._first_tile + self.splits, self.splits)[0]

    def first_slot(self, step: Index) -> Index:
        """Where the tile of one of the block's steps starts."""
        if not isinstance(step, int) or step > 0:
            step = jnp.where(step == 0, 0, self.steps - step)
        # Always traced: Pallas refuses a static slice that passes the end of a short cache.
        return (self._first_tile + step * self.splits + 0 * self.row) * TILE
