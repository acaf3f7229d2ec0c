"""The jnp path of decode attention.

On a CPU it loops over just those chunks of the cache that hold visible tokens. On a GPU such a loop
would wait for the host in each iteration, so there it reads every slot.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.attention import reference
from pallas_kernels.attention.pages import PAGE_SIZE, read_pages
from pallas_kernels.attention.reference import Inputs, Options, Results
from pallas_kernels.sizes import cdiv

_CPU_CHUNK = 128
# Pages are copied into rows to be read. Rows that share pages may be far larger than the pool, so
# a GPU takes this many slots at a time.
_MOST_PAGED_SLOTS = 2**18


def decode_attention(inputs: Inputs, options: Options) -> Results:
    """As `reference.decode_attention`."""
    whole = functools.partial(reference.decode_attention, options=options)
    batch, _, max_length, _ = inputs.rows_shape
    is_symbolic = any(map(jax.export.is_symbolic_dim, (batch, max_length)))
    if is_symbolic or not batch or max_length <= _CPU_CHUNK:
        return whole(inputs)
    if inputs.pages is not None and batch * max_length > _MOST_PAGED_SLOTS:
        size = max(1, _MOST_PAGED_SLOTS // (batch * PAGE_SIZE)) * PAGE_SIZE
        whole = functools.partial(_by_chunks, options=options, size=size, skips=False)
    on_cpu = functools.partial(_by_chunks, options=options, size=_CPU_CHUNK, skips=True)
    return lax.platform_dependent(inputs, cpu=on_cpu, default=whole)


def _by_chunks(inputs: Inputs, options: Options, size: int, skips: bool) -> Results:
    """Takes `size` slots of each row at a time. With `skips`, only where some row sees a token."""
    q, keys, values = reference.prepare(inputs, options)
    max_length, window = inputs.rows_shape[2], options.window
    newest = jnp.clip(inputs.lengths, 0, max_length - 1)
    oldest = jnp.int32(0) if window is None else jnp.maximum(newest.min() - (window - 1), 0)

    def chunk(cache: jax.Array, start: jax.Array) -> jax.Array:
        if inputs.pages is None:
            return lax.dynamic_slice_in_dim(cache, start, size, axis=2)
        first, count = start // PAGE_SIZE, size // PAGE_SIZE
        return read_pages(cache, lax.dynamic_slice_in_dim(inputs.pages, first, count, axis=1))

    def add_chunk(i: jax.Array, sums: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        """The sums are of weights ``exp(score - peak)``, and of values times those."""
        old_peak, mass, total = sums
        start = jnp.minimum(i * size, max_length - size)  # The last may overlap the one before.
        k, v = chunk(keys, start), chunk(values, start)
        is_new = start + jnp.arange(size, dtype=jnp.int32) >= i * size
        scores = reference.score(q, k, newest - start, options)
        scores = jnp.where(is_new, scores, reference.UNSEEN)
        peak = jnp.maximum(old_peak, scores.max(axis=-1, keepdims=True))
        # A chunk before a row's window adds to its sums, but the first visible one zeroes that.
        shrink, weights = jnp.exp(old_peak - peak), jnp.exp(scores - peak)
        mass = mass * shrink + weights.sum(axis=-1, keepdims=True)
        return peak, mass, total * shrink + reference.mix(weights, v)

    zeros = jnp.zeros_like(q, jnp.float32)
    empty = zeros[..., :1] + reference.UNSEEN, zeros[..., :1], zeros
    first = oldest // size if skips else 0
    end = newest.max() // size + 1 if skips else cdiv(max_length, size)
    peak, mass, total = lax.fori_loop(first, end, add_chunk, empty)
    if inputs.sinks is not None:
        mass += jnp.exp(inputs.sinks.astype(jnp.float32).reshape(peak.shape[1:]) - peak)
    return reference.finish(total / mass, inputs), keys, values
