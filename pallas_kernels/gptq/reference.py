"""What `gptq_gemm` computes, in plain jnp."""

import functools

import jax
import jax.numpy as jnp

from pallas_kernels.dense_product import times_weight
from pallas_kernels.layout.bits import unpack_fields
from pallas_kernels.layout.encodings import INTEGER

Weight = tuple[jax.Array, ...]  # qweight, qzeros, scales and g_idx, as `api.gptq_gemm` has them.


@functools.partial(jax.jit, static_argnames="bits")
def gemm(a: jax.Array, weight: Weight, bits: int) -> jax.Array:
    """``a @ ((code - zero[g_idx]) * scale[g_idx])``, where a zero point is its field plus one."""
    qweight, qzeros, scales, g_idx = weight
    codes = unpack_fields(qweight.T, bits)[:, : a.shape[1]]
    zeros = unpack_fields(qzeros, bits)[:, : scales.shape[1]].astype(jnp.int32) + 1
    zero, scale = (jnp.take(c, g_idx, axis=0, mode="clip").T for c in (zeros, scales))
    return times_weight(a, INTEGER.decode(codes, scale, zero), scales.dtype).astype(a.dtype)
