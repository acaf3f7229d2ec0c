"""Round-to-nearest quantization."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jquant.array import QuantizedArray
from jquant.packed import checks
from jquant.quantization.grids import find_grid, fit_grid, nearest_codes
from pallas_kernels import check_bits, check_floats, is_traced, pad_to_multiple


def quantize(
    dense: ArrayLike, *, bits: int = 4, group_size: int | None = 128, symmetric: bool = False
) -> QuantizedArray:
    """Rounds each weight to the nearest of its group's ``2**bits`` levels.

    Scales have 16 bits: bfloat16 for bfloat16 input, else float16. Codes are picked for the
    rounded scales, so that no weight moves by more than half of its group's scale. Weights that
    already lie on such levels, as after `dequantize`, keep them.

    Args:
        dense: A floating-point matrix ``[out, in]``.
        bits: 2, 3, 4 or 8.
        group_size: Inputs that share a scale, the last group may be short; None for a whole row.
        symmetric: Fix the zero point at ``2**(bits - 1)``, as some engines require.
    """
    dense = check_dense(dense)
    bits, group_size = check_bits(bits), checks.check_group_size(group_size)
    weight, finite, fits = _round(checks.refuse_gradient(dense), bits, group_size, bool(symmetric))
    if not is_traced(finite):
        if not finite:
            raise ValueError("dense holds NaN or infinity, which cannot be quantized.")
        if not fits:
            raise ValueError(
                f"dense is too large for {weight.dtype} scales; cast it to bfloat16 first."
            )
    return weight


def check_dense(dense: ArrayLike) -> jax.Array:
    """`dense` as a JAX array, if it is a floating-point matrix."""
    if isinstance(dense, QuantizedArray):
        raise TypeError("The weight is quantized already; pass w.dequantize() to round it again.")
    dense = jnp.asarray(dense)
    checks.check_matrix("dense", dense)
    check_floats("dense", dense)
    return dense


def scale_dtype_for(dtype: DTypeLike) -> DTypeLike:
    """The 16-bit type that holds the scales of weights of this type."""
    return jnp.bfloat16 if dtype == jnp.bfloat16 else jnp.float16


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
