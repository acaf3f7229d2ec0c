"""The leading axes of a stack of weights: mapping over them, filling them and indexing them."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax
import numpy as np
from jax import lax
from jax.sharding import NamedSharding

from jquant.packed import meshes
from jquant.packed.weight import PackedWeight
from pallas_kernels import is_integer, is_traced

Tree = TypeVar("Tree")


def map_matrices(f: Callable[..., Tree], depth: int, *stacks: Any) -> Tree:
    """`f` of each matrix in turn, stacked. The leaves of `stacks` share `depth` leading axes."""
    if depth == 0:
        return f(*stacks)
    return lax.map(lambda inner: map_matrices(f, depth - 1, *inner), stacks)


def fill(count: int, trees: Iterable[Tree]) -> Tree:
    """Stacks `count` like pytrees in place, so that only one need exist beside the result.

    Unlike `jnp.stack`, it compiles the same small program for each of them.
    """
    stacked: Any = None
    for i, tree in enumerate(trees):
        stacked = _set(stacked, i, tree) if i else _repeat(tree, count)
        if not any(map(is_traced, jax.tree.leaves(stacked))):
            jax.block_until_ready(stacked)  # Or the trees would pile up in the device's queue.
    return stacked


@functools.partial(jax.jit, static_argnums=1)
def _repeat(tree: Any, count: int) -> Any:
    return jax.tree.map(lambda leaf: lax.broadcast(leaf, (count,)), tree)


@functools.partial(jax.jit, donate_argnums=0)
def _set(stacked: Any, i: int, tree: Any) -> Any:
    return jax.tree.map(lambda s, x: lax.dynamic_update_index_in_dim(s, x, i, 0), stacked, tree)


def index(w: PackedWeight, key: Any) -> PackedWeight:
    """See `QuantizedArray.__getitem__`."""
    keys = key if isinstance(key, tuple) else (key,)
    if len(keys) > (depth := w.check_intact().ndim - 2):
        raise TypeError(
            f"Only the leading axes of a stack can be indexed, and {list(w.shape)} has {depth}. "
            "For rows of a matrix, use jquant.take(w, ids)."
        )
    checked = [_check_index(key, size) for key, size in zip(keys, w.shape, strict=False)]
    for axis, positions in reversed(list(enumerate(checked))):
        if w.split is not None and axis == w.ndim - 3:
            w = w.replace(split=w.split._replace(experts=()))
        w = _take(w, positions, axis)
    return w


def _check_index(key: Any, size: int) -> Any:
    """The position, or for a slice the positions, that `key` picks among `size`."""
    if isinstance(key, slice):
        if not (positions := np.arange(size, dtype=np.int32)[key]).size:
            raise IndexError(f"{key} picks none of {size} weights, and a stack cannot be empty.")
        return positions
    is_array = isinstance(key, jax.Array | np.ndarray)
    if not (is_integer(key) or (is_array and not key.ndim and key.dtype.kind in "iu")):
        raise TypeError(
            f"A stack is indexed by an integer or a slice; got {key!r}. To pick several weights, "
            "stack them again."
        )
    if is_traced(key):
        return key
    if not -size <= int(key) < size:
        raise IndexError(f"Index {int(key)} is out of range for a stack of {size} weights.")
    return np.int32(key)


@functools.partial(jax.jit, static_argnums=2)
def _take(w: PackedWeight, positions: jax.Array, axis: int) -> PackedWeight:
    def take(leaf: jax.Array) -> jax.Array:
        axes, mesh = meshes.typed_axes(leaf), jax.typeof(leaf).sharding.mesh
        before = [slice(None)] * axis
        if not axes[axis]:
            return leaf.at[(*before, positions)].get(mode="clip")
        # Only a gather can cross an explicit axis. What it picks goes to all devices along that.
        axes[axis] = ()
        result = NamedSharding(mesh, meshes.spec_of(axes, mesh.explicit_axes))
        picked = leaf.at[(*before, positions.ravel())].get(mode="clip", out_sharding=result)
        return picked if positions.ndim else picked.squeeze(axis)

    return jax.tree.map(take, w)
