"""Finds the prompts that begin alike, so that what they share is read once."""

import itertools
from collections.abc import Iterator, Sequence

LEAST_SHARED = 64  # A shorter prefix saves less than a pass of its own costs.


def families(prompts: Sequence[tuple[int, ...]]) -> Iterator[tuple[int, list[int]]]:
    """Gives each prefix's length and the indices of its prompts; then 0 and all the others."""
    order = sorted(range(len(prompts)), key=lambda i: prompts[i])
    # In sorted order, a run of prompts shares the least that any two neighbours in it share.
    with_next = [_common(prompts[a], prompts[b]) for a, b in itertools.pairwise(order)] + [0]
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


def _common(a: Sequence[int], b: Sequence[int]) -> int:
    differing = (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differing, min(len(a), len(b)))
