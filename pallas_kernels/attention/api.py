"""Decode attention's public function, and the choice of implementation."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jax.typing import ArrayLike

from pallas_kernels import target
from pallas_kernels.attention import arguments, plan, reference, xla
from pallas_kernels.attention.head_ops import NO_NORMS, HeadNorms
from pallas_kernels.attention.reference import Inputs, Options, Results
from pallas_kernels.dispatch import Implementation, dispatch, with_derivative_of
from pallas_kernels.shard_mapping import call_unvarying


def decode_attention(
    qkv: ArrayLike,
    keys: ArrayLike,
    values: ArrayLike,
    lengths: ArrayLike,
    cos: ArrayLike,
    sin: ArrayLike,
    *,
    pages: ArrayLike | None = None,
    window: int | None = None,
    scale: float | None = None,
    sinks: ArrayLike | None = None,
    gate: ArrayLike | None = None,
    query_norm: ArrayLike | None = None,
    key_norm: ArrayLike | None = None,
    value_norm: ArrayLike | None = None,
    epsilon: float = 1e-6,
    norm_offset: float = 0.0,
    append: bool = True,
    ring: bool = False,
    implementation: Implementation | None = None,
) -> Results:
    """One decoding step of grouped-query attention: rope, the cache write and the softmax.

    The norms and rope each compute in float32, and round once. Scores, the softmax, sums and the
    gate are in float32; the softmax's weights are rounded to the dtype of `qkv` before they
    multiply the values. The output may be rounded before the gate, as well as after it.

    Args:
        qkv: ``[batch, heads + 2 * kv_heads, head_dim]``: each row's new token, before any norms and
            rope. Query heads come first, then key heads, then value heads.
        keys: ``[batch, kv_heads, max_length, head_dim]``, after rope, in the dtype of `qkv`.
        values: Like `keys`, and finite in unused slots too. Donate both to the enclosing
            `jax.jit` to update them in place.
        lengths: int32 ``[batch]``: the tokens before the new one, and so its slot. A row whose slot
            lies outside the cache stores nothing, and its output means nothing.
        cos: float32 ``[batch, pairs]``, of the new token's rotary angles. Rope turns feature i with
            ``i + pairs``, and leaves any features from ``2 * pairs`` on.
        sin: Like `cos`.
        pages: A page table, int32 ``[batch, count]``: each row's pages, in order. `keys` and
            `values` are then a pool ``[pages, kv_heads, 64, head_dim]``. Rows may share any page
            but their new token's. Give -1 for a page that is not in use: its slots lie outside
            the cache.
        window: How many tokens the new one sees, itself included; None for all. Static.
        scale: What the scores are multiplied by; None for ``head_dim ** -0.5``. Static.
        sinks: ``[heads]``: one more score in each softmax, which is not scaled and has no value.
        gate: ``[batch, heads, head_dim]``. Its sigmoid multiplies the output.
        query_norm: ``[head_dim]``: the weight of an RMSNorm on each query head, before rope.
        key_norm: The same for the new keys.
        value_norm: The same for the new values.
        epsilon: What the norms add to the mean square. Static.
        norm_offset: What they add to their weights. Static.
        append: False if the cache already holds the new token, in slot `lengths`. `qkv` then has
            the queries alone, and nothing is stored. Static.
        ring: True if the cache wraps around: the new token takes slot ``lengths % max_length``,
            and sees the last `max_length` tokens. It excludes `pages` and `window`. Static.
        implementation: None, ``"xla"`` or ``"mosaic_gpu"``.

    Returns:
        The output ``[batch, heads, head_dim]``, then `keys` and `values` with the new token.
    """
    optional = pages, gate, sinks, query_norm, key_norm, value_norm
    arrays: list[Any] = [*map(jnp.asarray, (qkv, keys, values, lengths, cos, sin))]
    arrays += [None if x is None else jnp.asarray(x) for x in optional]
    constants = arguments.as_epsilon(epsilon), arguments.as_offset(norm_offset)
    norms = HeadNorms(arrays[-3], arrays[-2], arrays[-1], *constants)
    inputs = Inputs(*arrays[:-3])._replace(norms=norms)
    arguments.check(inputs, append)
    arguments.check_ring(ring, inputs, window)
    window = arguments.as_window(window, inputs.rows_shape[2])
    options = Options(window, arguments.as_scale(scale), append, ring)
    out, *cache = _decode_attention(inputs, options, implementation)
    return (out, cache[0], cache[1]) if append else (out, inputs.keys, inputs.values)


def has_attention_kernel(qkv: jax.Array, keys: jax.Array, append: bool = True) -> bool:
    """Whether `decode_attention` has a kernel on this card, for these shapes and dtypes."""
    has_kernels = target.compute_capability() in target.SINCE_AMPERE
    return has_kernels and _why_no_kernel(qkv, keys, append) is None


def _why_no_kernel(qkv: jax.Array, keys: jax.Array, append: bool) -> str | None:
    if any(map(jax.export.is_symbolic_dim, keys.shape)):
        return "the cache's shape is symbolic"
    _, kv_heads, _, head_dim = keys.shape
    group = reference.count_heads(qkv, keys, append) // kv_heads
    if qkv.dtype not in (jnp.float16, jnp.bfloat16):
        return f"the kernel takes float16 and bfloat16, not {qkv.dtype}"
    if head_dim not in plan.LARGEST_GROUPS:
        return f"the kernel takes a head_dim in {tuple(plan.LARGEST_GROUPS)}, not {head_dim}"
    if group > (largest := plan.LARGEST_GROUPS[head_dim]):
        return f"the kernel takes up to {largest} query heads to a key head, not {group}"
    return None


@functools.partial(jax.jit, static_argnums=(1, 2))
def _decode_attention(
    inputs: Inputs, options: Options, implementation: Implementation | None
) -> tuple[jax.Array, ...]:
    """Without `options.append` it leaves the cache out of its results: jit would copy it."""
    on_xla = functools.partial(xla.decode_attention, options=options)
    on_kernel = functools.partial(_on_kernel, options)

    @custom_vmap
    def batchable(inputs: Inputs) -> Results:
        paths = on_xla, on_xla if inputs.qkv.shape[0] == 0 else on_kernel
        reason = _why_no_kernel(inputs.qkv, inputs.keys, options.append)
        return dispatch("decode_attention", implementation, *paths, reason)(inputs)

    @batchable.def_vmap
    def _(size: int, is_mapped: list[Inputs], inputs: Inputs) -> tuple[Any, Any]:
        return _over_mapped_axis(batchable, size, is_mapped[0], inputs), (True,) * 3

    # Neither the kernel nor a loop of unknown length can be differentiated, so the reference is.
    differentiable = functools.partial(reference.decode_attention, options=options)
    return with_derivative_of(differentiable, batchable)(inputs)[: 3 if options.append else 1]


def _on_kernel(options: Options, inputs: Inputs) -> Results:
    from pallas_kernels.attention import kernel

    if inputs.cos.shape[1] % plan.PAIRS_STEP:
        inputs = _after_rope(inputs, options.append)
    chosen = plan.choose(inputs.rows_shape, options.window, inputs.pages is not None)
    attend = functools.partial(kernel.decode_attention, plan=chosen, options=options)
    return call_unvarying(attend, inputs)


def _after_rope(inputs: Inputs, append: bool) -> Inputs:
    """Applies the norms and rope in jnp, and leaves angles that rotate nothing more."""
    batch, _, head_dim = inputs.qkv.shape
    qkv = jnp.concatenate(reference.new_token(inputs, append), axis=1)
    ones = jnp.ones((batch, head_dim // 2), jnp.float32)
    return inputs._replace(qkv=qkv, cos=ones, sin=jnp.zeros_like(ones), norms=NO_NORMS)


def _over_mapped_axis(attend: Any, size: int, is_mapped: Inputs, inputs: Inputs) -> Any:
    """Under `vmap`, the mapped axis becomes more rows of one call, if they share their weights."""
    stacks = jax.tree.map(
        lambda x, mapped: x if mapped else lax.broadcast(x, (size,)), inputs, is_mapped
    )
    if any(jax.tree.leaves((is_mapped.sinks, is_mapped.norms))):
        return lax.map(attend, stacks)
    stacks = stacks._replace(sinks=None, norms=NO_NORMS)
    if (pages := stacks.pages) is not None:  # The pools become one, so the pages move up.
        count = stacks.keys.shape[1]
        moved = pages + count * lax.broadcasted_iota(jnp.int32, pages.shape, 0)
        stacks = stacks._replace(pages=jnp.where((pages >= 0) & (pages < count), moved, -1))
    rows = jax.tree.map(lambda x: lax.collapse(x, 0, 2), stacks)
    results = attend(rows._replace(sinks=inputs.sinks, norms=inputs.norms))
    pairs = zip(results, stacks, strict=False)
    return tuple(y.reshape(*x.shape[:2], *y.shape[1:]) for y, x in pairs)
