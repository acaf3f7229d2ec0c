"""Little-endian bit streams along an array's last axis.

Field ``i`` of a stream is bits ``i * bits`` to ``(i + 1) * bits - 1``, counted from the lowest bit
of the first word. A field whose width does not divide the word's may straddle two words.
"""

import functools
import math
import operator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.sizes import cdiv, pad_to_multiple


def unpack_fields(words: jax.Array, bits: int, width: int = 32) -> jax.Array:
    """The uint32 fields of a stream held in the low `width` bits of 32-bit words."""
    words = lax.bitcast_convert_type(words, jnp.uint32)
    period = math.lcm(bits, width)  # The pattern of fields repeats after this many bits.
    periods = _split_last(words, period // width)
    index, shift = jnp.divmod(lax.iota(jnp.uint32, period // bits) * bits, width)
    if period == width:
        fields = periods >> shift
    else:
        fields = jnp.zeros((), jnp.uint32)
        for i in range(period // width):
            word = periods[..., i, None] & np.uint32(2**width - 1)
            fields |= jnp.where(index == i, word >> shift, 0)
            fields |= jnp.where(index == i - 1, word << (width - shift - 1) << 1, 0)
    return _merge_last(fields & np.uint32(2**bits - 1))


def pack_fields(fields: jax.Array, bits: int, width: int = 32) -> jax.Array:
    """The inverse of `unpack_fields`. Each field must be below ``2**bits``."""
    period = math.lcm(bits, width)
    periods = _split_last(fields, period // bits).astype(jnp.uint32)

    def word(start: int) -> jax.Array:
        parts = []
        for i in range(start // bits, cdiv(start + width, bits)):
            offset = i * bits - start
            parts.append(periods[..., i] << offset if offset >= 0 else periods[..., i] >> -offset)
        return functools.reduce(operator.or_, parts) & np.uint32(2**width - 1)

    return _merge_last(jnp.stack([word(start) for start in range(0, period, width)], axis=-1))


def _split_last(x: jax.Array, size: int) -> jax.Array:
    x = pad_to_multiple(x, size)
    return x.reshape(*x.shape[:-1], x.shape[-1] // size, size)


def _merge_last(x: jax.Array) -> jax.Array:
    return x.reshape(*x.shape[:-2], x.shape[-2] * x.shape[-1])
