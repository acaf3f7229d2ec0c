"""The layers that hold weights. A matrix may be dense or quantized."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jquant.array import QuantizedArray
from jquant.ops.api import matmul, take
from jquant.ops.fusion import with_rules_of
from jquant.packed import meshes
from pallas_kernels import (
    NO_FUSION,
    Activations,
    Fusion,
    Implementation,
    dense_gemv,
    dense_products,
    lora_bias,
    reference_lora_bias,
    suits_dense_gemv,
    with_offset,
)

Matrix = jax.Array | QuantizedArray


class Linear(NamedTuple):
    """A weight ``[out, in]`` and perhaps a bias ``[out]``."""

    weight: Matrix
    bias: jax.Array | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Adapted:
    """A layer with a LoRA adapter beside it, which adds ``x @ a.T @ b.T``.

    `b` is block-diagonal, with blocks of equal rank. `parts` has the outputs of each.
    """

    base: Linear
    a: jax.Array
    b: jax.Array
    parts: tuple[int, ...] = dataclasses.field(metadata={"static": True})


class Compute(NamedTuple):
    """How a model's operations run: see `jquant.matmul`."""

    implementation: Implementation | None = None
    activations: Activations = None

    def may_fuse(self, *arrays: Any) -> bool:
        """Whether a kernel may stand in for a few jnp operations on these arrays."""
        return meshes.is_off_mesh(*arrays) and self.implementation != "xla"


def linear(
    x: jax.Array,
    layer: Linear | Adapted,
    compute: Compute,
    norm: jax.Array | None = None,
    **options: Any,
) -> jax.Array:
    """``x @ weight.T + bias`` in the dtype of x, with the ops of a `Fusion` around it."""
    if isinstance(layer, Adapted):
        fusion = Fusion(norm, **options)
        if x.size == x.shape[-1] and compute.may_fuse(x, layer.a):
            return linear(x, _as_bias(x, layer, fusion), compute, norm, **options)
        [change] = dense_products(fusion.before(x), [layer.a], NO_FUSION)
        [change] = dense_products(change, [layer.b], NO_FUSION)
        of_norm = {"epsilon": fusion.epsilon, "norm_offset": fusion.norm_offset}
        return fusion.after(linear(x, layer.base, compute, norm, residual=change, **of_norm))
    weight, bias = layer
    if not isinstance(weight, QuantizedArray):
        return _dense(x, [weight], Fusion(norm, bias, **options), compute)[0]
    return matmul(x, weight.T, norm=norm, bias=bias, **options, **compute._asdict())


def linears(
    x: jax.Array,
    layers: Sequence[Any],
    compute: Compute,
    norm: jax.Array | None = None,
    **options: Any,
) -> list[jax.Array]:
    """`linear` with each of some layers. Small dense ones may then share a launch."""
    if all(isinstance(w, Linear) and w.bias is None for w in layers):
        weights = [layer.weight for layer in layers]
        if not any(isinstance(weight, QuantizedArray) for weight in weights):
            return _dense(x, weights, Fusion(norm, **options), compute)
    return [linear(x, layer, compute, norm, **options) for layer in layers]


def _as_bias(x: jax.Array, layer: Adapted, fusion: Fusion) -> Linear:
    """For one row, the adapter's change is a bias, so the product's kernel can fuse the rest."""
    weight, bias = layer.base
    norm = None if fusion.norm is None else with_offset(fusion.norm, fusion.norm_offset)
    plain = functools.partial(reference_lora_bias, epsilon=fusion.epsilon)
    fast = functools.partial(lora_bias, epsilon=fusion.epsilon, parts=layer.parts)
    return Linear(weight, with_rules_of(plain, fast, x.ravel(), layer.a, layer.b, norm, bias))


def _dense(x: jax.Array, weights: list[Any], fusion: Fusion, compute: Compute) -> list[jax.Array]:
    if not (compute.may_fuse(x, *weights) and suits_dense_gemv(x, weights, fusion)):
        return dense_products(x, weights, fusion)
    return with_rules_of(dense_products, dense_gemv, x, weights, fusion)


def embed(
    table: Matrix, ids: jax.Array, dtype: DTypeLike, implementation: Implementation | None
) -> jax.Array:
    """The rows `ids` of `table`; NaN for an id past its end."""
    if isinstance(table, QuantizedArray):
        return take(table, ids, dtype=dtype, implementation=implementation)
    return jnp.take(table, ids, axis=0).astype(dtype)
