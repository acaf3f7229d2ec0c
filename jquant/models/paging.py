"""A model's cache for continuous batching: pools of pages, and rows for what cannot be paged.

A layer that keeps every token is paged. A window that wraps around and a recurrent state have a
fixed size, so each row has its own. Layers go through programs one by one, so that like ones share
them, and a layer's old arrays are freed before the next layer's new ones are made.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jquant.layers.cache import LayerCache
from jquant.layers.contiguous_cache import ContiguousCache
from jquant.layers.paged_cache import PagedCache
from jquant.layers.window_cache import WindowCache
from jquant.models.cache import empty_cache, replace_layer
from jquant.models.decoder import Decoder
from jquant.models.programs import program
from pallas_kernels import PAGE_SIZE, has_attention_kernel, has_gpu

Layers = tuple[LayerCache, ...]


def shapes(decoder: Decoder, rows: int, max_length: int, pages: int) -> Layers:
    def paged(layer: LayerCache) -> LayerCache:
        if (slots := _every_token(layer)) is None:
            return layer
        _, heads, _, size = slots.keys.shape
        pool: Any = jax.ShapeDtypeStruct((pages, heads, PAGE_SIZE, size), slots.keys.dtype)
        return PagedCache(pool, pool, max_length)

    return tuple(map(paged, decoder.cache_shapes(rows, max_length)))


def skips_unused_slots(decoder: Decoder) -> bool:
    """Whether every layer is paged at any length, and a kernel reads only the pages in use."""

    def has_kernel(mixer: Any) -> bool:
        layer = mixer.cache_shapes(1, 1, decoder.dtype)
        if not isinstance(layer, ContiguousCache):
            return False
        shape = 1, mixer.heads + 2 * mixer.kv_heads, mixer.head_dim
        qkv: Any = jax.ShapeDtypeStruct(shape, decoder.dtype)
        return has_attention_kernel(qkv, layer.keys)

    mixers = decoder.spec.mixers
    return has_gpu() and decoder.implementation != "xla" and all(map(has_kernel, mixers))


def empty(decoder: Decoder, rows: int, max_length: int, pages: int) -> Layers:
    return empty_cache(decoder.norm, shapes(decoder, rows, max_length, pages), None).layers


def grow_pools(layers: Layers, pages: int) -> Layers:
    grow = functools.partial(_grow_pool, pages=pages)
    return tuple(replace_layer(x, grow) if isinstance(x, PagedCache) else x for x in layers)


def keep_rows(layers: Layers, keep: Callable[[LayerCache], LayerCache]) -> Layers:
    """Applies `keep` to the layers that have rows."""
    return tuple(x if isinstance(x, PagedCache) else replace_layer(x, keep) for x in layers)


def fill_pages(layers: Layers, source: Layers, moves: Sequence[np.ndarray]) -> Layers:
    """Each move is a page, a row of `source`, and the slots there that fill the page."""
    paged = [i for i, layer in enumerate(layers) if isinstance(layer, PagedCache)]
    pools, rows = {i: layers[i] for i in paged}, {i: _every_token(source[i]) for i in paged}
    fill = _fill_each_pool if jax.default_backend() == "cpu" else _fill_all_pools
    for some in _in_fixed_counts(moves if paged else []):
        pools = fill(pools, rows, some)
    return tuple(pools.get(i, layer) for i, layer in enumerate(layers))


def fill_rows(layers: Layers, source: Layers, moves: Sequence[tuple[int, int]]) -> Layers:
    """Each move is a row, and the row of `source` that fills it."""
    if all(isinstance(layer, PagedCache) for layer in layers):  # Send the device nothing.
        return layers
    for some in _in_fixed_counts(moves):
        layers = tuple(
            x if isinstance(x, PagedCache) else _fill_rows(x, new, some)
            for x, new in zip(layers, source, strict=True)
        )
    return layers


def _in_fixed_counts(moves: Sequence[Any]) -> Iterator[jax.Array]:
    """So that one program serves any number. The padding is out of range, and moves nothing."""
    count = 4 if jax.default_backend() == "cpu" else 32  # A CPU pays for bytes, a GPU for calls.
    for first in range(0, len(moves), count):
        padded = np.full((count, len(moves[0])), np.iinfo(np.int32).max, np.int32)
        padded[:, 0] -= np.arange(count, dtype=np.int32)  # No two moves have one target.
        padded[: len(moves) - first] = moves[first : first + count]
        yield jax.device_put(padded)


def _every_token(layer: LayerCache) -> ContiguousCache | None:
    """The layer's keys and values, if token p lies in slot p however many there are."""
    if isinstance(layer, WindowCache) and layer.max_length < layer.window:
        return layer.slots
    return layer if isinstance(layer, ContiguousCache) else None


@functools.partial(jax.jit, static_argnames="pages")
def _grow_pool(layer: PagedCache, pages: int) -> PagedCache:
    return jax.tree.map(lambda x: jnp.pad(x, [(0, pages - len(x)), *[(0, 0)] * 3]), layer)


@functools.partial(jax.jit, donate_argnums=0)
def _fill_pages(layer: PagedCache, source: ContiguousCache, moves: jax.Array) -> PagedCache:
    def fill(pool: jax.Array, rows: jax.Array) -> jax.Array:
        heads = np.arange(rows.shape[1])[:, None]
        pages = rows.at[moves[:, 1, None, None], heads, moves[:, None, 2:]].get(mode="clip")
        # With the promise of unique indices, a GPU writes the pages five times as fast.
        return pool.at[moves[:, 0]].set(pages, mode="drop", unique_indices=True)

    keys, values = fill(layer.keys, source.keys), fill(layer.values, source.values)
    return PagedCache(keys, values, layer.max_length)


def _fill_each_pool(pools: dict[int, Any], rows: dict[int, Any], moves: jax.Array) -> Any:
    return {i: _fill_pages(pools[i], rows[i], moves) for i in pools}


_fill_all_pools = program(static_from=3, donate_argnums=0)(_fill_each_pool)


@functools.partial(jax.jit, donate_argnums=0)
def _fill_rows(layer: LayerCache, source: LayerCache, moves: jax.Array) -> LayerCache:
    rows = jax.tree.map(lambda x: x.at[moves[:, 1]].get(mode="clip"), source).grow(layer.max_length)
    return jax.tree.map(
        lambda x, new: x.at[moves[:, 0]].set(new, mode="drop", unique_indices=True), layer, rows
    )
