"""The keys and values of the tokens that a model has read."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from jquant.models.config import Config
from jquant.models.programs import program
from jquant.packed import meshes


class LayerCache(NamedTuple):
    """A layer's keys, after rope, and values: each ``[batch, kv_heads, max_length, head_dim]``."""

    keys: jax.Array
    values: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class KVCache:
    """A pytree. Row b holds its ``lengths[b]`` tokens in its first slots: padding takes no room."""

    layers: tuple[LayerCache, ...]
    lengths: jax.Array

    @property
    def batch(self) -> int:
        return self.layers[0].keys.shape[0]

    @property
    def max_length(self) -> int:
        return self.layers[0].keys.shape[2]

    def __repr__(self) -> str:
        return f"KVCache(batch={self.batch}, max_length={self.max_length})"


@program(static_from=1, keep_unused=True)
def empty_cache(
    like: jax.Array, config: Config, batch: int, max_length: int, sharding: NamedSharding | None
) -> KVCache:
    """A cache with the dtype and the devices of `like`."""
    empty = jnp.zeros((batch, config.kv_heads, max_length, config.head_dim), like.dtype)
    lengths = jnp.zeros(batch, jnp.int32)
    if sharding is not None:
        empty = meshes.place(empty, sharding)
        lengths = meshes.place(lengths, sharding.update(spec=jax.P()))
    return KVCache(tuple(LayerCache(empty, empty) for _ in config.windows), lengths)


def grow_cache(cache: KVCache, max_length: int) -> KVCache:
    """Moves `cache` into one of `max_length` slots, freeing the old one layer by layer."""
    if max_length <= cache.max_length:
        return cache
    layers = []
    for layer in cache.layers:
        layers.append(grow_layer(layer, max_length))
        layer.keys.delete()
        layer.values.delete()
    return KVCache(tuple(layers), cache.lengths)


def stack_caches(caches: Sequence[KVCache]) -> KVCache:
    """Moves the rows of caches of one size into one cache, freeing the old ones layer by layer."""
    layers = []
    for parts in zip(*(cache.layers for cache in caches), strict=True):
        layers.append(_stack_layers(parts))
        for array in jax.tree.leaves(parts):
            array.delete()
    return KVCache(tuple(layers), jnp.concatenate([cache.lengths for cache in caches]))


@jax.jit
def _stack_layers(layers: Sequence[LayerCache]) -> LayerCache:
    return LayerCache(*map(jnp.concatenate, zip(*layers, strict=True)))


@program(static_from=1)
def grow_layer(layer: LayerCache, max_length: int) -> LayerCache:
    padding = ((0, 0), (0, 0), (0, max_length - layer.keys.shape[2]), (0, 0))
    return LayerCache(jnp.pad(layer.keys, padding), jnp.pad(layer.values, padding))
