"""Quantized layers for Flax NNX, called as their dense namesakes are."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jquant.array import QuantizedArray
from jquant.nn.interpreter import is_array
from jquant.nn.layout import Layout
from jquant.nn.packed_calls import call_packed, check_fit
from jquant.nn.rounder import Rounder
from jquant.nn.views import Parameter, View
from jquant.nn.weights import affine, check_layer, promoted
from jquant.ops.api import take
from jquant.packed import meshes
from jquant.quantization.recipe import Role
from pallas_kernels import is_traced

_QWIX_ADVICE = (
    "Apply qwix to the dense model, and then quantize it with jquant.quantize_function, leaving "
    "the adapters out with `where`."
)


class Quantized(nnx.Variable):
    """Holds a `QuantizedArray`. It is no `nnx.Param`, so gradients and optimizers pass it by."""

    def set_value(self, value: Any, **options: Any) -> None:
        held = self.get_value()
        if isinstance(value, jax.ShapeDtypeStruct) and isinstance(held, QuantizedArray):
            # On a mesh, nnx.eval_shape takes the weight for an array, and gives it a sharding so.
            value = jax.tree.map(functools.partial(meshes.place, sharding=value.sharding), held)
        super().set_value(value, **options)


class _Layer(nnx.Module):
    weight: Quantized

    def _weight(self) -> QuantizedArray:
        if hasattr(self, "qwix_path"):  # qwix marks each module of a model that it has taken.
            message = "qwix cannot see jquant's layers: it gives them no adapters and no rules."
            warnings.warn(f"{message} {_QWIX_ADVICE}", stacklevel=1)
        return self.weight.get_value()


class Linear(_Layer):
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
        return _reshard(affine(inputs, self._weight(), bias, dtype), out_sharding)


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


class LoRALinear(Linear):
    """Stands in for `nnx.LoRALinear`. `lora` is an `nnx.LoRA`, which stays dense and trainable."""

    def __init__(self, weight: QuantizedArray, lora: nnx.LoRA, **options: Any) -> None:
        super().__init__(weight, **options)
        self.lora = lora

    def __call__(self, x: Any, out_sharding: Any = None) -> jax.Array:
        return super().__call__(x, out_sharding) + self.lora(x)


class Einsum(_Layer):
    """Stands in for `nnx.Einsum`.

    Args:
        weight: ``[..., out, in]``: the kernel's axes that are in both the input and the result,
            then those that are only in the result, then the summed ones, each part in order.
        einsum_str: Such as ``"btd,dnh->btnh"``.
        kernel_shape: That of the dense kernel that `weight` replaces.
        bias: Shaped as the kernel's axes are in the result; it stays trainable.
        dtype, param_dtype: As for `Linear`.
    """

    def __init__(
        self,
        weight: QuantizedArray,
        einsum_str: str,
        kernel_shape: Sequence[int],
        bias: ArrayLike | None = None,
        *,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike | None = None,
    ) -> None:
        check_layer(weight)
        self.einsum_str, self.kernel_shape = einsum_str.replace(" ", ""), tuple(kernel_shape)
        if _einsum_axes(self.einsum_str) is None:
            raise ValueError(
                f"In {einsum_str!r}, the kernel must name each of its axes once, and have one that "
                "is summed with the input and one that is only in the result."
            )
        self.weight = Quantized(weight)
        self.bias = nnx.data(None if bias is None else nnx.Param(jnp.asarray(bias)))
        self.dtype, self.param_dtype = dtype, param_dtype

    def __call__(
        self, inputs: ArrayLike, einsum_str: str | None = None, out_sharding: Any = None
    ) -> jax.Array:
        """Another `einsum_str` must sum over the same axes of the kernel."""
        subscripts = (einsum_str or self.einsum_str).replace(" ", "")
        x = jnp.asarray(inputs, self.dtype or promoted(inputs, self.param_dtype))
        layout = Layout.of_axes(self.kernel_shape, *_einsum_axes(self.einsum_str))  # type: ignore[misc]
        layout = Layout.of_factors(layout.shape, layout.stack, layout.outputs, layout.inputs)
        kernel = Parameter("The kernel", jax.ShapeDtypeStruct(layout.shape, x.dtype), layout)
        einsum = functools.partial(jnp.einsum, subscripts, out_sharding=out_sharding)
        y = call_packed(einsum, x, View.of(kernel, check_fit(kernel, self._weight())))
        if self.bias is None:
            return y
        _, letters, result = _einsum_parts(subscripts)
        sizes = dict(zip(letters, self.kernel_shape, strict=True))
        result = result.replace("...", "." * (y.ndim - len(result) + 3))
        return y + self.bias[...].astype(y.dtype).reshape([sizes.get(c, 1) for c in result])


class Embed(_Layer):
    """Stands in for `nnx.Embed`. `weight` is ``[num_embeddings, features]``."""

    def __init__(self, weight: QuantizedArray, *, dtype: DTypeLike | None = None) -> None:
        check_layer(weight)
        self.weight = Quantized(weight)
        self.num_embeddings, self.features = weight.shape[-2:]
        self.dtype = dtype or weight.dtype

    def __call__(self, inputs: ArrayLike, out_sharding: Any = None) -> jax.Array:
        """Ids of any shape to ``[..., features]``."""
        return _reshard(take(self._weight(), inputs, dtype=self.dtype), out_sharding)

    def attend(self, query: ArrayLike, out_sharding: Any = None) -> jax.Array:
        """``[..., features]`` to ``[..., num_embeddings]``: a tied head."""
        return _reshard(affine(query, self._weight(), None, self.dtype), out_sharding)


def convert(model: nnx.Module, rounder: Rounder) -> nnx.Module:
    """See `jquant.nn.quantize_model`."""

    def replace(keys: Sequence[Any], node: Any) -> Any:
        path = ".".join(map(str, keys))
        if type(node) is nnx.Embed:
            table = _round(path, node, "embedding", rounder, [-2], [-1])
            return (
                node
                if table is None
                else _holding(Embed(table.get_value(), dtype=node.dtype), table)
            )
        if (axes := _kernel_axes(node)) is None or (
            kernel := _round(path, node, "linear", rounder, *axes)
        ) is None:
            return node
        new = _holding(_stand_in(node, kernel.get_value()), kernel)
        new.bias = nnx.data(node.bias)
        return new

    return nnx.recursive_map(replace, nnx.clone(model))  # It would share the model's variables.


def dense_parameters(model: nnx.Module) -> list[Any]:
    return list(filter(is_array, jax.tree.leaves(nnx.state(model, nnx.Param))))


def _kernel_axes(layer: Any) -> tuple[Sequence[int], Sequence[int]] | None:
    """The axes of outputs and of inputs, counted from the end; None for a layer that stays."""
    if type(layer) in (nnx.Linear, nnx.LoRALinear):
        return [-1], [-2]
    if type(layer) is nnx.LinearGeneral and not layer.batch_axis:
        first_output = -len(layer.out_features)
        return range(first_output, 0), range(first_output - len(layer.in_features), first_output)
    return _einsum_axes(layer.einsum_str) if type(layer) is nnx.Einsum else None


def _einsum_parts(subscripts: str) -> list[str]:
    return subscripts.replace("->", ",").split(",")


def _einsum_axes(subscripts: str) -> tuple[list[int], list[int]] | None:
    """As `_kernel_axes`."""
    if len(parts := _einsum_parts(subscripts)) != 3:
        return None
    x, kernel, result = parts
    places = {letter: i - len(kernel) for i, letter in enumerate(kernel)}
    outputs = [axis for letter, axis in places.items() if letter not in x]
    inputs = [axis for letter, axis in places.items() if letter not in result]
    is_product = outputs and inputs and len(places) == len(kernel) and not {*outputs} & {*inputs}
    return (outputs, inputs) if is_product else None


def _stand_in(layer: Any, weight: QuantizedArray) -> Any:
    options = {"dtype": layer.dtype, "param_dtype": layer.kernel.get_value().dtype}
    if type(layer) is nnx.LinearGeneral:
        return LinearGeneral(weight, layer.axis, layer.out_features, **options)
    if type(layer) is nnx.Einsum:
        return Einsum(weight, layer.einsum_str, layer.kernel_shape, **options)
    if type(layer) is nnx.LoRALinear:
        return LoRALinear(weight, layer.lora, **options)
    return Linear(weight, **options)


def _holding(layer: Any, variable: Quantized) -> Any:
    layer.weight = variable
    return layer


def _round(
    path: str, layer: Any, role: Role, rounder: Rounder, *axes: Sequence[int]
) -> Quantized | None:
    """The layer's weight, with its partition spec turned to the packed axes."""
    variable = layer.embedding if role == "embedding" else layer.kernel
    dense, metadata = variable.get_value(), variable.get_metadata()
    layout, names = Layout.of_axes(dense.shape, *axes), metadata.get("out_sharding")
    mesh, placed = metadata.get("mesh") or jax.sharding.get_abstract_mesh(), None
    is_annotated = isinstance(names, tuple | PartitionSpec) and len(names) > 0
    if (
        is_annotated
        and not mesh.empty
        and (is_traced(dense) or isinstance(dense, jax.ShapeDtypeStruct))
    ):
        placed = NamedSharding(mesh, nnx.get_partition_spec(variable).get_value())
    if (weight := rounder(path, layer, dense, role, layout, placed)) is None:
        return None
    added = [
        name
        for name, x in vars(layer).items()
        if isinstance(x, nnx.Param) and x is not variable and name != "bias"
    ]
    if added:
        raise ValueError(
            f"{path or 'The layer'} holds {' and '.join(added)}, which a quantized layer "
            f"would drop. {_QWIX_ADVICE}"
        )
    packed = Quantized(weight)
    if is_annotated:
        dimensions = layout.packed_axes(meshes.axes_by_dimension(names, dense.ndim))
        if (split := weight.packed.split) is not None:  # The inputs may not have divided.
            dimensions[-2:] = split.outputs, split.inputs
        # Set afterwards, or Flax would shard the weight as it does an array.
        packed.set_metadata(out_sharding=tuple(meshes.spec_of(dimensions, sum(dimensions, ()))))
        packed.set_metadata(**{k: metadata[k] for k in ("mesh", "sharding_rules") if k in metadata})
    return packed


def _reshard(y: jax.Array, out_sharding: Any) -> jax.Array:
    return y if out_sharding is None else jax.sharding.reshard(y, out_sharding)
