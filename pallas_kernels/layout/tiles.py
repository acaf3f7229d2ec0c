"""The packed layout that every kernel and the jnp path read.

A weight ``w[n, k]`` has a code for each element, and a scale for each block of consecutive inputs;
`encodings.py` says what they mean. It is cut into tiles of 64 outputs by 128 inputs and held as
``uint32[ceil(N / 64), ceil(K / 128), words]``. Slicing the first axis splits the outputs and the
second the inputs. Padding has code, zero point and scale 0.

A tile is one contiguous copy. It holds these row-major matrices, one after the other, the last only
if the encoding has zero points or micro scales:

    codes     [64 rows, 4 lanes, bits]              words
    scales    [64 / scale_rows, 128 / scale_block]  the bit patterns of `scale_dtype`
    zeros     [64 rows, 128 / scale_block]          uint8 (uint16 at 8 bits): they may be 2**bits
    or micro  [64 rows, 128 / micro_block]          E4M3 bytes

Tensor cores give four neighbouring threads ("lanes") one row of an operand, and each lane the
inputs ``k = 8 j + 2 lane + odd`` as sixteen registers ``j`` of two 16-bit halves ``odd``. So a
lane's words carry two bit streams of sixteen codes: the even inputs in the words' low halves and
the odd inputs in their high halves. At 4 bits, lane 0 of a row starts with this word:

    bit 31                    16 15                     0
        | k25 | k17 | k9 | k1 |  | k24 | k16 | k8 | k0 |

One shift and one mask then put both halves of a register in place, at any bit width.

The layout knows no act-order and no group size: a caller sorts the inputs by group before packing,
and repeats a long group's scale and zero point for each of its scale blocks.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.layout.bits import pack_fields, unpack_fields
from pallas_kernels.layout.encodings import E8M0, ENCODINGS
from pallas_kernels.sizes import cdiv, pad_to_multiple

# Stored weights carry a layout's number. A new layout gets the next, and the old keep a decoder.
LAYOUT_VERSION = 1  # Of integer weights.
NEWEST_LAYOUT_VERSION = 2  # It adds the other encodings.

TILE_N, TILE_K, LANES = 64, 128, 4
# Where all rows have one float32 scale, this many share a copy. A tile's copies then fill 32 bytes,
# which keeps tiles aligned to the sectors that a GPU reads.
SHARED_SCALE_ROWS = 8


class Section(NamedTuple):
    """The scales of a tile, or its extras: a matrix ``[64 / rows, count]`` of items.

    Attributes:
        start: Its first word.
        bits: The width of an item.
        count: The items in a row.
        rows: How many consecutive outputs share a row of items.
        in_words: Whether a `Decoder` takes whole words, rather than each item in a word of its own.
    """

    start: int
    bits: int
    count: int  # type: ignore[assignment]
    rows: int = 1
    in_words: bool = False

    @property
    def block(self) -> int:
        """How many consecutive inputs share an item."""
        return TILE_K // self.count

    @property
    def stop(self) -> int:
        return self.start + TILE_N // self.rows * self.count * self.bits // 32

    @property
    def loads(self) -> tuple[int, int]:
        """How many integers a kernel hands to a `Decoder` for one output, and their width."""
        return (self.count * self.bits // 32, 32) if self.in_words else (self.count, self.bits)


@dataclasses.dataclass(frozen=True)
class Layout:
    """What a tile holds. Exported programs store these fields in this order.

    Attributes:
        bits: The width of a code.
        scale_block: How many consecutive inputs share a scale and a zero point.
        scale_dtype: The name of the scales' dtype.
        encoding: A key of `ENCODINGS`.
        scale_rows: How many consecutive outputs share a scale: 1, or with micro scales 8.
    """

    bits: int
    scale_block: int
    scale_dtype: str
    encoding: str = "int"
    scale_rows: int = 1

    def __post_init__(self) -> None:
        def check(name: str, allowed: tuple[int | str, ...]) -> None:
            if getattr(self, name) not in allowed:
                raise ValueError(f"{name} must be one of {allowed}; got {getattr(self, name)!r}.")

        check("encoding", tuple(ENCODINGS))
        check("bits", ENCODINGS[self.encoding].bits)
        check("scale_block", ENCODINGS[self.encoding].scale_blocks)
        check("scale_dtype", ENCODINGS[self.encoding].scale_dtypes)
        check("scale_rows", (1, SHARED_SCALE_ROWS) if self.has_row_scales else (1,))

    @property
    def version(self) -> int:
        return LAYOUT_VERSION if self.encoding == "int" else NEWEST_LAYOUT_VERSION

    @property
    def dtype(self) -> np.dtype:
        """The scales' dtype outside a tile. bfloat16 holds every E8M0 number."""
        return jnp.dtype("bfloat16" if self.scale_dtype == E8M0 else self.scale_dtype)

    @property
    def scales_per_row(self) -> int:
        """The scale blocks in one row of a tile."""
        return TILE_K // self.scale_block

    @property
    def has_row_scales(self) -> bool:
        """Whether all of a row's tiles are known to have the same scale."""
        return ENCODINGS[self.encoding].micro_block is not None

    @property
    def scale_bits(self) -> int:
        return 8 * jnp.dtype(self.scale_dtype).itemsize

    @property
    def sections(self) -> list[Section]:
        """The scales, and then any extras."""
        encoding, count = ENCODINGS[self.encoding], self.scales_per_row
        start, in_words = TILE_N * LANES * self.bits, self.scale_dtype == E8M0
        scales = Section(start, self.scale_bits, count, self.scale_rows, in_words)
        if encoding.micro_block:
            return [scales, Section(scales.stop, 8, TILE_K // encoding.micro_block, in_words=True)]
        zeros = Section(scales.stop, 16 if self.bits == 8 else 8, count)
        return [scales, zeros] if encoding.has_zero_point else [scales]

    @property
    def words(self) -> int:
        """The size of a tile."""
        return self.sections[-1].stop

    def shape(self, n: int, k: int) -> tuple[int, int, int]:
        """The shape of the packed array for a weight ``[n, k]``."""
        return cdiv(n, TILE_N), cdiv(k, TILE_K), self.words

    def code_words(self, tiles: jax.Array) -> jax.Array:
        """The words that hold the codes of tiles ``[..., words]``, as ``[..., 64, 4 * bits]``."""
        per_row = LANES * self.bits
        return tiles[..., : TILE_N * per_row].reshape(*tiles.shape[:-1], TILE_N, per_row)

    def row_codes(self, words: jax.Array) -> jax.Array:
        """The codes ``[..., 128]`` in one tile row's words ``[..., 4 * bits]``."""
        leading, shifts = words.shape[:-1], 16 * lax.iota(jnp.uint32, 2)
        halves = words.reshape(*leading, LANES, 1, self.bits) >> shifts[:, None]
        streams = unpack_fields(halves, self.bits, width=16)  # [..., lane, odd, j]
        return jnp.moveaxis(streams, -1, -3).reshape(*leading, TILE_K)

    def scales_and_extras(self, tiles: jax.Array) -> tuple[jax.Array, jax.Array | None]:
        """Of tiles ``[..., words]``: scales and any int32 extras, ``[..., 64, their blocks]``."""

        def items(section: Section) -> jax.Array:
            matrix = unpack_fields(tiles[..., section.start : section.stop], section.bits)
            matrix = matrix.reshape(*tiles.shape[:-1], TILE_N // section.rows, section.count)
            return matrix if section.rows == 1 else matrix.repeat(section.rows, axis=-2)

        scales, *extras = map(items, self.sections)
        return self.as_scales(scales), extras[0].astype(jnp.int32) if extras else None

    def as_scales(self, patterns: jax.Array) -> jax.Array:
        """The scales, in `dtype`, whose bit patterns are the low bits of uint32 `patterns`."""
        if self.scale_dtype == E8M0:  # The byte is bfloat16's exponent, but 0 is a subnormal there.
            patterns = jnp.maximum((patterns & np.uint32(0xFF)) << np.uint32(7), np.uint32(0x40))
        return lax.bitcast_convert_type(patterns.astype(f"u{self.dtype.itemsize}"), self.dtype)

    def as_patterns(self, scales: jax.Array) -> jax.Array:
        """The inverse of `as_scales`."""
        patterns = lax.bitcast_convert_type(scales, f"u{self.dtype.itemsize}")
        return (patterns >> 7).astype(jnp.uint8) if self.scale_dtype == E8M0 else patterns


@functools.partial(jax.jit, static_argnames="layout")
def pack(
    codes: jax.Array, scales: jax.Array, extras: jax.Array | None, layout: Layout
) -> jax.Array:
    """Packs codes ``[N, K]``, and scales and any extras ``[N, their blocks]``."""
    if (extras is not None) != (len(layout.sections) == 2):
        raise ValueError(f"extras must {'not ' * (extras is None)}be None for {layout}.")

    def tiled(matrix: jax.Array, width: int) -> jax.Array:  # -> [N tiles, K tiles, 64, width]
        matrix = pad_to_multiple(pad_to_multiple(matrix, TILE_N, axis=0), width)
        return matrix.reshape(len(matrix) // TILE_N, TILE_N, -1, width).swapaxes(1, 2)

    def flat(part: jax.Array) -> jax.Array:
        return part.reshape(*part.shape[:2], -1)

    codes = tiled(codes, TILE_K)
    streams = jnp.moveaxis(codes.reshape(*codes.shape[:3], 16, LANES, 2), 3, -1)
    even, odd = (pack_fields(streams[..., i, :], layout.bits, width=16) for i in range(2))
    parts, matrices = (
        [flat(even | odd << 16)],
        jax.tree.leaves((layout.as_patterns(scales), extras)),
    )
    for matrix, section in zip(matrices, layout.sections, strict=True):
        items = tiled(matrix, section.count)[:, :, :: section.rows]
        parts.append(pack_fields(flat(items), section.bits))
    return jnp.concatenate(parts, axis=-1)


@functools.partial(jax.jit, static_argnames="layout")
def unpack(tiles: jax.Array, layout: Layout) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """The inverse of `pack`, padding included: uint8 codes, scales and any int32 extras."""
    codes = layout.row_codes(layout.code_words(tiles)).astype(jnp.uint8)
    parts = codes, *layout.scales_and_extras(tiles)
    return jax.tree.map(lambda part: part.swapaxes(1, 2).reshape(len(tiles) * TILE_N, -1), parts)


@functools.partial(jax.jit, static_argnames="layout")
def dequantize(tiles: jax.Array, layout: Layout) -> jax.Array:
    """The float32 weight ``[N, K]``, padding included."""
    return ENCODINGS[layout.encoding].decode_blocks(*unpack(tiles, layout))
