"""Rounds the activations to FP8, as `activations.round_rows` does, in one pass. Below Pallas.

A block takes one row, and holds it in registers while it applies any norm and finds the largest
value. Within each 32 inputs, the result has the order in which `Decoder.fp8` gives the weights: a
sum is the same in any order, and so no weight has to move. The interpreter uses jnp.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith

from pallas_kernels import target
from pallas_kernels.gemm import activations
from pallas_kernels.gemm.activations import EXPONENT_FIELD, HEADROOM, ONE_EXPONENT
from pallas_kernels.gemm.fusion import Fusion
from pallas_kernels.layout.tiles import LANES, TILE_K
from pallas_kernels.mosaic import ptx
from pallas_kernels.mosaic.floats import BOTH, PairMath, add_up, widen, widen_all
from pallas_kernels.sizes import cdiv, pad_to_multiple

PIECE = 32  # The inputs of one FP8 wgmma.
_MOST_WARPS = 32
_VECTOR, _VECTORS_A_THREAD = 16, 4  # A thread stores this many numbers at a time, so many times.


def in_operand_order(x: Any, bits: int) -> Any:
    """Reorders the inputs of x ``[M, K]`` to suit weights of this width. See `layout/tiles.py`."""
    inputs = x.reshape(len(x), -1, 2, 8 // bits, LANES, 2)  # [row, word, byte, field, lane, odd]
    return inputs.transpose(0, 1, 3, 4, 5, 2).reshape(x.shape)


@functools.partial(jax.jit, static_argnames=("bits", "height"))
def round_rows(x: jax.Array, fusion: Fusion, bits: int, height: int) -> tuple[jax.Array, jax.Array]:
    """Pairs of E4M3 numbers, as uint16 ``[M, K / 2]``, padded to tiles; and scales ``[height]``.

    The scales past M are not written. They let a block read those of all its rows with no check.
    With a norm in `fusion`, K is a multiple of a tile, and the norm has the dtype of x.
    """
    x = pad_to_multiple(x, TILE_K)
    (m, k), vectors = x.shape, x.shape[1] // _VECTOR
    if target.interpreting():
        values, scales = activations.round_rows(fusion.before(x))
        scales = jnp.pad(scales, (0, height - m), constant_values=jnp.nan)
        return in_operand_order(values, bits).astype(jnp.float8_e4m3fn).view(jnp.uint16), scales
    threads = _threads(vectors)

    def body(row: Any, smem: ir.Value, y: ir.Value, scales: ir.Value, *inputs: ir.Value) -> None:
        x_gmem, *norm = inputs
        own = [ptx.thread() + first for first in range(0, vectors, threads)]
        x_row, y_row = ptx.advance(x_gmem, row, 2 * k), ptx.advance(y, row, k)
        held = [_load(x_row, vector.min(vectors - 1), bits) for vector in own]
        if norm:
            weights = [_load(norm[0], vector.min(vectors - 1), bits) for vector in own]
            held = _normed(held, weights, [vector < vectors for vector in own], x, fusion, smem)
        largest = _largest([word for words in held for word in words], smem, threads // 32)
        largest = ptx.integer(arith.bitcast(ptx.i32(), widen(largest, x.dtype.name)))
        largest &= EXPONENT_FIELD
        pattern = largest.max((HEADROOM + 1) * ONE_EXPONENT) - HEADROOM * ONE_EXPONENT
        factor = widen(ptx.raw(ptx.integer(254 * ONE_EXPONENT) - pattern), "float32")
        for vector, words in zip(own, held, strict=True):
            with ptx.when(vector < vectors):
                _store(ptx.advance(y_row, vector, _VECTOR), words, x.dtype, factor)
        with ptx.when(ptx.thread() == 0):
            choices = ptx.raw(2**31 - 1), ptx.raw(pattern)  # The first is a NaN.
            scale = arith.select(ptx.raw(largest == EXPONENT_FIELD), *choices)
            ptx.store_global(ptx.advance(scales, row, 4), scale)

    outputs = (
        jax.ShapeDtypeStruct((m, k // 2), jnp.uint16),
        jax.ShapeDtypeStruct((height,), jnp.float32),
    )
    smem = plgpu.SMEM((2 * _MOST_WARPS,), jnp.uint32)  # For the maximum, and for the norm's sum.
    inputs = [x] if fusion.norm is None else [x, fusion.norm]
    return ptx.launch(body, outputs, smem, m, threads, "round_to_fp8")(*inputs)


def _load(x_row: ir.Value, vector: Any, bits: int) -> list[ir.Value]:
    """The two runs of 8 inputs that `in_operand_order` interleaves into this vector."""
    apart = 8 // bits  # In runs.
    first = ptx.advance(x_row, vector // apart * 2 * apart + vector % apart, 16)
    return [*ptx.load_global(first, 16), *ptx.load_global(ptx.advance(first, apart, 16), 16)]


def _normed(
    held: list[list[ir.Value]],
    weights: list[list[ir.Value]],
    inside: list[Any],
    like: jax.Array,
    fusion: Fusion,
    smem: ir.Value,
) -> list[list[ir.Value]]:
    """As `norm.rms_norm`, for the block's row. `inside` says which vectors are not repeats."""
    dtype, math = like.dtype, PairMath(like.dtype)
    squares = (add_up([x * x for x in widen_all(words, dtype)]) for words in held)
    total = add_up([counts.select(one, 0.0) for one, counts in zip(squares, inside, strict=True)])
    first, thread = ptx.shared_address(smem) + 4 * _MOST_WARPS, ptx.thread()
    [total] = ptx.warp_sums([total])
    with ptx.when(thread % 32 == 0):
        ptx.store_shared(first + thread // 32 * 4, total)
    ptx.effect("bar.sync 0;")
    warps = range(_threads(like.shape[1] // _VECTOR) // 32)
    total = add_up([ptx.load_shared(first + 4 * i) for i in warps])
    mean, offset = total * (1 / like.shape[1]) + fusion.epsilon, fusion.norm_offset
    scale = ptx.rsqrt(mean)

    def scaled(words: list[ir.Value], factors: list[ir.Value]) -> list[ir.Value]:
        pairs = zip(widen_all(words, dtype), widen_all(factors, dtype), strict=True)
        values = [x * scale * (g + offset if offset else g) for x, g in pairs]
        return list(map(math.pair, values[::2], values[1::2]))

    return list(map(scaled, held, weights))


def _threads(vectors: int) -> int:
    return ptx.WARPGROUP * cdiv(vectors, ptx.WARPGROUP * _VECTORS_A_THREAD)


def _largest(words: list[ir.Value], smem: ir.Value, warps: int) -> ir.Value:
    """The largest magnitude in the whole block's pairs of 16-bit floats, as a bit pattern."""
    larger = functools.partial(ptx.pure, "max.u16x2 $0, $1, $2;")
    pair = ptx.integer(functools.reduce(larger, (ptx.integer(w) & 0x7FFF * BOTH for w in words)))

    def across_warp(value: Any) -> ir.Value:
        return ptx.effect("redux.sync.max.u32 $0, $1, -1;", value, outs=["i32"])[0]

    first, thread = ptx.shared_address(smem), ptx.thread()
    of_warp = across_warp((pair >> 16).max(pair & 0xFFFF))
    with ptx.when(thread % 32 == 0):
        ptx.effect("st.shared.b32 [$0], $1;", first + thread // 32 * 4, of_warp)
    ptx.effect("bar.sync 0;")
    at = first + (thread % 32).min(warps - 1) * 4
    return across_warp(ptx.effect("ld.shared.b32 $0, [$1];", at, outs=["i32"])[0])


def _store(to: ir.Value, words: list[ir.Value], dtype: np.dtype, factor: ir.Value) -> None:
    """Scales two runs, rounds them and writes them interleaved."""
    wide = widen_all(words, dtype)
    values = [wide[i + far] * ptx.floating(factor) for i in range(8) for far in (0, 8)]
    text = """{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, $2, $1;
        cvt.rn.satfinite.e4m3x2.f32 high, $4, $3; mov.b32 $0, {low, high}; }"""
    packed = [ptx.pure(text, *values[i : i + 4]) for i in range(0, _VECTOR, 4)]
    ptx.store_global(to, *packed)
