"""The layers that hold weights. A matrix may be dense or quantized."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jquant.array import QuantizedArray
from jquant.ops.api import matmul, take
from pallas_kernels import Activations, Fusion, Implementation

Matrix = jax.Array | QuantizedArray


class Linear(NamedTuple):
    """A weight ``[out, in]`` and perhaps a bias ``[out]``."""

    weight: Matrix
    bias: jax.Array | None = None


class Adapted(NamedTuple):
    """A layer with a LoRA adapter beside it, which adds ``x @ a.T @ b.T``."""

    base: Linear
    a: jax.Array
    b: jax.Array


class Compute(NamedTuple):
    """How a model's operations run: see `jquant.matmul`."""

    implementation: Implementation | None = None
    activations: Activations = None


def linear(
    x: jax.Array,
    layer: Linear | Adapted,
    compute: Compute,
    norm: jax.Array | None = None,
    **options: Any,
) -> jax.Array:
    """``x @ weight.T + bias`` in the dtype of x, with `norm` and `options` as for `matmul`."""
    if isinstance(layer, Adapted):
        fusion = Fusion(norm, **options)
        change = _dense_product(_dense_product(fusion.before(x), layer.a), layer.b)
        y = linear(x, layer.base, compute, norm, epsilon=fusion.epsilon, residual=change)
        return fusion.after(y)
    weight, bias = layer
    if isinstance(weight, QuantizedArray):
        return matmul(x, weight.T, norm=norm, bias=bias, **options, **compute._asdict())
    fusion = Fusion(norm, bias, **options)
    return fusion.after(_dense_product(fusion.before(x), weight.astype(x.dtype)))


def embed(
    table: Matrix, ids: jax.Array, dtype: DTypeLike, implementation: Implementation | None
) -> jax.Array:
    """The rows `ids` of `table`; NaN for an id past its end."""
    if isinstance(table, QuantizedArray):
        return take(table, ids, dtype=dtype, implementation=implementation)
    return jnp.take(table, ids, axis=0).astype(dtype)


def _dense_product(x: jax.Array, weight: jax.Array) -> jax.Array:
    # "highest" keeps a GPU from rounding float32 inputs to 10 bits.
    if x.size == x.shape[-1]:  # On a CPU, only a true matrix-vector product runs at memory speed.
        return jnp.dot(weight, x.ravel(), precision="highest").reshape(*x.shape[:-1], -1)
    return jnp.einsum("...k,nk->...n", x, weight, precision="highest")
