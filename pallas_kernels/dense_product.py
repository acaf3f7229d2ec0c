"""The product with a dequantized weight, with which the jnp paths of both GEMMs end."""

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


def weight_dtype(x_dtype: DTypeLike, scale_dtype: DTypeLike) -> DTypeLike:
    """The activations' dtype, unless it lacks the range for what these scales may give."""
    return jnp.float32 if x_dtype == jnp.float16 != jnp.dtype(scale_dtype) else x_dtype
