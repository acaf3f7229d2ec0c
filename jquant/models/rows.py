"""Joins, parts and reorders a layer's outputs, whether it is dense or quantized, one or a stack.

They are the last axis of a bias, and the last but one of a weight.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jquant import array
from jquant.array import QuantizedArray
from jquant.packed import joining, meshes, sharding


def count(tensor: Any, is_bias: bool = False) -> int:
    return tensor.shape[_axis(is_bias)]


def can_concatenate(tensors: Sequence[Any]) -> bool:
    quantized = [w.packed for w in tensors if isinstance(w, QuantizedArray)]
    if len(quantized) < len(tensors):
        return not quantized
    return not joining.why_not_joinable(quantized)


def concatenate(tensors: Sequence[Any], is_bias: bool = False) -> Any:
    if len(tensors) == 1:
        return tensors[0]
    if isinstance(tensors[0], QuantizedArray):
        return array.concatenate(tensors)
    return jnp.concatenate(tensors, _axis(is_bias))


def fuse(tensors: Sequence[Any], is_bias: bool = False) -> Any | None:
    """`concatenate`, or None if it cannot. Quantized weights on a mesh are joined on the host."""
    is_packed = all(isinstance(w, QuantizedArray) for w in tensors)
    if is_packed and meshes.find_mesh(*jax.tree.leaves(tensors)) is not None:
        whole = jax.device_get([sharding.unsharded(w.packed) for w in tensors])
        with jax.set_mesh(None):
            return fuse(list(map(QuantizedArray.from_packed, whole)))
    return concatenate(tensors, is_bias) if can_concatenate(tensors) else None


def split(tensor: Any, sizes: Sequence[int], is_bias: bool = False) -> list[Any]:
    if len(sizes) == 1:
        return [tensor]
    if isinstance(tensor, QuantizedArray):
        return list(map(QuantizedArray.from_packed, joining.split(tensor.packed, sizes)))
    return jnp.split(tensor, np.cumsum(sizes[:-1]), _axis(is_bias))


def take(tensor: Any, order: np.ndarray, is_bias: bool = False) -> Any:
    if isinstance(tensor, QuantizedArray):
        return QuantizedArray.from_packed(joining.take_rows(tensor.packed, order))
    return jnp.take(meshes.replicated(tensor), order, _axis(is_bias))


def _axis(is_bias: bool) -> int:
    return -1 if is_bias else -2
