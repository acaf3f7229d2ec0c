"""Between a layer's modules, named as in a checkpoint, and a `Block`, which joins some of them."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jquant.array import QuantizedArray
from jquant.layers.linear import Linear
from jquant.models.block import Block
from jquant.models.config import Config
from jquant.packed import joining, meshes

# A `Linear` for each projection, such as "q_proj", and a gain for each norm.
Modules = Mapping[str, Any]

_JOINED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


def assemble(modules: Modules, *, join: bool = True) -> Block:
    """With `join`, layers that read the same input become one wherever they can."""
    fields = dict(modules)
    for field, names in _JOINED.items():
        layers = tuple(fields.pop(name) for name in names)
        fields[field] = (_join(layers),) if join and _can_join(layers) else layers
    return Block(**fields)


def take_apart(block: Block, config: Config) -> dict[str, Any]:
    """Undoes `assemble`. Layers that were joined are copied."""
    queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
    sizes = {"qkv_proj": (queries, keys, keys), "gate_up_proj": (config.intermediate_size,) * 2}
    modules: dict[str, Any] = {}
    for field, value in block._asdict().items():
        if field in _JOINED:
            layers = _split(value[0], sizes[field]) if len(value) == 1 else value
            modules |= dict(zip(_JOINED[field], layers, strict=True))
        elif value is not None:
            modules[field] = value
    return modules


def _can_join(layers: Sequence[Linear]) -> bool:
    """On a mesh they stay apart, so that each device keeps whole heads and matching units."""
    if meshes.find_mesh(*jax.tree.leaves(layers)) is not None:
        return False
    quantized = [w for w, _ in layers if isinstance(w, QuantizedArray)]
    if len(quantized) < len(layers):
        return not quantized
    return all(map(joining.is_whole_tiles, quantized)) and joining.obstacle(quantized) is None


def _join(layers: Sequence[Linear]) -> Linear:
    weights, biases = zip(*layers, strict=True)
    concatenate = joining.concatenate if isinstance(weights[0], QuantizedArray) else jnp.concatenate
    joined = Linear(concatenate(weights), None if biases[0] is None else jnp.concatenate(biases))
    return jax.block_until_ready(joined)  # The parts can then be freed before the next are joined.


def _split(layer: Linear, sizes: Sequence[int]) -> list[Linear]:
    (weight, bias), cuts = layer, np.cumsum(sizes[:-1])
    biases = [None] * len(sizes) if bias is None else jnp.split(bias, cuts)
    if isinstance(weight, QuantizedArray):
        return list(map(Linear, joining.split(weight, sizes), biases))
    return list(map(Linear, jnp.split(weight, cuts), biases))
