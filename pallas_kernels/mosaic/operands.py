"""From a packed tile to tensor-core operands, in registers. Below the Pallas level.

A warpgroup holds a 64-row operand so that thread ``32 warp + 4 quad + lane`` has, in register
``(j, hi)``, columns ``8 j + 2 lane`` and the next of row ``16 warp + 8 hi + quad``.

Codes become floats with no conversion instruction, and ``code - zero`` is exact:

- float16. Put into the mantissa of a power of two whose last place is worth 1, a code reads as that
  power plus the code. The zero point gets the same bias.
- bfloat16, whose mantissa is a bit too short for two 4-bit codes. The patterns 0 to 256 read as
  that many times 2**-133, so a code needs only a mask, and one fma scales it and takes the zero
  point off. The largest factor, 2**127, leaves the result 64 times too small: the scale makes up.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from pallas_kernels import target
from pallas_kernels.layout.tiles import LANES, TILE_N, Layout, code_words, constants, row_codes
from pallas_kernels.mosaic import ptx

BOTH = 0x00010001  # Multiplying by this copies a 16-bit value into both halves of a word.


def load_tile(tile_ref: Any, layout: Layout, dtype: np.dtype) -> "Tile | InterpretedTile":
    """Reads a tile from shared memory, for activations of `dtype`."""
    return (InterpretedTile if target.interpreting() else Tile)(tile_ref, layout, dtype)


class Tile:
    """Each thread's share of a tile: for two rows, its lane's code words and all the constants."""

    def __init__(self, tile_ref: Any, layout: Layout, dtype: np.dtype) -> None:
        self.layout, self.dtype = layout, dtype
        self.type = ptx.private_type(2 * (layout.bits + 2 * layout.runs), "u4")

        @plgpu.inline_mgpu(arg_types=(ptx.REF,), return_type=self.type)
        def load(_: Any, tile: ir.Value) -> Any:
            thread = ptx.thread() % ptx.WARPGROUP
            row, lane = thread // 32 * 16 + thread % 32 // LANES, thread % LANES
            rows = (Row.read(tile, row + 8 * hi, lane, layout) for hi in range(2))
            return ptx.to_private([word for words in rows for word in words], "u4")

        self.words = load(tile_ref)

    def operand(self, start: int, width: int, scaled: bool, layout: Any) -> jax.Array:
        """`width` columns from `start` on of the weights if `scaled`, else of `Row.steps`."""

        def register(row: Row, j: int) -> ir.Value:
            pair = ir.VectorType.get((2,), mgpu.utils.dtype_to_ir_type(self.dtype))
            j += start // 8
            return llvm.bitcast(pair, row.weights(j) if scaled else row.steps(j))

        return self._build(width, self.dtype, layout, register)

    def scales(self, run: int, width: int) -> jax.Array:
        """The float32 scales of a run, broadcast to an accumulator ``[64, width]``."""

        def register(row: Row, _: int) -> ir.Value:
            scale = row.scale(run)
            return vector.broadcast(ir.VectorType.get((2,), scale.type), scale)

        return self._build(width, np.dtype(np.float32), plgpu.Layout.WGMMA, register)

    def _build(
        self, width: int, dtype: np.dtype, layout: Any, register: Callable[["Row", int], ir.Value]
    ) -> jax.Array:
        result = plgpu.ShapeDtypeStruct((TILE_N, width), dtype, layout)

        @plgpu.inline_mgpu(arg_types=(self.type.layout,), return_type=result)
        def build(_: Any, array: Any) -> Any:
            words = ptx.from_private(array)
            halves = words[: len(words) // 2], words[len(words) // 2 :]
            rows = [Row(half, self.layout, self.dtype) for half in halves]
            return fragments(result, lambda j, hi: register(rows[hi], j))

        return build(self.words)


class InterpretedTile:
    """`Tile` in jnp, for the interpreter."""

    def __init__(self, tile_ref: Any, layout: Layout, dtype: np.dtype) -> None:
        tile = tile_ref[...]
        scales, zeros = constants(tile, layout)
        codes = row_codes(code_words(tile, layout), layout).astype(jnp.int32)
        self.dtype, self.run_scales = dtype, scales.astype(jnp.float32)
        self.steps = codes - jnp.repeat(zeros, layout.run, axis=1)
        self.weights = self.steps * jnp.repeat(self.run_scales, layout.run, axis=1)

    def operand(self, start: int, width: int, scaled: bool, layout: Any) -> jax.Array:
        return (self.weights if scaled else self.steps)[:, start : start + width].astype(self.dtype)

    def scales(self, run: int, width: int) -> jax.Array:
        return jnp.broadcast_to(self.run_scales[:, run, None], (TILE_N, width))


def fragments(result: Any, register: Callable[[int, int], ir.Value]) -> Any:
    """An operand or accumulator of type `result`, from ``register(j, hi)``."""
    registers = np.empty((result.shape[1] // 8, 2), object)
    for j, hi in np.ndindex(registers.shape):
        registers[j, hi] = register(j, hi)
    layout = result.layout.to_mgpu()
    registers = registers.reshape(layout.registers_shape(result.shape))
    return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=None)


class Row:
    """One lane's share of one row. The compiler merges what several registers compute alike."""

    def __init__(self, words: list[ir.Value], layout: Layout, dtype: np.dtype) -> None:
        self.layout, self.dtype, self.math = layout, dtype, PairMath(dtype)
        self.codes, constants = words[: layout.bits], words[layout.bits :]
        self.scales, self.zeros = constants[: layout.runs], constants[layout.runs :]

    @staticmethod
    def read(tile: ir.Value, row: Any, lane: Any, layout: Layout) -> list[ir.Value]:
        """Loads the words that the constructor takes."""
        words = ptx.load(tile, (row * LANES + lane) * (4 * layout.bits), layout.bits, 32)
        for at, bits in (layout.scales_at, layout.scale_bits), (layout.zeros_at, layout.zero_bits):
            words += ptx.load(tile, row * (layout.runs * bits // 8) + 4 * at, layout.runs, bits)
        return words

    def steps(self, j: int) -> ir.Value:
        """Register `j` of ``code - zero``, exactly, in units of 1 / `PairMath.unit`."""
        zero, math = ptx.integer(self.zeros[8 * j // self.layout.run]), self.math
        word, place = self._field(j)
        mask = (2**self.layout.bits - 1) * BOTH << place
        if self.dtype == jnp.bfloat16:
            offset = math.mul(ptx.raw(zero * BOTH), math.constant(-(2.0**127)))
            code = arith.andi(word, ptx.raw(mask))
            return math.fma(code, math.constant(2.0 ** (127 - place)), offset)
        bias = math.pattern(2.0 ** (10 - place))
        return math.sub(mask_or(word, mask, bias), ptx.raw(zero * (BOTH << place) + bias))

    def weights(self, j: int) -> ir.Value:
        """Register `j` of ``(code - zero) * scale``, rounded once."""
        steps, run = self.steps(j), 8 * j // self.layout.run
        if self.layout.scale_dtype == self.dtype.name:
            scale = ptx.raw(ptx.integer(self.scales[run]) * BOTH)
            if self.math.unit != 1:
                scale = self.math.mul(scale, self.math.constant(self.math.unit))
            return self.math.mul(steps, scale)
        # bfloat16 cannot hold this scale, but it can hold its leading part and the rest.
        scale = self.scale(run)
        leading = self.math.splat(scale)
        rest = self.math.splat(arith.subf(scale, widen(leading, self.dtype.name)))
        return self.math.fma(steps, leading, self.math.mul(steps, rest))

    def scale(self, run: int) -> ir.Value:
        """What turns a run's `steps` into weights, in float32."""
        scale = widen(self.scales[run], self.layout.scale_dtype)
        return arith.mulf(scale, mgpu.c(self.math.unit, scale.type))

    def _field(self, j: int) -> tuple[ir.Value, int]:
        """A word with both codes of register `j` in its halves' low bytes, and their lowest bit.

        One shift serves as many codes as a byte holds.
        """
        bits = self.layout.bits
        span = 8 // bits * bits
        first = j * bits // span * span
        index, start = divmod(first, 16)
        word = self.codes[index]
        if start + span > 16:  # At 3 bits, they may go on in the next word's low bytes.
            word = ptx.pure("prmt.b32 $0, $1, $2, 0x6341;", word, self.codes[index + 1])
            start -= 8
        shift = 0 if start + span <= 8 else start
        word = arith.shrui(word, ptx.raw(shift)) if shift else word
        return word, start - shift + j * bits - first


class PairMath:
    """Arithmetic on two 16-bit floats in a word."""

    def __init__(self, dtype: np.dtype) -> None:
        self.dtype = dtype
        self.name, self.unit = ("f16", 1) if dtype == jnp.float16 else ("bf16", 64)
        self.fma_only = dtype == jnp.bfloat16 and mgpu.utils.get_arch().major < 9

    def pattern(self, value: float) -> int:
        return int(np.array(value, self.dtype).view(np.uint16)) * BOTH

    def constant(self, value: float) -> ir.Value:
        return ptx.raw(self.pattern(value))

    def pair(self, low: ir.Value, high: ir.Value) -> ir.Value:
        """Two float32 values, rounded."""
        return ptx.pure(f"cvt.rn.{self.name}x2.f32 $0, $2, $1;", low, high)

    def splat(self, value: ir.Value) -> ir.Value:
        """A float32, rounded, in both halves."""
        return self.pair(value, value)

    def fma(self, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
        return ptx.pure(f"fma.rn.{self.name}x2 $0, $1, $2, $3;", a, b, c)

    def sub(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return ptx.pure(f"sub.rn.{self.name}x2 $0, $1, $2;", a, b)

    def mul(self, a: ir.Value, b: ir.Value) -> ir.Value:
        if self.fma_only:
            return self.fma(a, b, self.constant(-0.0))
        return ptx.pure(f"mul.rn.{self.name}x2 $0, $1, $2;", a, b)


def mask_or(word: ir.Value, mask: int, bits: int) -> ir.Value:
    """``word & mask | bits`` in one instruction; the compiler would use two."""
    return ptx.pure(f"lop3.b32 $0, $1, {mask}, {bits}, 0xEA;", word)


def widen(pattern: ir.Value, dtype: str) -> ir.Value:
    """The float32 value of a number of `dtype` in a word's low bits."""
    if dtype == "float16":
        text = "{ .reg .b16 low, high; mov.b32 {low, high}, $1; cvt.f32.f16 $0, low; }"
        return ptx.pure(text, pattern, out="f32")
    if dtype == "bfloat16":
        pattern = arith.shli(pattern, ptx.raw(16))
    return arith.bitcast(ir.F32Type.get(), pattern)
