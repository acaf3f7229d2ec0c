"""Cuts a packed weight into pieces of whole tiles, one for each device.

Where a device's share is no multiple of a tile, each piece has padding of its own. Here 200 outputs
go to two devices:

    whole   | 64 | 64      | 64 | 8 .......|
    cut     | 64 | 36 .....| 64 | 36 ......|
"""

import functools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import TILE_K, Layout, map_blocks, pack, unpack

_BLOCK_TILES = 256  # Tiles repacked at a time: this bounds the temporaries.


class Pieces(NamedTuple):
    """One axis of a weight, as a row of equal pieces. With no padding, each tile is a piece.

    Attributes:
        size: The outputs or inputs in a piece.
        slots: The room that a piece takes: a multiple of `tile`.
        tile: A tile's extent along this axis.
    """

    size: int
    slots: int
    tile: int

    @classmethod
    def of(cls, size: int, tile: int) -> Self:
        """Pieces that can be dealt out `size` outputs or inputs at a time."""
        return cls(size, size + -size % tile, tile) if size % tile else cls(tile, tile, tile)

    def fit(self, tiles: int) -> bool:
        """Whether this many tiles are whole pieces."""
        return tiles * self.tile % self.slots == 0

    def length(self, tiles: int) -> int:
        """The outputs or inputs in this many tiles."""
        return tiles * self.tile * self.size // self.slots

    def have_gaps(self, length: int) -> bool:
        """Whether padding stands between `length` outputs or inputs, not just after them."""
        return length > self.size != self.slots

    def slot_of(self, index: jax.Array) -> jax.Array:
        return index + index // self.size * (self.slots - self.size)

    def spread(self, x: jax.Array) -> jax.Array:
        """Puts zeros in the gaps of the last axis."""
        if not self.have_gaps(x.shape[-1]):
            return x
        count = x.shape[-1] // self.size
        pieces = x.reshape(*x.shape[:-1], count, self.size)
        pieces = jnp.pad(pieces, [(0, 0)] * x.ndim + [(0, self.slots - self.size)])
        return pieces.reshape(*x.shape[:-1], count * self.slots)

    def collect(self, x: jax.Array) -> jax.Array:
        """Drops the gaps from the last axis, if it holds several pieces."""
        if x.shape[-1] <= self.slots or self.size == self.slots:
            return x
        count = x.shape[-1] // self.slots
        pieces = x.reshape(*x.shape[:-1], count, self.slots)[..., : self.size]
        return pieces.reshape(*x.shape[:-1], count * self.size)

    def span(self, length: int) -> int:
        """The slots that `collect` needs for `length` outputs or inputs."""
        return length // self.size * self.slots if self.have_gaps(length) else length


@functools.partial(jax.jit, static_argnames=("layouts", "axis", "old", "new"))
def recut(
    tiles: jax.Array, layouts: tuple[Layout, Layout], axis: int, old: Pieces, new: Pieces
) -> jax.Array:
    """Repacks the outputs (`axis` 0) or inputs (1) from `old` pieces into `new` ones.

    Inputs must be cut between scale blocks, unless a row has one scale throughout. The two
    `layouts`, old and new, may differ in their `scale_rows`.
    """
    if tiles.ndim > 3:
        return jax.lax.map(lambda layer: recut(layer, layouts, axis, old, new), tiles)
    index = np.arange(old.length(tiles.shape[axis]))
    source = np.full(len(index) // new.size * new.slots, tiles.shape[axis] * old.tile, np.int32)
    source[new.slot_of(index)] = old.slot_of(index)  # type: ignore[arg-type]

    def move(part: jax.Array) -> jax.Array:
        block = tiles.shape[axis] * old.tile // part.shape[axis]  # What one item of it covers.
        return jnp.take(part, source[::block] // block, axis, mode="fill", fill_value=0)

    def repack(block: jax.Array) -> jax.Array:
        return pack(*jax.tree.map(move, unpack(block, layouts[0])), layouts[1])

    most = _BLOCK_TILES // tiles.shape[axis]
    if axis == 1:
        return map_blocks(repack, tiles, most=most)
    by_inputs = tiles.swapaxes(0, 1)
    return map_blocks(lambda block: repack(block.swapaxes(0, 1)), by_inputs, most=most, out_axis=1)


@functools.partial(jax.jit, static_argnames=("in_features", "k_tiles", "grid"))
def recut_ordered(
    tiles: jax.Array, order: jax.Array, in_features: int, k_tiles: int, grid: tuple[int, ...]
) -> tuple[jax.Array, jax.Array]:
    """Gives an ordered weight `k_tiles` tiles along its inputs, by adding or dropping empty ones.

    Its positions can be cut between any two tiles, since the order names the input at each. The
    order comes back as ``[*grid, positions of a piece]``, so that one spec fits it and the tiles.
    """
    stack, extra = tiles.shape[:-3], max(k_tiles - tiles.shape[-2], 0)
    order = order[..., 0, :, :].reshape(*stack, -1) if order.ndim == tiles.ndim else order
    after = [(0, 0)] * len(stack)
    tiles = jnp.pad(tiles[..., :k_tiles, :], [*after, (0, 0), (0, extra), (0, 0)])
    order = order[..., : k_tiles * TILE_K]
    order = jnp.pad(order, [*after, (0, extra * TILE_K)], constant_values=in_features)
    if grid:
        order = order.reshape(*stack, 1, grid[1], -1).repeat(grid[0], axis=-3)
    return tiles, order
