"""Checks on the arguments of `decode_attention`."""

import math
import operator

import jax
import jax.numpy as jnp

from pallas_kernels import checks
from pallas_kernels.attention.pages import PAGE_SIZE
from pallas_kernels.attention.reference import Inputs, count_heads


def check(inputs: Inputs, append: bool) -> None:
    if not isinstance(append, bool):
        raise TypeError(f"append must be True or False, and static under jit; got {append!r}.")
    qkv, keys, values = inputs[:3]
    if keys.ndim != 4 or 0 in keys.shape[1:] or values.shape != keys.shape:
        raise ValueError(
            "keys and values must both be [batch, kv_heads, max_length, head_dim], where only "
            f"batch may be 0; got {list(keys.shape)} and {list(values.shape)}."
        )
    if inputs.pages is not None:
        _check_pages(inputs.pages, keys)
    batch, kv_heads, _, head_dim = inputs.rows_shape
    if head_dim % 2:
        raise ValueError(f"Rope turns pairs of features, so head_dim must be even; got {head_dim}.")
    heads = count_heads(qkv, keys, append) if qkv.ndim == 3 else 0
    if heads <= 0 or heads % kv_heads or qkv.shape[::2] != (batch, head_dim):
        wanted = f"heads + 2 * {kv_heads}" if append else "heads"
        raise ValueError(
            f"For keys {list(keys.shape)}, qkv must be [{batch}, {wanted}, {head_dim}], "
            f"where heads is a positive multiple of {kv_heads}; got {list(qkv.shape)}."
        )
    checks.check_shape("lengths", inputs.lengths, (batch,), "one for each row")
    checks.check_dtype("lengths", inputs.lengths, ("int32",))
    _check_angles(inputs.cos, inputs.sin, batch, head_dim)
    if not jnp.issubdtype(qkv.dtype, jnp.floating) or not qkv.dtype == keys.dtype == values.dtype:
        raise TypeError(
            "qkv, keys and values must share one floating-point dtype; "
            f"got {qkv.dtype}, {keys.dtype} and {values.dtype}."
        )
    _check_optional("sinks", inputs.sinks, (heads,), "one for each query head")
    _check_optional("gate", inputs.gate, (batch, heads, head_dim), "like the output")
    for name, weight in zip(("query", "key", "value"), inputs.norms.weights, strict=True):
        _check_optional(f"{name}_norm", weight, (head_dim,), "a weight for each feature of a head")
        if weight is not None and name != "query" and not append:
            raise ValueError(f"With append=False there is no new {name}, so give no {name}_norm.")


def check_ring(ring: bool, inputs: Inputs, window: int | None) -> None:
    if not isinstance(ring, bool):
        raise TypeError(f"ring must be True or False, and static under jit; got {ring!r}.")
    if ring and (inputs.pages is not None or window is not None):
        raise ValueError(
            "A ring is contiguous, and its length is the window: give no pages or window."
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


def _check_angles(cos: jax.Array, sin: jax.Array, batch: int, head_dim: int) -> None:
    if cos.shape[:-1] != (batch,) or not 0 < cos.shape[-1] <= head_dim // 2:
        raise ValueError(
            f"cos must be [{batch}, pairs], with 1 to {head_dim // 2} pairs (head_dim / 2); "
            f"got {list(cos.shape)}."
        )
    checks.check_shape("sin", sin, cos.shape, "like cos")
    checks.check_dtype("cos", cos, ("float32",))
    checks.check_dtype("sin", sin, ("float32",))


def _check_optional(name: str, array: jax.Array | None, shape: tuple, meaning: str) -> None:
    if array is not None:
        checks.check_shape(name, array, shape, meaning)
        checks.check_floats(name, array)


def as_window(window: int | None, max_length: int) -> int | None:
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


def as_scale(scale: float | None) -> float | None:
    if scale is None:
        return None
    if not checks.is_number(scale):
        raise TypeError(f"scale must be None or a number that is static under jit; got {scale!r}.")
    if not 0 < scale < math.inf:
        raise ValueError(f"scale must be positive and finite; got {scale}.")
    return float(scale)


def as_epsilon(epsilon: float) -> float:
    if not checks.is_number(epsilon):
        raise TypeError(f"epsilon must be a number that is static under jit; got {epsilon!r}.")
    if not 0 <= epsilon < math.inf:
        raise ValueError(f"epsilon must be finite and at least 0; got {epsilon}.")
    return float(epsilon)


def as_offset(offset: float) -> float:
    if not checks.is_number(offset) or not math.isfinite(offset):
        raise ValueError(f"norm_offset must be a finite number, static under jit; got {offset!r}.")
    return float(offset)
