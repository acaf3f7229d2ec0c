"""Continuous batching: requests join and leave the rows of a paged cache between decode steps.

A prompt is read beforehand, all but its last token. That token goes through a decode step like any
other, so joining is only a copy into pages, and needs no program for logits or sampling.
"""

import collections
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence

import jax

from jquant.generation import answers, prefill_plan, sizing, steps, warm_up
from jquant.generation.answers import Answer, Token
from jquant.generation.limits import Limits
from jquant.generation.prefill import Reader
from jquant.generation.prefill_plan import Pass, Place
from jquant.generation.prefix_cache import PrefixCache
from jquant.generation.requests import Request
from jquant.generation.rows import Rows
from jquant.generation.steps import Logprobs, Outcome
from jquant.models.cache import KVCache
from jquant.models.decoder import Decoder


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
    plan = list(
        prefill_plan.plan(decoder, [r.ids[:-1] for r in requests], planned, most_rows, kept)
    )
    order = {i: place for _, places in plan for place in places for i in place.copies}
    size = sizing.choose([requests[i] for i in order], [*order.values()], most_rows, most_pages)
    pools = warm_up.known_pools(decoder)
    size = sizing.with_known_pool(size, pools, most_pages)
    pools.add(size.pages)
    narrower = sizing.narrower(size.rows) if any(r.max_new_tokens > 1 for r in requests) else []
    _compile_ahead(decoder, requests, [one for one, _ in plan], size, narrower, logprobs)

    sources = map(Reader(decoder, kept).cache, [one for one, _ in plan])
    first = iter([next(sources)])  # The device reads this while the host sets the rows up.
    rows = Rows(decoder, requests, size, logprobs)
    joining = _join(rows, itertools.chain(first, sources), [places for _, places in plan], start)
    # An accelerator has a call queued while the host reads the one before.
    ahead = 0 if jax.default_backend() == "cpu" else 1
    queue = collections.deque[tuple[list[Outcome], list[Answer | None]]]()
    while True:
        rows.release()
        some_wait = next(joining, False)
        if active := len(rows.answers) - rows.answers.count(None):
            if not some_wait and (fitting := [width for width in narrower if width >= active]):
                rows.narrow(min(fitting))
                narrower = narrower[len(fitting) :]
            queue.append((rows.advance(), list(rows.answers)))
        while len(queue) > (ahead if active else 0):
            draws, owners = queue.popleft()
            for draw in draws:
                yield from answers.read(draw, owners)
        if not active:
            return


def _join(
    rows: Rows,
    sources: Iterator[KVCache],
    plan: Sequence[list[Place]],
    start: Callable[[int], Answer],
) -> Iterator[bool]:
    """Moves the requests into rows, in order. It yields True whenever the next must wait."""
    for places in plan:
        source = next(sources)
        for index, place in ((i, each) for each in places for i in each.copies):
            answer = start(index)
            while not rows.admit(answer, place):
                rows.fill(source)
                yield True
        rows.fill(source)
        del source  # Before the next is made.


def _compile_ahead(
    decoder: Decoder,
    requests: Sequence[Request],
    passes: Sequence[Pass],
    size: sizing.Size,
    narrower: Sequence[int],
    logprobs: Logprobs,
) -> None:
    def decode(width: int) -> None:
        Rows(decoder, requests, size._replace(rows=width), logprobs).compile()

    def read(one: Pass) -> None:
        Rows(decoder, requests, size, logprobs).compile_fill(Reader(decoder).cache(one))

    length = sizing.row_length(decoder, requests)
    key = size.pages, size.steps, length, warm_up.sampling_key(requests, logprobs)
    widths = size.rows, *narrower
    work: dict[Hashable, Callable[[], object]] = {
        **{(width, key): functools.partial(decode, width) for width in widths},
        **{(one.shape, size.pages, length): functools.partial(read, one) for one in passes},
    }
    warm_up.side_by_side(decoder, work)
