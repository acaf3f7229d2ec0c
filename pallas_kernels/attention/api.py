"""Decode attention's public function: checks, and the choice of implementation."""

import functools
import math
import numbers
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jax.typing import ArrayLike

from pallas_kernels import checks, target
from pallas_kernels.attention import plan, reference, xla
from pallas_kernels.attention.pages import PAGE_SIZE
from pallas_kernels.attention.reference import Inputs, Results
from pallas_kernels.dispatch import Implementation, dispatch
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
    implementation: Implementation | None = None,
) -> Results:
    """One decoding step of grouped-query attention: rope, the cache write and the softmax.

    Rope rotates each pair of features i and ``i + head_dim / 2`` of the queries and key in float32,
    and rounds once. Scores, the softmax and sums are in float32; the softmax's weights are rounded
    to the dtype of `qkv` before they multiply the values.

    Args:
        qkv: ``[batch, heads + 2 * kv_heads, head_dim]``: each row's new token, before rope. Query
            heads come first, then key heads, then value heads.
        keys: ``[batch, kv_heads, max_length, head_dim]``, after rope, in the dtype of `qkv`.
        values: Like `keys`, and finite in unused slots too. Donate both to the enclosing
            `jax.jit` to update them in place.
        lengths: int32 ``[batch]``: the tokens in the cache, and so the new token's slot. A row
            whose slot lies outside the cache stores nothing, and its output means nothing.
        cos: float32 ``[batch, head_dim / 2]``, of the new token's rotary angles.
        sin: Like `cos`.
        pages: A page table, int32 ``[batch, count]``: each row's pages, in order. `keys` and
            `values` are then a pool ``[pages, kv_heads, 64, head_dim]``. Rows may share any page
            but their new token's. Give -1 for a page that is not in use: its slots lie outside
            the cache.
        window: How many tokens the new one sees, itself included; None for all. Static.
        scale: What the scores are multiplied by; None for ``head_dim ** -0.5``. Static.
        implementation: None, ``"xla"`` or ``"mosaic_gpu"``.

    Returns:
        The output ``[batch, heads, head_dim]``, then `keys` and `values` with the new token.
    """
    inputs = Inputs(*map(jnp.asarray, (qkv, keys, values, lengths, cos, sin)))
    inputs = inputs._replace(pages=None if pages is None else jnp.asarray(pages))
    _check(inputs)
    window = _as_window(window, inputs.rows_shape[2])
    return _decode_attention(inputs, window, _as_scale(scale), implementation)


def has_attention_kernel(qkv: jax.Array, keys: jax.Array) -> bool:
    """Whether there is a kernel for this card and for arrays of these shapes and dtypes."""
    return target.compute_capability() == target.HOPPER and _why_unsupported(qkv, keys) is None


def _why_unsupported(qkv: jax.Array, keys: jax.Array) -> str | None:
    if any(map(jax.export.is_symbolic_dim, keys.shape)):
        return "the cache's shape is symbolic"
    _, kv_heads, _, head_dim = keys.shape
    group = qkv.shape[1] // kv_heads - 2
    if qkv.dtype not in (jnp.float16, jnp.bfloat16):
        return f"the kernel takes float16 and bfloat16, not {qkv.dtype}"
    if head_dim not in plan.HEAD_DIMS:
        return f"the kernel takes a head_dim in {plan.HEAD_DIMS}, not {head_dim}"
    if group > plan.LARGEST_GROUP:
        return f"the kernel takes up to {plan.LARGEST_GROUP} query heads to a key head, not {group}"
    return None


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _decode_attention(
    inputs: Inputs, window: int | None, scale: float | None, implementation: Implementation | None
) -> Results:
    options: dict[str, Any] = {"window": window, "scale": scale}
    on_xla = functools.partial(xla.decode_attention, **options)

    def on_kernel(inputs: Inputs) -> Results:
        from pallas_kernels.attention import kernel

        chosen = plan.choose(inputs.rows_shape, window)
        attend = functools.partial(kernel.decode_attention, plan=chosen, **options)
        return call_unvarying(attend, inputs)

    @custom_vmap
    def batchable(inputs: Inputs) -> Results:
        paths = on_xla, on_xla if inputs.qkv.shape[0] == 0 else on_kernel
        reason, cards = _why_unsupported(inputs.qkv, inputs.keys), (target.HOPPER,)
        return dispatch("decode_attention", implementation, *paths, reason, True, cards)(inputs)

    @batchable.def_vmap
    def _(size: int, is_mapped: list[Inputs], inputs: Inputs) -> tuple[Any, Any]:
        """Under `vmap`, the mapped axis becomes more rows of one call."""
        stacks = jax.tree.map(
            lambda x, mapped: x if mapped else lax.broadcast(x, (size,)), inputs, is_mapped[0]
        )
        if (pages := stacks.pages) is not None:  # The pools become one, so the pages move up.
            count = stacks.keys.shape[1]
            moved = pages + count * lax.broadcasted_iota(jnp.int32, pages.shape, 0)
            stacks = stacks._replace(pages=jnp.where((pages >= 0) & (pages < count), moved, -1))
        results = batchable(jax.tree.map(lambda x: lax.collapse(x, 0, 2), stacks))
        pairs = zip(results, stacks, strict=False)
        return tuple(y.reshape(*x.shape[:2], *y.shape[1:]) for y, x in pairs), (True,) * 3

    # Neither the kernel nor a loop of unknown length can be differentiated, so the reference is.
    attend = jax.custom_jvp(lambda inputs: batchable(inputs))
    differentiable = functools.partial(reference.decode_attention, **options)
    attend.defjvp(functools.partial(jax.jvp, differentiable))
    return attend(inputs)


def _check(inputs: Inputs) -> None:
    qkv, keys, values, lengths, cos, sin, pages = inputs
    if keys.ndim != 4 or 0 in keys.shape[1:] or values.shape != keys.shape:
        raise ValueError(
            "keys and values must both be [batch, kv_heads, max_length, head_dim], where only "
            f"batch may be 0; got {list(keys.shape)} and {list(values.shape)}."
        )
    if pages is not None:
        _check_pages(pages, keys)
    batch, kv_heads, _, head_dim = inputs.rows_shape
    if head_dim % 2:
        raise ValueError(f"Rope turns pairs of features, so head_dim must be even; got {head_dim}.")
    heads = qkv.shape[1] - 2 * kv_heads if qkv.ndim == 3 else 0
    if heads <= 0 or heads % kv_heads or qkv.shape[::2] != (batch, head_dim):
        raise ValueError(
            f"For keys {list(keys.shape)}, qkv must be [{batch}, heads + 2 * {kv_heads}, "
            f"{head_dim}], where heads is a positive multiple of {kv_heads}; got {list(qkv.shape)}."
        )
    checks.check_shape("lengths", lengths, (batch,), "one for each row")
    checks.check_dtype("lengths", lengths, ("int32",))
    for name, array in ("cos", cos), ("sin", sin):
        checks.check_shape(name, array, (batch, head_dim // 2), "[batch, head_dim / 2]")
        checks.check_dtype(name, array, ("float32",))
    if not jnp.issubdtype(qkv.dtype, jnp.floating) or not qkv.dtype == keys.dtype == values.dtype:
        raise TypeError(
            "qkv, keys and values must share one floating-point dtype; "
            f"got {qkv.dtype}, {keys.dtype} and {values.dtype}."
        )


def _check_pages(pages: jax.Array, keys: jax.Array) -> None:
    if pages.ndim != 2 or pages.shape[1] == 0:
        raise ValueError(f"pages must be [batch, count], with count > 0; got {list(pages.shape)}.")
    checks.check_dtype("pages", pages, ("int32",))
    if keys.shape[0] == 0 or keys.shape[2] != PAGE_SIZE:
        raise ValueError(
            f"With pages, keys and values must be [pages, kv_heads, {PAGE_SIZE}, head_dim], with a "
            f"page at least; got {list(keys.shape)}."
        )


def _as_window(window: int | None, max_length: int) -> int | None:
    """A window that hides nothing becomes None, so that it needs no program of its own."""
    if window is None:
        return None
    try:
        window = operator.index(window)
    except TypeError:
        raise TypeError(
            f"window must be None or an integer that is static under jit; got {window!r}."
        ) from None
    if window < 1:
        raise ValueError(f"window counts the new token, so it must be at least 1; got {window}.")
    return window if jax.export.is_symbolic_dim(max_length) or window < max_length else None


def _as_scale(scale: float | None) -> float | None:
    if scale is None:
        return None
    if not isinstance(scale, numbers.Real) or isinstance(scale, bool):
        raise TypeError(f"scale must be None or a number that is static under jit; got {scale!r}.")
    if not 0 < scale < math.inf:
        raise ValueError(f"scale must be positive and finite; got {scale}.")
    return float(scale)
