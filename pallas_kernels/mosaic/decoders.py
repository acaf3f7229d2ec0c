"""Decoding in registers, for each encoding: from packed codes to pairs of 16-bit floats."""

import abc
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith

from pallas_kernels.layout.encodings import NF4_LEVELS
from pallas_kernels.layout.tiles import Layout
from pallas_kernels.mosaic import ptx
from pallas_kernels.mosaic.floats import BOTH, PairMath, widen


class Decoder(abc.ABC):
    """Decodes one lane's share of one row of a tile, into the registers ``j`` of `tiles.py`.

    `words` holds the lane's code words, then the row's scales and any extras: see `Section.loads`.
    Where several registers compute the same thing, the compiler merges it.
    """

    # `unscaled` may come out this many times too small. The scales correct that.
    BFLOAT16_UNIT = FLOAT16_UNIT = FP8_UNIT = 1

    def __init__(self, words: list[ir.Value], layout: Layout, dtype: np.dtype) -> None:
        self.layout, self.dtype, self.math = layout, dtype, PairMath(dtype)
        self.unit = self.BFLOAT16_UNIT if dtype == jnp.bfloat16 else self.FLOAT16_UNIT
        self.codes, rest = words[: layout.bits], words[layout.bits :]
        count = layout.sections[0].loads[0]
        self.scales, self.extras = rest[:count], rest[count:]

    @abc.abstractmethod
    def unscaled(self, j: int) -> ir.Value:
        """Register `j` of ``Encoding.unscaled / unit``, in the activations' dtype."""

    def weights(self, j: int) -> ir.Value:
        """Register `j` of the weights, rounded once."""
        unscaled, block, math = self.unscaled(j), 8 * j // self.layout.scale_block, self.math
        if self.layout.dtype == self.dtype:
            scale = math.half(*self.find_scale(block))
            if self.unit != 1:
                scale = math.mul(scale, math.constant(self.unit))
            return math.mul(unscaled, scale)
        # bfloat16 cannot hold this scale, but it can hold its leading part and the rest.
        scale = self.scale(block)
        leading = math.splat(scale)
        rest = math.splat(arith.subf(scale, widen(leading, self.dtype.name)))
        return math.fma(unscaled, leading, math.mul(unscaled, rest))

    def scale(self, block: int) -> ir.Value:
        """The float32 factor that turns a scale block's `unscaled` into weights."""
        return self._scale_times(block, self.unit)

    def fp8(self, i: int) -> ir.Value:
        """The lane's share of inputs ``16 i`` on, unscaled, as four E4M3 numbers.

        Only the encodings in `gemm/activations.py` have this. `fp8_rows.py` gives their order.
        """
        raise NotImplementedError

    def fp8_scale(self) -> ir.Value:
        """As `scale`, for `fp8`, which takes tiles of one scale block."""
        return self._scale_times(0, self.FP8_UNIT)

    def _scale_times(self, block: int, unit: int) -> ir.Value:
        word, half = self.find_scale(block)
        scale = widen(arith.shrui(word, ptx.raw(16 * half)), self.layout.dtype.name)
        return arith.mulf(scale, mgpu.c(unit, scale.type))

    def find_scale(self, block: int) -> tuple[ir.Value, int]:
        """A word with a scale in the layout's `dtype`, and the half in which it starts."""
        return self.scales[block], 0

    def find_codes(self, j: int) -> tuple[ir.Value, int]:
        """A word with both codes of register `j` in its halves' low bytes, and their lowest bit.

        The word's other bits are not cleared. One shift serves as many codes as a byte holds.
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


class IntegerDecoder(Decoder):
    """Computes ``code - zero`` exactly, with no conversion instruction.

    - float16. Put into the mantissa of a power of two whose last place is worth 1, a code reads as
      that power plus the code. The zero point gets the same bias.
    - bfloat16, whose mantissa is one bit too short for two 4-bit codes. The patterns 0 to 256 read
      as that many times 2**-133, so a code needs only a mask, and one fma scales it and subtracts
      the zero point. The largest factor, 2**127, leaves the result 64 times too small.
    - E4M3, at 4 bits. The bytes 0 to 16 read as that many times 2**-9, so each byte needs only the
      difference's magnitude and its sign.
    """

    BFLOAT16_UNIT, FP8_UNIT = 64, 512

    def unscaled(self, j: int) -> ir.Value:
        zero, math = ptx.integer(self.extras[8 * j // self.layout.scale_block]), self.math
        word, place = self.find_codes(j)
        mask = (2**self.layout.bits - 1) * BOTH << place
        if self.dtype == jnp.bfloat16:
            offset = math.mul(math.half(zero, 0), math.constant(-(2.0**127)))
            return math.fma(ptx.integer(word) & mask, math.constant(2.0 ** (127 - place)), offset)
        bias = math.constant(2.0 ** (10 - place))
        # This is ``word & mask | bias`` in one instruction; the compiler would use two.
        biased = ptx.pure(f"lop3.b32 $0, $1, {mask}, {bias}, 0xEA;", word)
        return math.sub(biased, zero * (BOTH << place) + bias)

    def fp8(self, i: int) -> ir.Value:
        each = 0x01010101
        zeros = ptx.integer(self.extras[0]) * each
        codes = ptx.integer(self.codes[i // 2]) >> 4 * (i % 2) & 15 * each
        magnitudes = ptx.pure("vabsdiff4.u32.u32.u32 $0, $1, $2, $3;", codes, zeros, 0)
        signs = zeros + 127 * each - codes  # A byte's top bit is set if its code is the smaller.
        return ptx.pure(f"lop3.b32 $0, $1, {128 * each}, $2, 0xEA;", signs, magnitudes)


class SmallFloatDecoder(Decoder):
    """For codes that are floats themselves. No conversion instruction is needed.

    A code's exponent and mantissa go where those of a 16-bit float meet, and its sign to the top.
    That reads as the code's value, subnormals included, times a power of two: the exponents' biases
    differ. One exact multiplication undoes it.
    """

    def shortfall(self, exponent_bits: int) -> float:
        """How many times too small a code with such an exponent reads."""
        return 2.0 ** (2 ** (jnp.finfo(self.dtype).nexp - 1) - 2 ** (exponent_bits - 1))

    def e2m1(self, j: int) -> Any:
        """Register `j` of 4-bit codes, too small by ``shortfall(2)``."""
        lowest = jnp.finfo(self.dtype).nmant - 1
        if self.dtype == jnp.bfloat16:
            # A byte's two codes move together: the upper into place, and the lower 4 bits below it.
            word = ptx.integer(self.codes[j // 4])
            signs, rest = (word, word >> 6) if j % 4 > 1 else (word << 8, word << 2)
            both = ptx.pure(f"lop3.b32 $0, $1, $2, {0x8800 * BOTH}, 0xE4;", signs, rest)
            return ptx.integer(both) << 4 * (1 - j % 2) & (0x8000 | 7 << lowest) * BOTH
        word, place = self.find_codes(j)
        word = ptx.integer(word)
        sign = (word << 12 - place) & 0x8000 * BOTH
        return sign | (word << lowest - place) & (7 * BOTH << lowest)


class Fp8Decoder(SmallFloatDecoder):
    def unscaled(self, j: int) -> ir.Value:
        # The high bit of a selector's digit fills a byte with the sign of the byte that it names.
        extended = _permute(self.codes[j // 2], 0, 0xB391 if j % 2 else 0xA280)
        lowest = jnp.finfo(self.dtype).nmant - 3
        small = (ptx.integer(extended) << lowest) & (0x8000 | 0x7F << lowest) * BOTH
        return self.math.mul(small, self.math.constant(self.shortfall(4)))

    def fp8(self, i: int) -> ir.Value:
        return self.codes[i]


class Mxfp4Decoder(SmallFloatDecoder):
    def find_scale(self, block: int) -> tuple[ir.Value, int]:
        """As `Layout.as_scales`, for the word's two even bytes or its two odd ones."""
        word = ptx.integer(self.scales[0])
        two = (word >> 1 if block % 2 else word << 7) & 0x7F80 * BOTH
        return ptx.pure("max.bf16x2 $0, $1, $2;", two, 0x40 * BOTH), block // 2

    def unscaled(self, j: int) -> ir.Value:
        return self.math.mul(self.e2m1(j), self.math.constant(self.shortfall(2)))


class Nvfp4Decoder(SmallFloatDecoder):
    """The micro scale also makes up the codes' shortfall, as far as 448 times that is finite."""

    BFLOAT16_UNIT, FLOAT16_UNIT = 256, 128

    def unscaled(self, j: int) -> ir.Value:
        math, (index, byte) = self.math, divmod(j // 2, 4)
        # A word's even bytes are decoded together, and so are its odd ones.
        small = ptx.integer(self.extras[index]) >> 8 * (byte % 2) & 0x7F * BOTH
        small <<= jnp.finfo(self.dtype).nmant - 3
        two = math.mul(small, math.constant(self.shortfall(4)))
        two = math.mul(two, math.constant(self.shortfall(2) / self.unit))
        return math.mul(self.e2m1(j), math.half(two, byte // 2))


class Nf4Decoder(Decoder):
    """Looks the levels up in constants, rounded to 16 bits: one byte of four levels at a time."""

    def unscaled(self, j: int) -> ir.Value:
        # The four codes of registers j and j + 1, for an even j, as the digits of a selector.
        codes = ptx.integer(_permute(self.codes[j // 4], 0, 0x31 if j // 2 % 2 else 0x20))
        within_eight, which_eight = codes & 0x7777, (codes >> 1) & 0x4444 | 0x3210
        level_bytes = NF4_LEVELS.astype(self.dtype).view(np.uint8).reshape(16, 2).T

        def look_up(table: np.ndarray) -> ir.Value:
            words = np.ascontiguousarray(table).view("<u4").tolist()
            first, second = (_permute(*words[i : i + 2], within_eight) for i in (0, 2))
            return _permute(first, second, which_eight)

        return _permute(*map(look_up, level_bytes), 0x7351 if j % 2 else 0x6240)


def _permute(*words_and_selector: Any) -> ir.Value:
    """Four of two words' eight bytes, each named by a hexadecimal digit of the selector."""
    return ptx.pure("prmt.b32 $0, $1, $2, $3;", *words_and_selector)


DECODERS: dict[str, type[Decoder]] = {  # By the keys of `ENCODINGS`.
    "int": IntegerDecoder,
    "fp8": Fp8Decoder,
    "nvfp4": Nvfp4Decoder,
    "mxfp4": Mxfp4Decoder,
    "nf4": Nf4Decoder,
}
