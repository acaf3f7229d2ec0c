"""Joins weights into one, by their rows or as a stack, and parts their rows again."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jquant.packed import meshes, packing, sharding, stacks
from jquant.packed.packing import Packing
from jquant.packed.padding import Pieces
from jquant.packed.weight import PackedWeight
from pallas_kernels import (
    TILE_K,
    TILE_N,
    Layout,
    cdiv,
    check_integers,
    is_traced,
    pack,
    pad_to_multiple,
    unpack,
)


def concatenate(weights: Sequence[PackedWeight]) -> PackedWeight:
    """See `jquant.concatenate`."""
    if any(w.transposed for w in weights):
        raise ValueError("concatenate joins the rows of weights [out, in]: pass w, not w.T.")
    weights = [sharding.as_placed(w) for w in weights]
    if reason := why_not_joinable(weights):
        raise ValueError(f"These weights cannot be concatenated: {reason}.")
    first, *_ = weights = [sharding.unsharded(w) for w in weights]
    sizes = [w.out_in[0] for w in weights]
    boundaries = sizes[:-1] + [w.packing.layout.scale_rows for w in weights]
    plan = packing.with_rows_apart(first.packing, *boundaries)
    if all(map(is_whole_tiles, weights[:-1])) and {w.packing.layout for w in weights} == {
        plan.layout
    }:
        tiles = jnp.concatenate([w.tiles for w in weights], axis=-3)
    else:
        tiles = _repack(weights, first.order, plan)
    return _with_rows(first.replace(packing=plan), tiles, sum(sizes))


def why_not_joinable(weights: Sequence[PackedWeight]) -> str | None:
    """Why `concatenate` cannot join these weights; None if it can."""
    if meshes.find_mesh(*jax.tree.leaves(weights)) is not None:
        return "they lie on a mesh. Concatenate them first, and shard the result"
    first, *others = map(sharding.unsharded, weights)
    for w in others:
        if w.shape[:-2] != first.shape[:-2]:
            return f"{first} and {w} differ in their leading axes"
        if _format(w) != _format(first):
            return f"{first} and {w} differ in their inputs, encoding, bits, groups or scales"
        if w.order is first.order:
            continue
        if is_traced(w.order) or is_traced(first.order):
            return "their act-orders cannot be compared under jit. Concatenate them outside it"
        if not np.array_equal(w.order, first.order):  # type: ignore[arg-type]
            return "their inputs are grouped in different orders (g_idx)"
    return None


def is_whole_tiles(w: PackedWeight) -> bool:
    """Whether the rows of `w` can be joined to others, and parted again, with no repacking."""
    return w.out_in[0] % TILE_N == 0


def split(w: PackedWeight, sizes: Sequence[int]) -> list[PackedWeight]:
    """Undoes `concatenate`, for weights with these numbers of rows."""
    w = sharding.unsharded(w)
    if sum(sizes) != w.out_in[0] or min(sizes) < 1:
        raise ValueError(f"{w} cannot be split into weights of {list(sizes)} rows.")
    starts = list(itertools.accumulate(sizes[:-1]))
    if any(start % TILE_N for start in starts):
        return [take_rows(w, rows) for rows in np.split(np.arange(sum(sizes)), starts)]
    parts = jnp.split(w.tiles, tuple(start // TILE_N for start in starts), axis=-3)
    return [_with_rows(w, tiles, n) for tiles, n in zip(parts, sizes, strict=True)]


def take_rows(w: PackedWeight, rows: np.ndarray) -> PackedWeight:
    """The weight whose outputs are these outputs of `w`, or of each matrix of a stack."""
    w, rows = sharding.unsharded(w), np.asarray(rows)
    check_integers("rows", rows, w.out_in[0] - 1)
    shared = w.packing.layout.scale_rows
    firsts = rows[::shared].repeat(shared)[: len(rows)]
    stay_together = np.array_equal(rows // shared, firsts // shared)
    plan = w.packing if stay_together else packing.with_rows_apart(w.packing, 1)
    tiles = _take_rows(w.tiles, rows.astype(np.int32), w.packing.layout, plan.layout)
    return _with_rows(w.replace(packing=plan), tiles, len(rows))


@functools.partial(jax.jit, static_argnums=(2, 3))
def _take_rows(tiles: jax.Array, rows: jax.Array, old: Layout, new: Layout) -> jax.Array:
    def take(by_row: jax.Array) -> jax.Array:
        return pad_to_multiple(by_row[rows], TILE_N, axis=0)

    def of_matrix(tiles: jax.Array) -> jax.Array:
        # A row's codes fill whole words, which move as they are. Only the rest is repacked.
        words = old.code_words(tiles).swapaxes(1, 2)
        words = take(words.reshape(-1, *words.shape[2:])).reshape(-1, *words.shape[1:])
        words = words.swapaxes(1, 2).reshape(len(words), tiles.shape[1], -1)
        rest = pack(*jax.tree.map(take, unpack(tiles, old)), new)[..., words.shape[-1] :]
        return jnp.concatenate([words, rest], axis=-1)

    return stacks.map_matrices(of_matrix, tiles.ndim - 3, tiles)


def stack(weights: Sequence[PackedWeight]) -> PackedWeight:
    """See `jquant.stack`."""
    if reason := why_not_stackable(weights):
        raise ValueError(f"These weights cannot be stacked: {reason}.")
    weights = [sharding.unsharded(sharding.as_placed(w)) for w in weights]
    is_ordered = any(w.order is not None for w in weights)
    plan = _common_packing(weights, is_ordered)
    return stacks.fill(len(weights), (_in_packing(w, plan, is_ordered) for w in weights))


def why_not_stackable(weights: Sequence[PackedWeight]) -> str | None:
    """Why `stack` cannot stack these weights; None if it can."""
    first = weights[0]
    for w in map(sharding.as_placed, weights):
        if w.spread.outputs or w.spread.inputs or (w.ndim > 2 and w.spread.experts):
            return "they are split over a mesh. Stack them first, and shard the result"
        if (w.shape, w.transposed) != (first.shape, first.transposed):
            return f"{first} and {w} differ in their shapes"
        if _format(w) != _format(first):
            return f"{first} and {w} differ in their encoding, bits, groups or scales"
    return None


def _common_packing(weights: Sequence[PackedWeight], is_ordered: bool) -> Packing:
    """A packing with room for the groups of each of these weights, which have one format."""
    widest = max(weights, key=lambda w: w.packing.stride or 0).packing
    plan = packing.with_rows_apart(widest, *(w.packing.layout.scale_rows for w in weights))
    if not is_ordered:
        return plan
    k = weights[0].out_in[1]
    last = packing.count_groups(k, plan.group_size) - 1

    def positions(w: PackedWeight) -> int:
        assert plan.stride is not None and w.packing.stride is not None
        of_last_group = w.tiles.shape[-2] * TILE_K - last * w.packing.stride
        return last * plan.stride + min(of_last_group, w.packing.stride)

    slots = cdiv(max(map(positions, weights)), TILE_K) * TILE_K
    return dataclasses.replace(plan, inputs=Pieces(k, slots, TILE_K))


def _in_packing(w: PackedWeight, plan: Packing, is_ordered: bool) -> PackedWeight:
    """`w` in `plan`. It is repacked only if its groups move or its tiles change."""
    if w.packing == plan and is_ordered == (w.order is not None):
        return w
    order = _order_in(w, plan) if is_ordered else None
    fits = (w.packing.layout, w.packing.stride) == (plan.layout, plan.stride)
    if fits and w.tiles.shape[-2] * TILE_K == plan.inputs.slots:
        return w.replace(order=order, packing=plan)
    return w.replace(tiles=_repack([w], order, plan), order=order, packing=plan)


@functools.partial(jax.jit, static_argnums=1)
def _order_in(w: PackedWeight, plan: Packing) -> jax.Array:
    """The order of `w`, or else of consecutive inputs, with each group at its place in `plan`."""
    k, stride = w.out_in[1], w.packing.stride
    assert stride is not None and plan.stride is not None
    order = jnp.arange(k, dtype=jnp.int32) if w.order is None else w.order
    group, within = np.divmod(np.arange(plan.inputs.slots), plan.stride)
    source = np.where(within < stride, group * stride + within, order.shape[-1])
    order = jnp.take(order, source, axis=-1, mode="fill", fill_value=k)
    return jnp.broadcast_to(order, (*w.shape[:-2], len(source)))


@functools.partial(jax.jit, static_argnums=2)
def _repack(weights: Sequence[PackedWeight], order: jax.Array | None, plan: Packing) -> jax.Array:
    """Tiles in `plan` that hold the rows of `weights`, one after the other."""

    def of_matrices(matrices: Sequence[PackedWeight], order: jax.Array | None) -> jax.Array:
        unpacked = [packing.from_tiles(w.tiles, w.order, w.packing)[:3] for w in matrices]
        parts = jax.tree.map(lambda *parts: jnp.concatenate(parts), *unpacked)
        return packing.to_tiles(parts, order, plan, weights[0].out_in[1])

    return stacks.map_matrices(of_matrices, weights[0].ndim - 2, weights, order)


def _with_rows(w: PackedWeight, tiles: jax.Array, n: int) -> PackedWeight:
    plan = dataclasses.replace(w.packing, outputs=Pieces.of(n, TILE_N))
    return w.replace(tiles=tiles, packing=plan)


def _format(w: PackedWeight) -> tuple[object, ...]:
    layout = w.packing.layout
    return w.out_in[1], layout.encoding, layout.bits, w.packing.group_size, w.dtype
