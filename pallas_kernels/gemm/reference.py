"""What the dequant-GEMM computes, in plain jnp."""

import functools

import jax
import jax.numpy as jnp

from pallas_kernels.layout.tiles import Layout, dequantize


@functools.partial(jax.jit, static_argnames="layout")
def gemm(x: jax.Array, tiles: jax.Array, layout: Layout) -> jax.Array:
    """``x @ w.T`` for x ``[M, K]``, summed in float32 and rounded once to x's dtype."""
    weight = dequantize(tiles, layout)[:, : x.shape[1]]
    return jnp.dot(x.astype(jnp.float32), weight.T, precision="highest").astype(x.dtype)
