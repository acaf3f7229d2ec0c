"""`matmul` and `take`, and their rules for JAX's transformations."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jax.typing import ArrayLike, DTypeLike

from jquant import checks, packing
from jquant.array import QuantizedArray
from pallas_kernels.dispatch import Implementation
from pallas_kernels.gather.api import packed_gather
from pallas_kernels.gather.ids import as_ids
from pallas_kernels.gemm.api import packed_gemm
from pallas_kernels.gemm.xla import weight_dtype

RowFunction = Callable[[jax.Array, QuantizedArray], jax.Array]


def matmul(
    x: ArrayLike,
    w: QuantizedArray,
    *,
    batch_invariant: bool = False,
    implementation: Implementation | None = None,
) -> jax.Array:
    """Computes ``x @ w`` without building the dense weight. Call it as ``matmul(x, weight.T)``.

    Args:
        x: Activations ``[..., in]``. The kernel takes float16 and bfloat16.
        w: The transpose ``[in, out]`` of a quantized weight.
        batch_invariant: Give a row the same bits whatever else is in the batch.
        implementation: None for the fastest that suits the device, ``"xla"`` or ``"mosaic_gpu"``.

    Returns:
        ``[..., out]`` in the dtype of ``x``, summed in float32. Gradients reach ``x``.
    """
    _check_weight("matmul", w)
    x = jnp.asarray(x)
    if not w._transposed:
        raise ValueError(
            f"w is {list(w.shape)}, which is [out, in] as in PyTorch, and is multiplied along its "
            "inputs: write x @ w.T, or matmul(x, w.T)."
        )
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"x must be float16, bfloat16 or float32; got {x.dtype}.")
    if x.shape[-1:] != w.shape[:1]:
        raise ValueError(
            f"x is {list(x.shape)}, but w.T is {list(w.shape)}: "
            f"the last axis of x must have {w.shape[0]} features."
        )
    return _matmul(x, w, bool(batch_invariant), implementation)


def take(
    w: QuantizedArray,
    ids: ArrayLike,
    *,
    dtype: DTypeLike | None = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """Dequantizes rows of `w`: an embedding lookup.

    Args:
        w: A quantized table ``[rows, width]``.
        ids: Integers of any shape. As in `jnp.take`, a negative id counts from the end, and one
            out of range gives a row of NaN.
        dtype: Of the result; ``w.dtype`` by default.
        implementation: None for the fastest that suits the device, ``"xla"`` or ``"mosaic_gpu"``.

    Returns:
        ``[*ids.shape, width]``, with the same bits as those rows of ``w.dequantize(dtype)``.
    """
    _check_weight("take", w)
    if w._transposed:
        raise ValueError("take reads rows of a weight [out, in]: pass w, not w.T.")
    dtype = checks.check_float_dtype(w.dtype if dtype is None else dtype)
    return _take(as_ids(ids), w, dtype, implementation)


def _check_weight(operation: str, w: Any) -> None:
    if not isinstance(w, QuantizedArray):
        raise TypeError(
            f"{operation} needs a QuantizedArray as w; got {type(w).__name__}. "
            "Make one with jquant.quantize."
        )
    w._require_matrix(operation)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _matmul(
    x: jax.Array, w: QuantizedArray, batch_invariant: bool, implementation: Implementation | None
) -> jax.Array:
    def product(x: jax.Array, w: QuantizedArray) -> jax.Array:
        n = w.shape[1]
        rows = packing.sort_inputs(x.reshape(math.prod(x.shape[:-1]), x.shape[-1]), w._order)
        y = packed_gemm(
            rows,
            w._tiles_v1,
            w._packing.layout,
            n,
            batch_invariant=batch_invariant,
            implementation=implementation,
        )
        return y.reshape(*x.shape[:-1], n)

    differentiable = jax.custom_jvp(_with_vmap_rule(product))
    differentiable.defjvp(
        lambda primals, tangents: (differentiable(*primals), _tangent(tangents[0], primals[1]))
    )
    return differentiable(x, w)


@jax.checkpoint  # The backward pass dequantizes again, so no dense weight is saved for it.
def _tangent(dx: jax.Array, w: QuantizedArray) -> jax.Array:
    dtype = weight_dtype(dx.dtype, w.dtype)
    dense = w.T.dequantize(dtype)
    return jnp.einsum("...k,nk->...n", dx.astype(dtype), dense, precision="highest").astype(
        dx.dtype
    )


@functools.partial(jax.jit, static_argnums=(2, 3))
def _take(
    ids: jax.Array, w: QuantizedArray, dtype: DTypeLike, implementation: Implementation | None
) -> jax.Array:
    def lookup(ids: jax.Array, w: QuantizedArray) -> jax.Array:
        n, k = w.shape
        shape = n, k if w._order is None else len(w._order)
        rows = packed_gather(
            ids.ravel(), w._tiles_v1, w._packing.layout, shape, dtype, implementation=implementation
        )
        return packing.restore_inputs(rows, w._order, k).reshape(*ids.shape, k)

    return _with_vmap_rule(lookup)(ids, w)


def _with_vmap_rule(f: RowFunction) -> RowFunction:
    """Under `vmap`, mapped inputs become more rows of one call; mapped weights take a call each."""
    batchable = custom_vmap(f)

    @batchable.def_vmap
    def rule(_: int, is_mapped: Any, x: jax.Array, w: QuantizedArray) -> tuple[jax.Array, bool]:
        if not any(jax.tree.leaves(is_mapped[1])):
            return batchable(x, w), True
        leaves, tree = jax.tree.flatten((x, w))
        flags = jax.tree.leaves(is_mapped)

        def one(mapped: list[jax.Array | None]) -> jax.Array:
            chosen = (old if new is None else new for old, new in zip(leaves, mapped, strict=True))
            return batchable(*tree.unflatten(chosen))

        return lax.map(
            one, [a if flag else None for a, flag in zip(leaves, flags, strict=True)]
        ), True

    return batchable
