"""A whole model's cache: one `LayerCache` for each block, of whatever kind its mixer uses."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from jquant.layers.cache import LayerCache
from jquant.models import parallel
from jquant.models.programs import program
from jquant.packed import meshes

T = TypeVar("T")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class KVCache:
    """A pytree. Row b has read ``lengths[b]`` tokens: padding takes no room.

    `planned` has the length that each row will reach, if the model's rope depends on that.
    `pages` is the page table, if any layer is a `PagedCache`.
    """

    layers: tuple[LayerCache, ...]
    lengths: jax.Array
    planned: jax.Array | None = None
    pages: jax.Array | None = None

    @property
    def batch(self) -> int:
        rows = jax.tree.leaves(self.layers[0])[0] if self.pages is None else self.pages
        return rows.shape[0]

    @property
    def max_length(self) -> int:
        return self.layers[0].max_length

    def __repr__(self) -> str:
        return f"KVCache(batch={self.batch}, max_length={self.max_length})"


@program(static_from=1, keep_unused=True)
def empty_cache(
    like: jax.Array, shapes: tuple[LayerCache, ...], whole: NamedSharding | None
) -> KVCache:
    """Zeros of these shapes, on the devices of `like`: those of `whole`, if that is a mesh."""
    layers = jax.tree.map(
        lambda s: parallel.split_cache(jnp.zeros(s.shape, s.dtype), whole), shapes
    )
    lengths = jnp.zeros(len(jax.tree.leaves(layers)[0]), jnp.int32)
    return KVCache(layers, lengths if whole is None else meshes.place(lengths, whole))


def grow_cache(cache: KVCache, max_length: int) -> KVCache:
    """Moves `cache` into one of `max_length` slots, freeing the old one layer by layer."""
    if max_length <= cache.max_length:
        return cache
    layers = (replace_layer(layer, lambda x: grow_layer(x, max_length)) for layer in cache.layers)
    return dataclasses.replace(cache, layers=tuple(layers))


def grown_copy(cache: KVCache, size: int) -> KVCache:
    return dataclasses.replace(cache, layers=tuple(grow_layer(x, size) for x in cache.layers))


def replace_layer(old: T, make: Callable[[T], LayerCache]) -> LayerCache:
    """``make(old)``. The old arrays are freed at once, so no whole cache is ever held twice."""
    new = make(old)
    jax.tree.map(lambda array: array.delete(), old)
    return new


def stack_caches(caches: Sequence[KVCache]) -> KVCache:
    """Moves the rows of caches of one size into one cache, freeing the old ones layer by layer."""
    by_layer = zip(*(cache.layers for cache in caches), strict=True)
    layers = [replace_layer(parts, _stack_layers) for parts in by_layer]
    counts = [(cache.lengths, cache.planned) for cache in caches]
    return KVCache(tuple(layers), *jax.tree.map(lambda *rows: jnp.concatenate(rows), *counts))


@jax.jit
def _stack_layers(layers: Sequence[LayerCache]) -> LayerCache:
    return jax.tree.map(lambda *rows: jnp.concatenate(rows), *layers)


@program(static_from=1)
def grow_layer(layer: LayerCache, max_length: int) -> LayerCache:
    return layer.grow(max_length)
