"""Swaps the dense layers of a Flax NNX model for those of `jquant.nn.flax`."""

from collections.abc import Sequence
from typing import Any

import jax
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

from jquant.array import QuantizedArray
from jquant.nn.flax import (
    QWIX_ADVICE,
    Einsum,
    Embed,
    Linear,
    LinearGeneral,
    LoRALinear,
    einsum_axes,
)
from jquant.nn.interpreter import is_array
from jquant.nn.layout import Layout
from jquant.nn.rounder import Rounder
from jquant.packed import meshes
from jquant.quantization.recipe import Role
from pallas_kernels import is_traced


def convert(model: nnx.Module, rounder: Rounder) -> nnx.Module:
    """See `jquant.nn.quantize_model`."""

    def replace(keys: Sequence[Any], node: Any) -> Any:
        if (axes := _weight_axes(node)) is None:
            return node
        path, is_table = ".".join(map(str, keys)), type(node) is nnx.Embed
        variable = node.embedding if is_table else node.kernel
        role: Role = "embedding" if is_table else "linear"
        dense = variable.get_value()
        layout = Layout.of_axes(dense.shape, *axes)
        if (weight := rounder(path, node, dense, role, layout, _annotated(variable))) is None:
            return node
        _check_nothing_is_dropped(path, node)
        new = _stand_in(node, weight)
        # Set afterwards, or Flax would shard the weight as it does an array.
        for key, value in _partitioning(variable, layout, weight).items():
            new.weight.set_metadata(key, value)
        if not is_table:
            new.bias = nnx.data(node.bias)
        return new

    return nnx.recursive_map(replace, nnx.clone(model))  # It would share the model's variables.


def dense_parameters(model: nnx.Module) -> list[Any]:
    return list(filter(is_array, jax.tree.leaves(nnx.state(model, nnx.Param))))


def _weight_axes(layer: Any) -> tuple[Sequence[int], Sequence[int]] | None:
    """The axes of outputs and of inputs, counted from the end; None for a layer that stays."""
    if type(layer) is nnx.Embed:
        return [-2], [-1]
    if type(layer) in (nnx.Linear, nnx.LoRALinear):
        return [-1], [-2]
    if type(layer) is nnx.LinearGeneral and not layer.batch_axis:
        first_output = -len(layer.out_features)
        return range(first_output, 0), range(first_output - len(layer.in_features), first_output)
    return einsum_axes(layer.einsum_str) if type(layer) is nnx.Einsum else None


def _stand_in(layer: Any, weight: QuantizedArray) -> Any:
    if type(layer) is nnx.Embed:
        return Embed(weight, dtype=layer.dtype)
    options = {"dtype": layer.dtype, "param_dtype": layer.kernel.get_value().dtype}
    if type(layer) is nnx.LinearGeneral:
        return LinearGeneral(weight, layer.axis, layer.out_features, **options)
    if type(layer) is nnx.Einsum:
        return Einsum(weight, layer.einsum_str, layer.kernel_shape, **options)
    if type(layer) is nnx.LoRALinear:
        return LoRALinear(weight, layer.lora, **options)
    return Linear(weight, **options)


def _check_nothing_is_dropped(path: str, layer: Any) -> None:
    held = [name for name, value in vars(layer).items() if isinstance(value, nnx.Param)]
    if added := [name for name in held if name not in ("kernel", "bias", "embedding")]:
        raise ValueError(
            f"{path or 'The layer'} holds {' and '.join(added)}, which a quantized layer "
            f"would drop. {QWIX_ADVICE}"
        )


def _axis_names(variable: nnx.Variable) -> Any:
    """Its partition spec, whose names may be logical; empty if it has none."""
    names = variable.get_metadata().get("out_sharding")
    return names if isinstance(names, tuple | PartitionSpec) else ()


def _annotated(variable: nnx.Variable) -> NamedSharding | None:
    """The sharding that the metadata give a traced or abstract array, which may not show it."""
    dense = variable.get_value()
    mesh = variable.get_metadata().get("mesh") or jax.sharding.get_abstract_mesh()
    is_real = not is_traced(dense) and not isinstance(dense, jax.ShapeDtypeStruct)
    if is_real or mesh.empty or not _axis_names(variable):
        return None
    return NamedSharding(mesh, nnx.get_partition_spec(variable).get_value())


def _partitioning(variable: nnx.Variable, layout: Layout, weight: QuantizedArray) -> dict[str, Any]:
    """The variable's metadata on sharding, turned to the axes of the packed weight."""
    if not (names := _axis_names(variable)):
        return {}
    dimensions = layout.packed_axes(meshes.axes_by_dimension(names, len(layout.shape)))
    if (split := weight.packed.split) is not None:  # The inputs may not have divided.
        dimensions[-2:] = split.outputs, split.inputs
    kept = {k: v for k, v in variable.get_metadata().items() if k in ("mesh", "sharding_rules")}
    return kept | {"out_sharding": tuple(meshes.spec_of(dimensions, sum(dimensions, ())))}
