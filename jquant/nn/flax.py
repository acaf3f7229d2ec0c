"""Quantized layers for Flax NNX, called as their dense namesakes are."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from jquant.array import QuantizedArray
from jquant.nn.weights import Rounder, affine, check_layer, promoted
from jquant.ops.api import take


class Quantized(nnx.Variable):
    """Holds a `QuantizedArray`. It is no `nnx.Param`, so gradients and optimizers pass it by."""


class Linear(nnx.Module):
    """Stands in for `nnx.Linear`.

    Args:
        weight: ``[out, in]``: the transpose of a Flax kernel.
        bias: ``[out]``; it stays trainable.
        dtype: Of the computation; by default the input's, promoted with any `param_dtype`.
        param_dtype: That of the dense kernel that `weight` replaces.
    """

    def __init__(
        self,
        weight: QuantizedArray,
        bias: ArrayLike | None = None,
        *,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike | None = None,
    ) -> None:
        check_layer(weight, bias)
        self.weight = Quantized(weight)
        self.bias = nnx.data(None if bias is None else nnx.Param(jnp.asarray(bias)))
        self.out_features, self.in_features = weight.shape[-2:]
        self.dtype, self.param_dtype = dtype, param_dtype

    @property
    def use_bias(self) -> bool:
        return self.bias is not None

    def __call__(self, inputs: ArrayLike, out_sharding: Any = None) -> jax.Array:
        """``[..., in]`` to ``[..., out]``."""
        bias = None if self.bias is None else self.bias[...].ravel()
        dtype = self.dtype or promoted(inputs, self.param_dtype)
        return _reshard(affine(inputs, self.weight.get_value(), bias, dtype), out_sharding)


class LinearGeneral(Linear):
    """Stands in for `nnx.LinearGeneral`, which attention layers are made of.

    It contracts the input's axes `axis`, and puts axes of sizes `out_shape` last.
    """

    def __init__(
        self, weight: QuantizedArray, axis: Sequence[int], out_shape: Sequence[int], **options: Any
    ) -> None:
        super().__init__(weight, **options)
        self.axis, self.out_shape = tuple(axis), tuple(out_shape)

    def __call__(self, inputs: ArrayLike, out_sharding: Any = None) -> jax.Array:
        x, count = jnp.asarray(inputs), len(self.axis)
        x = jnp.moveaxis(x, sorted(axis % x.ndim for axis in self.axis), range(-count, 0))
        y = super().__call__(jax.lax.collapse(x, x.ndim - count))
        return _reshard(y.reshape(*y.shape[:-1], *self.out_shape), out_sharding)


class Embed(nnx.Module):
    """Stands in for `nnx.Embed`. `weight` is ``[num_embeddings, features]``."""

    def __init__(self, weight: QuantizedArray, *, dtype: DTypeLike | None = None) -> None:
        check_layer(weight)
        self.weight = Quantized(weight)
        self.num_embeddings, self.features = weight.shape[-2:]
        self.dtype = dtype or weight.dtype

    def __call__(self, inputs: ArrayLike, out_sharding: Any = None) -> jax.Array:
        """Ids of any shape to ``[..., features]``."""
        return _reshard(take(self.weight.get_value(), inputs, dtype=self.dtype), out_sharding)

    def attend(self, query: ArrayLike, out_sharding: Any = None) -> jax.Array:
        """``[..., features]`` to ``[..., num_embeddings]``: a tied head."""
        return _reshard(affine(query, self.weight.get_value(), None, self.dtype), out_sharding)


def convert(model: nnx.Module, rounder: Rounder) -> nnx.Module:
    """See `jquant.nn.quantize_model`."""

    def replace(keys: Sequence[Any], node: Any) -> Any:
        path = ".".join(map(str, keys))
        if type(node) is nnx.Embed:
            weight = rounder(path, node, node.embedding.get_value(), "embedding")
            return node if weight is None else Embed(weight, dtype=node.dtype)
        if type(node) is nnx.Linear or (type(node) is nnx.LinearGeneral and not node.batch_axis):
            return _convert_linear(path, node, rounder)
        return node

    return nnx.recursive_map(replace, nnx.clone(model))  # It would share the model's variables.


def _convert_linear(path: str, layer: Any, rounder: Rounder) -> nnx.Module:
    general, kernel = type(layer) is nnx.LinearGeneral, layer.kernel.get_value()
    ins, outs = (f if general else (f,) for f in (layer.in_features, layer.out_features))
    shape = (*kernel.shape[: -len(ins + outs)], math.prod(ins), math.prod(outs))
    weight = rounder(path, layer, kernel, "linear", lambda k: jnp.reshape(k, shape).mT)
    if weight is None:
        return layer
    options = {"dtype": layer.dtype, "param_dtype": kernel.dtype}
    new = (
        LinearGeneral(weight, layer.axis, outs, **options) if general else Linear(weight, **options)
    )
    new.bias = nnx.data(layer.bias)
    return new


def _reshard(y: jax.Array, out_sharding: Any) -> jax.Array:
    return y if out_sharding is None else jax.sharding.reshard(y, out_sharding)
