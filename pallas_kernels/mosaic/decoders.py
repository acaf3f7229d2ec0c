"""Decoding in registers, for each encoding: from packed codes to pairs of 16-bit floats."""

import abc

import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith

from pallas_kernels.layout.tiles import Layout
from pallas_kernels.mosaic import ptx
from pallas_kernels.mosaic.floats import BOTH, PairMath, widen


class Decoder(abc.ABC):
    """Decodes one lane's share of one row of a tile, into the registers ``j`` of `tiles.py`.

    `words` holds the lane's code words, then the row's scales and any zero points, one to a word.
    Where several registers compute the same thing, the compiler merges it.
    """

    # In bfloat16, `unscaled` may come out this many times too small. The scales correct that.
    BFLOAT16_UNIT = 1

    def __init__(self, words: list[ir.Value], layout: Layout, dtype: np.dtype) -> None:
        self.layout, self.dtype, self.math = layout, dtype, PairMath(dtype)
        self.unit = self.BFLOAT16_UNIT if dtype == jnp.bfloat16 else 1
        self.codes, rest = words[: layout.bits], words[layout.bits :]
        self.scales, self.zeros = rest[: layout.scales_per_row], rest[layout.scales_per_row :]

    @abc.abstractmethod
    def unscaled(self, j: int) -> ir.Value:
        """Register `j` of ``Encoding.unscaled / unit``, in the activations' dtype."""

    def weights(self, j: int) -> ir.Value:
        """Register `j` of the weights, rounded once."""
        unscaled, block, math = self.unscaled(j), 8 * j // self.layout.scale_block, self.math
        if self.layout.scale_dtype == self.dtype.name:
            scale = ptx.integer(self.scales[block]) * BOTH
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
        scale = widen(self.scales[block], self.layout.scale_dtype)
        return arith.mulf(scale, mgpu.c(self.unit, scale.type))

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
    """

    BFLOAT16_UNIT = 64

    def unscaled(self, j: int) -> ir.Value:
        zero, math = ptx.integer(self.zeros[8 * j // self.layout.scale_block]), self.math
        word, place = self.find_codes(j)
        mask = (2**self.layout.bits - 1) * BOTH << place
        if self.dtype == jnp.bfloat16:
            offset = math.mul(zero * BOTH, math.constant(-(2.0**127)))
            return math.fma(ptx.integer(word) & mask, math.constant(2.0 ** (127 - place)), offset)
        bias = math.constant(2.0 ** (10 - place))
        # This is ``word & mask | bias`` in one instruction; the compiler would use two.
        biased = ptx.pure(f"lop3.b32 $0, $1, {mask}, {bias}, 0xEA;", word)
        return math.sub(biased, zero * (BOTH << place) + bias)


DECODERS: dict[str, type[Decoder]] = {"int": IntegerDecoder}  # By the keys of `ENCODINGS`.
