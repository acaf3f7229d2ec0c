"""Quantized layers for Equinox, called as their dense namesakes are. They take batches too."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jquant.array import QuantizedArray
from jquant.nn.interpreter import is_array
from jquant.nn.layout import Layout
from jquant.nn.rounder import Rounder
from jquant.nn.weights import affine, as_bias, check_layer, promoted
from jquant.ops.api import take


class Linear(eqx.Module):
    """Stands in for `eqx.nn.Linear`.

    Args:
        weight: ``[out, in]``.
        bias: ``[out]``; it stays trainable.
        param_dtype: That of the dense weight that `weight` replaces: inputs are promoted with it.
    """

    weight: QuantizedArray
    bias: jax.Array | None
    in_features: int = eqx.field(static=True)
    out_features: int = eqx.field(static=True)
    param_dtype: DTypeLike | None = eqx.field(static=True)

    def __init__(
        self,
        weight: QuantizedArray,
        bias: ArrayLike | None = None,
        *,
        param_dtype: DTypeLike | None = None,
    ) -> None:
        check_layer(weight, bias)
        self.weight, self.bias = weight, None if bias is None else as_bias(bias)
        self.out_features, self.in_features = weight.shape[-2:]
        self.param_dtype = param_dtype

    @property
    def use_bias(self) -> bool:
        return self.bias is not None

    def __call__(self, x: ArrayLike, *, key: Any = None) -> jax.Array:
        """``[..., in]`` to ``[..., out]``. `key` is there for `eqx.nn.Sequential`."""
        return affine(x, self.weight, self.bias, promoted(x, self.param_dtype))


class Embedding(eqx.Module):
    """Stands in for `eqx.nn.Embedding`. `weight` is ``[num_embeddings, embedding_size]``."""

    weight: QuantizedArray
    num_embeddings: int = eqx.field(static=True)
    embedding_size: int = eqx.field(static=True)
    dtype: DTypeLike | None = eqx.field(static=True)

    def __init__(self, weight: QuantizedArray, *, dtype: DTypeLike | None = None) -> None:
        check_layer(weight)
        self.weight, self.dtype = weight, dtype
        self.num_embeddings, self.embedding_size = weight.shape[-2:]

    def __call__(self, x: ArrayLike, *, key: Any = None) -> jax.Array:
        """Ids of any shape to ``[..., embedding_size]``. `key` is there for `eqx.nn.Sequential`."""
        return take(self.weight, x, dtype=self.dtype)


def convert(model: Any, rounder: Rounder) -> Any:
    """See `jquant.nn.quantize_model`."""

    def replace(keys: Any, node: Any) -> Any:
        if not _is_dense_layer(node) or not is_array(node.weight):
            return node
        path, dtype = jax.tree_util.keystr(keys, simple=True, separator="."), node.weight.dtype
        layout = Layout.of_axes(node.weight.shape, [-2], [-1])
        if type(node) is eqx.nn.Embedding:
            weight = rounder(path, node, node.weight, "embedding", layout)
            return node if weight is None else Embedding(weight, dtype=dtype)
        if "scalar" in (node.in_features, node.out_features):
            return node
        weight = rounder(path, node, node.weight, "linear", layout)
        return node if weight is None else Linear(weight, node.bias, param_dtype=dtype)

    return jax.tree.map_with_path(replace, model, is_leaf=_is_dense_layer)


def dense_parameters(model: Any) -> list[Any]:
    return [
        x for x in jax.tree.leaves(model) if is_array(x) and jnp.issubdtype(x.dtype, jnp.inexact)
    ]


def _is_dense_layer(node: Any) -> bool:
    return type(node) in (eqx.nn.Linear, eqx.nn.Embedding)
