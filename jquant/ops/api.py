"""`matmul` and `take`."""

import math
import numbers
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jquant.ops import transforms
from jquant.ops.fusion import fused_matmul
from jquant.ops.per_device import Options
from jquant.packed import checks, meshes, sharding
from jquant.packed.weight import PackedWeight
from pallas_kernels import (
    Activation,
    Activations,
    ClampedSwiGLU,
    Fusion,
    Implementation,
    as_ids,
    check_activation,
    check_activations,
    check_floats,
    check_shape,
)


class Quantized(Protocol):
    """A `jquant.QuantizedArray`."""

    @property
    def packed(self) -> PackedWeight: ...


def matmul(
    x: ArrayLike,
    w: Quantized,
    *,
    norm: ArrayLike | None = None,
    epsilon: float = 1e-6,
    norm_offset: float = 0.0,
    bias: ArrayLike | None = None,
    gated: bool | Activation = False,
    residual: ArrayLike | None = None,
    batch_invariant: bool = False,
    activations: Activations = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """Computes ``x @ w`` without building the dense weight. Call it as ``matmul(x, weight.T)``.

    The options are the operations that a transformer puts around a product, in the order listed.
    Each is computed in float32, and the kernel may do it without a launch of its own.

    Args:
        x: Activations ``[..., in]``. The kernel takes float16 and bfloat16.
        w: The transpose ``[in, out]`` of a quantized weight.
        norm: ``[in]``: first replaces x by ``norm * x / sqrt(mean(x**2) + epsilon)`` (RMSNorm).
        epsilon: A Python number.
        norm_offset: A Python number that is added to `norm`. Gemma 3 and Qwen3.5 need 1.
        bias: ``[out]``, added to the product.
        gated: Gives ``silu(first half) * second half`` of the outputs, and so half as many.
            In place of True, it may be any of `moe`'s activations: ``"gelu"`` or a `ClampedSwiGLU`.
        residual: Shaped as the result, and added last.
        batch_invariant: Give a row the same bits whatever else is in the batch.
        activations: ``"fp8"`` rounds x to FP8 where that is faster on Hopper: from 256 rows on, for
            FP8 and 4-bit integer weights in groups of 128 or a multiple, unless `batch_invariant`.
            The jnp path rounds there too.
        implementation: None for the fastest that suits the device, ``"xla"`` or ``"mosaic_gpu"``.

    Returns:
        ``[..., out]`` in the dtype of ``x``, summed in float32. Gradients reach all but ``w``.
    """
    weight = _check_weight("matmul", w)
    if is_quantized(x):
        raise TypeError("x must be dense: only w may be quantized. Pass x.dequantize().")
    x = meshes.without_stale_mesh(jnp.asarray(x))
    if not weight.transposed:
        raise ValueError(
            f"w is {list(weight.shape)}, which is [out, in] as in PyTorch, and is multiplied along "
            "its inputs: write x @ w.T, or matmul(x, w.T)."
        )
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"x must be float16, bfloat16 or float32; got {x.dtype}.")
    if x.shape[-1:] != weight.shape[:1]:
        raise ValueError(
            f"x is {list(x.shape)}, but w.T is {list(weight.shape)}: "
            f"the last axis of x must have {weight.shape[0]} features."
        )
    k, n = weight.shape
    is_named = isinstance(gated, str | ClampedSwiGLU)
    gated = check_activation(gated, "gated, unless it is a bool,") if is_named else bool(gated)
    if gated and n % 2:
        raise ValueError(f"gated={gated!r} splits the outputs in two halves, but w has {n}.")
    if not isinstance(epsilon, numbers.Real) or not 0 <= float(epsilon) < math.inf:
        raise ValueError(f"epsilon must be a Python number, 0 or more; got {epsilon!r}.")
    if not isinstance(norm_offset, numbers.Real) or not math.isfinite(norm_offset):
        raise ValueError(f"norm_offset must be a finite Python number; got {norm_offset!r}.")
    result = *x.shape[:-1], n // 2 if gated else n
    norm = check_operand("norm", norm, (k,), "a weight for each input")
    bias = check_operand("bias", bias, (n,), "one for each output of w")
    residual = check_operand("residual", residual, result, "the shape of the result")
    fusion = Fusion(norm, bias, residual, float(epsilon), gated, float(norm_offset))
    options = Options(bool(batch_invariant), check_activations(activations), implementation)
    if fusion.is_empty:
        return transforms.matmul(x, weight, options)
    return fused_matmul(x, weight, fusion, options)


def take(
    w: Quantized,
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
    if (weight := _check_weight("take", w)).transposed:
        raise ValueError("take reads rows of a weight [out, in]: pass w, not w.T.")
    dtype = checks.check_float_dtype(weight.dtype if dtype is None else dtype)
    return transforms.take(meshes.without_stale_mesh(as_ids(ids)), weight, dtype, implementation)


def check_operand(
    name: str, value: ArrayLike | None, shape: tuple[int, ...], meaning: str
) -> jax.Array | None:
    if value is None:
        return None
    array = meshes.without_stale_mesh(jnp.asarray(value))
    check_shape(name, array, shape, meaning)
    check_floats(name, array)
    return array if array.dtype.itemsize == 2 else array.astype(jnp.float32)


def is_quantized(value: Any) -> bool:
    return isinstance(getattr(value, "packed", None), PackedWeight)


def _check_weight(operation: str, w: Quantized) -> PackedWeight:
    if not is_quantized(w):
        raise TypeError(
            f"{operation} needs a QuantizedArray as w; got {type(w).__name__}. "
            "Make one with jquant.quantize."
        )
    return sharding.as_placed(w.packed.check_matrix(operation))
