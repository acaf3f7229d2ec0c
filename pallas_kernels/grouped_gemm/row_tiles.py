"""Cuts groups of rows into tiles of one height, so that shapes do not depend on the groups' sizes.

With sizes 3, 0 and 6, and tiles of 4 rows:

    rows      | a a a c c c c c c |
    tiles     | a a a . | c c c c | c c . . | . . . . |
    experts        0         2         2        unused
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp


def group_ends(sizes: jax.Array, m: int) -> jax.Array:
    """Where each group ends. A negative size counts as 0, and groups are cut off at row `m`."""
    sizes = jnp.clip(sizes, 0, m).astype(jnp.int32)
    return jax.lax.associative_scan(lambda a, b: jnp.minimum(a + b, m), sizes)


def group_of(index: jax.Array, ends: jax.Array) -> jax.Array:
    """The group that holds each index, or the last group for an index past all of them."""
    return jnp.sum(index[:, None] >= ends[:-1], axis=1, dtype=jnp.int32)


def expert_of_each(rows: int, sizes: jax.Array) -> jax.Array:
    """Each row's group; one past the last for a row in no group."""
    return group_of(jnp.arange(rows), jnp.append(group_ends(sizes, rows), rows))


def most_tiles(m: int, groups: int, height: int) -> int:
    """As many tiles as any sizes could need."""
    return (m + min(groups, m) * (height - 1)) // height


class RowTiles(NamedTuple):
    """`most_tiles` tiles. Those in use come first.

    Attributes:
        experts: ``[tiles]``: the group of each.
        rows: ``[tiles, height]``: the row at each place, or M for padding.
        places: ``[M]``: the place of each row; past the last place for a row in no group.
        used: How many tiles hold a row.
    """

    experts: jax.Array
    rows: jax.Array
    places: jax.Array
    used: jax.Array

    @classmethod
    def of(cls, sizes: jax.Array, m: int, height: int) -> Self:
        """The tiles for `m` rows in groups of these sizes, which count as for `group_ends`."""
        count, ends = most_tiles(m, len(sizes), height), group_ends(sizes, m)
        sizes = jnp.diff(ends, prepend=0)
        tiles = (sizes + (height - 1)) // height
        tile_ends = jnp.cumsum(tiles, dtype=jnp.int32)
        padding_before = (tile_ends - tiles) * height - (ends - sizes)
        experts = group_of(jnp.arange(count), tile_ends)
        place = jnp.arange(count * height, dtype=jnp.int32).reshape(count, height)
        rows = place - padding_before[experts, None]
        row = jnp.arange(m, dtype=jnp.int32)
        places = row + padding_before[group_of(row, ends)]
        return cls(
            experts,
            jnp.where(rows < ends[experts, None], rows, m),
            jnp.where(row < ends[-1], places, count * height),
            tile_ends[-1],
        )

    def spread(self, x: jax.Array) -> jax.Array:
        """From ``[M, K]`` to ``[tiles, height, K]``, with zeros for padding."""
        return x.at[self.rows].get(mode="fill", fill_value=0)

    def collect(self, y: jax.Array) -> jax.Array:
        """From ``[tiles, height, N]`` to ``[M, N]``, with zeros for rows in no group."""
        return y.reshape(-1, y.shape[-1]).at[self.places].get(mode="fill", fill_value=0)
