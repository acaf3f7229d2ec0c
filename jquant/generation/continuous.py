"""Continuous batching: requests join and leave the rows of a paged cache between decode steps.

A prompt is read beforehand, all but its last token. That token goes through a decode step like any
other, so joining is only a copy into pages, and needs no program for logits or sampling.
"""

import collections
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jquant.generation import answers, prefill_plan, steps, warm_up
from jquant.generation.answers import Answer, Token
from jquant.generation.limits import Limits
from jquant.generation.prefill import Reader
from jquant.generation.prefill_plan import Pass, Place
from jquant.generation.prefix_cache import PrefixCache
from jquant.generation.requests import Request
from jquant.generation.rows import Rows, Size
from jquant.generation.steps import Draw, Logprobs
from jquant.models.cache import KVCache
from jquant.models.decoder import Decoder
from pallas_kernels import FEW_ROWS, PAGE_SIZE, cdiv

_LEAST_PAGES = 32


class Waiting(NamedTuple):
    """A request's index, and the pass that reads its prompt."""

    request: int
    one: Pass
    place: Place


def widths(first: int) -> list[int]:
    """The powers of 4 that a batch narrows to as its last requests run out."""
    least = 1 if jax.default_backend() == "cpu" else FEW_ROWS  # A GPU gains little below that.
    powers = (4**i for i in reversed(range(first.bit_length())))
    return [width for width in powers if least <= width <= first // 2]


def run(
    decoder: Decoder,
    requests: Sequence[Request],
    limits: Limits,
    logprobs: Logprobs,
    kept: PrefixCache | None,
    start: Callable[[int], Answer],
) -> Iterator[tuple[Answer, Token]]:
    """Decodes requests that have the same processor. ``start(i)`` makes the answer to number i."""
    most_rows, most_pages = limits.rows_and_pages(decoder, steps.cache_size(requests))
    planned = [r.length if decoder.spec.has_length_dependent_rope else 0 for r in requests]
    plan = prefill_plan.plan(decoder, [r.ids[:-1] for r in requests], planned, most_rows, kept)
    waiting = collections.deque(
        Waiting(i, one, place) for one, places in plan for place in places for i in place.copies
    )
    size = _choose_size(requests, waiting, most_rows, most_pages)
    narrower = widths(size.rows)
    _compile_ahead(decoder, requests, waiting, size, logprobs)
    rows, reader = Rows(decoder, requests, size, logprobs), Reader(decoder, kept)
    read: tuple[Pass, KVCache] | None = None  # The last pass, while any of its requests waits.

    def can_join(one: Pass) -> bool:
        index, own, place = waiting[0]
        return own is one and rows.has_room(requests[index], one.prefix, place)

    # An accelerator has a call queued while the host reads the one before.
    ahead = 0 if jax.default_backend() == "cpu" else 1
    queue = collections.deque[tuple[list[Draw], list[Answer | None]]]()
    while True:
        rows.release()
        while waiting and can_join(one := waiting[0].one):
            read = read or (one, reader.cache(one))
            while waiting and can_join(one):
                index, _, place = waiting.popleft()
                rows.admit(start(index), one.prefix, place)
            rows.fill(read[1])
            read = read if waiting and waiting[0].one is one else None
        if active := len(rows.answers) - rows.free():
            if not waiting and (fitting := [width for width in narrower if width >= active]):
                rows.narrow(min(fitting))
                narrower = narrower[len(fitting) :]
            queue.append((rows.advance(), list(rows.answers)))
        while len(queue) > (ahead if active else 0):
            draws, owners = queue.popleft()
            for draw in draws:
                yield from answers.read(draw, owners)
        if not active:
            return


def _choose_size(
    requests: Sequence[Request], waiting: Sequence[Waiting], most_rows: int, most_pages: int
) -> Size:
    """As many rows as the pages can keep busy, and a pool for the first requests in them.

    Both are powers of 2 or at their limits, so that other jobs compile nothing new.
    """
    most_pages = max(most_pages, cdiv(max(r.length for r in requests) - 1, PAGE_SIZE))
    # Each request's share of the prompts' tokens, with a page for those that fill none.
    own = np.array(
        [(len(requests[i].ids) - len(one.prefix.ids)) / len(p.copies) for i, one, p in waiting]
    )
    prompt, new = own + PAGE_SIZE, np.array([requests[i].max_new_tokens for i, _, _ in waiting])
    busy = most_pages * PAGE_SIZE / max(PAGE_SIZE, (own + new).mean())
    rows = min(most_rows, _power_of_2(min(len(requests), busy)))

    # Most answers end long before a generous max_new_tokens. The pool grows for those that do not,
    # which compiles again; that is slow on a GPU, so there it starts with room for longer ones.
    new = np.minimum(new[:rows], 128 if jax.default_backend() == "cpu" else 1024)
    last_to_end = np.argsort(-new, kind="stable")
    at_each_end = np.cumsum(prompt[last_to_end]) + new[last_to_end] * np.arange(1, len(new) + 1)
    shared = sum(len(p.ids) for p in {w.one.prefix for w, _ in zip(waiting, new, strict=False)})
    pages = _power_of_2(max(_LEAST_PAGES, (at_each_end.max() + shared) / PAGE_SIZE))
    most_pages = min(most_pages, rows * steps.cache_size(requests) // PAGE_SIZE)
    return Size(rows, min(pages, most_pages), most_pages)


def _power_of_2(least: float) -> int:
    return 1 << (int(np.ceil(least)) - 1).bit_length()


def _compile_ahead(
    decoder: Decoder,
    requests: Sequence[Request],
    waiting: Sequence[Waiting],
    size: Size,
    logprobs: Logprobs,
) -> None:
    def decode(width: int) -> None:
        Rows(decoder, requests, size._replace(rows=width), logprobs).compile()

    key = size.pages, steps.cache_size(requests), warm_up.sampling_key(requests, logprobs)
    passes = {id(one): one for _, one, _ in waiting}.values()
    work: dict[Hashable, Callable[[], object]] = {
        **{(n, key): functools.partial(decode, n) for n in (size.rows, *widths(size.rows))},
        **{one.shape: functools.partial(Reader(decoder).cache, one) for one in passes},
    }
    warm_up.side_by_side(decoder, work)
