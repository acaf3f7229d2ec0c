"""The packed layout that every kernel and the jnp path read.

A weight ``w[n, k] = (code[n, k] - zero[n, k // run]) * scale[n, k // run]`` is cut into tiles of 64
outputs by 128 inputs and held as ``uint32[ceil(N / 64), ceil(K / 128), words]``. Slicing the first
axis splits the outputs and the second the inputs. Padding has code, zero point and scale 0.

A tile is one contiguous copy, and holds three row-major matrices, one after the other:

    codes   [64 rows, 4 lanes, bits] words
    scales  [64 rows, 128 / run]     float16, bfloat16 or float32, as bit patterns
    zeros   [64 rows, 128 / run]     uint8 (uint16 at 8 bits), since a zero point may be 2**bits

Tensor cores give four neighbouring threads ("lanes") one row of an operand, and each lane the
inputs ``k = 8 j + 2 lane + odd`` as sixteen registers ``j`` of two 16-bit halves ``odd``. So a
lane's words carry two bit streams of sixteen codes: the even inputs in the words' low halves and
the odd inputs in their high halves. At 4 bits, lane 0 of a row starts with this word:

    bit 31                    16 15                     0
        | k25 | k17 | k9 | k1 |  | k24 | k16 | k8 | k0 |

One shift and one mask then put both halves of a register in place, at any bit width.

The layout knows no act-order and no group size: a caller sorts the inputs by group before packing
and repeats a long group's constants for each of its runs.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.layout.bits import pack_fields, unpack_fields
from pallas_kernels.sizes import cdiv, pad_to_multiple

# Stored weights carry this number. A new layout raises it and keeps a decoder for the old.
VERSION = 1

TILE_N, TILE_K, LANES = 64, 128, 4
BITS = (2, 3, 4, 8)
RUNS = (128, 64, 32, 16)
SCALE_DTYPES = ("float16", "bfloat16", "float32")


@dataclasses.dataclass(frozen=True)
class Layout:
    """What a tile holds.

    Attributes:
        bits: The width of a code.
        run: How many consecutive inputs share a scale and a zero point.
        scale_dtype: The name of the scales' dtype.
    """

    bits: int
    run: int
    scale_dtype: str

    def __post_init__(self) -> None:
        for name, allowed in ("bits", BITS), ("run", RUNS), ("scale_dtype", SCALE_DTYPES):
            if getattr(self, name) not in allowed:
                raise ValueError(f"{name} must be one of {allowed}; got {getattr(self, name)!r}.")

    @property
    def runs(self) -> int:
        """Runs in one row of a tile."""
        return TILE_K // self.run

    @property
    def scale_bits(self) -> int:
        return 8 * jnp.dtype(self.scale_dtype).itemsize

    @property
    def zero_bits(self) -> int:
        return 16 if self.bits == 8 else 8

    @property
    def scales_at(self) -> int:
        """Where a tile's scales start, in words."""
        return TILE_N * LANES * self.bits

    @property
    def zeros_at(self) -> int:
        return self.scales_at + TILE_N * self.runs * self.scale_bits // 32

    @property
    def words(self) -> int:
        """The size of a tile."""
        return self.zeros_at + TILE_N * self.runs * self.zero_bits // 32

    def shape(self, n: int, k: int) -> tuple[int, int, int]:
        """The shape of the packed array for a weight ``[n, k]``."""
        return cdiv(n, TILE_N), cdiv(k, TILE_K), self.words


@functools.partial(jax.jit, static_argnames="layout")
def pack(codes: jax.Array, scales: jax.Array, zeros: jax.Array, layout: Layout) -> jax.Array:
    """Packs codes ``[N, K]`` with scales and zero points ``[N, ceil(K / run)]`` into tiles."""

    def tiled(matrix: jax.Array, width: int) -> jax.Array:  # -> [N tiles, K tiles, 64, width]
        matrix = pad_to_multiple(pad_to_multiple(matrix, TILE_N, axis=0), width)
        return matrix.reshape(len(matrix) // TILE_N, TILE_N, -1, width).swapaxes(1, 2)

    def flat(part: jax.Array) -> jax.Array:
        return part.reshape(*part.shape[:2], -1)

    codes = tiled(codes, TILE_K)
    streams = jnp.moveaxis(codes.reshape(*codes.shape[:3], 16, LANES, 2), 3, -1)
    even, odd = (pack_fields(streams[..., i, :], layout.bits, width=16) for i in range(2))
    scales = lax.bitcast_convert_type(scales, f"uint{layout.scale_bits}")
    parts = (
        flat(even | odd << 16),
        pack_fields(flat(tiled(scales, layout.runs)), layout.scale_bits),
        pack_fields(flat(tiled(zeros, layout.runs)), layout.zero_bits),
    )
    return jnp.concatenate(parts, axis=-1)


@functools.partial(jax.jit, static_argnames="layout")
def unpack(tiles: jax.Array, layout: Layout) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The inverse of `pack`, padding included: uint8 codes, scales and int32 zero points."""

    def matrix(part: jax.Array) -> jax.Array:
        return part.swapaxes(1, 2).reshape(len(tiles) * TILE_N, -1)

    codes = row_codes(code_words(tiles, layout), layout).astype(jnp.uint8)
    scales, zeros = constants(tiles, layout)
    return matrix(codes), matrix(scales), matrix(zeros)


def code_words(tiles: jax.Array, layout: Layout) -> jax.Array:
    """The words that hold the codes of tiles ``[..., words]``, as ``[..., 64, 4 * bits]``."""
    return tiles[..., : layout.scales_at].reshape(*tiles.shape[:-1], TILE_N, LANES * layout.bits)


def row_codes(words: jax.Array, layout: Layout) -> jax.Array:
    """The codes ``[..., 128]`` in one tile row's words ``[..., 4 * bits]``."""
    leading = words.shape[:-1]
    halves = (
        words.reshape(*leading, LANES, 1, layout.bits) >> (16 * lax.iota(jnp.uint32, 2))[:, None]
    )
    streams = unpack_fields(halves, layout.bits, width=16)  # [..., lane, odd, j]
    return jnp.moveaxis(streams, -1, -3).reshape(*leading, TILE_K)


def constants(tiles: jax.Array, layout: Layout) -> tuple[jax.Array, jax.Array]:
    """The scales and int32 zero points of tiles ``[..., words]``, each ``[..., 64, runs]``."""
    shape = (*tiles.shape[:-1], TILE_N, layout.runs)
    scales = unpack_fields(tiles[..., layout.scales_at : layout.zeros_at], layout.scale_bits)
    zeros = unpack_fields(tiles[..., layout.zeros_at :], layout.zero_bits)
    return as_scales(scales, layout).reshape(shape), zeros.astype(jnp.int32).reshape(shape)


def as_scales(patterns: jax.Array, layout: Layout) -> jax.Array:
    """The scales whose bit patterns are the low bits of `patterns`."""
    return lax.bitcast_convert_type(patterns.astype(f"uint{layout.scale_bits}"), layout.scale_dtype)


def apply_constants(codes: jax.Array, scales: jax.Array, zeros: jax.Array) -> jax.Array:
    """``(code - zero) * scale`` in float32, for codes ``[..., K]``, constants ``[..., runs]``."""
    runs = codes.reshape(*scales.shape, codes.shape[-1] // scales.shape[-1]).astype(jnp.int32)
    steps = (runs - zeros.astype(jnp.int32)[..., None]).astype(jnp.float32)
    return (steps * scales.astype(jnp.float32)[..., None]).reshape(codes.shape)


@functools.partial(jax.jit, static_argnames="layout")
def dequantize(tiles: jax.Array, layout: Layout) -> jax.Array:
    """The float32 weight ``[N, K]``, padding included."""
    return apply_constants(*unpack(tiles, layout))
