"""Round-to-nearest quantization."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jquant.array import QuantizedArray
from jquant.packed import checks
from pallas_kernels import check_bits, check_floats, is_traced, pad_to_multiple


def quantize(
    dense: ArrayLike, *, bits: int = 4, group_size: int | None = 128, symmetric: bool = False
) -> QuantizedArray:
    """Rounds each weight to the nearest of its group's ``2**bits`` levels.

    Scales have 16 bits: bfloat16 for bfloat16 input, else float16. Codes are picked for the
    rounded scales, so that no weight moves by more than half of its group's scale.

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


def fit_grid(
    low: jax.Array, high: jax.Array, bits: int, symmetric: bool, scale_dtype: DTypeLike
) -> tuple[jax.Array, jax.Array]:
    """The scale and the float32 zero point of the finest grid that holds 0 and `low` to `high`."""
    low, high, levels = jnp.minimum(low, 0), jnp.maximum(high, 0), 2**bits - 1
    if symmetric:
        scale = _round_up(jnp.maximum(-low, high) / (levels / 2), scale_dtype)
        return scale, jnp.full_like(low, 2 ** (bits - 1))
    scale = _round_up(high / levels - low / levels, scale_dtype)
    return scale, jnp.round(-low / scale.astype(jnp.float32))


def nearest_codes(x: jax.Array, scale: jax.Array, zero: jax.Array, bits: int) -> jax.Array:
    """The code of the level nearest to each value, in float32."""
    return jnp.clip(jnp.round(x / scale.astype(jnp.float32)) + zero, 0, 2**bits - 1)


def _round_up(scale: jax.Array, dtype: DTypeLike) -> jax.Array:
    """The least positive 16-bit number at or above `scale`: rounding down would clip the range."""
    info = jnp.finfo(dtype)
    # bfloat16's subnormals are float32's too, which a CPU reads as zero.
    scale = jnp.maximum(
        scale, float(info.tiny if dtype == jnp.bfloat16 else info.smallest_subnormal)
    )
    # Through the bit pattern, since XLA may skip a rounding that is widened again at once.
    pattern = lax.optimization_barrier(lax.bitcast_convert_type(scale.astype(dtype), jnp.uint16))
    short = lax.bitcast_convert_type(pattern, dtype).astype(jnp.float32) < scale
    return lax.bitcast_convert_type(pattern + short.astype(jnp.uint16), dtype)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _round(
    dense: jax.Array, bits: int, group_size: int | None, symmetric: bool
) -> tuple[QuantizedArray, jax.Array, jax.Array]:
    n, k = dense.shape
    size = min(group_size or k, k)
    groups = pad_to_multiple(dense.astype(jnp.float32), size).reshape(n, -1, size)
    low, high = groups.min(-1), groups.max(-1)
    scales, zeros = fit_grid(low, high, bits, symmetric, scale_dtype_for(dense.dtype))
    codes = nearest_codes(groups, scales[..., None], zeros[..., None], bits).astype(jnp.uint8)
    parts = codes.reshape(n, -1)[:, :k], scales, zeros.astype(jnp.int32)
    weight = QuantizedArray.from_codes(*parts, bits=bits, group_size=group_size)
    return weight, jnp.isfinite(dense).all(), jnp.isfinite(scales).all()
