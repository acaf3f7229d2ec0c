"""GPTQ (Frantar et al., arXiv:2210.17323) for one matrix."""

import math

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jquant.array import QuantizedArray
from jquant.packed.checks import EncodingName
from jquant.quantization.hessian import Moments, moments
from jquant.quantization.rounding import GroupSize, check_dense, scale_dtype_for, settle_scheme
from jquant.quantization.solver import Scheme, check_damping, solve
from pallas_kernels import check_floats, check_shape, is_traced


def quantize_gptq(
    dense: ArrayLike,
    inputs: ArrayLike,
    *,
    bits: int | None = None,
    group_size: GroupSize = "auto",
    symmetric: bool = False,
    encoding: EncodingName = "int",
    dense_inputs: ArrayLike | None = None,
    act_order: bool = True,
    static_groups: bool = True,
    damping: float | None = None,
) -> QuantizedArray:
    """Quantizes a matrix so that ``inputs @ w.T`` changes as little as it can.

    Args:
        dense: A floating-point matrix ``[out, in]``.
        inputs: Samples ``[..., in]`` of what the matrix will be multiplied with.
        bits, group_size, symmetric, encoding: As for `jquant.quantize`.
        dense_inputs: If `inputs` come from layers that are quantized already, what the dense
            model has in their place. The result then aims at ``dense_inputs @ dense.T``.
        act_order: Round the largest inputs' weights first.
        static_groups: Keep each group's inputs consecutive, so that the result needs no `g_idx`.
            With False, groups follow the order of rounding, which cannot be done under `jit`,
            and only with integers.
        damping: Each entry of the Hessian's diagonal grows by this share of the average of itself
            and their mean. By default ``0.01 + 3.5 * in / samples``, which also replaces one that
            is too small for so few samples or for a singular Hessian.
    """
    dense = check_dense(dense)
    flags = bool(symmetric), bool(act_order), bool(static_groups)
    bits, size = settle_scheme(encoding, bits, group_size)
    scheme = Scheme(bits, size, *flags, scale_dtype_for(dense.dtype, encoding), encoding)
    check_damping(damping)
    inputs = _check_inputs("inputs", inputs, dense)
    if dense_inputs is not None:
        dense_inputs = _check_inputs("dense_inputs", dense_inputs, dense)
        check_shape("dense_inputs", dense_inputs, inputs.shape, "the shape of inputs")

    tokens = math.prod(inputs.shape[:-1])
    (solution,) = solve((dense,), _measure(dense, inputs, dense_inputs), tokens, damping, scheme)
    if not is_traced(solution.is_finite) and not solution.is_finite:
        for name, x in ("dense", dense), ("inputs", inputs), ("dense_inputs", dense_inputs):
            if x is not None and not jnp.isfinite(x).all():
                raise ValueError(f"{name} holds NaN or infinity, which cannot be quantized.")
        raise ValueError(
            f"dense is too large for {solution.scales.dtype} scales; scale it down or cast it to "
            "bfloat16."
        )
    return solution.pack(scheme)


def _check_inputs(name: str, inputs: ArrayLike, dense: jax.Array) -> jax.Array:
    inputs = jnp.asarray(inputs)
    if inputs.shape[-1:] != dense.shape[1:] or inputs.size == 0:
        raise ValueError(
            f"{name} must be [..., {dense.shape[1]}], not empty, since dense is [out, in] = "
            f"{list(dense.shape)}; got {list(inputs.shape)}."
        )
    check_floats(name, inputs)
    return inputs


@jax.jit
def _measure(dense: jax.Array, inputs: jax.Array, dense_inputs: jax.Array | None) -> Moments:
    x = inputs.astype(jnp.float32)
    unit = jnp.where(x.any(), jnp.abs(x).max(), 1)  # So that no square overflows or vanishes.
    if dense_inputs is None:
        return moments(x / unit, jnp.zeros((*x.shape[:-1], len(dense)), jnp.float32))
    shift = (dense_inputs.astype(jnp.float32) - x) / unit
    return moments(x / unit, shift @ dense.astype(jnp.float32).T)
