"""Decides which requests decode together, and runs them one group after another.

A `fixed_batch` serves prompts of one length, `batch_invariant` and meshes. All else goes to
`continuous` batching.
"""

import collections
import itertools
from collections.abc import Callable, Iterator, Sequence

import jax

from jquant.generation import answers, batch_invariant, continuous, fixed_batch, prefixes, steps
from jquant.generation.answers import Answer, Token
from jquant.generation.limits import Limits
from jquant.generation.prefix_cache import PrefixCache
from jquant.generation.requests import Request
from jquant.generation.steps import Logprobs, Outcome
from jquant.models.decoder import Decoder
from jquant.packed import meshes

Group = dict[int, Request]  # Requests by their indices.

# Without the attention kernel, every row of a step costs as much as the longest. So a request
# decodes with others that are up to `_MOST_WASTE` times as long. An accelerator's step takes hardly
# longer for more rows, so there all decode together if rows times length stay within `_FEW_SLOTS`.
_MOST_WASTE, _FEW_SLOTS = 4, 2**18


def run(
    decoder: Decoder,
    requests: Group,
    limits: Limits,
    logprobs: Logprobs,
    invariant: bool,
    kept: PrefixCache | None,
    start: Callable[[int], Answer],
) -> Iterator[tuple[Answer, Token]]:
    """Gives each token as it is drawn. ``start(index)`` makes the answer to a request."""
    by_processor: dict[int, Group] = collections.defaultdict(dict)
    for index, request in requests.items():
        by_processor[id(request.processor)][index] = request
    for alike in by_processor.values():
        if invariant:
            for group, width in batch_invariant.groups(decoder, alike, limits):
                draws = batch_invariant.draws(decoder, list(group.values()), logprobs, width)
                yield from _read(draws, list(map(start, group)))
        else:
            for group in _groups(decoder, alike, limits):
                yield from _run_group(decoder, group, limits, logprobs, kept, start)


def _groups(decoder: Decoder, requests: Group, limits: Limits) -> list[Group]:
    """Requests of like length, shortest first."""
    left, groups = sorted(requests, key=lambda index: requests[index].length), []
    while left:
        size = steps.cache_size([requests[left[-1]]])
        is_one = size == steps.LEAST_CACHE
        if not is_one and len(left) > 1 and jax.default_backend() != "cpu":
            is_few = min(len(left), limits.given_rows(1)) * size <= _FEW_SLOTS
            is_one = len(left) <= limits.rows(decoder, size) or (is_few and _has_pages(decoder))
        members = [i for i in left if is_one or requests[i].length * _MOST_WASTE > size]
        groups.append({index: requests[index] for index in sorted(members)})
        del left[-len(members) :]
    return groups[::-1]


def _run_group(
    decoder: Decoder,
    group: Group,
    limits: Limits,
    logprobs: Logprobs,
    kept: PrefixCache | None,
    start: Callable[[int], Answer],
) -> Iterator[tuple[Answer, Token]]:
    indices, requests = list(group), list(group.values())
    if len(group) == 1:
        yield from _read(fixed_batch.draws(decoder, requests, logprobs, kept), [start(indices[0])])
        return
    rows = limits.rows(decoder, steps.cache_size(requests))
    if _has_pages(decoder) and not (len(group) <= rows and _suit_a_fixed_batch(requests, kept)):
        options = limits, logprobs, kept
        yield from continuous.run(decoder, requests, *options, lambda i: start(indices[i]))
        return
    for first in range(0, len(group), rows):
        started = list(map(start, indices[first : first + rows]))
        draws = fixed_batch.draws(decoder, requests[first : first + rows], logprobs)
        yield from _read(draws, started)


def _has_pages(decoder: Decoder) -> bool:
    return meshes.find_mesh(decoder.norm) is None


def _suit_a_fixed_batch(requests: Sequence[Request], kept: PrefixCache | None) -> bool:
    """Whether they have the same lengths, and nothing that is worth reading only once."""
    lengths = {(len(request.ids), request.max_new_tokens) for request in requests}
    if len(lengths) > 1 or len({request.prompt for request in requests}) < len(requests):
        return False
    if len(requests[0].ids) <= prefixes.LEAST_SHARED:
        return True
    if kept is not None and any(kept.find(tuple(r.ids[:-1])) for r in requests):
        return False
    return len({tuple(r.ids[: prefixes.LEAST_SHARED]) for r in requests}) == len(requests)


def _read(draws: Iterator[Outcome], started: Sequence[Answer]) -> Iterator[tuple[Answer, Token]]:
    for draw in _run_ahead(draws):
        yield from answers.read(draw, started)
        if all(answer.finish for answer in started):
            return


def _run_ahead(draws: Iterator[Outcome]) -> Iterator[Outcome]:
    """Keeps later decode steps queued on an accelerator while the host reads this one.

    Decode steps past a stop token are wasted. On a CPU none is queued, since it would compete
    with the host for the same cores.
    """
    ahead = 0 if jax.default_backend() == "cpu" else steps.steps_per_call()
    yield from itertools.islice(draws, 1)  # Hand over the first token before decoding compiles.
    queue: collections.deque[Outcome] = collections.deque()
    for draw in draws:
        answers.fetch(draw)
        queue.append(draw)
        if len(queue) > ahead:
            yield queue.popleft()
    yield from queue
