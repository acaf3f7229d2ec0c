"""GPTQ's 4-bit words as tiles in shared memory, and as wgmma's operands. Below the Pallas level.

    tile      | 16 rows of 64 words | for each scale block: scales, zero points | its corner |

wgmma wants inputs ``8 j + 2 lane`` and the next in a thread's register ``j``. They are byte `lane`
of the word in row ``j``, so a quad's threads all read the same words:

    word      | k7 k6 | k5 k4 | k3 k2 | k1 k0 |      lane 1 copies its byte into both halves,
    register  |  0  0 | k3  0 |  0  0 |  0 k2 |      and masks them
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm

from pallas_kernels.layout.tiles import LANES, TILE_K, TILE_N, Layout
from pallas_kernels.mosaic import ptx
from pallas_kernels.mosaic.decoders import IntegerDecoder
from pallas_kernels.mosaic.floats import BOTH, PairMath, widen
from pallas_kernels.mosaic.operands import fragments, own_rows
from pallas_kernels.sizes import cdiv

_PER_WORD = 8
WORD_ROWS, CODE_BYTES, ZERO_BYTES = TILE_K // _PER_WORD, TILE_K * TILE_N // 2, TILE_N // 2
_TMA_ALIGNMENT = 128

Register = Callable[[int, int], ir.Value]  # From `j`, and which of the thread's two outputs.


class StoredLayout(Layout):
    """Places within a tile are in bytes."""

    @property
    def scale_bytes(self) -> int:
        return TILE_N * self.dtype.itemsize

    def starts(self, block: int) -> tuple[int, int]:
        """Where a scale block's scales are, and its zero points."""
        start = CODE_BYTES + block * (self.scale_bytes + ZERO_BYTES)
        return start, start + self.scale_bytes

    @property
    def corner(self) -> int:
        """Where two words give the tile's place along N and along K."""
        return self.starts(self.scales_per_row)[0]

    @property
    def words(self) -> int:
        return cdiv(self.corner + 8, _TMA_ALIGNMENT) * _TMA_ALIGNMENT // 4


@dataclasses.dataclass
class ExpectedTile:
    """As `operands.Tile`, with the scales and zero points that came with the codes."""

    tile_ref: Any
    problem: Any
    weight: Any = ()  # What it reads in global memory.

    def operand(self, start: int, width: int, scaled: bool, layout: Any) -> jax.Array:
        assert scaled
        result = plgpu.ShapeDtypeStruct((TILE_N, width), self.problem.dtype, layout)
        rows = range(start // _PER_WORD, (start + width) // _PER_WORD)

        @plgpu.inline_mgpu(
            arg_types=(ptx.REF, *[ptx.INPUT] * len(self.weight[1:])), return_type=result
        )
        def build(_: Any, tile: ir.Value, *inputs: ir.Value) -> Any:
            pair = ir.VectorType.get((2,), mgpu.utils.dtype_to_ir_type(result.dtype))
            register = self._decode(tile, rows, *inputs)
            return fragments(result, lambda j, hi: llvm.bitcast(pair, register(rows[j], hi)))

        return build(self.tile_ref, *self.weight[1:])

    def _decode(self, tile: ir.Value, rows: range, *inputs: ir.Value) -> Register:
        layout, size, decoders = self.problem.layout, self.problem.layout.dtype.itemsize, []
        for output in own_rows():
            scales, zeros = [], []
            for scales_at, zeros_at in map(layout.starts, range(layout.scales_per_row)):
                scales += ptx.load(tile, output * size + scales_at, 1, 8 * size)
                [word] = ptx.load(tile, output // _PER_WORD * 4 + zeros_at, 1, 32)
                zeros.append(ptx.raw(_zero(word, output)))
            decoders.append(_ByteDecoder(_load_codes(tile, output), scales + zeros, self.problem))
        return lambda j, hi: decoders[hi].weights(j)


class LookedUpTile(ExpectedTile):
    """Reads each input's scale and zero point from a `reference.Weight` in global memory."""

    def _decode(self, tile: ir.Value, rows: range, *inputs: ir.Value) -> Register:
        (qzeros, scales, g_idx), p, outputs = inputs, self.problem, own_rows()
        size, last = p.layout.dtype.itemsize, ptx.raw(self.weight[2].shape[0] - 1)
        n_tile, k_tile = map(ptx.integer, ptx.load(tile, ptx.integer(p.layout.corner), 2, 32))
        column, first = n_tile * TILE_N + outputs[0], k_tile * TILE_K + ptx.thread() % LANES * 2
        codes = [_load_codes(tile, output) for output in outputs]
        scales = ptx.advance(ptx.pointer(scales), column, size)
        qzeros = ptx.advance(ptx.pointer(qzeros), column // _PER_WORD, 4)
        groups = {j: ptx.load(g_idx, (first + _PER_WORD * j) * 4, 2, 32) for j in rows}
        weights = np.empty((WORD_ROWS, 2, 2), object)
        for j, odd in ((j, odd) for j in rows for odd in range(2)):
            group = arith.minsi(arith.maxsi(groups[j][odd], ptx.raw(0)), last)
            zeros = ptx.load_global(
                ptx.advance(qzeros, group, p.n // 2), 8
            )  # A word for each output.
            own = ptx.advance(scales, group, p.n * size)
            for hi in range(2):
                [scale] = ptx.load_global(ptx.advance(own, 8 * hi * size), size)
                centered = (ptx.integer(codes[hi][j]) >> 4 * odd & 15) - _zero(zeros[hi], column)
                centered = arith.sitofp(ir.F32Type.get(), ptx.raw(centered))
                weights[j, hi, odd] = arith.mulf(centered, widen(scale, p.layout.scale_dtype))
        return lambda j, hi: PairMath(p.dtype).pair(*weights[j, hi])


class _ByteDecoder(IntegerDecoder):
    """For the words of `_load_codes`, in whose high half a code is 16 times too large."""

    def __init__(self, codes: list[ir.Value], rest: list[ir.Value], problem: Any) -> None:
        super().__init__(codes[:4] + rest, problem.layout, problem.dtype)
        self.codes = codes

    def unscaled(self, j: int) -> ir.Value:
        zero, math = ptx.integer(self.extras[8 * j // self.layout.scale_block]), self.math
        word, mask = self.codes[j], 0x00F0000F

        def and_a_sixteenth(value: float) -> int:
            return math.constant(value) & 0xFFFF | math.constant(value / 16) & 0xFFFF0000

        if self.dtype == jnp.bfloat16:
            offset = math.mul(zero * BOTH, math.constant(-(2.0**127)))
            return math.fma(ptx.integer(word) & mask, and_a_sixteenth(2.0**127), offset)
        bias = and_a_sixteenth(2.0**10)
        biased = ptx.pure(f"lop3.b32 $0, $1, {mask}, {bias}, 0xEA;", word)
        return math.sub(biased, zero * 0x00100001 + bias)


def _load_codes(tile: ir.Value, output: Any) -> list[ir.Value]:
    """This lane's byte of each of an output's words, in the low byte of both halves."""
    selector = ptx.thread() % LANES * 0x0101 + 0x4040
    words = (ptx.load(tile, (output + TILE_N * j) * 4, 1, 32)[0] for j in range(WORD_ROWS))
    return [ptx.pure("prmt.b32 $0, $1, 0, $2;", word, selector) for word in words]


def _zero(word: ir.Value, output: Any) -> Any:
    return (ptx.integer(word) >> output % _PER_WORD * 4 & 15) + 1
