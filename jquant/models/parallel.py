"""Tensor parallelism: how the decoder's weights and cache lie on a mesh.

Attention heads and the MLP's units are shared among the devices of the model axis. So a block's
first products are split along their outputs and its last along their inputs, and a block sums
across devices twice. The mesh's other axes split the batch.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jquant.array import QuantizedArray
from jquant.layers.linear import Matrix
from jquant.packed import meshes
from pallas_kernels import is_traced


def replicated_like(array: jax.Array) -> NamedSharding | None:
    """A copy on each device of the mesh that `array` is on; None if it is on none."""
    placed = jax.typeof(array).sharding if is_traced(array) else getattr(array, "sharding", None)
    if not isinstance(placed, NamedSharding) or placed.mesh.empty or placed.mesh.manual_axes:
        return None
    return NamedSharding(placed.mesh, PartitionSpec())


def split_cache(array: jax.Array, whole: NamedSharding | None) -> jax.Array:
    """Splits ``[batch, heads, ...]`` over the mesh of `whole`, along the axes that divide."""
    if whole is None:
        return array
    mesh, heads = whole.mesh, (meshes.model_axis(whole.mesh),)
    rows = tuple(axis for axis in mesh.axis_names if axis not in heads)
    sizes = zip(array.shape, (rows, heads), strict=False)
    fitting = (() if size % meshes.count_devices(mesh, axes) else axes for size, axes in sizes)
    return meshes.place(array, whole.update(spec=meshes.spec_of(fitting, mesh.axis_names)))


def replicate(tree: Any, weight: jax.Array) -> Any:
    """`tree`, whole on each device of the mesh of `weight`, so that every host can read it."""
    whole = replicated_like(weight)
    return tree if whole is None else jax.tree.map(lambda leaf: meshes.place(leaf, whole), tree)


def to_logits(
    x: jax.Array, head: Matrix, product: Callable[[jax.Array, Matrix], jax.Array]
) -> jax.Array:
    """``product(x, head)``, with whole rows on a mesh's explicit axes."""
    mesh = meshes.find_mesh(x, *jax.tree.leaves(head))
    if mesh is None or not mesh.explicit_axes:
        return product(x, head)
    rows = meshes.typed_axes(x)[:-1]
    if isinstance(head, QuantizedArray):
        return meshes.retype(product(x, head), mesh, rows)
    # Asked for whole rows at once, the compiler would gather the head.
    outputs, inputs = meshes.typed_axes(head)
    rows = [tuple(axis for axis in axes if axis not in outputs + inputs) for axes in rows]
    x = meshes.retype(x, mesh, [*rows, inputs])
    spec = meshes.spec_of([*rows, outputs], mesh.axis_names)
    return meshes.retype(with_automatic_axes(mesh, product, spec, x, head), mesh, rows)


def automatically(stage: Callable[..., Any], *args: Any, like: Any) -> Any:
    """``stage(*args)`` with a mesh's explicit axes left to the compiler, as automatic ones are.

    `like` is a prefix of the result's tree. Its arrays give their leading explicit axes to the
    results that they stand for.
    """
    mesh = meshes.find_mesh(*jax.tree.leaves(args))
    if mesh is None or not mesh.explicit_axes:
        return stage(*args)
    specs = jax.tree.map(lambda a: meshes.spec_of(meshes.typed_axes(a)[:2], mesh.axis_names), like)
    return with_automatic_axes(mesh, stage, specs, *args)


def with_automatic_axes(mesh: AbstractMesh, f: Callable[..., Any], specs: Any, *args: Any) -> Any:
    """``f(*args)`` with the explicit axes left to the compiler, and its result typed by `specs`."""
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(f, out_sharding=specs)(*args)
