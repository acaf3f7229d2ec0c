"""Reads many prompts in batches of like length, and what they have in common only once."""

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import jax
import numpy as np

from jquant.generation import prefixes, steps
from jquant.models.cache import KVCache, grow_layer
from jquant.models.decoder import Decoder, hidden_states
from jquant.models.programs import program

T = TypeVar("T")

ROWS = (1, 4, 16)  # The batch sizes, few so that there are few programs.
_MOST_TOKENS = 4096  # In a batch of several rows. More would take memory and gain no speed.


class Batch(NamedTuple):
    """Rows that are read together: their indices, and the shape that they are padded to."""

    members: list[int]
    rows: int
    size: int


class Pass(NamedTuple):
    """One batch of prompts to read.

    Attributes:
        prefix: What they all begin with.
        endings: The rest of each, and then empty rows up to the batch size.
        size: What the endings are padded to.
        planned: For `Decoder.empty_cache`.
        places: For each prompt that it serves, the prompt's index and its row.
    """

    prefix: Sequence[int]
    endings: list[Sequence[int]]
    size: int
    planned: int
    places: list[tuple[int, int]]

    @property
    def prefix_size(self) -> int:
        return steps.bucket(len(self.prefix), steps.LEAST_PROMPT) if self.prefix else 0

    @property
    def cache_size(self) -> int:
        return steps.bucket(len(self.prefix) + max(map(len, self.endings)), steps.LEAST_PROMPT)

    @property
    def shape(self) -> tuple[int, ...]:
        """Passes with the same shape run the same programs."""
        return self.prefix_size, len(self.endings), self.size, self.cache_size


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


def plan(
    prompts: Sequence[Sequence[int]], planned: Sequence[int], most_rows: int
) -> Iterator[Pass]:
    """Equal prompts share a row. Prompts whose `planned` lengths differ share nothing."""
    alike: dict[int, dict[tuple[int, ...], list[int]]] = collections.defaultdict(dict)
    for index, (prompt, length) in enumerate(zip(prompts, planned, strict=True)):
        alike[length].setdefault(tuple(prompt), []).append(index)
    for length, copies in alike.items():
        distinct = list(copies)
        for shared, members in prefixes.families(distinct):
            family = [distinct[i] for i in members]
            prefix, endings = family[0][:shared], [prompt[shared:] for prompt in family]
            for batch in batches(list(map(len, endings)), most_rows):
                rows = enumerate(batch.members)
                places = [(index, row) for row, i in rows for index in copies[family[i]]]
                yield Pass(prefix, padded(batch, endings), batch.size, length, places)


def read(decoder: Decoder, passes: Iterable[Pass]) -> Iterator[KVCache]:
    """Starts each pass when its cache is asked for. Those in a row with one prefix read it once."""
    for (prefix, planned), family in itertools.groupby(passes, lambda p: (p.prefix, p.planned)):
        start = None
        for one in family:
            ids, mask = steps.ids_and_mask(one.endings, one.size)
            if not prefix:
                yield steps.prefill(decoder, ids, mask, planned)[1]
                continue
            if start is None:
                arrays = steps.ids_and_mask([prefix], one.prefix_size)
                start = steps.prefill(decoder, *arrays, planned)[1]
            copies = _repeat(start, len(one.endings), one.cache_size)
            yield hidden_states(decoder, ids, mask, copies, donate=True)[1]


def _repeat(cache: KVCache, rows: int, size: int) -> KVCache:
    """Copies of a cache's one row, with room for `size` tokens."""
    first = jax.device_put(np.zeros(rows, np.int32))
    layers = tuple(take_rows(grow_layer(layer, size), first) for layer in cache.layers)
    return dataclasses.replace(take_rows(without_layers(cache), first), layers=layers)


def without_layers(cache: KVCache) -> KVCache:
    """Its counts alone. Layers go through programs one by one, so that like ones share them."""
    return dataclasses.replace(cache, layers=())


@program(static_from=2)
def take_rows(tree: T, rows: jax.Array) -> T:
    return jax.tree.map(lambda array: array[rows], tree)
