"""What decode attention computes, in plain jnp."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.attention.pages import PAGE_SIZE, read_pages, write_pages

UNSEEN = np.finfo(np.float32).min
einsum = functools.partial(jnp.einsum, precision="highest", preferred_element_type=jnp.float32)
Results = tuple[jax.Array, jax.Array, jax.Array]  # The output, the keys and the values.


class Inputs(NamedTuple):
    """The arrays that `api.decode_attention` documents."""

    qkv: jax.Array
    keys: jax.Array
    values: jax.Array
    lengths: jax.Array
    cos: jax.Array
    sin: jax.Array
    pages: jax.Array | None = None

    @property
    def rows_shape(self) -> tuple[int, ...]:
        """``[batch, kv_heads, max_length, head_dim]``, whether the cache is paged or not."""
        if self.pages is None:
            return self.keys.shape
        (batch, count), (_, kv_heads, _, head_dim) = self.pages.shape, self.keys.shape
        return batch, kv_heads, count * PAGE_SIZE, head_dim


@functools.partial(jax.jit, static_argnames=("window", "scale"))
def decode_attention(inputs: Inputs, window: int | None, scale: float | None) -> Results:
    """Stores the new key and value, and computes ``softmax(scale * q k) v``."""
    q, keys, values = append(inputs)
    k, v = (x if inputs.pages is None else read_pages(x, inputs.pages) for x in (keys, values))
    weights = jax.nn.softmax(score(q, k, inputs.lengths, window, scale), axis=-1)
    return lax.collapse(mix(weights, v), 1, 3).astype(q.dtype), keys, values


def append(inputs: Inputs) -> Results:
    """The queries after rope, ``[batch, kv_heads, group, head_dim]``, and the new cache."""
    qkv, keys, values, lengths, cos, sin, pages = inputs
    batch, kv_heads, _, head_dim = inputs.rows_shape
    heads = qkv.shape[1] - 2 * kv_heads
    q, k, v = jnp.split(qkv, [heads, heads + kv_heads], axis=1)
    q = rotate(q, cos, sin).reshape(batch, kv_heads, heads // kv_heads, head_dim)
    k = rotate(k, cos, sin)
    if pages is None:
        return q, write_cache(keys, k, lengths), write_cache(values, v, lengths)
    return q, write_pages(keys, pages, k, lengths), write_pages(values, pages, v, lengths)


def score(
    q: jax.Array, keys: jax.Array, newest: jax.Array, window: int | None, scale: float | None
) -> jax.Array:
    """Each query times each key, or `UNSEEN` for a slot that the token at `newest` cannot see."""
    scores = einsum("bkgd,bksd->bkgs", q, keys) * (scale or q.shape[-1] ** -0.5)
    return hide_unseen(scores, newest[:, None, None, None], window)


def hide_unseen(scores: jax.Array, newest: jax.Array, window: int | None) -> jax.Array:
    """Masks the slots, on the last axis, that lie after `newest` or before its window."""
    distance = newest - jnp.arange(scores.shape[-1], dtype=jnp.int32)
    seen = distance >= 0 if window is None else (distance >= 0) & (distance < window)
    return jnp.where(seen, scores, UNSEEN)


def mix(weights: jax.Array, values: jax.Array) -> jax.Array:
    return einsum("bkgs,bksd->bkgd", weights.astype(values.dtype), values)


def rotate(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    """Rope on ``[..., heads, head_dim]``, with the same angles for every head."""
    return rotate_pairs(x, cos[..., None, :], sin[..., None, :])


def rotate_pairs(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    """Rotates features i and i + head_dim / 2 by their angle. The kernel runs this too."""
    half = cos.shape[-1]
    a, b = x[..., :half].astype(jnp.float32), x[..., half:].astype(jnp.float32)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)


def write_cache(stored: jax.Array, new: jax.Array, slots: jax.Array) -> jax.Array:
    """Stores ``[batch, ..., kv_heads, head_dim]`` at `slots` ``[batch, ...]``, if they exist."""
    # With an index for each leading axis, XLA updates in place rather than transposing the cache.
    rows = np.arange(len(stored)).reshape(-1, *[1] * slots.ndim)
    places = stored.at[rows, np.arange(stored.shape[1]), slots[..., None]]
    return places.set(new, mode="drop", wrap_negative_indices=False)
