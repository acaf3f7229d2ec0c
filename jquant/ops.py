"""`matmul` and `take`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jquant import checks, meshes, rules, sharding
from jquant.array import QuantizedArray
from pallas_kernels.dispatch import Implementation
from pallas_kernels.gather.ids import as_ids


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
    if isinstance(x, QuantizedArray):
        raise TypeError("x must be dense: only w may be quantized. Pass x.dequantize().")
    x = meshes.without_stale_mesh(jnp.asarray(x))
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
    return rules.matmul(x, sharding.as_placed(w), bool(batch_invariant), implementation)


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
    return rules.take(
        meshes.without_stale_mesh(as_ids(ids)), sharding.as_placed(w), dtype, implementation
    )


def _check_weight(operation: str, w: Any) -> None:
    if not isinstance(w, QuantizedArray):
        raise TypeError(
            f"{operation} needs a QuantizedArray as w; got {type(w).__name__}. "
            "Make one with jquant.quantize."
        )
    w._require_matrix(operation)
