"""What decode attention computes, in plain jnp."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.attention.head_ops import NO_NORMS, HeadNorms, apply_gate, rotate
from pallas_kernels.attention.pages import PAGE_SIZE, read_pages, write_pages

UNSEEN = np.finfo(np.float32).min
einsum = functools.partial(jnp.einsum, precision="highest", preferred_element_type=jnp.float32)
Results = tuple[jax.Array, jax.Array, jax.Array]  # The output, the keys and the values.


class Inputs(NamedTuple):
    """The arrays that `api.decode_attention` documents. All rows share the last two."""

    qkv: jax.Array
    keys: jax.Array
    values: jax.Array
    lengths: jax.Array
    cos: jax.Array
    sin: jax.Array
    pages: jax.Array | None = None
    gate: jax.Array | None = None
    sinks: jax.Array | None = None
    norms: HeadNorms = NO_NORMS

    @property
    def rows_shape(self) -> tuple[int, ...]:
        """``[batch, kv_heads, max_length, head_dim]``, whether the cache is paged or not."""
        if self.pages is None:
            return self.keys.shape
        (batch, count), (_, kv_heads, _, head_dim) = self.pages.shape, self.keys.shape
        return batch, kv_heads, count * PAGE_SIZE, head_dim


@dataclasses.dataclass(frozen=True)
class Options:
    """The static arguments of `api.decode_attention`."""

    window: int | None = None
    scale: float | None = None
    append: bool = True
    ring: bool = False


@functools.partial(jax.jit, static_argnames="options")
def decode_attention(inputs: Inputs, options: Options) -> Results:
    """Stores the new key and value, and computes ``softmax(scale * q k) v``."""
    q, keys, values = prepare(inputs, options)
    k, v = (x if inputs.pages is None else read_pages(x, inputs.pages) for x in (keys, values))
    weights = softmax(score(q, k, inputs.lengths, options), inputs.sinks)
    return finish(mix(weights, v), inputs), keys, values


def count_heads(qkv: jax.Array, keys: jax.Array, append: bool) -> int:
    """The query heads."""
    return qkv.shape[1] - (2 * keys.shape[1] if append else 0)


def new_token(inputs: Inputs, append: bool) -> list[jax.Array]:
    """The new token's queries, then with `append` its keys and values, after norms and rope."""
    qkv, keys = inputs[:2]
    heads = count_heads(qkv, keys, append)
    parts = inputs.norms(*jnp.split(qkv, [heads, heads + keys.shape[1]] if append else 1, axis=1))
    return [*(rotate(x, inputs.cos, inputs.sin) for x in parts[:2]), *parts[2:]]


def prepare(inputs: Inputs, options: Options) -> Results:
    """The queries, ``[batch, kv_heads, group, head_dim]``, and the cache with the new token."""
    q, *new = new_token(inputs, options.append)
    (batch, heads, head_dim), kv_heads = q.shape, inputs.keys.shape[1]
    q = q.reshape(batch, kv_heads, heads // kv_heads, head_dim)

    slots = inputs.lengths
    if options.ring:
        slots = jnp.where(slots < 0, slots, slots % inputs.keys.shape[2])

    def write(stored: jax.Array, new: jax.Array) -> jax.Array:
        if inputs.pages is None:
            return write_cache(stored, new, slots)
        return write_pages(stored, inputs.pages, new, slots)

    keys, values = map(write, inputs[1:3], new) if options.append else inputs[1:3]
    return q, keys, values


def score(q: jax.Array, keys: jax.Array, newest: jax.Array, options: Options) -> jax.Array:
    """Each query times each key, or `UNSEEN` for a slot that the token at `newest` cannot see."""
    scores = einsum("bkgd,bksd->bkgs", q, keys) * (options.scale or q.shape[-1] ** -0.5)
    return hide_unseen(scores, newest[:, None, None, None], options.window)


def hide_unseen(scores: jax.Array, newest: jax.Array, window: int | None) -> jax.Array:
    """Masks the slots, on the last axis, that lie after `newest` or before its window."""
    distance = newest - jnp.arange(scores.shape[-1], dtype=jnp.int32)
    seen = distance >= 0 if window is None else (distance >= 0) & (distance < window)
    return jnp.where(seen, scores, UNSEEN)


def softmax(scores: jax.Array, sinks: jax.Array | None) -> jax.Array:
    """Of ``[batch, kv_heads, ..., group, slots]``. A head's sink takes its share of the mass."""
    weights = jax.nn.softmax(scores)
    if sinks is None:
        return weights
    sinks = sinks.astype(jnp.float32).reshape(scores.shape[1], *[1] * (scores.ndim - 4), -1, 1)
    return weights * lax.logistic(jax.nn.logsumexp(scores, axis=-1, keepdims=True) - sinks)


def mix(weights: jax.Array, values: jax.Array) -> jax.Array:
    return einsum("bkgs,bksd->bkgd", weights.astype(values.dtype), values)


def finish(means: jax.Array, inputs: Inputs) -> jax.Array:
    """The output, from float32 ``[batch, kv_heads, group, head_dim]``."""
    return apply_gate(lax.collapse(means, 1, 3), inputs.gate).astype(inputs.qkv.dtype)


def write_cache(stored: jax.Array, new: jax.Array, slots: jax.Array) -> jax.Array:
    """Stores ``[batch, ..., kv_heads, head_dim]`` at `slots` ``[batch, ...]``, if they exist."""
    # With an index for each leading axis, XLA updates in place rather than transposing the cache.
    rows = np.arange(len(stored)).reshape(-1, *[1] * slots.ndim)
    places = stored.at[rows, np.arange(stored.shape[1]), slots[..., None]]
    return places.set(new, mode="drop", wrap_negative_indices=False)
