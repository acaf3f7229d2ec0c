"""A gated delta net's decoding step, and a prompt's convolution, in plain jnp and in float32.

    q, k, v = silu(a causal convolution of each channel)        q and k then get unit length
    S = exp(decay) * S                                          S is [key_dim, value_dim]
    S = S + outer(k, beta * (v - k S))
    y = rms_norm(q S) * silu(z)

Each value head has its own v, z, decay, beta and S. Several share a key head's q and k.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.norm import rms_norm

UNIT_EPSILON = 1e-6  # Added to the squared lengths of q and k.
Results = tuple[jax.Array, jax.Array, jax.Array]  # The output, the state and the recent inputs.


class DeltaNetWeights(NamedTuple):
    """Each may have any floating-point dtype.

    Attributes:
        conv: ``[channels, taps]``. The last tap is for the token itself.
        a_log, dt_bias: ``[value_heads]``: ``decay = -exp(a_log) * softplus(a + dt_bias)``.
        norm: ``[value_dim]``.
    """

    conv: jax.Array
    a_log: jax.Array
    dt_bias: jax.Array
    norm: jax.Array


class Rows(NamedTuple):
    """The arrays that have a row for each sequence.

    Attributes:
        qkvz: ``[batch, channels + value_heads * value_dim]``: the convolution's inputs, which are
            the key heads' q, then their k, then the value heads' v; and then the output's gate z.
        a, b: ``[batch, value_heads]``. a sets the decay, and ``beta = sigmoid(b)``.
        state: float32 ``[batch, value_heads, key_dim, value_dim]``.
        recent: ``[batch, channels, taps - 1]``: the convolution's last inputs, oldest first, in the
            dtype of `qkvz`.
        mask: bool ``[batch]``. A row where it is False is padding: whatever its inputs are, its
            state and recent inputs keep their bits, and its output is 0.
    """

    qkvz: jax.Array
    a: jax.Array
    b: jax.Array
    state: jax.Array
    recent: jax.Array
    mask: jax.Array


def step(rows: Rows, weights: DeltaNetWeights, epsilon: float) -> Results:
    qkvz, a, b, old, recent, mask = rows
    qkv, z = jnp.split(qkvz, [recent.shape[1]], axis=1)
    window = jnp.concatenate([recent, qkv[..., None]], axis=2)
    convolved = jnp.sum(window.astype(jnp.float32) * weights.conv.astype(jnp.float32), axis=2)
    (q, k, v), (decay, beta) = to_heads(convolved, old.shape), decay_and_beta(a, b, weights)
    q, k = to_value_heads(q, old.shape[1]), to_value_heads(k, old.shape[1])
    # Sums of products, which XLA fuses into passes over the state, as it would not a dot.
    state = old * jnp.exp(decay)[..., None, None]
    write = beta[..., None] * (v - jnp.sum(k[..., None] * state, axis=2))
    state += k[..., None] * write[:, :, None]
    y = gated_norm(jnp.sum(q[..., None] * state, axis=2), z, weights.norm, epsilon)
    return (
        jnp.where(mask[:, None], y, 0),
        jnp.where(mask[:, None, None, None], state, old),
        jnp.where(mask[:, None, None], window[..., 1:], recent),
    )


def convolve(
    x: jax.Array, recent: jax.Array, weight: jax.Array, earlier: jax.Array | None
) -> jax.Array:
    """The float32 outputs for x ``[batch, time, channels]``.

    `weight` is ``[channels, taps]``, and its last tap is for the token itself. With packed
    sequences, `earlier` ``[batch, time]`` counts the tokens of its own that come before each.
    """
    time, reach = x.shape[1], recent.shape[2]
    y = jnp.zeros(x.shape, jnp.float32)
    for tap in range(reach + 1):
        # XLA would write a slice of the two, concatenated, to memory.
        shift = reach - tap
        shifted = _pad_time(x, shift, -shift) + _pad_time(recent.mT[:, tap:], 0, time - shift)
        term = shifted.astype(jnp.float32) * weight[:, tap].astype(jnp.float32)
        y += term if earlier is None else jnp.where(earlier[..., None] >= shift, term, 0)
    return y


def _pad_time(x: jax.Array, before: int, after: int) -> jax.Array:
    """A negative count removes tokens."""
    return lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), (before, after, 0), (0, 0, 0)])


def to_heads(convolved: jax.Array, state_shape: tuple[int, ...]) -> list[jax.Array]:
    """q, k and v ``[..., their heads, size]``, from the convolution's ``[..., channels]``."""
    *tokens, channels = convolved.shape
    _, value_heads, key_dim, value_dim = state_shape
    key_heads = count_key_heads(channels, state_shape)

    def unit_heads(x: jax.Array) -> jax.Array:
        x = x.reshape(*tokens, key_heads, key_dim)
        return x * lax.rsqrt(jnp.sum(x * x, axis=-1, keepdims=True) + UNIT_EPSILON)

    keys = key_heads * key_dim
    q, k, v = jnp.split(jax.nn.silu(convolved), [keys, 2 * keys], axis=-1)
    return [
        unit_heads(q) * key_dim**-0.5,
        unit_heads(k),
        v.reshape(*tokens, value_heads, value_dim),
    ]


def decay_and_beta(
    a: jax.Array, b: jax.Array, weights: DeltaNetWeights
) -> tuple[jax.Array, jax.Array]:
    a, b, a_log, dt_bias = (x.astype(jnp.float32) for x in (a, b, weights.a_log, weights.dt_bias))
    return -jnp.exp(a_log) * jax.nn.softplus(a + dt_bias), jax.nn.sigmoid(b)


def to_value_heads(x: jax.Array, value_heads: int) -> jax.Array:
    """q or k ``[..., key_heads, size]``, repeated for each value head that shares it."""
    return jnp.repeat(x, value_heads // x.shape[-2], axis=-2)


def gated_norm(y: jax.Array, z: jax.Array, weight: jax.Array, epsilon: float) -> jax.Array:
    """``rms_norm(y) * silu(z)`` for y ``[..., heads, size]``, in z's shape and dtype."""
    normed = rms_norm(y.astype(jnp.float32), weight, epsilon)
    gated = normed * jax.nn.silu(z.reshape(y.shape).astype(jnp.float32))
    return gated.astype(z.dtype).reshape(z.shape)


def count_key_heads(channels: int, state_shape: tuple[int, ...]) -> int:
    _, value_heads, key_dim, value_dim = state_shape
    return (channels - value_heads * value_dim) // (2 * key_dim)
