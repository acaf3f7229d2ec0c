"""FP8 activations: which products round x, and the rounding in plain jnp.

Each row of x is divided by a power of two of its own, which brings its largest value to between 128
and 256, and is then rounded to E4M3. Only that last step is inexact, so every path agrees on it.
"""

from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.layout.tiles import Layout

Activations = Literal["fp8"] | None

FEWEST_ROWS = 256  # With fewer, a product is too short to pay for the rounding's own launch.
_MOST_INPUTS = 65536  # One block holds a row in its registers.
HEADROOM = 7  # The exponent of a row's largest value, once it is scaled.
EXPONENT_FIELD, ONE_EXPONENT = 0x7F800000, 1 << 23  # Of a float32.


def check_activations(activations: Any) -> Activations:
    if not (activations is None or (isinstance(activations, str) and activations == "fp8")):
        raise ValueError(f'activations must be None or "fp8"; got {activations!r}.')
    return activations  # type: ignore[return-value]


def suits_fp8(layout: Layout) -> bool:
    """Whether these weights, unscaled, are E4M3 numbers, in scale blocks that are long enough.

    Each block's sums are scaled apart. With blocks of 64, that takes all the time that FP8 saves.
    """
    is_exact = (layout.encoding, layout.bits) in (("fp8", 8), ("int", 4))
    return is_exact and layout.scale_block == 128


def rounds(rows: int, inputs: int, layout: Layout) -> bool:
    """Whether Hopper's kernel is faster with FP8."""
    return suits_fp8(layout) and rows >= FEWEST_ROWS and inputs <= _MOST_INPUTS


def round_rows(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """x ``[M, K]`` as E4M3 values in float32, and scales ``[M]``: NaN if a row is not finite."""
    wide = x.astype(jnp.float32)
    largest = _exponent_field(wide).max(-1)
    pattern = jnp.maximum(largest - HEADROOM * ONE_EXPONENT, ONE_EXPONENT)
    scaled = wide * _float(254 * ONE_EXPONENT - pattern)[:, None]
    # E4M3 has three bits after the point, and below 2**-6 its numbers are evenly spaced.
    step = jnp.maximum(_exponent_field(scaled), (127 - 6) * ONE_EXPONENT) - 3 * ONE_EXPONENT
    values = jnp.round(scaled * _float(254 * ONE_EXPONENT - step)) * _float(step)
    return values, jnp.where(largest == EXPONENT_FIELD, np.float32("nan"), _float(pattern))


def rounded(x: jax.Array) -> jax.Array:
    """The activations that a product with ``activations="fp8"`` multiplies by."""
    values, scales = round_rows(x)
    # float16 could not hold its own largest numbers once they are rounded up.
    return (values * scales[:, None]).astype(jnp.float32 if x.dtype == jnp.float16 else x.dtype)


def _exponent_field(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, jnp.int32) & EXPONENT_FIELD


def _float(pattern: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(pattern, jnp.float32)
