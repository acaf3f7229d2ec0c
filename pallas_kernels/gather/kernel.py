"""The gather kernels, for the compressed-tensors layout and for the GEMM's.

Each thread makes 16 bytes of the output at a time, so that a warp's stores are contiguous; that is
what makes it run at memory bandwidth. Threads are spread over both rows and columns, so
narrow rows leave none idle. The two layouts differ only in how a thread reads its few weights.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from pallas_kernels.gather.ids import resolve_ids
from pallas_kernels.layout.encodings import ENCODINGS
from pallas_kernels.layout.tiles import LANES, TILE_K, TILE_N, Layout, Section
from pallas_kernels.mosaic import per_thread
from pallas_kernels.mosaic.bit_fields import divide, field, load_bits, load_word, u32
from pallas_kernels.sizes import cdiv

Piece = tuple[list[jax.Array], jax.Array]  # Adjacent unscaled weights, and the scale they share.

_MOST_PIECES = 4  # For each thread. More loads in flight gained nothing on an H100.
_BLOCKS_TO_FILL = 2048  # Threads take several pieces only if that still leaves this many blocks.


@functools.partial(jax.jit, static_argnames=("hidden", "bits"))
def stored_rows(
    ids: jax.Array, packed: jax.Array, scales: jax.Array, hidden: int, bits: int
) -> jax.Array:
    """As `reference.stored_rows`."""
    group_size = hidden // scales.shape[1]
    count = math.gcd(16 // scales.dtype.itemsize, group_size)
    per_load, zero = min(count, 4 if bits == 8 else 8), 2 ** (bits - 1)

    def read(packed_gmem: Any, scales_gmem: Any, row: jax.Array, column: jax.Array) -> Piece:
        unscaled = []
        for first in range(0, count, per_load):
            word = load_bits(packed_gmem, row, (column + u32(first)) * u32(bits), per_load * bits)
            # The zero point is a constant, so `field` subtracts it at no extra cost.
            unscaled += [field(word, i * bits, bits, minus=zero) for i in range(per_load)]
        return unscaled, per_thread.load(scales_gmem, row, divide(column, group_size)[0])[0]

    return _gather(read, ids, (packed, scales), (len(packed), hidden), scales.dtype, count)


@functools.partial(jax.jit, static_argnames=("layout", "shape", "dtype"))
def tiled_rows(
    ids: jax.Array, tiles: jax.Array, layout: Layout, shape: tuple[int, int], dtype: DTypeLike
) -> jax.Array:
    """As `reference.tiled_rows`, but without the padding."""
    count = 16 // jnp.dtype(dtype).itemsize
    n, k = shape
    read = functools.partial(_read_tiled, layout, count)
    table = tiles.reshape(len(tiles), -1)
    return _gather(read, ids, (table,), (n, k + -k % count), dtype, count)[:, :k]


def _gather(
    read: Callable[..., Piece],
    ids: jax.Array,
    tables: tuple[jax.Array, ...],
    shape: tuple[int, int],
    dtype: DTypeLike,
    count: int,
) -> jax.Array:
    """``read(*tables, row, column)`` gives a piece: `count` adjacent elements of the output."""
    rows, width = shape
    total = len(ids) * width // count
    each = int(np.clip(total // (per_thread.THREADS * _BLOCKS_TO_FILL), 1, _MOST_PIECES))

    def kernel(ids_gmem: Any, *refs: Any) -> None:
        *table_refs, out_gmem = refs
        first = per_thread.grid_ids(each * per_thread.THREADS)
        writes = []
        for i in range(each):  # Every load starts before the first store.
            piece = first + u32(i * per_thread.THREADS)
            position, column = divide(jnp.minimum(piece, u32(total - 1)), width // count)
            column *= u32(count)
            row, valid = resolve_ids(per_thread.load(ids_gmem, 0, position)[0], rows)
            unscaled, scale = read(*table_refs, row.astype(u32), column)
            scale = jnp.where(valid, scale.astype(jnp.float32), np.float32("nan"))
            writes.append((position, column, [x * scale for x in unscaled], piece < u32(total)))
        for write in writes:
            per_thread.store(out_gmem, *write)

    grid = {"block": cdiv(total, each * per_thread.THREADS)}
    out_type = jax.ShapeDtypeStruct((len(ids), width), dtype)
    return per_thread.launch(kernel, out_type, grid, "dequant_gather")(ids[None], *tables)


def _read_tiled(layout: Layout, count: int, tiles_gmem: Any, row: Any, column: Any) -> Piece:
    """Adjacent inputs are the same register ``j`` of adjacent lanes; see `layout/tiles.py`."""
    bits, encoding = layout.bits, ENCODINGS[layout.encoding]
    (n_tile, row), (k_tile, k) = divide(row, TILE_N), divide(column, TILE_K)
    tile = k_tile * u32(layout.words)

    def item_word(section: Section) -> jax.Array:
        """A word that starts with this piece's scale or extra."""
        shared_row = row if section.rows == 1 else divide(row, section.rows)[0]
        item = shared_row * u32(section.count) + divide(k, section.block)[0]
        first_bit = item * u32(section.bits)
        word = load_word(tiles_gmem, n_tile, tile + u32(section.start) + (first_bit >> u32(5)))
        return word >> (first_bit & u32(31))

    def number(word: jax.Array, shift: int, width: int) -> jax.Array:
        """A field, in the type that the encoding computes with."""
        if encoding.values is None:
            return field(word, shift, width)
        return lax.bitcast_convert_type(word >> u32(shift) & u32(2**width - 1), jnp.int32)

    scales, *others = layout.sections
    extras = [number(item_word(section), 0, section.bits) for section in others]
    j, in_register = divide(k, 8)
    index, shift = divide(j * u32(bits), 16)
    unscaled = []
    for i in range(count // 2):
        lane = tile + (row * u32(LANES) + (in_register >> u32(1)) + u32(i)) * u32(bits)
        pair = load_word(tiles_gmem, n_tile, lane + index) >> shift
        if 16 % bits:  # The codes may go on in the lane's next word.
            held = ((u32(0x10000) >> shift) - u32(1)) * u32(0x10001)
            rest = load_word(tiles_gmem, n_tile, lane + index + u32(1)) << (u32(16) - shift)
            pair = (pair & held) | (rest & ~held)
        unscaled += [encoding.unscaled(number(pair, 16 * odd, bits), *extras) for odd in range(2)]
    return unscaled, layout.as_scales(item_word(scales))
