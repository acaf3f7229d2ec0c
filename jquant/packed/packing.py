"""From codes, scales, zero points and groups to the kernels' tiles, and back.

The kernels want scale blocks: 16 to 128 consecutive inputs that share a scale and a zero point. So
the inputs are sorted by group, and each group gets the same number of positions, a multiple of 16.
For ordinary groups that changes nothing. Otherwise (act-order, or an odd group size) an `order`
array names the input at each position; unused positions hold `in_features`, which is no input.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jquant.packed.padding import Pieces
from pallas_kernels import (
    ENCODINGS,
    SCALE_BLOCKS,
    TILE_K,
    TILE_N,
    AnyArray,
    Layout,
    cdiv,
    map_blocks,
    pack,
    pad_to_multiple,
    unpack,
    unpack_fields,
)

_BLOCK_WEIGHTS = 1 << 21  # Weights packed or unpacked at a time: this bounds the temporaries.


@dataclasses.dataclass(frozen=True)
class Packing:
    """The static half of a packed weight.

    It records the padding and not the shape, so that it stays true of one device's share.

    Attributes:
        layout: What a tile holds.
        group_size: Inputs in a group; None for one group per row.
        stride: Positions given to each group; None if there is one group.
        outputs: How the tiles' first axis holds the outputs.
        inputs: How their second axis holds the inputs.
    """

    layout: Layout
    group_size: int | None
    stride: int | None
    outputs: Pieces
    inputs: Pieces

    def shape(self, tiles: jax.Array) -> tuple[int, int]:
        """The ``[out, in]`` that these tiles hold."""
        return self.outputs.length(tiles.shape[-3]), self.inputs.length(tiles.shape[-2])


def axes_of(n: int, k: int, order: AnyArray | None) -> tuple[Pieces, Pieces]:
    """`Packing.outputs` and `Packing.inputs` for a weight ``[n, k]`` in one piece."""
    inputs = Pieces.of(k, TILE_K) if order is None else Pieces(k, order.shape[-1], TILE_K)
    return Pieces.of(n, TILE_N), inputs


def count_groups(in_features: int, group_size: int | None) -> int:
    """Groups in a row; the last may be short."""
    return 1 if group_size is None else cdiv(in_features, group_size)


def layout_for(stride: int | None, encoding: str = "int", **fields: Any) -> Layout:
    """The layout with the longest scale block that stays inside a group, if there is a choice."""
    *longer, shortest = ENCODINGS[encoding].scale_blocks
    block = next((size for size in longer if (stride or TILE_K) % size == 0), shortest)
    return Layout(scale_block=block, encoding=encoding, **fields)


def with_rows_apart(packing: Packing, *boundaries: int) -> Packing:
    """`packing`, changed if need be so that no scale is shared across multiples of `boundaries`."""
    if all(boundary % packing.layout.scale_rows == 0 for boundary in boundaries):
        return packing
    return dataclasses.replace(packing, layout=dataclasses.replace(packing.layout, scale_rows=1))


def plan(
    shape: tuple[int, int], group_size: int | None, g_idx: np.ndarray | None, **layout: Any
) -> tuple[Packing, np.ndarray | None]:
    """How to pack a weight, and its `order` if it needs one. `layout` is as for `layout_for`."""
    k = shape[1]
    stride, order = None, None
    if group_size is not None and (groups := count_groups(k, group_size)) > 1:
        consecutive = np.arange(k) // group_size
        g_idx = consecutive if g_idx is None else g_idx.astype(np.int64)
        sizes = np.bincount(g_idx, minlength=groups)
        stride = cdiv(int(sizes.max()), min(SCALE_BLOCKS)) * min(SCALE_BLOCKS)
        if stride != group_size or not np.array_equal(g_idx, consecutive):
            positions = cdiv((groups - 1) * stride + max(int(sizes[-1]), 1), TILE_K) * TILE_K
            order = np.full(positions, k, np.int32)
            inputs = np.argsort(g_idx, kind="stable")
            gaps = np.arange(groups) * stride - (np.cumsum(sizes) - sizes)
            order[np.arange(k) + gaps[g_idx[inputs]]] = inputs
    return Packing(layout_for(stride, **layout), group_size, stride, *axes_of(*shape, order)), order


def to_tiles(
    parts: Sequence[Any], order: AnyArray | None, packing: Packing, in_features: int
) -> jax.Array:
    """Packs codes (uint8 ``[out, in]``, or rows of 32-bit words), scales, and extras or None."""
    # A transposed NumPy view goes to the device as it lies in memory, and is transposed there.
    transposed = tuple(isinstance(part, np.ndarray) and part.flags.fnc for part in parts)
    parts = [part.T if flip else part for part, flip in zip(parts, transposed, strict=True)]
    return _to_tiles(parts, order, transposed, packing, in_features)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _to_tiles(
    parts: Sequence[jax.Array],
    order: jax.Array | None,
    transposed: tuple[bool, ...],
    packing: Packing,
    in_features: int,
) -> jax.Array:
    parts = [part.T if flip else part for part, flip in zip(parts, transposed, strict=True)]
    layout = packing.layout
    positions = in_features if order is None else len(order)

    def by_block(by_group: jax.Array, block: int) -> jax.Array:
        groups = np.arange(0, positions, block) // (packing.stride or positions)
        return by_group[:, np.minimum(groups, by_group.shape[1] - 1)]

    def pack_block(*blocks: jax.Array) -> jax.Array:
        source, *others = (block.reshape(-1, block.shape[-1]) for block in blocks)
        if source.dtype != jnp.uint8:
            source = unpack_fields(source, layout.bits)[:, :in_features].astype(jnp.uint8)
        scales, *extras = map(by_block, others, (section.block for section in layout.sections))
        return pack(sort_inputs(source, order), scales, extras[0] if extras else None, layout)

    by_tile = (
        pad_to_multiple(matrix, TILE_N, axis=0).reshape(-1, TILE_N, matrix.shape[1])
        for matrix in jax.tree.leaves(parts)
    )
    return map_blocks(pack_block, *by_tile, most=_BLOCK_WEIGHTS // (TILE_N * positions))


@functools.partial(jax.jit, static_argnames="packing")
def from_tiles(
    tiles: jax.Array, order: jax.Array | None, packing: Packing
) -> tuple[jax.Array, jax.Array, Any, jax.Array | None]:
    """Codes ``[out, in]``, scales and any extras ``[out, groups]``, and any group indices.

    Where the extras are micro scales, a row has one scale: ``[out, 1]``.
    """
    (n, k), layout = packing.shape(tiles), packing.layout
    stride = packing.stride or k
    starts = np.arange(count_groups(k, packing.group_size)) * stride

    def codes_of(block: jax.Array) -> jax.Array:
        codes = unpack(block, layout)[0]
        return restore_inputs(codes, order, k).reshape(len(block), TILE_N, k)

    codes = map_blocks(codes_of, tiles, most=_BLOCK_WEIGHTS // (TILE_N * k)).reshape(-1, k)
    _, scales, extras = unpack(tiles, layout)
    of_scales = starts[:1] if layout.has_row_scales else starts
    scales = scales[:n, of_scales // layout.scale_block]
    extras = None if extras is None else extras[:n, starts // layout.sections[-1].block]
    return codes[:n], scales, extras, None if order is None else _positions(order, k) // stride


def sort_inputs(x: jax.Array, order: jax.Array | None) -> jax.Array:
    """Moves the last axis from the inputs' order to the packed order."""
    return x if order is None else jnp.take(x, order, axis=-1, mode="fill", fill_value=0)


def restore_inputs(x: jax.Array, order: jax.Array | None, in_features: int) -> jax.Array:
    """Moves the last axis from the packed order back to the inputs' order; 0 where it has none."""
    if order is None:
        return x[..., :in_features]
    return sort_inputs(x, _positions(order, in_features))


def _positions(order: jax.Array, in_features: int) -> jax.Array:
    """Where each input stands in the packed order; past the end if it is not there."""
    positions = jnp.arange(len(order), dtype=jnp.int32)
    return jnp.full(in_features, len(order), jnp.int32).at[order].set(positions, mode="drop")
