"""The layers that hold weights. A matrix may be dense or quantized."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jquant.array import QuantizedArray
from jquant.ops import matmul, take
from pallas_kernels import Implementation

Matrix = jax.Array | QuantizedArray


class Linear(NamedTuple):
    """A weight ``[out, in]`` and perhaps a bias ``[out]``."""

    weight: Matrix
    bias: jax.Array | None = None


def linear(x: jax.Array, layer: Linear, implementation: Implementation | None) -> jax.Array:
    """``x @ weight.T + bias`` in the dtype of x, summed in float32."""
    if isinstance(layer.weight, QuantizedArray):
        y = matmul(x, layer.weight.T, implementation=implementation)
    else:
        y = _dense_product(x, layer.weight.astype(x.dtype))
    return y if layer.bias is None else y + layer.bias.astype(y.dtype)


def embed(
    table: Matrix, ids: jax.Array, dtype: DTypeLike, implementation: Implementation | None
) -> jax.Array:
    """The rows `ids` of `table`; NaN for an id past its end."""
    if isinstance(table, QuantizedArray):
        return take(table, ids, dtype=dtype, implementation=implementation)
    return jnp.take(table, ids, axis=0).astype(dtype)


def rms_norm(x: jax.Array, gain: jax.Array, epsilon: float) -> jax.Array:
    """``gain * x / rms(x)`` over the last axis, in float32 and rounded once."""
    wide = x.astype(jnp.float32)
    normed = wide * lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + epsilon)
    return (normed * gain.astype(jnp.float32)).astype(x.dtype)


def _dense_product(x: jax.Array, weight: jax.Array) -> jax.Array:
    # "highest" keeps a GPU from rounding float32 inputs to 10 bits.
    if x.size == x.shape[-1]:  # On a CPU, only a true matrix-vector product runs at memory speed.
        return jnp.dot(weight, x.ravel(), precision="highest").reshape(*x.shape[:-1], -1)
    return jnp.einsum("...k,nk->...n", x, weight, precision="highest")
