"""How a layer's stacks lie on a mesh, and the `shard_map` that leaves them there."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
from jax import lax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jquant.ops.grouped import Stack
from jquant.ops.per_device import widened
from jquant.ops.transforms import Share
from jquant.packed import meshes
from jquant.packed.meshes import Axes
from jquant.packed.weight import PackedWeight
from pallas_kernels import is_traced, open_axes, split_rows


class Sides(NamedTuple):
    """The mesh axes that split a stack's outputs and its inputs."""

    outputs: Axes = ()
    inputs: Axes = ()


class DenseSplit(NamedTuple):
    """The mesh axes that are known to split a layer's dense stacks, by expert and by width."""

    experts: Axes = ()
    width: Axes = ()

    @classmethod
    def of(cls, stacks: Sequence[Stack], down_spec: PartitionSpec | None) -> Self:
        """From `down_spec`, or else from the first dense stack that shows a split. Down is last."""
        if down_spec is not None:
            return cls(*meshes.axes_by_dimension(down_spec, 3)[::2])
        for i, w in enumerate(stacks):
            if not isinstance(w, PackedWeight):
                placed = jax.typeof(w).sharding if is_traced(w) else w.sharding
                spec = placed.spec if isinstance(placed, NamedSharding) else PartitionSpec()
                experts, outputs, inputs = meshes.axes_by_dimension(spec, 3)
                if any(split := cls(experts, inputs if i == len(stacks) - 1 else outputs)):
                    return split
        return cls()


@dataclasses.dataclass(frozen=True)
class Spread:
    """Stacks of the same experts, and the axes that split them and the rows that they multiply.

    Axes that an enclosing `shard_map` has taken are left out.

    Attributes:
        mesh: None on one device.
        manual: The axes that `run` takes. The compiler has the others.
        stacks, sides: Each stack, and how its matrices are split.
        experts, rows: The axes that split the experts of all stacks, and the rows of x.
    """

    mesh: AbstractMesh | None
    manual: frozenset[str]
    stacks: list[Stack]
    sides: list[Sides]
    experts: Axes = ()
    rows: Axes = ()

    @classmethod
    def of(cls, x: jax.Array, stacks: Sequence[Stack], dense: DenseSplit = DenseSplit()) -> Self:  # noqa: B008
        """Dense stacks are split as `dense` says, or else as the quantized ones. Down is last."""
        stacks, last = list(stacks), len(stacks) - 1
        if (mesh := meshes.find_mesh(x, *jax.tree.leaves(stacks))) is None:
            return cls(None, frozenset(), stacks, [Sides()] * len(stacks))
        available = open_axes(mesh)
        if mapped := [axis for axis in mesh.explicit_axes if axis not in available]:
            raise ValueError(
                f"ragged_dot and moe cannot run under a vmap over the explicit mesh axes {mapped}. "
                "Reshape the batch into rows instead, or use shard_map."
            )
        experts, width = (tuple(a for a in axes if a in available) for axes in dense)
        shares = {i: Share.of(w, x) for i, w in enumerate(stacks) if isinstance(w, PackedWeight)}
        for i, share in shares.items():
            stacks[i], experts = share.w, experts or share.stack[0]
            width = width or (share.inputs if i == last else share.outputs)

        def sides_of(i: int) -> Sides:
            if i in shares:
                return Sides(shares[i].outputs, shares[i].inputs)
            axes = () if stacks[last].shape[2] % meshes.count_devices(mesh, width) else width
            return Sides(inputs=axes) if i == last else Sides(outputs=axes)

        sides = list(map(sides_of, range(len(stacks))))
        inside = {axis for side in sides for axes in side for axis in axes}
        if inside & set(experts) or any(s.stack[0] not in ((), experts) for s in shares.values()):
            raise ValueError(
                f"A stack is split by expert over {experts}, and another is split otherwise: "
                f"{[share.w for share in shares.values()]}. Split all by expert, or all by width."
            )
        taken = inside | set(experts)
        # Dense stacks may be split over automatic axes unseen: the compiler then knows better.
        manual = [axis for axis in available if shares or taken or axis in mesh.explicit_axes]
        typed = tuple(axis for axis in meshes.typed_axes(x)[0] if axis not in taken)
        spare = (axis for axis in mesh.auto_axes if axis in manual and axis not in taken)
        (rows,) = split_rows(mesh, x.shape[:1], [typed], spare)
        return cls(mesh, frozenset(manual), stacks, sides, experts, rows)

    def run(
        self, f: Callable[..., jax.Array], *arrays: tuple[jax.Array | None, list[Axes]]
    ) -> jax.Array:
        """``f(stacks, *arrays)`` on each device. Each array comes with the axes that split it.

        The result is split as the rows of x and as the outputs of the last stack.
        """
        values = self.stacks, *(array for array, _ in arrays)
        if (mesh := self.mesh) is None:
            return f(*values)
        if not self.manual:
            with jax.sharding.use_abstract_mesh(mesh):
                return f(*values)
        stacks = [w.replace(grid=None) if isinstance(w, PackedWeight) else w for w in self.stacks]
        leaves, tree = jax.tree.flatten((stacks, *values[1:]))
        splits = [
            [self.experts, *sides] if leaf.ndim > 2 else [self.experts]
            for w, sides in zip(stacks, self.sides, strict=True)
            for leaf in jax.tree.leaves(w)
        ]
        splits += [axes for array, axes in arrays if array is not None]
        return jax.shard_map(
            lambda *shares: f(*jax.tree.unflatten(tree, shares)),
            mesh=mesh,
            in_specs=tuple(meshes.spec_of(axes, self.manual) for axes in splits),
            out_specs=meshes.spec_of([self.rows, self.sides[-1].outputs], self.manual),
            axis_names=self.manual,
        )(*(meshes.retype(leaf, mesh, axes) for leaf, axes in zip(leaves, splits, strict=True)))


def first_of(size: int, axes: Axes) -> Any:
    """Where this device's `size` items start, among those of all devices along `axes`."""
    return lax.axis_index(axes) * size if axes else 0


def resplit(x: jax.Array, old: Axes, new: Axes) -> jax.Array:
    """This device's columns when `new` splits them, from its columns when `old` does."""
    if old == new:
        return x
    wide = widened(x)  # The backward pass turns a slice into a sum across devices.
    if old:
        wide = lax.all_gather(wide, old, axis=1, tiled=True, to="invarying")
    size = wide.shape[1] // lax.axis_size(new)
    return lax.dynamic_slice_in_dim(wide, first_of(size, new), size, axis=1).astype(x.dtype)


def shared(x: jax.Array, axes: Axes) -> jax.Array:
    """`x`, which every device along `axes` is about to use: its gradient is summed in float32."""
    return lax.pcast(widened(x), axes, to="varying").astype(x.dtype) if axes else x
