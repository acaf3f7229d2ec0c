"""The random numbers: a function of seed, step and token id, the same on every path.

Sampling uses the Gumbel-max trick. With independent Exp(1) variates E_i, the kept token with the
largest ``log(weight_i) - log(E_i)`` is an exact draw. That token is called the winner.

Tokens come in groups of 16, the columns of a tile:

    tile t       lane 0     lane 1    ...  lane 127
    slot 0       2048t      2048t+1        2048t+127
    slot 1       2048t+128  ...
    ...
    slot 15      ...                       2048t+2047

The least of 16 Exp(1) variates is Exp(1) / 16, it falls on a uniform slot, and the other 15 exceed
it by fresh Exp(1) variates. The noise is built in that order. So one hash bounds a whole group, and
the kernel can skip nearly every group without computing its tokens' noise.

Any change to this file changes the token for every seed.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

f32, u32 = np.float32, np.uint32

LANES = 128
SLOTS = 16
TILE = SLOTS * LANES

_LOG2E = f32(np.log2(np.e))
_SLOT_BITS = (SLOTS - 1) * LANES
_THREEFRY_PARITY = u32(0x1BD11BDA)
_THREEFRY_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_GOLDEN_RATIO = u32(0x9E3779B9)  # 2^32 / phi: spreads consecutive ids over all 32 bits.
_MULTIPLIERS = u32(0x7FEB352D), u32(0x846CA68B)  # Those of the "lowbias32" integer hash.


class RowKey(NamedTuple):
    """64 bits that fix all of a row's noise."""

    offset: jax.Array
    mask: jax.Array


def row_key(high: jax.Array, low: jax.Array, step: jax.Array, stream: jax.Array) -> RowKey:
    """Threefry-2x32 of the counter (step, stream) under the seed (high, low); all are uint32."""
    keys = (high, low, high ^ low ^ _THREEFRY_PARITY)
    a, b = step + high, stream + low
    for block in range(5):
        for rotation in _THREEFRY_ROTATIONS[block % 2]:
            a = a + b
            b = ((b << u32(rotation)) | (b >> u32(32 - rotation))) ^ a
        a, b = a + keys[(block + 1) % 3], b + keys[(block + 2) % 3] + u32(block + 1)
    return RowKey(a, b)


def group_minimum(key: RowKey, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
    """For each token's group: the least of its variates, and the token that has it."""
    first = tokens & ~_SLOT_BITS
    bits = _hash(key, ~first)  # Negative ids belong to no token.
    slot = (bits & u32(SLOTS - 1)).astype(jnp.int32)
    return _exponential(bits) * f32(1 / SLOTS), first + slot * LANES


def gumbel(key: RowKey, tokens: jax.Array, groups: jax.Array | None = None) -> jax.Array:
    """What to add to each token's log2 weight so that the largest sum is a draw.

    To save work, `groups` may give one token of each group, in a shape that broadcasts.
    """
    least, holder = group_minimum(key, tokens if groups is None else groups)
    return -jnp.log2(jnp.where(tokens == holder, least, least + _exponential(_hash(key, tokens))))


def _hash(key: RowKey, ids: jax.Array) -> jax.Array:
    h = ids.astype(u32) * _GOLDEN_RATIO + key.offset
    h = (h ^ (h >> u32(16))) * _MULTIPLIERS[0]
    return (h ^ (h >> u32(15)) ^ key.mask) * _MULTIPLIERS[1]


def _exponential(bits: jax.Array) -> jax.Array:
    """``-log2(1 - v)`` for a uniform v: an Exp(1) variate times a constant, finite and above 0."""
    v = bits.astype(f32) * f32(2.0**-32 - 2.0**-56) + f32(2.0**-33)
    # Winners have a tiny v, where log2(1 - v) has no relative accuracy left.
    series = v * (_LOG2E + v * (_LOG2E / 2 + v * (_LOG2E / 3 + v * (_LOG2E / 4))))
    return lax.select(v < f32(1 / 32), series, -jnp.log2(f32(1) - v))
