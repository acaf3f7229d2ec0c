"""What decode attention computes, in plain jnp."""

import functools

import jax
import jax.numpy as jnp
import numpy as np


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
    batch, kv_heads, max_length, head_dim = keys.shape
    q, k, v = jnp.split(qkv, [qkv.shape[1] - 2 * kv_heads, qkv.shape[1] - kv_heads], axis=1)
    keys, values = _write(keys, _rotate(k, cos, sin), lengths), _write(values, v, lengths)

    einsum = functools.partial(jnp.einsum, precision="highest", preferred_element_type=jnp.float32)
    distance = lengths[:, None, None, None] - jnp.arange(max_length, dtype=jnp.int32)
    seen = distance >= 0 if window is None else (distance >= 0) & (distance < window)
    grouped = _rotate(q, cos, sin).reshape(batch, kv_heads, q.shape[1] // kv_heads, head_dim)
    scores = einsum("bkgd,bksd->bkgs", grouped, keys) * head_dim**-0.5
    weights = jax.nn.softmax(jnp.where(seen, scores, jnp.finfo(jnp.float32).min), axis=-1)
    mixed = einsum("bkgs,bksd->bkgd", weights.astype(q.dtype), values)
    return mixed.reshape(q.shape).astype(q.dtype), keys, values


def _rotate(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    """Rope: turns each pair of features i and i + head_dim / 2 by its angle."""
    cos, sin = cos[:, None], sin[:, None]
    a, b = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)


def _write(stored: jax.Array, new: jax.Array, slots: jax.Array) -> jax.Array:
    # With an index for each leading axis, XLA updates in place rather than transposing the cache.
    rows, heads = np.arange(len(stored))[:, None], np.arange(stored.shape[1])
    return stored.at[rows, heads, slots[:, None]].set(new, mode="drop", wrap_negative_indices=False)
