"""Small tools for meshes and shardings, which know nothing of quantized weights."""

import math
from collections.abc import Container, Iterable
from typing import Any

import jax
import numpy as np
from jax import lax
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


def is_off_mesh(*arrays: Any) -> bool:
    """Whether neither the context nor any of `arrays` has a mesh, not even that of `shard_map`."""
    return jax.sharding.get_abstract_mesh().empty and find_mesh(*arrays) is None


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
    if isinstance(array, jax.core.Tracer) or isinstance(sharding.mesh, AbstractMesh):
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
