"""How products and lookups behave under `jit`, `grad`, `vmap` and a mesh.

From the outside in: `jit`, a derivative, a `vmap` rule, `shard_map`, and one device's work. No
compiler can split a kernel, so `shard_map` does it: weights stay put, and activations go to them.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jax.sharding import AbstractMesh
from jax.typing import DTypeLike

from jquant.ops import per_device
from jquant.packed import meshes
from jquant.packed.meshes import Axes
from jquant.packed.weight import PackedWeight
from pallas_kernels import Implementation, open_axes, resolve_ids, split_rows, weight_dtype

# Takes activations, ids or None, and a weight. A stack of weights comes with a stack of those.
Operation = Callable[[Any, PackedWeight], jax.Array]


@functools.partial(jax.jit, static_argnums=2)
def matmul(x: jax.Array, w: PackedWeight, options: per_device.Options) -> jax.Array:
    on_one = functools.partial(per_device.product, options=options)
    implementation = options.implementation
    product = jax.custom_jvp(_batchable(functools.partial(_product, on_one)))
    product.defjvp(
        lambda primals, dots: (product(*primals), _tangent(dots[0], primals[1], implementation))
    )
    return product(x, w)


@functools.partial(jax.jit, static_argnums=(2, 3))
def take(
    ids: jax.Array, w: PackedWeight, dtype: DTypeLike, implementation: Implementation | None
) -> jax.Array:
    on_one = functools.partial(per_device.lookup, dtype=dtype, implementation=implementation)
    return _batchable(functools.partial(_lookup, on_one))(ids, w)


@functools.partial(jax.jit, static_argnums=1)
def dequantize(w: PackedWeight, dtype: DTypeLike) -> jax.Array:
    return _matrix(lambda _, w: per_device.dense(w, dtype), w)


# The backward pass dequantizes again, so no dense weight is saved for it.
@functools.partial(jax.checkpoint, static_argnums=2)
def _tangent(dx: jax.Array, w: PackedWeight, implementation: Implementation | None) -> jax.Array:
    dtype = weight_dtype(dx.dtype, w.dtype)
    matrix = _matrix(lambda _, w: per_device.unpacked(w, dtype, implementation), w)
    share = Share.of(w, dx)

    def on_each_device(dx: jax.Array, matrix: jax.Array, w: PackedWeight) -> jax.Array:
        dx = lax.pcast(dx, share.outputs, to="varying")
        return sum_across(per_device.dense_product(dx, matrix, w), share.inputs)

    # No kernel runs here, so the other mesh axes are left to the compiler, which a vmap may need.
    rows, split = share.typed_rows(dx)[:-1], [share.outputs, share.inputs]
    # The backward pass turns this broadcast of dx into a sum across devices: make that float32.
    arrays = (per_device.widened(dx) if any(split) else dx, [*rows, share.inputs]), (matrix, split)
    dy = share.run(on_each_device, arrays, [*rows, share.outputs], sum([*rows, *split], ()))
    return dy.astype(dx.dtype)


def _batchable(f: Operation) -> Operation:
    """Under `vmap`, mapped inputs become more rows of one call, and mapped weights a stack."""
    batchable = custom_vmap(f)

    @batchable.def_vmap
    def rule(size: int, is_mapped: Any, x: Any, w: PackedWeight) -> tuple[jax.Array, bool]:
        if not any(jax.tree.leaves(is_mapped[1])):
            depth = w.ndim - 2
            return jnp.moveaxis(batchable(jnp.moveaxis(x, 0, depth), w), depth, 0), True

        def stacked(leaf: jax.Array, mapped: bool) -> jax.Array:
            return leaf if mapped else lax.broadcast(leaf, (size,))

        return batchable(*jax.tree.map(stacked, [x, w], list(is_mapped))), True

    return batchable


def _over_stack(f: Operation, x: Any, w: PackedWeight) -> jax.Array:
    return f(x, w) if w.ndim == 2 else lax.map(lambda layer: _over_stack(f, *layer), (x, w))


def _product(product: Operation, x: jax.Array, w: PackedWeight) -> jax.Array:
    share = Share.of(w, x)

    def on_each_device(x: jax.Array, w: PackedWeight) -> jax.Array:
        return sum_across(_over_stack(product, x, w), share.inputs)

    rows = share.rows(x, x.ndim - 1)
    return share.run(on_each_device, [(x, [*rows, share.inputs])], [*rows, share.outputs])


def _lookup(lookup: Operation, ids: jax.Array, w: PackedWeight) -> jax.Array:
    share, n = Share.of(w, ids), w.shape[-2]

    def from_the_owner(ids: jax.Array, w: PackedWeight) -> jax.Array:
        row, valid = resolve_ids(ids, n)
        found = lookup(jnp.where(valid, row % w.shape[0], n), w)
        mine = row // w.shape[0] == lax.axis_index(share.outputs)
        return sum_across(jnp.where(mine[..., None], found, -0.0), share.outputs)

    rows = share.rows(ids, ids.ndim)
    f = functools.partial(_over_stack, from_the_owner if share.outputs else lookup)
    return share.run(f, [(ids, rows)], [*rows, share.inputs])


def _matrix(dense: Operation, w: PackedWeight) -> jax.Array:
    """A dense matrix, split as `w` is."""

    def spread(_: None, w: PackedWeight) -> jax.Array:
        share = Share.of(w)
        return share.run(functools.partial(_over_stack, dense, None), [], share.dimensions)

    return _batchable(spread)(None, w)


def sum_across(x: jax.Array, axes: Axes) -> jax.Array:
    """The sum over the devices along `axes`, in float32 at least."""
    return lax.psum(per_device.widened(x), axes).astype(x.dtype) if axes else x


@dataclasses.dataclass(frozen=True)
class Share:
    """A weight, and the axes that split it and that no enclosing `shard_map` has taken."""

    w: PackedWeight
    mesh: AbstractMesh | None
    stack: list[Axes]
    outputs: Axes = ()
    inputs: Axes = ()

    @classmethod
    def of(cls, w: PackedWeight, *others: jax.Array) -> Self:
        *stack, typed_outputs, typed_inputs, _ = meshes.typed_axes(w.tiles)
        if (mesh := meshes.find_mesh(w.tiles, *others)) is None:
            return cls(w, None, stack)

        def settle(recorded: Axes, typed: Axes) -> Axes:
            """The axes that `shard` recorded, unless the array's type names other explicit axes."""
            agree = tuple(axis for axis in recorded if axis in mesh.explicit_axes) == typed
            return tuple(axis for axis in recorded if axis in mesh.axis_names) if agree else typed

        split = w.spread
        outputs, inputs = settle(split.outputs, typed_outputs), settle(split.inputs, typed_inputs)
        w = w.replace(split=split._replace(outputs=outputs, inputs=inputs))

        def free(axes: Axes) -> Axes:
            return tuple(axis for axis in axes if axis not in mesh.manual_axes)

        if stack:
            # Weights that were picked from a stack and stacked again still have its axes.
            experts = free(settle(split.experts, stack[-1]))
            if w.shape[-3] % meshes.count_devices(mesh, experts) == 0:
                stack[-1] = experts
        return cls(w, mesh, stack, free(outputs), free(inputs))

    @property
    def dimensions(self) -> list[Axes]:
        return [*self.stack, self.outputs, self.inputs]

    def typed_rows(self, x: jax.Array) -> list[Axes]:
        """The explicit axes of `x`, less those that the weight needs."""
        taken, typed = sum(self.dimensions, ()), meshes.typed_axes(x)[len(self.stack) :]
        return self.stack + [tuple(axis for axis in axes if axis not in taken) for axes in typed]

    def rows(self, x: jax.Array, ndim: int) -> list[Axes]:
        """How to split the first `ndim` dimensions of `x`."""
        rows, depth = self.typed_rows(x)[:ndim], len(self.stack)
        if self.mesh is None:
            return rows
        spare = (axis for axis in self.mesh.auto_axes if axis not in sum(self.dimensions, ()))
        return self.stack + split_rows(self.mesh, x.shape[depth:ndim], rows[depth:], spare)

    def run(
        self,
        f: Callable[..., jax.Array],
        arrays: Sequence[tuple[jax.Array, list[Axes]]],
        result: list[Axes],
        only: Axes | None = None,
    ) -> jax.Array:
        """``f(*arrays, w)`` on each device, over all the mesh's axes or `only` some.

        Each array, and the result, comes with the axes that split its dimensions.
        """
        if self.mesh is None:
            return f(*(array for array, _ in arrays), self.w)
        free = set(open_axes(self.mesh) if only is None else only)
        if not free:
            with jax.sharding.use_abstract_mesh(self.mesh):
                return f(*(array for array, _ in arrays), self.w)
        leaves, tree = jax.tree.flatten(self.w.replace(grid=None))
        first, rank = len(arrays), self.w.ndim + 1
        arrays = [
            *arrays,
            *((a, self.dimensions if a.ndim == rank else self.stack) for a in leaves),
        ]
        return jax.shard_map(
            lambda *shares: f(*shares[:first], jax.tree.unflatten(tree, shares[first:])),
            mesh=self.mesh,
            in_specs=tuple(meshes.spec_of(axes, free) for _, axes in arrays),
            out_specs=meshes.spec_of(result, free),
            axis_names=free,
        )(*(meshes.retype(array, self.mesh, axes) for array, axes in arrays))
