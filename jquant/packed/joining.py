"""Joins weights that read the same input into one, and parts them again."""

import dataclasses
import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jquant.packed import meshes, packing, sharding
from jquant.packed.padding import Pieces
from jquant.packed.weight import PackedWeight
from pallas_kernels import TILE_N, is_traced


def concatenate(weights: Sequence[PackedWeight]) -> PackedWeight:
    """See `jquant.concatenate`."""
    if any(w.transposed for w in weights):
        raise ValueError("concatenate joins the rows of weights [out, in]: pass w, not w.T.")
    weights = [sharding.as_placed(w) for w in weights]
    if reason := why_not_joinable(weights):
        raise ValueError(f"These weights cannot be concatenated: {reason}.")
    first, *_ = weights = [sharding.unsharded(w) for w in weights]
    boundaries = [w.shape[0] for w in weights[:-1]] + [w.packing.layout.scale_rows for w in weights]
    plan = packing.with_rows_apart(first.packing, *boundaries)
    if all(map(is_whole_tiles, weights[:-1])) and {w.packing.layout for w in weights} == {
        plan.layout
    }:
        tiles = jnp.concatenate([w.tiles for w in weights])
    else:
        unpacked = [packing.from_tiles(w.tiles, w.order, w.packing)[:3] for w in weights]
        parts = jax.tree.map(lambda *parts: jnp.concatenate(parts), *unpacked)
        tiles = packing.to_tiles(parts, first.order, plan, first.shape[1])
    return _with_rows(first.replace(packing=plan), tiles, sum(w.shape[0] for w in weights))


def why_not_joinable(weights: Sequence[PackedWeight]) -> str | None:
    """Why `concatenate` cannot join these weights; None if it can."""
    if meshes.find_mesh(*jax.tree.leaves(weights)) is not None:
        return "they lie on a mesh. Concatenate them first, and shard the result"
    first, *others = map(sharding.unsharded, weights)
    for w in others:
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
    return w.shape[0] % TILE_N == 0


def split(w: PackedWeight, sizes: Sequence[int]) -> list[PackedWeight]:
    """Undoes `concatenate`, for weights of whole tiles with these numbers of rows."""
    w = sharding.unsharded(w)
    parts = jnp.split(w.tiles, tuple(n // TILE_N for n in itertools.accumulate(sizes[:-1])))
    return [_with_rows(w, tiles, n) for tiles, n in zip(parts, sizes, strict=True)]


def _with_rows(w: PackedWeight, tiles: jax.Array, n: int) -> PackedWeight:
    plan = dataclasses.replace(w.packing, outputs=Pieces.of(n, TILE_N))
    return w.replace(tiles=tiles, packing=plan)


def _format(w: PackedWeight) -> tuple[object, ...]:
    layout = w.packing.layout
    return w.shape[1], layout.encoding, layout.bits, w.packing.group_size, w.dtype
