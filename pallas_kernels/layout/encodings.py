"""What a code means: ``weight = (value of the code - zero point) * micro scale * scale``.

An encoding has zero points, or micro scales, or neither. Both are integers that a tile holds after
its scales, and are called its extras.

Here codes are decoded in jnp. `mosaic/decoders.py` does the same in registers, for tensor cores.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

BITS = (2, 3, 4, 8)
SCALE_BLOCKS = (128, 64, 32, 16)
SCALE_DTYPES = ("float16", "bfloat16", "float32")
E8M0 = "float8_e8m0fnu"  # A scale that is a power of two: ``2**(byte - 127)``.

# The 4-bit NormalFloat of QLoRA (Dettmers et al., 2023): quantiles of a normal distribution.
NF4_LEVELS = np.array(
    [
        *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
        *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
    ],
    np.float32,
)


@dataclasses.dataclass(frozen=True)
class Encoding:
    """A type of quantized weight.

    Attributes:
        values: From int32 codes to the float32 numbers that they stand for; None if a code stands
            for itself. The gather kernel runs it too, so it must be elementwise: no table look-up.
        has_zero_point: Whether each scale comes with an integer zero point.
        bits: The widths that a code may have.
        scale_blocks: How many consecutive inputs may share a scale.
        scale_dtypes: The names of the dtypes that the scales may have.
        micro_block: How many consecutive inputs share a micro scale, which is an E4M3 code with no
            sign. A value times its micro scale must be exact in 16 bits, and a row then has one
            scale throughout, which each of its tiles repeats. None if there are no micro scales.
    """

    values: Callable[[jax.Array], jax.Array] | None
    has_zero_point: bool = False
    bits: tuple[int, ...] = BITS
    scale_blocks: tuple[int, ...] = SCALE_BLOCKS
    scale_dtypes: tuple[str, ...] = SCALE_DTYPES
    micro_block: int | None = None

    def unscaled(self, codes: ArrayLike, extras: ArrayLike | None = None) -> jax.Array:
        """The weights before they are scaled, in float32."""
        values = codes if self.values is None else self.values(jnp.asarray(codes, jnp.int32))
        if extras is None:
            return jnp.asarray(values, jnp.float32)
        if self.micro_block:
            return e4m3(jnp.asarray(extras, jnp.int32)) * values
        # Integers are subtracted as they are, so that only the difference needs converting.
        are_integers = all(
            jnp.issubdtype(jnp.result_type(x), jnp.integer) for x in (values, extras)
        )
        dtype = jnp.int32 if are_integers else jnp.float32
        return (jnp.asarray(values, dtype) - jnp.asarray(extras, dtype)).astype(jnp.float32)

    def decode(
        self, codes: ArrayLike, scales: ArrayLike, extras: ArrayLike | None = None
    ) -> jax.Array:
        """The float32 weights, elementwise. The arguments broadcast against each other."""
        return self.unscaled(codes, extras) * jnp.asarray(scales, jnp.float32)

    def decode_blocks(
        self, codes: jax.Array, scales: jax.Array, extras: jax.Array | None = None
    ) -> jax.Array:
        """As `decode`, for codes ``[..., K]``, and scales and extras ``[..., their blocks]``."""
        if self.micro_block and extras is not None:
            scales = scales.repeat(extras.shape[-1] // scales.shape[-1], axis=-1)
        blocks = codes.reshape(*scales.shape, codes.shape[-1] // scales.shape[-1])
        extras = None if extras is None else extras[..., None]
        return self.decode(blocks, scales[..., None], extras).reshape(codes.shape)


def _small_float(codes: jax.Array, exponent_bits: int, mantissa_bits: int) -> jax.Array:
    """The values of floats that have a sign and subnormals, but no infinity and no NaN.

    A code's fields go where a float16's exponent and mantissa meet, and its sign to the top. That
    reads as the code's value, subnormals included, but for the difference in the exponents' biases.
    """
    width, lowest = exponent_bits + mantissa_bits, 10 - mantissa_bits
    extended = codes << (31 - width) >> (31 - width - lowest)  # The shift copies the sign.
    pattern = (extended & (0x8000 | (2**width - 1) << lowest)).astype(jnp.uint16)
    small = lax.bitcast_convert_type(pattern, jnp.float16).astype(jnp.float32)
    return small * np.float32(2.0 ** (16 - 2 ** (exponent_bits - 1)))


e4m3 = functools.partial(_small_float, exponent_bits=4, mantissa_bits=3)
e2m1 = functools.partial(_small_float, exponent_bits=2, mantissa_bits=1)


def _nf4(codes: jax.Array) -> jax.Array:
    """Each bit of a code, from the lowest, halves the levels that it may stand for."""
    levels: list[Any] = list(NF4_LEVELS)
    for bit in 1, 2, 4, 8:
        is_set = codes & bit != 0
        levels = [jnp.where(is_set, levels[i + 1], levels[i]) for i in range(0, len(levels), 2)]
    return levels[0]


INTEGER = Encoding(values=None, has_zero_point=True)
ENCODINGS = {  # By the name that a `Layout` holds.
    "int": INTEGER,
    "fp8": Encoding(e4m3, bits=(8,)),
    # NVFP4's scale for the whole tensor is the scale here, and its scales for 16 inputs are micro.
    "nvfp4": Encoding(
        e2m1, bits=(4,), scale_blocks=(128,), scale_dtypes=("float32",), micro_block=16
    ),
    "mxfp4": Encoding(e2m1, bits=(4,), scale_blocks=(32,), scale_dtypes=(E8M0,)),
    "nf4": Encoding(_nf4, bits=(4,)),
}
