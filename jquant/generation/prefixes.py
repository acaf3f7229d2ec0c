"""Finds the prompts that begin alike, so that what they share is read once."""

from __future__ import annotations

import bisect
import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from jquant.layers.contiguous_cache import ContiguousCache
from jquant.models.cache import KVCache
from jquant.models.decoder import Decoder

LEAST_SHARED = 64  # A shorter prefix saves less than a pass of its own costs.


@dataclasses.dataclass(frozen=True, eq=False)
class Prefix:
    """Tokens that prompts begin with, and which are read by themselves.

    Attributes:
        parent: A shorter prefix, which is read first.
        cache: One row that begins with these tokens, if an earlier call has read them.
    """

    ids: tuple[int, ...]
    parent: Prefix | None = None
    cache: KVCache | None = None

    def chain(self) -> list[Prefix]:
        """Its parents, shortest first, and then itself; but none that is empty."""
        return [*(self.parent.chain() if self.parent else []), self] if self.ids else []


NOTHING = Prefix(())


def can_rewind(decoder: Decoder) -> bool:
    """Whether every layer keeps every token, so that any part of a cache can be taken out."""
    caches = (mixer.cache_shapes(1, 1, decoder.dtype) for mixer in decoder.spec.mixers)
    return all(isinstance(cache, ContiguousCache) for cache in caches)


def families(prompts: Sequence[tuple[int, ...]]) -> Iterator[tuple[int, list[int]]]:
    """Gives each prefix's length and the indices of its prompts; then 0 and all the others."""
    order = sorted(range(len(prompts)), key=lambda i: prompts[i])
    # In sorted order, a run of prompts shares the least that any two neighbours in it share.
    with_next = [common_length(prompts[a], prompts[b]) for a, b in itertools.pairwise(order)] + [0]
    start, others = 0, []
    while start < len(order):
        end, shared = start + 1, with_next[start]
        while shared >= LEAST_SHARED and end < len(order):
            shorter, members = min(shared, with_next[end - 1]), end - start
            saves_less = members * shorter < (members - 1) * shared or shorter < LEAST_SHARED
            if saves_less or with_next[end] > 3 * shared:  # It had better start a family itself.
                break
            end, shared = end + 1, shorter
        if end - start > 1:
            yield shared, order[start:end]
        else:
            others.append(order[start])
        start = end
    if others:
        yield 0, sorted(others)


def common_length(a: tuple[int, ...], b: tuple[int, ...]) -> int:
    if a[:1] != b[:1]:
        return 0
    lengths = range(1, min(len(a), len(b)) + 1)
    return bisect.bisect(lengths, False, key=lambda length: a[:length] != b[:length])
