"""The jnp path of the dequant-GEMM: the reference's result, without holding the dense weight.

XLA's CPU back end vectorizes only along the innermost axis of an elementwise loop. So on a CPU the
codes stay in the order of the packed words, and the activations are permuted to match.
"""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.blockwise import map_blocks
from pallas_kernels.dense_product import UNROLLED_ROWS, times_weight
from pallas_kernels.layout.bits import pack_fields, unpack_fields
from pallas_kernels.layout.encodings import E8M0, ENCODINGS, e4m3
from pallas_kernels.layout.tiles import LANES, TILE_K, TILE_N, Layout, dequantize
from pallas_kernels.sizes import pad_to_multiple

T = TypeVar("T")

_CPU_BLOCK_BYTES = 8 << 20  # Temporaries of this size stay in a CPU's cache.


@functools.partial(jax.jit, static_argnames=("layout", "batch_invariant"))
def gemm(x: jax.Array, tiles: jax.Array, layout: Layout, batch_invariant: bool) -> jax.Array:
    """``x @ w.T`` for x ``[M, K]``; the result keeps the padding of N."""

    def product(x: jax.Array) -> jax.Array:
        return lax.platform_dependent(
            pad_to_multiple(x, TILE_K),
            tiles,
            cpu=functools.partial(on_cpu, layout=layout),
            default=functools.partial(_on_accelerator, layout=layout),
        ).astype(x.dtype)

    if batch_invariant:
        # Every row goes through the same program. XLA would fuse a loop of length 1 with its input.
        return lax.map(lambda row: _unfused(lambda: product(row[None])[0], tiles), x)
    return product(x)


def _on_accelerator(x: jax.Array, tiles: jax.Array, layout: Layout) -> jax.Array:
    return times_weight(x, dequantize(tiles, layout), layout.dtype)


def on_cpu(x: jax.Array, tiles: jax.Array, layout: Layout) -> jax.Array:
    """As `gemm`, in float32, for x with the padding of K."""
    m, k = x.shape
    bits = _field_bits(layout)
    # [M, K tiles, word, field, lane, odd] -> [M, K tiles, field of a word, word of a row]
    x = x.astype(jnp.float32).reshape(m, -1, bits, 16 // bits, LANES, 2).transpose(0, 1, 5, 3, 4, 2)
    x = x.reshape(m, -1, 32 // bits, LANES * bits)
    by_words = m <= UNROLLED_ROWS
    tile_row_bytes = TILE_N * k * (m * bits // 8 or 1 if by_words else 4)
    few_rows = _sum_by_scaled_words if _has_byte_scales(layout) else _sum_by_words
    product = functools.partial(few_rows if by_words else _dequantize_and_dot, x, layout)
    y = map_blocks(product, tiles, most=_CPU_BLOCK_BYTES // tile_row_bytes, out_axis=1)
    return y.reshape(m, -1)


def _field_bits(layout: Layout) -> int:
    """The narrowest field that holds a code, divides a word and keeps a word in one scale block."""
    return max(4 if layout.bits == 3 else layout.bits, layout.scales_per_row)


def _whole_field_words(tiles: jax.Array, layout: Layout) -> jax.Array:
    """The code words as int32 ``[N tiles, K tiles, 64, 4 * field bits]``, widened if need be."""
    words, bits = layout.code_words(tiles), _field_bits(layout)
    if bits != layout.bits:
        lanes = words.reshape(*words.shape[:-1], LANES, layout.bits)
        even, odd = (
            pack_fields(unpack_fields(half, layout.bits, 16), bits, 16)
            for half in (lanes, lanes >> 16)
        )
        words = _unfused(lambda: (even | odd << 16).reshape(*words.shape[:-1], -1), tiles)
    return lax.bitcast_convert_type(words, jnp.int32)


def _sum_by_words(x: jax.Array, layout: Layout, tiles: jax.Array) -> jax.Array:
    """Sums ``x * value`` in each word, then in each scale block, and only then scales the sums."""
    bits, m, blocks = _field_bits(layout), len(x), layout.scales_per_row
    sums = _unfused(_word_sums(x, layout, tiles, _add), tiles)

    def sum_tiles() -> jax.Array:
        parts = sums.reshape(*sums.shape[:-1], LANES, blocks, -1)
        totals = _add(
            parts[..., lane, :, word] for lane, word in np.ndindex(LANES, parts.shape[-1])
        )
        scales, zeros = layout.scales_and_extras(tiles)
        if zeros is not None:
            x_sums = x.reshape(m, 1, -1, 1, 32 // bits * LANES, blocks, bits // blocks).sum((4, 6))
            totals -= zeros.astype(jnp.float32) * x_sums
        terms = totals * scales.astype(jnp.float32)
        return _add(terms[..., block] for block in range(blocks))

    # jax 0.12 would hand all of it to a library with the last sum, which is five times as slow.
    return _unfused(sum_tiles, tiles).sum(2)


def _sum_by_scaled_words(x: jax.Array, layout: Layout, tiles: jax.Array) -> jax.Array:
    """As `_sum_by_words`, where scales are bytes: too many to gather their words' sums first."""

    def scaled(terms: list[jax.Array]) -> jax.Array:
        scales = _byte_scales(layout, tiles)
        parts = np.arange(len(terms)) // 2 % len(scales)
        return _add(
            s * _add(terms[i] for i in np.flatnonzero(parts == j)) for j, s in enumerate(scales)
        )

    sums = _unfused(_word_sums(x, layout, tiles, scaled), tiles).sum(2).sum(-1)
    return sums * _row_scales(layout, tiles) if layout.has_row_scales else sums


def _word_sums(
    x: jax.Array, layout: Layout, tiles: jax.Array, add: Callable[[list[jax.Array]], jax.Array]
) -> Callable[[], jax.Array]:
    """A function that applies `add` to ``x * value`` for the fields of each word."""
    bits, encoding = _field_bits(layout), ENCODINGS[layout.encoding]
    fields, mask = 32 // bits, 2**bits - 1
    # Where a code stands for itself, it needs only a mask. That leaves it too large by a power of
    # two, so x is divided by the same. The top field holds the sign bit, and is always shifted.
    unshifted = fields - 1 if encoding.values is None else 0
    factors = np.array([2.0 ** -(bits * i) if i < unshifted else 1 for i in range(fields)], "f4")
    scaled = (x * factors[:, None])[:, None, :, :, None]

    def sum_words() -> jax.Array:
        words = _whole_field_words(tiles, layout)
        codes = [words & (mask << bits * i) for i in range(unshifted)]
        codes += [words >> bits * i & mask for i in range(unshifted, fields - 1)]
        codes.append(lax.shift_right_logical(words, np.int32(32 - bits)))
        return add([encoding.unscaled(code) * scaled[:, :, :, i] for i, code in enumerate(codes)])

    return sum_words


def _has_byte_scales(layout: Layout) -> bool:
    return layout.has_row_scales or layout.scale_dtype == E8M0


def _byte_scales(layout: Layout, tiles: jax.Array) -> list[jax.Array]:
    """The float32 scale of each word of 4-bit codes, shaped as the words.

    A word spans two micro blocks, and so has two: for its fields 0, 1, 4 and 5, and for the rest.
    """
    section, word = layout.sections[-1], np.arange(4 * LANES, dtype=np.uint32) % 4
    held = tiles[..., section.start : section.stop].reshape(*tiles.shape[:2], TILE_N, -1)
    if layout.scale_dtype == E8M0:  # The byte is a float32's exponent.
        return [lax.bitcast_convert_type((held >> 8 * word & 0xFF) << 23, jnp.float32)]
    pairs = jnp.where(word < 2, held[..., :1], held[..., 1:]) >> 16 * (word % 2)
    return [e4m3((pairs >> shift & 0x7F).astype(jnp.int32)) for shift in (0, 8)]


def _row_scales(layout: Layout, tiles: jax.Array) -> jax.Array:
    return layout.scales_and_extras(tiles[:, 0])[0][..., 0]


def _dequantize_and_dot(x: jax.Array, layout: Layout, tiles: jax.Array) -> jax.Array:
    bits = _field_bits(layout)

    def by_word(by_block: jax.Array) -> jax.Array:
        repeated = jnp.repeat(by_block.astype(jnp.float32), bits // layout.scales_per_row, axis=-1)
        return jnp.tile(repeated, LANES).swapaxes(1, 2)[:, :, :, None]

    if layout.has_row_scales:
        halves = _unfused(lambda: _byte_scales(layout, tiles), tiles)
        first, second = (half.swapaxes(1, 2)[:, :, :, None] for half in halves)
        factors = [jnp.where(np.arange(8)[:, None] // 2 % 2, second, first)]
    else:
        factors = _unfused(lambda: jax.tree.map(by_word, [*layout.scales_and_extras(tiles)]), tiles)
    words = _whole_field_words(tiles, layout).swapaxes(1, 2)[:, :, :, None]
    codes = (words >> np.arange(0, 32, bits, dtype=np.int32)[:, None]) & (2**bits - 1)
    weight = ENCODINGS[layout.encoding].decode(codes, *factors).reshape(len(tiles) * TILE_N, -1)
    y = jnp.dot(weight, x.reshape(len(x), -1).T, precision="highest")
    y = y.T.reshape(len(x), len(tiles), TILE_N)
    return y * _row_scales(layout, tiles) if layout.has_row_scales else y


def _add(terms: Iterable[jax.Array]) -> jax.Array:
    """An unrolled sum: on a CPU, XLA's reductions over a short axis are slow."""
    return functools.reduce(operator.add, terms)


def _unfused(compute: Callable[[], T], tiles: jax.Array) -> T:
    """Keeps XLA from fusing `compute` with its neighbours, which would stop its vectorization.

    jax 0.10 drops an optimization barrier before it fuses, but it keeps a conditional that depends
    on data. Both branches are the same.
    """
    return lax.cond(tiles[0, 0, 0] > 0, compute, compute)
