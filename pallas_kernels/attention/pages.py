"""A paged cache, in jnp: all rows keep their tokens in one pool of pages.

The pool is ``[pages, kv_heads, PAGE_SIZE, head_dim]``, and a page table ``[batch, count]`` lists
each row's pages in order. So slot s of row b is slot ``s % PAGE_SIZE`` of page
``table[b, s // PAGE_SIZE]``.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.attention.plan import TILE

PAGE_SIZE = TILE  # So the kernel fetches a page as it does a tile of a contiguous row.


def read_pages(pool: jax.Array, table: jax.Array) -> jax.Array:
    """The rows, ``[batch, kv_heads, slots, head_dim]``. A page that does not exist is clamped."""
    pages = pool[table.clip(0, len(pool) - 1)[:, None], np.arange(pool.shape[1])[:, None]]
    return lax.collapse(pages, 2, 4)


def write_pages(pool: jax.Array, table: jax.Array, new: jax.Array, slots: jax.Array) -> jax.Array:
    """Stores ``[batch, kv_heads, head_dim]`` at each row's slot, if that slot's page exists."""
    entries = table.at[jnp.arange(len(table)), slots // PAGE_SIZE]
    pages = entries.get(mode="fill", fill_value=-1, wrap_negative_indices=False)
    places = pool.at[pages[:, None], np.arange(pool.shape[1]), slots[:, None] % PAGE_SIZE]
    return places.set(new, mode="drop", wrap_negative_indices=False)
