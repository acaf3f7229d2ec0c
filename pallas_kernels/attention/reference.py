"""What decode attention computes, in plain jnp."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

UNSEEN = np.finfo(np.float32).min
_einsum = functools.partial(jnp.einsum, precision="highest", preferred_element_type=jnp.float32)


@functools.partial(jax.jit, static_argnames="window")
def decode_attention(
    qkv: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    lengths: jax.Array,
    cos: jax.Array,
    sin: jax.Array,
    window: int | None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Stores the new key and value, and computes ``softmax(q k / sqrt(head_dim)) v``."""
    q, keys, values = append(qkv, keys, values, lengths, cos, sin)
    weights = jax.nn.softmax(score(q, keys, lengths, window), axis=-1)
    return merge_groups(mix(weights, values)).astype(q.dtype), keys, values


def append(
    qkv: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    lengths: jax.Array,
    cos: jax.Array,
    sin: jax.Array,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The queries after rope, ``[batch, kv_heads, group, head_dim]``, and the new cache."""
    batch, kv_heads, _, head_dim = keys.shape
    heads = qkv.shape[1] - 2 * kv_heads
    q, k, v = jnp.split(qkv, [heads, heads + kv_heads], axis=1)
    q = rotate(q, cos, sin).reshape(batch, kv_heads, heads // kv_heads, head_dim)
    return q, _write(keys, rotate(k, cos, sin), lengths), _write(values, v, lengths)


def score(q: jax.Array, keys: jax.Array, newest: jax.Array, window: int | None) -> jax.Array:
    """Each query against each key; the least float32 for a slot that `newest` does not see."""
    distance = newest[:, None, None, None] - jnp.arange(keys.shape[2], dtype=jnp.int32)
    seen = distance >= 0 if window is None else (distance >= 0) & (distance < window)
    scores = _einsum("bkgd,bksd->bkgs", q, keys) * q.shape[-1] ** -0.5
    return jnp.where(seen, scores, UNSEEN)


def mix(weights: jax.Array, values: jax.Array) -> jax.Array:
    return _einsum("bkgs,bksd->bkgd", weights.astype(values.dtype), values)


def merge_groups(x: jax.Array) -> jax.Array:
    return lax.collapse(x, 1, 3)


def rotate(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    """Rope on ``[..., heads, head_dim]``: turns features i and i + head_dim / 2 by their angle."""
    cos, sin = cos[..., None, :], sin[..., None, :]
    a, b = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)


def _write(stored: jax.Array, new: jax.Array, slots: jax.Array) -> jax.Array:
    # With an index for each leading axis, XLA updates in place rather than transposing the cache.
    rows, heads = np.arange(len(stored))[:, None], np.arange(stored.shape[1])
    return stored.at[rows, heads, slots[:, None]].set(new, mode="drop", wrap_negative_indices=False)
