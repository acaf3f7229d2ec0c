"""Between a block's modules, as a checkpoint has them, and a `Block`, which joins some of them."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jquant.array import QuantizedArray, concatenate
from jquant.layers.linear import Linear
from jquant.layers.sublayer import Block
from jquant.models.spec import BlockSpec
from jquant.packed import joining, meshes

# By the modules' names, such as "q_proj": a `Linear` for each projection, an array for each norm.
Modules = Mapping[str, Any]

# Every block starts with these attributes, None where it has no such module, since pytree
# checkpoints of whole models record their names and their order.
_STORED_NAMES = ["input_layernorm", "qkv_proj", "o_proj", "post_attention_layernorm"]
_STORED_NAMES += ["gate_up_proj", "down_proj", "q_norm", "k_norm"]


def to_block(modules: Modules, spec: BlockSpec, *, join: bool = True) -> Block:
    """With `join`, layers that read the same input become one wherever they can."""
    fields = {**dict.fromkeys(_STORED_NAMES), **modules}
    for part in spec.sublayers:
        layers = tuple(fields.pop(name) for name in part.readers)
        fields[part.joined] = (_join(layers),) if join and _can_join(layers) else layers
    return Block(**fields)


def to_modules(block: Block, spec: BlockSpec) -> Modules:
    """Undoes `to_block`. Layers that were joined are copied."""
    fields, modules = dict(vars(block)), spec.modules()
    for part in spec.sublayers:
        layers, sizes = fields[part.joined], [modules[name].shape[0] for name in part.readers]
        layers = _split(layers[0], sizes) if len(layers) == 1 else layers
        fields.update(zip(part.readers, layers, strict=True))
    return {name: fields[name] for name in modules}


def _can_join(layers: Sequence[Linear]) -> bool:
    """On a mesh they stay apart, so that each device keeps whole heads and matching units."""
    if meshes.find_mesh(*jax.tree.leaves(layers)) is not None:
        return False
    quantized = [w.packed for w, _ in layers if isinstance(w, QuantizedArray)]
    if len(quantized) < len(layers):
        return not quantized
    return all(map(joining.is_whole_tiles, quantized)) and not joining.why_not_joinable(quantized)


def _join(layers: Sequence[Linear]) -> Linear:
    weights, biases = zip(*layers, strict=True)
    join = concatenate if isinstance(weights[0], QuantizedArray) else jnp.concatenate
    joined = Linear(join(weights), None if biases[0] is None else jnp.concatenate(biases))
    return jax.block_until_ready(joined)  # The parts can then be freed before the next are joined.


def _split(layer: Linear, sizes: Sequence[int]) -> list[Linear]:
    (weight, bias), cuts = layer, np.cumsum(sizes[:-1])
    biases = [None] * len(sizes) if bias is None else jnp.split(bias, cuts)
    if isinstance(weight, QuantizedArray):
        parts = map(QuantizedArray.from_packed, joining.split(weight.packed, sizes))
        return list(map(Linear, parts, biases))
    return list(map(Linear, jnp.split(weight, cuts), biases))
