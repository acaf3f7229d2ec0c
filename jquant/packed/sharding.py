"""Spreads a quantized weight over a mesh, and joins it again."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from jquant.packed import meshes, packing, padding
from jquant.packed.meshes import Axes
from jquant.packed.padding import Pieces
from jquant.packed.weight import PackedWeight, Split
from pallas_kernels import TILE_K, TILE_N, cdiv, is_traced


def of(w: PackedWeight) -> Sharding:
    """See `QuantizedArray.sharding`."""
    placed = w.tiles.sharding
    if not isinstance(placed, NamedSharding):
        return placed
    dimensions = _swap(w, meshes.axes_by_dimension(placed.spec, w.ndim))
    return placed.update(spec=meshes.spec_of(dimensions, placed.mesh.axis_names))


def as_placed(w: PackedWeight) -> PackedWeight:
    """`w` with the axes that it has now, if they show: `jax.device_put` may have moved it."""
    tiles = w.tiles
    placed = None if is_traced(tiles) else getattr(tiles, "sharding", None)
    if not isinstance(placed, NamedSharding):
        is_sound = meshes.without_stale_mesh(tiles) is tiles
        return w if is_sound else jax.tree.map(meshes.without_stale_mesh, w)
    return w.replace(split=_with_axes(w, meshes.axes_by_dimension(placed.spec, w.ndim)))


def shard(w: PackedWeight, sharding: NamedSharding) -> PackedWeight:
    """See `QuantizedArray.shard`."""
    w.check_intact()
    *stack, outputs, inputs = _swap(w, _check_spec(w, sharding))
    mesh = sharding.mesh
    grid = meshes.count_devices(mesh, outputs), meshes.count_devices(mesh, inputs)
    if reason := why_not_divisible(w, grid):
        raise ValueError(f"{w} cannot be sharded as {sharding.spec}: {reason}.")
    for size, axes in zip(w.shape, stack, strict=False):
        if size % (count := meshes.count_devices(mesh, axes)):
            raise ValueError(
                f"{w} cannot be sharded as {sharding.spec}: {size} weights do not divide among "
                f"{count} devices. Split their outputs or inputs instead."
            )
    split = _with_axes(w, [*stack, outputs, inputs])
    cut = functools.partial(_recut, grid=grid)
    w = jax.eval_shape(cut, w) if isinstance(w.tiles, jax.ShapeDtypeStruct) else cut(w)
    target = sharding.update(spec=meshes.spec_of([*stack, outputs, inputs], mesh.axis_names))
    w = jax.tree.map(lambda leaf: meshes.place(leaf, target), w)
    return w.replace(split=split)


def why_not_divisible(w: PackedWeight, grid: tuple[int, int]) -> str | None:
    """Why `w` cannot be cut into this many pieces along its outputs and inputs; None if it can."""
    n, k = w.out_in
    for side, size, count in ("outputs", n, grid[0]), ("inputs", k, grid[1]):
        if size % count:
            return (
                f"its {size} {side} do not divide among {count} devices. Split its other axis, "
                "or use a number of devices that divides them"
            )
    group_size = w.packing.group_size
    if grid[1] > 1 and w.order is None and group_size and k // grid[1] % group_size:
        return (
            f"each of {grid[1]} devices would get {k // grid[1]} inputs, which splits a group of "
            f"{group_size}. Split its outputs instead, or quantize it with a group_size that "
            f"divides {k // grid[1]}"
        )
    return None


def unsharded(w: PackedWeight) -> PackedWeight:
    """`w` in one piece, and whole on each of its devices."""
    if w.holds_some_inputs:
        raise ValueError(
            "Inside shard_map, a reordered weight that is split along its inputs has no codes of "
            "its own. Read them outside."
        )
    if w.split is not None:
        w = _recut(w, ()).replace(split=None)
    return jax.tree.map(meshes.replicated, w)


def _with_axes(w: PackedWeight, dimensions: list[Axes]) -> Split:
    *_, experts, outputs, inputs = (), *dimensions
    return w.spread._replace(outputs=outputs, inputs=inputs, experts=experts)


def _swap(w: PackedWeight, dimensions: list[Axes]) -> list[Axes]:
    """Between the order of ``w.shape`` and that of the tiles."""
    return [*dimensions[:-2], dimensions[-1], dimensions[-2]] if w.transposed else dimensions


def _check_spec(w: PackedWeight, sharding: Any) -> list[Axes]:
    if not isinstance(sharding, NamedSharding):
        raise TypeError(
            f"shard takes a NamedSharding(mesh, spec); got {type(sharding).__name__}. To move a "
            "weight to one device, use jax.device_put."
        )
    spec = sharding.spec
    if len(spec) > w.ndim or any(entry is PartitionSpec.UNCONSTRAINED for entry in spec):
        raise ValueError(
            f"The spec must give mesh axes or None for the axes of {list(w.shape)}; got {spec}."
        )
    dimensions = meshes.axes_by_dimension(spec, w.ndim)
    if any(axis in sharding.mesh.auto_axes for axes in dimensions[:-3] for axis in axes):
        raise ValueError(
            f"{spec} splits stacks of weights over an automatic axis, which vmap would gather. "
            "Make the axis explicit, or split the last three axes. For shard_map, jax.device_put "
            "can place the stack."
        )
    return dimensions


def _recut(w: PackedWeight, grid: tuple[int, ...]) -> PackedWeight:
    """`w` as `grid` pieces along its outputs and inputs, or as it was built for ``()``."""
    old, split, tiles, order = w.packing, w.spread, w.tiles, w.order
    (n, k), (n_pieces, k_pieces) = old.shape(tiles), grid or (1, 1)
    outputs, inputs = Pieces.of(n // n_pieces, TILE_N), Pieces.of(k // k_pieces, TILE_K)
    new = packing.with_rows_apart(old, outputs.size if n_pieces > 1 else 0)
    if outputs != old.outputs:
        layouts = old.layout, new.layout
        tiles = padding.recut(meshes.replicated(tiles), layouts, 0, old.outputs, outputs)
    if order is not None:
        each = cdiv(split.k_tiles, k_pieces)
        inputs = Pieces(k // k_pieces, each * TILE_K, TILE_K)
        tiles, order = padding.recut_ordered(
            meshes.replicated(tiles), meshes.replicated(order), k, each * k_pieces, grid
        )
    elif inputs != old.inputs:
        layouts = new.layout, new.layout
        tiles = padding.recut(meshes.replicated(tiles), layouts, 1, old.inputs, inputs)
    rearranged = outputs.have_gaps(n) or (order is None and inputs.have_gaps(k))
    placeholder = np.zeros((*tiles.shape[:-3], n_pieces, k_pieces, 1), np.uint8)
    return w.replace(
        tiles=tiles,
        order=order,
        packing=dataclasses.replace(new, outputs=outputs, inputs=inputs),
        grid={f"{n_pieces}x{k_pieces}": placeholder} if rearranged else None,
    )
