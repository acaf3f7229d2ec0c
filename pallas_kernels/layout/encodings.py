"""What a code means: ``weight = (value of the code - zero point) * scale``.

Here codes are decoded in jnp. `mosaic/decoders.py` does the same in registers, for tensor cores.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

BITS = (2, 3, 4, 8)
SCALE_BLOCKS = (128, 64, 32, 16)
SCALE_DTYPES = ("float16", "bfloat16", "float32")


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
    """

    values: Callable[[jax.Array], jax.Array] | None
    has_zero_point: bool = False
    bits: tuple[int, ...] = BITS
    scale_blocks: tuple[int, ...] = SCALE_BLOCKS
    scale_dtypes: tuple[str, ...] = SCALE_DTYPES

    def unscaled(self, codes: ArrayLike, zeros: ArrayLike | None = None) -> jax.Array:
        """The weights before they are scaled, in float32."""
        values = codes if self.values is None else self.values(jnp.asarray(codes, jnp.int32))
        if zeros is None:
            return jnp.asarray(values, jnp.float32)
        # Integers are subtracted as they are, so that only the difference needs converting.
        are_integers = all(jnp.issubdtype(jnp.result_type(x), jnp.integer) for x in (values, zeros))
        dtype = jnp.int32 if are_integers else jnp.float32
        return (jnp.asarray(values, dtype) - jnp.asarray(zeros, dtype)).astype(jnp.float32)

    def decode(
        self, codes: ArrayLike, scales: ArrayLike, zeros: ArrayLike | None = None
    ) -> jax.Array:
        """The float32 weights, elementwise. The arguments broadcast against each other."""
        return self.unscaled(codes, zeros) * jnp.asarray(scales, jnp.float32)

    def decode_blocks(
        self, codes: jax.Array, scales: jax.Array, zeros: jax.Array | None = None
    ) -> jax.Array:
        """As `decode`, for codes ``[..., K]`` and scales and zero points ``[..., blocks]``."""
        blocks = codes.reshape(*scales.shape, codes.shape[-1] // scales.shape[-1])
        zeros = None if zeros is None else zeros[..., None]
        return self.decode(blocks, scales[..., None], zeros).reshape(codes.shape)


INTEGER = Encoding(values=None, has_zero_point=True)
ENCODINGS = {"int": INTEGER}  # By the name that a `Layout` holds.
