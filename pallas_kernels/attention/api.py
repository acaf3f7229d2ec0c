"""Decode attention's public function: checks, and the choice of implementation."""

import functools
import math
import numbers
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jax.typing import ArrayLike

from pallas_kernels import target
from pallas_kernels.attention import plan, reference, xla
from pallas_kernels.attention.xla import Arrays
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
    window: int | None = None,
    scale: float | None = None,
    implementation: Implementation | None = None,
) -> Arrays:
    """One decoding step of grouped-query attention: rope, the cache write and the softmax.

    Rope turns features i and ``i + head_dim / 2`` of the queries and the key together, in float32,
    and rounds once. Scores, the softmax and sums are in float32; the softmax's weights are rounded
    to the dtype of `qkv` before they meet the values.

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
        window: How many tokens the new one sees, itself included; None for all. Static.
        scale: What the scores are multiplied by; None for ``head_dim ** -0.5``. Static.
        implementation: None, ``"xla"`` or ``"mosaic_gpu"``.

    Returns:
        The output ``[batch, heads, head_dim]``, then `keys` and `values` with the new token.
    """
    arrays = tuple(map(jnp.asarray, (qkv, keys, values, lengths, cos, sin)))
    _check_shapes(*arrays)
    _check_dtypes(*arrays)
    window = _as_window(window, arrays[1].shape[2])
    return _decode_attention(arrays, window, _as_scale(scale), implementation)


def has_kernel(qkv: jax.Array, keys: jax.Array) -> bool:
    """Whether there is a kernel for this card and for arrays of these shapes and dtypes."""
    return target.compute_capability() == target.HOPPER and _kernel_obstacle(qkv, keys) is None


def _kernel_obstacle(qkv: jax.Array, keys: jax.Array) -> str | None:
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
    arrays: tuple[jax.Array, ...],
    window: int | None,
    scale: float | None,
    implementation: Implementation | None,
) -> Arrays:
    on_xla = functools.partial(xla.decode_attention, window=window, scale=scale)

    def on_kernel(*arrays: jax.Array) -> Arrays:
        from pallas_kernels.attention import kernel

        options = {"window": window, "scale": scale, "plan": plan.choose(arrays[1].shape, window)}
        return call_unvarying(functools.partial(kernel.decode_attention, **options), *arrays)

    def choose(*arrays: jax.Array) -> Arrays:
        return dispatch(
            "decode_attention",
            implementation,
            *arrays,
            xla=on_xla,
            kernel=on_xla if arrays[0].shape[0] == 0 else on_kernel,
            obstacle=_kernel_obstacle(*arrays[:2]),
        )

    # Neither the kernel nor a loop of unknown length can be differentiated, so the reference is.
    attend = jax.custom_jvp(_batchable(choose))
    differentiable = functools.partial(reference.decode_attention, window=window, scale=scale)
    attend.defjvp(functools.partial(jax.jvp, differentiable))
    return attend(*arrays)


def _batchable(f: Callable[..., Arrays]) -> Callable[..., Arrays]:
    """Under `vmap`, the mapped axis becomes more rows of one call."""
    batchable = custom_vmap(f)

    @batchable.def_vmap
    def _(size: int, is_mapped: list[bool], *arrays: jax.Array) -> tuple[Any, Any]:
        pairs = zip(arrays, is_mapped, strict=True)
        stacks = [x if mapped else lax.broadcast(x, (size,)) for x, mapped in pairs]
        results = batchable(*(lax.collapse(x, 0, 2) for x in stacks))
        return tuple(y.reshape(*stacks[0].shape[:2], *y.shape[1:]) for y in results), (True,) * 3

    return lambda *arrays: batchable(*arrays)


def _check_shapes(
    qkv: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    lengths: jax.Array,
    cos: jax.Array,
    sin: jax.Array,
) -> None:
    if keys.ndim != 4 or 0 in keys.shape[1:] or values.shape != keys.shape:
        raise ValueError(
            "keys and values must both be [batch, kv_heads, max_length, head_dim], where only "
            f"batch may be 0; got {list(keys.shape)} and {list(values.shape)}."
        )
    batch, kv_heads, _, head_dim = keys.shape
    if head_dim % 2:
        raise ValueError(f"Rope turns pairs of features, so head_dim must be even; got {head_dim}.")
    heads = qkv.shape[1] - 2 * kv_heads if qkv.ndim == 3 else 0
    if heads <= 0 or heads % kv_heads or qkv.shape[::2] != (batch, head_dim):
        raise ValueError(
            f"For keys {list(keys.shape)}, qkv must be [{batch}, heads + 2 * {kv_heads}, "
            f"{head_dim}], where heads is a positive multiple of {kv_heads}; got {list(qkv.shape)}."
        )
    if lengths.shape != (batch,):
        raise ValueError(f"lengths must be [{batch}], one for each row; got {list(lengths.shape)}.")
    if not cos.shape == sin.shape == (batch, head_dim // 2):
        raise ValueError(
            f"cos and sin must both be [batch, head_dim / 2] = [{batch}, {head_dim // 2}]; "
            f"got {list(cos.shape)} and {list(sin.shape)}."
        )


def _check_dtypes(
    qkv: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    lengths: jax.Array,
    cos: jax.Array,
    sin: jax.Array,
) -> None:
    if not jnp.issubdtype(qkv.dtype, jnp.floating) or not qkv.dtype == keys.dtype == values.dtype:
        raise TypeError(
            "qkv, keys and values must share one floating-point dtype; "
            f"got {qkv.dtype}, {keys.dtype} and {values.dtype}."
        )
    if lengths.dtype != jnp.int32:
        raise TypeError(f"lengths must be int32; got {lengths.dtype}.")
    if not cos.dtype == sin.dtype == jnp.float32:
        raise TypeError(f"cos and sin must be float32; got {cos.dtype} and {sin.dtype}.")


def _as_window(window: int | None, max_length: int) -> int | None:
    """None for a window that hides nothing, so that it shares the program without one."""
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
