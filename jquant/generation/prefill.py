"""Reads many prompts in batches of like length, and what they have in common only once."""

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

import jax
import numpy as np

from jquant.generation import prefixes, steps
from jquant.models.cache import KVCache, grow_layer
from jquant.models.decoder import Decoder, hidden_states

T = TypeVar("T")

ROWS = (1, 4, 16)  # The batch sizes, few so that there are few programs.
_MOST_TOKENS = 4096  # In a batch of several rows. More would take memory and gain no speed.


class Batch(NamedTuple):
    """Rows that are read together: their indices, and the shape that they are padded to."""

    members: list[int]
    rows: int
    size: int


class Read(NamedTuple):
    """A cache; and for each prompt that is in it, the prompt's index and its row."""

    cache: KVCache
    places: list[tuple[int, int]]


def batches(lengths: Sequence[int], most_rows: int) -> Iterator[Batch]:
    """Longest first. A batch holds one bucket of lengths, and is at least three quarters full."""
    by_size = collections.defaultdict(list)
    for index, length in enumerate(lengths):
        by_size[steps.bucket(length, steps.LEAST_PROMPT)].append(index)
    for size, members in sorted(by_size.items(), reverse=True):
        start = 0
        while (left := len(members) - start) > 0:
            most = max(1, min(most_rows, _MOST_TOKENS // size, left * 4 // 3))
            rows = max(rows for rows in ROWS if rows <= most)
            yield Batch(members[start : start + rows], rows, size)
            start += rows


def padded(batch: Batch, sequences: Sequence[Sequence[int]]) -> list[Sequence[int]]:
    """The batch's rows, filled up with empty ones."""
    return [sequences[i] for i in batch.members] + [()] * (batch.rows - len(batch.members))


def read_prompts(
    decoder: Decoder, prompts: Sequence[Sequence[int]], most_rows: int
) -> Iterator[Read]:
    """Starts to read each batch when it is asked for. Equal prompts share a row."""
    copies = collections.defaultdict(list)
    for index, prompt in enumerate(prompts):
        copies[tuple(prompt)].append(index)
    distinct = list(copies)
    for shared, members in prefixes.families(distinct):
        family = [distinct[i] for i in members]
        endings = [prompt[shared:] for prompt in family]
        prefix = None
        if shared:
            size = steps.bucket(shared, steps.LEAST_PROMPT)
            prefix = steps.prefill(decoder, *steps.ids_and_mask([family[0][:shared]], size))[1]
        for batch in batches(list(map(len, endings)), most_rows):
            ids, mask = steps.ids_and_mask(padded(batch, endings), batch.size)
            if prefix is None:
                cache = steps.prefill(decoder, ids, mask)[1]
            else:
                size = steps.bucket(max(len(family[i]) for i in batch.members), steps.LEAST_PROMPT)
                cache = _repeat(prefix, batch.rows, size)
                cache = hidden_states(decoder, ids, mask, cache, donate=True)[1]
            rows = enumerate(batch.members)
            yield Read(cache, [(index, row) for row, i in rows for index in copies[family[i]]])


def _repeat(cache: KVCache, rows: int, size: int) -> KVCache:
    """Copies of a cache's one row, with room for `size` tokens."""
    first = jax.device_put(np.zeros(rows, np.int32))
    layers = tuple(take_rows(grow_layer(layer, size), first) for layer in cache.layers)
    return KVCache(layers, take_rows(cache.lengths, first))


@jax.jit
def take_rows(tree: T, rows: jax.Array) -> T:
    return jax.tree.map(lambda array: array[rows], tree)
