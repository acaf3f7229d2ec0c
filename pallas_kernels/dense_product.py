"""Products in jnp with a dense or dequantized weight, with which the jnp paths end."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

UNROLLED_ROWS = 8  # Up to here, dequantizing again for each row beats a matrix product.


def times_weight(x: jax.Array, weight: jax.Array, scale_dtype: DTypeLike) -> jax.Array:
    """``x @ weight.T`` in float32, for a float32 weight that is dequantized on the way."""
    if len(x) <= UNROLLED_ROWS:  # On a GPU, XLA fuses the dequantization into this reduction.
        return (x.astype(jnp.float32)[:, None] * weight).sum(-1)
    dtype = weight_dtype(x.dtype, scale_dtype)
    x, weight = x.astype(dtype), weight.astype(dtype)
    return jnp.dot(x, weight.T, precision="highest", preferred_element_type=jnp.float32)


def times_dense(x: jax.Array, weight: jax.Array) -> jax.Array:
    """``x @ weight.T`` in their dtype, for a weight in memory and x of any rank."""
    # "highest" keeps a GPU from rounding float32 inputs to 10 bits.
    if x.size == x.shape[-1]:  # On a CPU, only a true matrix-vector product runs at memory speed.
        return jnp.dot(weight, x.ravel(), precision="highest").reshape(*x.shape[:-1], -1)
    return jnp.einsum("...k,nk->...n", x, weight, precision="highest")


def weight_dtype(x_dtype: DTypeLike, scale_dtype: DTypeLike) -> DTypeLike:
    """The activations' dtype, unless it lacks the range for what these scales may give."""
    return jnp.float32 if x_dtype == jnp.float16 != jnp.dtype(scale_dtype) else x_dtype
