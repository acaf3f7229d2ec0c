"""Small tools for meshes and shardings, which know nothing of quantized weights."""

import math
from collections.abc import Container, Iterable
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

Axes = tuple[str, ...]


def axes_by_dimension(spec: PartitionSpec, ndim: int) -> list[Axes]:
    """The mesh axes that split each of `ndim` dimensions."""
    entries = [(entry,) if isinstance(entry, str) else entry or () for entry in spec]
    return [*entries, *[()] * ndim][:ndim]


def typed_axes(array: Any) -> list[Axes]:
    """The explicit axes that split each dimension of `array`."""
    return axes_by_dimension(jax.typeof(array).sharding.spec, array.ndim)


def spec_of(dimensions: Iterable[Axes], among: Container[str]) -> PartitionSpec:
    """The spec that splits each dimension over its axes that are `among` those given."""
    return PartitionSpec(*(tuple(a for a in axes if a in among) or None for axes in dimensions))


def count_devices(mesh: Mesh | AbstractMesh, axes: Axes) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)


def model_axis(mesh: Mesh | AbstractMesh) -> str:
    """The axis that weights are split over by default: "model" if there is one, else the last."""
    return "model" if "model" in mesh.axis_names else mesh.axis_names[-1]


def find_mesh(*arrays: Any) -> AbstractMesh | None:
    """The mesh of the context or of `arrays`; None on one device, or wholly inside `shard_map`."""
    meshes = jax.sharding.get_abstract_mesh(), *(jax.typeof(a).sharding.mesh for a in arrays)
    mesh = next((mesh for mesh in meshes if not mesh.empty), None)
    return None if mesh is None or mesh.are_all_axes_manual else mesh


def without_stale_mesh(array: Any) -> Any:
    """`jax.device_put` to one device leaves the old mesh in an array's type: this drops it."""
    if isinstance(array, jax.core.Tracer) or not isinstance(array, jax.Array):
        return array
    if isinstance(array.sharding, NamedSharding) or jax.typeof(array).sharding.mesh.empty:
        return array
    return jax.make_array_from_single_device_arrays(array.shape, array.sharding, [array])


def retype(array: jax.Array, mesh: Mesh | AbstractMesh, dimensions: Iterable[Axes]) -> jax.Array:
    """Reshards `array` over the mesh's explicit axes, and leaves the others to the compiler."""
    if not mesh.explicit_axes:
        return array
    return jax.sharding.reshard(array, NamedSharding(mesh, spec_of(dimensions, mesh.explicit_axes)))


def place(array: Any, sharding: NamedSharding) -> Any:
    """`jax.device_put`, also for a tracer or a `ShapeDtypeStruct`."""
    if isinstance(array, jax.ShapeDtypeStruct):
        return array.update(sharding=sharding)
    if isinstance(array, jax.core.Tracer):
        mesh, dimensions = sharding.mesh, axes_by_dimension(sharding.spec, array.ndim)
        array = retype(array, mesh, dimensions)
        automatic = NamedSharding(mesh, spec_of(dimensions, mesh.auto_axes))
        return lax.with_sharding_constraint(array, automatic) if mesh.auto_axes else array
    if sharding.is_fully_addressable or not getattr(array, "is_fully_addressable", True):
        return jax.device_put(array, sharding)
    # Each host takes its own share: device_put would send the whole array round, to compare it.
    return jax.make_array_from_callback(array.shape, sharding, np.asarray(array).__getitem__)


def replicated(array: Any) -> Any:
    """`array`, whole on each device of its mesh if it has one."""
    if isinstance(array, jax.core.Tracer):
        return retype(array, jax.typeof(array).sharding.mesh, [])  # type: ignore[arg-type]
    placed = getattr(array, "sharding", None)
    if not isinstance(placed, NamedSharding):
        return array
    return place(array, placed.update(spec=PartitionSpec()))


def open_axes(mesh: AbstractMesh) -> Axes:
    """The axes that a `shard_map` can take here: `vmap` hides the explicit axis that it maps."""

    def is_hidden(axis: str) -> bool:
        try:
            jax.eval_shape(
                jax.shard_map(lambda: (), mesh=mesh, in_specs=(), out_specs=(), axis_names={axis})
            )
        except ValueError:
            return True
        return False

    return (*mesh.auto_axes, *(axis for axis in mesh.explicit_axes if not is_hidden(axis)))


def call_unvarying(f: Any, *arrays: jax.Array) -> jax.Array:
    """``f(*arrays)`` inside `shard_map`, for an `f` that cannot take values typed as varying.

    Mosaic GPU kernels refuse them. `f` must not communicate, and must not be differentiated.
    """
    axes = frozenset().union(*(jax.typeof(array).manual_axis_type.varying for array in arrays))
    if not axes:
        return f(*arrays)
    return lax.pcast(f(*map(_forget_p.bind, arrays)), tuple(sorted(axes)), to="varying")


def _unvarying(aval: Any) -> Any:
    return aval.update(manual_axis_type=aval.manual_axis_type.update(varying=frozenset()))


# An identity whose result is typed as the same on every device.
_forget_p = Primitive("forget_varying")
_forget_p.def_impl(lambda array: array)
_forget_p.def_abstract_eval(_unvarying)
batching.defvectorized(_forget_p)
mlir.register_lowering(_forget_p, lambda _, value: [value])
