"""Joins weights that read the same input into one, and parts them again."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jquant.array import QuantizedArray
from jquant.packed import checks, meshes, sharding
from jquant.packed.padding import Pieces
from pallas_kernels import TILE_N


def concatenate(weights: Iterable[QuantizedArray]) -> QuantizedArray:
    """The rows of several weights ``[out, in]`` as one weight, so that one product serves them all.

    Their inputs, bits, group size, scales' dtype and act-order must agree. No value changes.
    """
    weights = _check_weights(weights)
    if reason := obstacle(weights):
        raise ValueError(f"These weights cannot be concatenated: {reason}.")
    weights = [sharding.joined(w) for w in weights]
    first = weights[0]
    if all(is_whole_tiles(w) for w in weights[:-1]):
        tiles = jnp.concatenate([w._tiles_v1 for w in weights])
        return _with_rows(first, tiles, sum(w.shape[0] for w in weights))
    codes, scales, zeros, g_idx = zip(*(w.to_codes() for w in weights), strict=True)
    parts = map(jnp.concatenate, (codes, scales, zeros))
    options = {"bits": first.bits, "group_size": first.group_size, "g_idx": g_idx[0]}
    return QuantizedArray.from_codes(*parts, **options)  # type: ignore[arg-type]


def obstacle(weights: Sequence[QuantizedArray]) -> str | None:
    """Why `concatenate` cannot join these weights, if it cannot."""
    if meshes.find_mesh(*jax.tree.leaves(weights)) is not None:
        return "they lie on a mesh. Concatenate them first, and shard the result"
    first, *others = map(sharding.joined, weights)
    for w in others:
        if _format(w) != _format(first):
            return f"{first} and {w} differ in their inputs, bits, groups or scales"
        if w._order is first._order:
            continue
        if checks.is_traced(w._order) or checks.is_traced(first._order):
            return "their act-orders cannot be compared under jit. Concatenate them outside it"
        if not np.array_equal(w._order, first._order):  # type: ignore[arg-type]
            return "their inputs are grouped in different orders (g_idx)"
    return None


def is_whole_tiles(w: QuantizedArray) -> bool:
    """Whether the rows of `w` can be joined to others, and parted again, with no repacking."""
    return w.shape[0] % TILE_N == 0


def split(w: QuantizedArray, sizes: Sequence[int]) -> list[QuantizedArray]:
    """Undoes `concatenate`, for weights of whole tiles with these numbers of rows."""
    w = sharding.joined(w)
    cuts = tuple(n // TILE_N for n in itertools.accumulate(sizes[:-1]))
    parts = jnp.split(w._tiles_v1, cuts)
    return list(map(functools.partial(_with_rows, w), parts, sizes))


def _with_rows(w: QuantizedArray, tiles: jax.Array, n: int) -> QuantizedArray:
    packing = dataclasses.replace(w._packing, outputs=Pieces.of(n, TILE_N))
    return dataclasses.replace(w, _tiles_v1=tiles, _packing=packing)


def _format(w: QuantizedArray) -> tuple[object, ...]:
    return w.shape[1], w.bits, w.group_size, w.dtype


def _check_weights(weights: Iterable[QuantizedArray]) -> list[QuantizedArray]:
    if not isinstance(weights, Iterable) or not (weights := list(weights)):
        raise ValueError(f"concatenate takes a list of weights, not empty; got {weights!r}.")
    for w in weights:
        if not isinstance(w, QuantizedArray):
            raise TypeError(f"concatenate joins QuantizedArrays; got {type(w).__name__}.")
        w._require_matrix("concatenate")
        if w._transposed:
            raise ValueError("concatenate joins the rows of weights [out, in]: pass w, not w.T.")
    return [sharding.as_placed(w) for w in weights]
