"""The packed layout that every kernel and the jnp path read.

A weight ``w[n, k]`` has a code for each element, and a scale for each block of consecutive inputs;
`encodings.py` says what they mean. It is cut into tiles of 64 outputs by 128 inputs and held as
``uint32[ceil(N / 64), ceil(K / 128), words]``. Slicing the first axis splits the outputs and the
second the inputs. Padding has code, zero point and scale 0.

A tile is one contiguous copy. It holds these row-major matrices, one after the other, the last only
if the encoding has zero points:

    codes   [64 rows, 4 lanes, bits]      words
    scales  [64 rows, 128 / scale_block]  the bit patterns of `scale_dtype`
    zeros   [64 rows, 128 / scale_block]  uint8 (uint16 at 8 bits): a zero point may be 2**bits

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

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.layout.bits import pack_fields, unpack_fields
from pallas_kernels.layout.encodings import ENCODINGS
from pallas_kernels.sizes import cdiv, pad_to_multiple

# Stored weights carry this number. A new layout raises it and keeps a decoder for the old.
LAYOUT_VERSION = 1

TILE_N, TILE_K, LANES = 64, 128, 4


@dataclasses.dataclass(frozen=True)
class Layout:
    """What a tile holds. Exported programs store these fields in this order.

    Attributes:
        bits: The width of a code.
        scale_block: How many consecutive inputs share a scale and a zero point.
        scale_dtype: The name of the scales' dtype.
        encoding: A key of `ENCODINGS`.
    """

    bits: int
    scale_block: int
    scale_dtype: str
    encoding: str = "int"

    def __post_init__(self) -> None:
        def check(name: str, allowed: tuple[int | str, ...]) -> None:
            if getattr(self, name) not in allowed:
                raise ValueError(f"{name} must be one of {allowed}; got {getattr(self, name)!r}.")

        check("encoding", tuple(ENCODINGS))
        check("bits", ENCODINGS[self.encoding].bits)
        check("scale_block", ENCODINGS[self.encoding].scale_blocks)
        check("scale_dtype", ENCODINGS[self.encoding].scale_dtypes)

    @property
    def scales_per_row(self) -> int:
        """The scale blocks in one row of a tile."""
        return TILE_K // self.scale_block

    @property
    def scale_bits(self) -> int:
        return 8 * jnp.dtype(self.scale_dtype).itemsize

    @property
    def sections(self) -> list[tuple[int, int]]:
        """For a tile's scales, and then for any zero points: the first word, and an item's bits."""
        start = TILE_N * LANES * self.bits
        scales = start, self.scale_bits
        zeros = start + self._section_words(self.scale_bits), 16 if self.bits == 8 else 8
        return [scales, zeros] if ENCODINGS[self.encoding].has_zero_point else [scales]

    def _section_words(self, bits: int) -> int:
        return TILE_N * self.scales_per_row * bits // 32

    @property
    def words(self) -> int:
        """The size of a tile."""
        start, bits = self.sections[-1]
        return start + self._section_words(bits)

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

    def scales_and_zeros(self, tiles: jax.Array) -> tuple[jax.Array, jax.Array | None]:
        """Of tiles ``[..., words]``: scales and any int32 zero points, ``[..., 64, blocks]``."""
        scales, *zeros = (
            unpack_fields(tiles[..., start : start + self._section_words(bits)], bits)
            for start, bits in self.sections
        )
        parts = self.as_scales(scales), zeros[0].astype(jnp.int32) if zeros else None
        shape = *tiles.shape[:-1], TILE_N, self.scales_per_row
        return jax.tree.map(lambda part: part.reshape(shape), parts)

    def as_scales(self, patterns: jax.Array) -> jax.Array:
        """The scales whose bit patterns are the low bits of `patterns`."""
        return lax.bitcast_convert_type(patterns.astype(f"uint{self.scale_bits}"), self.scale_dtype)


@functools.partial(jax.jit, static_argnames="layout")
def pack(codes: jax.Array, scales: jax.Array, zeros: jax.Array | None, layout: Layout) -> jax.Array:
    """Packs codes ``[N, K]``, and scales and any zero points ``[N, ceil(K / scale_block)]``."""
    if (zeros is not None) != ENCODINGS[layout.encoding].has_zero_point:
        raise ValueError(f"zeros must {'not ' * (zeros is None)}be None for {layout}.")

    def tiled(matrix: jax.Array, width: int) -> jax.Array:  # -> [N tiles, K tiles, 64, width]
        matrix = pad_to_multiple(pad_to_multiple(matrix, TILE_N, axis=0), width)
        return matrix.reshape(len(matrix) // TILE_N, TILE_N, -1, width).swapaxes(1, 2)

    def flat(part: jax.Array) -> jax.Array:
        return part.reshape(*part.shape[:2], -1)

    codes = tiled(codes, TILE_K)
    streams = jnp.moveaxis(codes.reshape(*codes.shape[:3], 16, LANES, 2), 3, -1)
    even, odd = (pack_fields(streams[..., i, :], layout.bits, width=16) for i in range(2))
    scales = lax.bitcast_convert_type(scales, f"uint{layout.scale_bits}")
    parts = [flat(even | odd << 16)]
    for matrix, (_, bits) in zip(jax.tree.leaves((scales, zeros)), layout.sections, strict=True):
        parts.append(pack_fields(flat(tiled(matrix, layout.scales_per_row)), bits))
    return jnp.concatenate(parts, axis=-1)


@functools.partial(jax.jit, static_argnames="layout")
def unpack(tiles: jax.Array, layout: Layout) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """The inverse of `pack`, padding included: uint8 codes, scales and any int32 zero points."""
    codes = layout.row_codes(layout.code_words(tiles)).astype(jnp.uint8)
    parts = codes, *layout.scales_and_zeros(tiles)
    return jax.tree.map(lambda part: part.swapaxes(1, 2).reshape(len(tiles) * TILE_N, -1), parts)


@functools.partial(jax.jit, static_argnames="layout")
def dequantize(tiles: jax.Array, layout: Layout) -> jax.Array:
    """The float32 weight ``[N, K]``, padding included."""
    return ENCODINGS[layout.encoding].decode_blocks(*unpack(tiles, layout))
