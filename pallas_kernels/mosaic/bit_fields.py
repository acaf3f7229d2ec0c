"""Bit fields for arrays with one value for each thread (see `per_thread.py`)."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.mosaic import per_thread

u32 = np.uint32
_MANTISSA = 23


def divide(a: jax.Array, b: int) -> tuple[jax.Array, jax.Array]:
    return lax.div(a, u32(b)), lax.rem(a, u32(b))


def load_word(matrix_ref: Any, row: Any, column: Any) -> jax.Array:
    return lax.bitcast_convert_type(per_thread.load(matrix_ref, row, column)[0], u32)


def load_bits(matrix_ref: Any, row: Any, first_bit: jax.Array, length: int) -> jax.Array:
    """At least `length` bits of a row's bit stream. `first_bit` is a multiple of `length`."""
    index, shift = first_bit >> u32(5), first_bit & u32(31)
    low = load_word(matrix_ref, row, index)
    if 32 % length == 0:
        return low >> shift
    last = jnp.minimum(index + u32(1), u32(matrix_ref.shape[1] - 1))
    return join(low, load_word(matrix_ref, row, last), shift)


def join(low: jax.Array, high: jax.Array, shift: jax.Array) -> jax.Array:
    """32 bits of two consecutive words, from bit `shift` on."""
    return low >> shift | high << (u32(31) - shift) << u32(1)


def field(word: jax.Array, shift: int, bits: int, minus: int = 0) -> jax.Array:
    """A field of a word, minus a constant, in float32.

    A conversion instruction is slow. So the field stays where it is, in the mantissa of a power of
    two whose exponent makes the field's last place worth 1. Subtracting that power is exact.
    """
    bias = np.float32(field_bias(shift, bits))
    if shift + bits > _MANTISSA:
        word, shift = word >> u32(16), shift - 16
    pattern = word & u32((2**bits - 1) << shift) | bias.view(u32)
    return lax.bitcast_convert_type(pattern, jnp.float32) - (bias + np.float32(minus))


def field_bias(shift: int, bits: int) -> int:
    """The power of two that `field` subtracts. With `minus` its negative, nothing is."""
    return 2 ** (_MANTISSA - shift + 16 * (shift + bits > _MANTISSA))
