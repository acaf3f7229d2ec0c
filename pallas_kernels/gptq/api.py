"""`gptq_gemm`: checks, and the choice of implementation."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from pallas_kernels import checks
from pallas_kernels.dispatch import Implementation, dispatch, why_unsupported_dtype
from pallas_kernels.gptq import plan, reference
from pallas_kernels.layout.encodings import SCALE_DTYPES
from pallas_kernels.shard_mapping import call_unvarying
from pallas_kernels.sizes import cdiv

# The kernels dequantize again for every block of rows. Past these, one dense weight and cuBLAS win:
# against the portable kernel, and against Hopper's when the groups are not consecutive.
_PORTABLE_UP_TO_ROWS, _LOOK_UPS_UP_TO_ROWS = 128, 1024


def gptq_gemm(
    a: ArrayLike,
    qweight: ArrayLike,
    qzeros: ArrayLike,
    scales: ArrayLike,
    g_idx: ArrayLike | None = None,
    bits: int = 4,
    *,
    implementation: Implementation | None = None,
) -> jax.Array:
    """Multiplies by a weight in GPTQ's stored layout. Repacked by `jquant`, it runs faster.

    ``y[m, n] = sum over k of a[m, k] * (code[k, n] - zero[g, n]) * scales[g, n]``, where
    ``g = g_idx[k]``.

    Args:
        a: Activations ``[..., K]``.
        qweight: int32 ``[K * bits / 32, N]``; each column is a bit stream of codes.
        qzeros: int32 ``[groups, N * bits / 32]``; each row is a bit stream. A zero point is its
            field plus one, unmasked: at 4 bits, a stored 15 is 16.
        scales: ``[groups, N]``.
        g_idx: The group of each input, in any order. None, or empty, means equal consecutive
            groups. Values out of range raise if concrete, and are clamped if traced.
        bits: 2, 3, 4 or 8. Static under `jax.jit`.
        implementation: None, ``"xla"`` or ``"mosaic_gpu"``.

    Returns:
        ``[..., N]`` in the dtype of `a`, summed in float32.
    """
    a, qweight, qzeros, scales = map(jnp.asarray, (a, qweight, qzeros, scales))
    bits = checks.check_bits(bits)
    checks.check_dtype("a", a, SCALE_DTYPES)
    checks.check_dtype("scales", scales, SCALE_DTYPES)
    if a.ndim == 0 or a.shape[-1] == 0 or scales.ndim != 2 or scales.size == 0:
        raise ValueError(
            f"a must be [..., K] and scales [groups, N]; got {list(a.shape)} and "
            f"{list(scales.shape)}."
        )
    k, (groups, n) = a.shape[-1], scales.shape
    meaning = f"for a {list(a.shape)}, scales {list(scales.shape)} and bits={bits}"
    shapes = {"qweight": (cdiv(k * bits, 32), n), "qzeros": (groups, cdiv(n * bits, 32))}
    for (name, shape), words in zip(shapes.items(), (qweight, qzeros), strict=True):
        checks.check_dtype(name, words)
        checks.check_shape(name, words, shape, meaning)
    weight = qweight, qzeros, scales, _group_indices(g_idx, k, groups)
    return _gptq_gemm(a, weight, bits, implementation)


def _group_indices(g_idx: ArrayLike | None, k: int, groups: int) -> jax.Array | None:
    if g_idx is None or np.size(g_idx) == 0:
        if k % groups:
            raise ValueError(f"{groups} groups do not divide K={k} equally: pass g_idx.")
        return None
    checks.check_shape("g_idx", indices := checks.as_array(g_idx), (k,), "one group for each input")
    checks.check_integers("g_idx", indices, groups - 1)
    return jnp.asarray(indices, jnp.int32)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _gptq_gemm(
    a: jax.Array, weight: tuple[Any, ...], bits: int, implementation: Implementation | None
) -> jax.Array:
    qweight, qzeros, scales, g_idx = weight
    m, k, (groups, n) = math.prod(a.shape[:-1]), a.shape[-1], scales.shape
    if m == 0:
        return jnp.zeros((*a.shape[:-1], n), a.dtype)
    on_xla = functools.partial(reference.gemm, bits=bits)
    on_sm90 = plan.suits_sm90(m, k, scales, bits)
    may_leave = implementation is None and g_idx is not None and m > _LOOK_UPS_UP_TO_ROWS
    if g_idx is None:
        g_idx = np.arange(k, dtype=np.int32) // (k // groups)

    def on_kernel(a: jax.Array, weight: reference.Weight) -> jax.Array:
        from pallas_kernels.gptq import kernel, sm90

        gemm = sm90.gemm if on_sm90 else functools.partial(kernel.gemm, bits=bits)
        gemm = functools.partial(call_unvarying, gemm)
        if not may_leave:
            return gemm(a, weight)
        expected = jnp.arange(k, dtype=jnp.int32) // plan.expected_group_size(k, weight[2])
        return lax.cond((weight[3] == expected).all(), gemm, on_xla, a, weight)

    reason = why_unsupported_dtype(a) or _why_unsupported(a, scales)
    worthwhile = m <= _PORTABLE_UP_TO_ROWS or (on_sm90 and reason is None)
    gemm = dispatch("gptq_gemm", implementation, on_xla, on_kernel, reason, worthwhile)
    if gemm is not on_xla:
        gemm = jax.custom_jvp(gemm)
        gemm.defjvp(lambda x, tangents: (gemm(*x), jax.jvp(on_xla, x, tangents)[1]))
    return gemm(a.reshape(m, k), (qweight, qzeros, scales, g_idx)).reshape(*a.shape[:-1], n)


def _why_unsupported(a: jax.Array, scales: jax.Array) -> str | None:
    k, n = a.shape[-1], scales.shape[1]
    if k % 32 or n % 4:
        return f"the kernel needs K to be a multiple of 32 and N of 4, not K={k} and N={n}"
    if a.dtype == jnp.float16 != scales.dtype:
        return (
            f"the kernel rounds weights to float16, which lacks the range of {scales.dtype} scales"
        )
    return None
