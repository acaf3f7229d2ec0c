"""Between a block's modules, as a checkpoint has them, and a `Block`, which joins some of them."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax

from jquant.array import QuantizedArray
from jquant.layers.linear import Linear
from jquant.layers.module import Block
from jquant.models import rows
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
    for part in spec.branches:
        layers = tuple(fields.pop(name) for name in part.readers)
        fields[part.joined] = (_join(layers),) if join and _can_join(layers) else layers
    return Block(**fields)


def to_modules(block: Block, spec: BlockSpec) -> Modules:
    """Undoes `to_block`. Layers that were joined are copied."""
    fields, modules = dict(vars(block)), spec.modules()
    for part in spec.branches:
        layers, sizes = fields[part.joined], [rows.count(modules[name]) for name in part.readers]
        layers = _split(layers[0], sizes) if len(layers) == 1 else layers
        fields.update(zip(part.readers, layers, strict=True))
    return {name: fields[name] for name in modules}


def _can_join(layers: Sequence[Linear]) -> bool:
    """On a mesh they stay apart, so that each device keeps whole heads and matching units."""
    if meshes.find_mesh(*jax.tree.leaves(layers)) is not None:
        return False
    weights = [layer.weight for layer in layers]
    aligned = (joining.is_whole_tiles(w.packed) for w in weights if isinstance(w, QuantizedArray))
    return all(aligned) and rows.can_concatenate(weights)


def _join(layers: Sequence[Linear]) -> Linear:
    weights, biases = zip(*layers, strict=True)
    bias = None if biases[0] is None else rows.concatenate(biases, is_bias=True)
    # The parts can then be freed before the next are joined.
    return jax.block_until_ready(Linear(rows.concatenate(weights), bias))


def _split(layer: Linear, sizes: Sequence[int]) -> list[Linear]:
    weight, bias = layer
    biases = [None] * len(sizes) if bias is None else rows.split(bias, sizes, is_bias=True)
    return list(map(Linear, rows.split(weight, sizes), biases))
