"""The jnp path of decode attention.

On a CPU it loops over just those chunks of the cache that hold visible tokens. On a GPU a loop of
unknown length would wait on the host at each turn, so there it is the reference, which reads all.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.attention import reference

CHUNK = 128

Arrays = tuple[jax.Array, jax.Array, jax.Array]


def decode_attention(*arrays: jax.Array, window: int | None, scale: float | None) -> Arrays:
    """As `reference.decode_attention`."""
    whole = functools.partial(reference.decode_attention, window=window, scale=scale)
    batch, _, max_length, _ = arrays[1].shape
    if (
        any(map(jax.export.is_symbolic_dim, (batch, max_length)))
        or not batch
        or max_length <= CHUNK
    ):
        return whole(*arrays)
    by_chunks = functools.partial(_by_chunks, window=window, scale=scale)
    return lax.platform_dependent(*arrays, cpu=by_chunks, default=whole)


def _by_chunks(*arrays: jax.Array, window: int | None, scale: float | None) -> Arrays:
    q, keys, values = reference.append(*arrays)
    max_length = keys.shape[2]
    newest = jnp.clip(arrays[3], 0, max_length - 1)
    oldest = jnp.int32(0) if window is None else jnp.maximum(newest.min() - (window - 1), 0)

    def add_chunk(i: jax.Array, sums: Arrays) -> Arrays:
        """The sums are of weights ``exp(score - peak)``, and of values times those."""
        old_peak, mass, total = sums
        start = jnp.minimum(i * CHUNK, max_length - CHUNK)  # The last may overlap the one before.
        k, v = (lax.dynamic_slice_in_dim(x, start, CHUNK, axis=2) for x in (keys, values))
        is_new = start + jnp.arange(CHUNK, dtype=jnp.int32) >= i * CHUNK
        scores = reference.score(q, k, newest - start, window, scale)
        scores = jnp.where(is_new, scores, reference.UNSEEN)
        peak = jnp.maximum(old_peak, scores.max(axis=-1, keepdims=True))
        # Chunks before a row's window count at first, and shrink to nothing at its first token.
        shrink, weights = jnp.exp(old_peak - peak), jnp.exp(scores - peak)
        mass = mass * shrink + weights.sum(axis=-1, keepdims=True)
        return peak, mass, total * shrink + reference.mix(weights, v)

    zeros = jnp.zeros_like(q, jnp.float32)
    empty = zeros[..., :1] + reference.UNSEEN, zeros[..., :1], zeros
    _, mass, total = lax.fori_loop(oldest // CHUNK, newest.max() // CHUNK + 1, add_chunk, empty)
    return reference.merge_groups(total / mass).astype(q.dtype), keys, values
