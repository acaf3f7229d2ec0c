"""Round-to-nearest quantization."""

import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jquant.array import QuantizedArray
from jquant.packed import checks, meshes, stacks
from jquant.packed.checks import EncodingName
from jquant.quantization.float_codes import nearest_float_codes
from jquant.quantization.float_scales import fit_scales
from jquant.quantization.global_scale import fit_global_scale
from jquant.quantization.grids import find_grid, fit_grid, nearest_codes
from pallas_kernels import check_floats, is_traced, pad_to_multiple

GroupSize = int | Literal["auto"] | None


def quantize(
    dense: ArrayLike,
    *,
    bits: int | None = None,
    group_size: GroupSize = "auto",
    symmetric: bool = False,
    encoding: EncodingName = "int",
) -> QuantizedArray:
    """Rounds each weight to the nearest of its group's ``2**bits`` levels.

    Integers' scales have 16 bits: bfloat16 for bfloat16 input, else float16. Codes are picked for
    the rounded scales, so that no weight moves by more than half of its group's scale. Weights that
    already lie on such levels, as after `dequantize`, keep them.

    Args:
        dense: A floating-point matrix ``[out, in]``, or a stack ``[..., out, in]``, whose matrices
            are rounded one by one.
        bits: 2, 3, 4 or 8; by default 4, or the encoding's own.
        group_size: Inputs that share a scale, the last group may be short; None for a whole row.
            By default 128, or 16 for NVFP4, 32 for MXFP4 and 64 for NF4. For FP8, as many outputs
            share the scale too, unless it is None.
        symmetric: Fix the zero point at ``2**(bits - 1)``, as some engines require. Only integers
            have a zero point.
        encoding: ``"int"``, ``"fp8"``, ``"nvfp4"``, ``"mxfp4"`` or ``"nf4"``.
    """
    dense = check_dense(dense, or_stack=True)
    return round_matrix(dense, encoding, *settle_scheme(encoding, bits, group_size), symmetric)


def settle_scheme(
    encoding: EncodingName, bits: int | None, group_size: GroupSize
) -> tuple[int, int | None]:
    """The checked width and group size, with the encoding's own for None and "auto"."""
    if checks.check_encoding(encoding) == "int":
        bits = 4 if bits is None else bits
        group_size = 128 if isinstance(group_size, str) and group_size == "auto" else group_size
    return checks.check_scheme(encoding, bits, group_size)


def round_matrix(
    dense: jax.Array,
    encoding: EncodingName,
    bits: int,
    group_size: int | None,
    symmetric: bool,
    global_scale: jax.Array | None = None,
) -> QuantizedArray:
    """`quantize`, for checked arguments. NVFP4 may be given a global scale to share.

    For a stack, that is a scalar or one for each matrix.
    """
    dense = checks.refuse_gradient(dense)  # type: ignore[assignment]
    scheme = encoding, bits, group_size, bool(symmetric)
    if dense.ndim == 2:
        weight, finite, fits = _round_one(dense, global_scale, *scheme)
    else:
        weight, finite, fits = _round_stack(meshes.replicated(dense), global_scale, scheme)
    if not is_traced(finite):
        if not finite:
            raise ValueError("dense holds NaN or infinity, which cannot be quantized.")
        if not fits:
            raise ValueError(
                f"dense is too large for {weight.dtype} scales; cast it to bfloat16 first."
            )
    return weight


def check_dense(dense: ArrayLike, *, or_stack: bool = False) -> jax.Array:
    """`dense` as a JAX array, if it is a floating-point matrix, or with `or_stack` several."""
    if isinstance(dense, QuantizedArray):
        raise TypeError("The weight is quantized already; pass w.dequantize() to round it again.")
    dense = jnp.asarray(dense)
    checks.check_matrix("dense", dense, or_stack=or_stack)
    check_floats("dense", dense)
    return dense


def scale_dtype_for(dtype: DTypeLike, encoding: str = "int") -> DTypeLike:
    """The type that holds the scales of weights of this type, where the encoding has a choice."""
    if encoding == "nf4" and dtype not in (jnp.float16, jnp.bfloat16):
        return (
            jnp.float32
        )  # A scale is a weight's magnitude, so the weights' type holds it exactly.
    return jnp.bfloat16 if dtype == jnp.bfloat16 else jnp.float16


def _round_one(
    dense: jax.Array,
    global_scale: jax.Array | None,
    encoding: EncodingName,
    bits: int,
    group_size: int | None,
    symmetric: bool,
) -> tuple[QuantizedArray, Any, Any]:
    """The weight, whether `dense` is finite, and whether the scales are."""
    if encoding == "int":
        return _round(dense, bits, group_size, symmetric)
    if encoding == "nvfp4" and global_scale is None:
        global_scale = fit_global_scale([dense])
    weight, finite = _round_floats(dense, global_scale, encoding, group_size)
    return weight, finite, True


@functools.partial(jax.jit, static_argnums=2)
def _round_stack(
    dense: jax.Array, global_scale: jax.Array | None, scheme: tuple[Any, ...]
) -> tuple[QuantizedArray, jax.Array, jax.Array]:
    if global_scale is not None:
        global_scale = jnp.broadcast_to(global_scale, dense.shape[:-2])
    weight, finite, fits = stacks.map_matrices(
        lambda *one: _round_one(*one, *scheme), dense.ndim - 2, dense, global_scale
    )
    return weight, finite.all(), fits.all()


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _round(
    dense: jax.Array, bits: int, group_size: int | None, symmetric: bool
) -> tuple[QuantizedArray, jax.Array, jax.Array]:
    n, k = dense.shape
    size = min(group_size or k, k)
    groups = pad_to_multiple(dense.astype(jnp.float32), size).reshape(n, -1, size)
    settings = bits, symmetric, scale_dtype_for(dense.dtype)
    scales, zeros = fit_grid(groups.min(-1), groups.max(-1), *settings)
    own_scales, own_zeros, found = find_grid(groups, *settings)
    scales, zeros = jnp.where(found, own_scales, scales), jnp.where(found, own_zeros, zeros)
    codes = nearest_codes(groups, scales[..., None], zeros[..., None], bits).astype(jnp.uint8)
    parts = codes.reshape(n, -1)[:, :k], scales, zeros.astype(jnp.int32)
    weight = QuantizedArray.from_codes(*parts, bits=bits, group_size=group_size)
    return weight, jnp.isfinite(dense).all(), jnp.isfinite(scales).all()


@functools.partial(jax.jit, static_argnums=(2, 3))
def _round_floats(
    dense: jax.Array, global_scale: jax.Array | None, encoding: EncodingName, group_size: int | None
) -> tuple[QuantizedArray, jax.Array]:
    n, k = dense.shape
    size = min(group_size or k, k)
    groups = pad_to_multiple(dense.astype(jnp.float32), size).T.reshape(-1, size, n)
    scale_dtype = scale_dtype_for(dense.dtype, encoding)
    scales = fit_scales(groups, None, encoding, group_size or 1, scale_dtype, global_scale)
    codes = nearest_float_codes(groups, scales.factors[:, None], encoding).astype(jnp.uint8)
    weight = QuantizedArray.from_codes(
        codes.reshape(-1, n)[:k].T,
        scales.stored.T,
        encoding=encoding,
        group_size=group_size,
        global_scale=global_scale,
    )
    return weight, jnp.isfinite(groups).all()
