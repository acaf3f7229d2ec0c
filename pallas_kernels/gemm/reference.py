"""What the dequant-GEMM computes, in plain jnp."""

import functools

import jax
import jax.numpy as jnp

from pallas_kernels.gemm.layout import Layout, unpack


def apply_constants(codes: jax.Array, scales: jax.Array, zeros: jax.Array) -> jax.Array:
    """``(code - zero) * scale`` in float32, for codes ``[..., K]``, constants ``[..., runs]``."""
    runs = codes.reshape(*scales.shape, codes.shape[-1] // scales.shape[-1]).astype(jnp.int32)
    steps = (runs - zeros.astype(jnp.int32)[..., None]).astype(jnp.float32)
    return (steps * scales.astype(jnp.float32)[..., None]).reshape(codes.shape)


@functools.partial(jax.jit, static_argnames="layout")
def dequantize(tiles: jax.Array, layout: Layout) -> jax.Array:
    """The float32 weight ``[N, K]``, padding included."""
    return apply_constants(*unpack(tiles, layout))


@functools.partial(jax.jit, static_argnames="layout")
def gemm(x: jax.Array, tiles: jax.Array, layout: Layout) -> jax.Array:
    """``x @ w.T`` for x ``[M, K]``, summed in float32 and rounded once to x's dtype."""
    weight = dequantize(tiles, layout)[:, : x.shape[1]]
    return jnp.dot(x.astype(jnp.float32), weight.T, precision="highest").astype(x.dtype)
