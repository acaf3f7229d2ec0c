"""Rounds a parameter of any shape, real or abstract, and spreads it over the parameter's mesh."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from jquant.array import QuantizedArray
from jquant.nn.layout import Layout
from jquant.packed import meshes, sharding
from jquant.quantization.recipe import Recipe, Role
from pallas_kernels import is_traced


@dataclasses.dataclass
class Rounder:
    """The settings of one conversion, and the weights that it has made so far.

    Attributes:
        made: By the id of the dense array, which is held too, so that its id stays its own.
        left: The ids of the arrays that the caller asked to leave dense.
    """

    recipe: Recipe
    where: Callable[[str, Any], bool] | None = None
    made: dict[Any, tuple[Any, QuantizedArray]] = dataclasses.field(default_factory=dict)
    left: set[int] = dataclasses.field(default_factory=set)

    def __call__(
        self,
        path: str,
        layer: Any,
        dense: Any,
        role: Role,
        layout: Layout,
        placed: NamedSharding | None = None,
    ) -> QuantizedArray | None:
        """A layer's weight, `placed` or as `dense` is; None to leave the layer."""
        has_width = self.recipe.scheme_for(role) is not None
        if not has_width and role == "embedding":  # That is the default, which nobody asked for.
            return None
        if not has_width or (self.where is not None and not self.where(path, layer)):
            self.left.add(id(dense))
            return None
        placed = placed or sharding_of(dense)
        return self.round(path or "The layer", dense, role, layout, placed, len(layout.stack))

    def round(
        self,
        name: str,
        dense: Any,
        role: Role,
        layout: Layout,
        placed: NamedSharding | None,
        split_stack: int,
    ) -> QuantizedArray:
        """The last two arguments are `spread`'s. Tied parameters share one weight."""

        def pack(dense: jax.Array) -> Any:
            arranged = layout.arrange(meshes.replicated(jnp.asarray(dense)))
            return self.recipe.round(name, role, arranged)

        if (key := (id(dense), self.recipe.scheme_for(role), layout, placed)) not in self.made:
            if isinstance(dense, jax.ShapeDtypeStruct):
                weight = jax.eval_shape(pack, dense.update(sharding=None))
            else:
                weight = pack(dense)
            self.made[key] = dense, spread(name, weight, layout, placed, split_stack)
        return self.made[key][1]


def sharding_of(leaf: Any) -> NamedSharding | None:
    """Where a leaf lies on a mesh, if that shows. A tracer tells only its explicit axes."""
    if isinstance(leaf, QuantizedArray):
        return None  # It stays where it is.
    if is_traced(leaf):
        typed = jax.typeof(leaf).sharding
        return typed if typed.mesh.explicit_axes else None
    placed = getattr(leaf, "sharding", None)
    return placed if isinstance(placed, NamedSharding) and not placed.mesh.empty else None


def spread(
    name: str,
    weight: QuantizedArray,
    layout: Layout,
    placed: NamedSharding | None,
    split_stack: int,
) -> QuantizedArray:
    """`weight` ``[..., out, in]``, split over the mesh axes that `placed` gives its parameter.

    Only the last `split_stack` axes of a stack stay split. The outputs take over the mesh axes
    of the others, and those of the inputs if these would cut a group.
    """
    if placed is None:
        return weight
    mesh = placed.mesh
    *stack, outputs, inputs = layout.packed_axes(
        meshes.axes_by_dimension(placed.spec, len(layout.shape))
    )
    if sharding.why_not_divisible(weight.packed, (1, meshes.count_devices(mesh, inputs))):
        outputs, inputs = outputs + inputs, ()
    for i in range(len(stack) - split_stack):
        outputs, stack[i] = outputs + stack[i], ()
    stack = [()] * (weight.ndim - 2 - len(stack)) + stack  # A layout may omit axes of one.
    spec = meshes.spec_of([*stack, outputs, inputs], mesh.axis_names)
    try:
        return weight.shard(NamedSharding(mesh, spec))
    except ValueError as error:
        raise ValueError(f"{name} cannot be quantized: {error}") from error
