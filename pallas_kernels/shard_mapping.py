"""What it takes to call a kernel inside `shard_map`."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.sharding import AbstractMesh

Axes = tuple[str, ...]
Result = TypeVar("Result")


def open_axes(mesh: AbstractMesh) -> tuple[str, ...]:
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


def split_rows(
    mesh: AbstractMesh, shape: Sequence[Any], taken: Sequence[Axes], spare: Iterable[str]
) -> list[Axes]:
    """For each dimension of `shape`, the mesh axes that split it: `taken`, plus any of `spare`.

    Automatic shardings are unknown until compilation, so a spare axis is given to the first
    dimension that it divides.
    """
    axes = list(taken)
    for name in spare:
        for i, size in enumerate(shape):
            count = math.prod(mesh.shape[axis] for axis in (*axes[i], name))
            if not jax.export.is_symbolic_dim(size) and size and size % count == 0:
                axes[i] += (name,)
                break
    return axes


def call_unvarying(f: Callable[..., Result], *args: Any) -> Result:
    """``f(*args)`` inside `shard_map`, for an `f` that cannot take values typed as varying.

    Mosaic GPU kernels refuse them. `f` must not communicate, and must not be differentiated.
    Every array in its result, which may be a pytree, varies over all axes that any argument does.
    """
    if not (axes := _varying_axes(args)):
        return f(*args)
    return lax.pcast(f(*jax.tree.map(_forget_p.bind, args)), tuple(sorted(axes)), to="varying")


def vary_alike(tree: Any) -> Any:
    """Marks a pytree's arrays as varying over the same axes, as loops and branches need."""
    axes = _varying_axes(tree)
    return jax.tree.map(lambda x: lax.pcast(x, tuple(axes - _varying_axes(x)), to="varying"), tree)


def on_current_mesh(tree: Any) -> Any:
    """Retypes the arrays whose mesh is the one in force but for its card: see `instruction_set`."""
    mesh = jax.sharding.get_abstract_mesh()

    def move(array: jax.Array) -> jax.Array:
        own = jax.typeof(array).sharding.mesh
        if own.empty or own == mesh or own.update(abstract_device=mesh.abstract_device) != mesh:
            return array
        return _move_p.bind(array, mesh=mesh)

    return jax.tree.map(move, tree)


def _varying_axes(tree: Any) -> frozenset[str]:
    types = map(jax.typeof, jax.tree.leaves(tree))
    return frozenset().union(*(aval.manual_axis_type.varying for aval in types))


def _unvarying(aval: Any) -> Any:
    return aval.update(manual_axis_type=aval.manual_axis_type.update(varying=frozenset()))


def _on_mesh(aval: Any, mesh: AbstractMesh) -> Any:
    return aval.update(sharding=aval.sharding.update(mesh=mesh))


def _identity(name: str, retype: Callable[..., Any]) -> Primitive:
    """A primitive that changes only the type of an array."""
    primitive = Primitive(name)
    primitive.def_impl(lambda array, **_: array)
    primitive.def_abstract_eval(retype)
    batching.defvectorized(primitive)
    mlir.register_lowering(primitive, lambda _, value, **__: [value])
    return primitive


_forget_p, _move_p = _identity("forget_varying", _unvarying), _identity("move_to_mesh", _on_mesh)
