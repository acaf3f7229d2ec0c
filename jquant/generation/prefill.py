"""Reads prompts on the device, a `Pass` at a time."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from jquant.generation import steps
from jquant.generation.prefill_plan import WHOLE_CHUNKS, Pass, pass_for
from jquant.generation.prefix_cache import PrefixCache
from jquant.generation.prefixes import Prefix, can_rewind
from jquant.layers.attention import Attention
from jquant.layers.cache import LayerCache
from jquant.layers.delta_net import DeltaNet, RecurrentCache
from jquant.layers.forked_cache import ForkedCache, sure_count
from jquant.layers.window_cache import WindowCache
from jquant.models.cache import KVCache, grown_copy
from jquant.models.decoder import Decoder, hidden_states
from jquant.models.programs import program

T = TypeVar("T")


class Reader:
    """Passes in a row that have the same prefix read it once. Each prefix is offered to `kept`."""

    def __init__(self, decoder: Decoder, kept: PrefixCache | None = None) -> None:
        self._decoder, self._kept = decoder, kept
        self._held: dict[Prefix, KVCache] = {}

    def run(self, one: Pass) -> tuple[jax.Array, KVCache]:
        """The last block's output for the endings, and a new cache with the whole prompts."""
        decoder, known = self._decoder, len(one.prefix.ids)
        (ids, mask, first), planned = _inputs(one), np.asarray(one.planned)
        if known:
            cache = _repeat(self._read_prefix(one.prefix, one.planned), known, one)
        else:
            cache = decoder.empty_cache(one.rows, one.size, shared=True, planned=planned)
        forks = one.is_kept and _can_fork(decoder)
        x, cache = hidden_states(
            *(decoder, ids, mask, _forked(cache) if forks else cache),
            first=first,
            donate=known > 0 and not forks,
            is_prompt=not (known or one.is_packed),
            is_outermost=True,
        )
        if one.is_kept and self._kept is not None:
            [ending] = one.endings
            ending = ending[: sure_count(len(ending))] if forks else ending
            self._kept.keep((*one.prefix.ids, *ending), _branch(cache, "earlier"))
        return x, _branch(cache, "latest")

    def cache(self, one: Pass) -> KVCache:
        """A cache with the whole prompts, which must not be written to."""
        if one.prefix.ids and one.rows == 1 and not any(one.endings):
            return self._read_prefix(one.prefix, one.planned)
        if one.is_packed and not one.prefix.ids and steps.steps_per_call() > 1:
            planned = jax.device_put(np.int32(one.planned))
            return _read_chunk(self._decoder, *_inputs(one), planned)
        return self.run(one)[1]

    def _read_prefix(self, prefix: Prefix, planned: int | Sequence[int]) -> KVCache:
        if prefix.cache is not None:
            return prefix.cache
        if prefix not in self._held:
            self._held = {part: self._held[part] for part in prefix.chain() if part in self._held}
            cache = self.run(pass_for(prefix, planned))[1]
            self._held[prefix] = cache
            if self._kept is not None:
                self._kept.keep(prefix.ids, cache)
        return self._held[prefix]


def _can_fork(decoder: Decoder) -> bool:
    """A user's own mixer knows no `ForkedCache`, so its prompt is kept whole."""
    mixers = set(map(type, decoder.spec.mixers))
    return mixers <= {Attention, DeltaNet} and not can_rewind(decoder)


def _forked(cache: KVCache) -> KVCache:
    """Forks the layers that cannot be wound back."""
    layers: Any = (
        ForkedCache(x, x) if isinstance(x, WindowCache | RecurrentCache) else x
        for x in cache.layers
    )
    return dataclasses.replace(cache, layers=tuple(layers))


def _branch(cache: KVCache, name: str) -> KVCache:
    """One field of each `ForkedCache`. The lengths stay: the prefix cache goes by its ids."""
    layers = (getattr(x, name) if isinstance(x, ForkedCache) else x for x in cache.layers)
    return dataclasses.replace(cache, layers=tuple(layers))


def _chunk_like(decoder: Decoder, ids: jax.Array, *_: jax.Array) -> KVCache:
    planned = ids if decoder.spec.has_length_dependent_rope else None
    return KVCache(decoder.cache_shapes(1, 1), ids, planned)


@program(static_from=5, result_like=_chunk_like)
def _read_chunk(
    decoder: Decoder, ids: jax.Array, mask: jax.Array, first: jax.Array, planned: jax.Array
) -> KVCache:
    """The host starts one program sooner than one for each layer, and XLA leaves out what follows
    the last keys and values. Every cache has one size, so that one program copies any into pages.
    """
    cache = decoder.empty_cache(1, ids.shape[1], shared=True, planned=planned)
    cache = hidden_states(decoder, ids, mask, cache, is_prompt=True, first=first)[1]
    return grown_copy(cache, WHOLE_CHUNKS[-1])


def _inputs(one: Pass) -> tuple[jax.Array, jax.Array, Any]:
    """The ids, the mask, and `Positions.first` or None."""
    if one.is_packed:
        return *steps.ids_and_mask([list(itertools.chain(*one.endings))], one.size), _firsts(one)
    rows = [*one.endings, *[()] * (one.rows - len(one.endings))]
    return *steps.ids_and_mask(rows, one.size), None


def _firsts(one: Pass) -> jax.Array:
    """For each place in a packed row, the slot at which its ending begins. Padding is one more."""
    lengths = [*map(len, one.endings), one.size - sum(map(len, one.endings))]
    starts = len(one.prefix.ids) + np.cumsum([0, *lengths[:-1]])
    return jax.device_put(np.repeat(starts, lengths)[None].astype(np.int32))


def _repeat(cache: KVCache, length: int, one: Pass) -> KVCache:
    """The first `length` tokens of a cache's one row, in each row of the pass's cache."""
    first, lengths = jax.device_put((np.zeros(one.rows, np.int32), np.full(one.rows, length, "i4")))
    layers = tuple(take_rows(_resize(layer, one.cache_size), first) for layer in cache.layers)
    return KVCache(layers, lengths, take_rows(cache.planned, first))


@program(static_from=1)
def _resize(layer: LayerCache, size: int) -> LayerCache:
    """Only a cache that has been wound back is ever made shorter."""
    if size >= layer.max_length:
        return layer.grow(size)
    return jax.tree.map(lambda array: array[:, :, :size], layer)


@program(static_from=2)
def take_rows(tree: T, rows: jax.Array) -> T:
    return jax.tree.map(lambda array: array[rows], tree)
