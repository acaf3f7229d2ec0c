"""Generation that gives a request the same bits in any batch.

A compiler may order a sum differently for each shape. So every program that a request goes through
has a shape that follows from that request alone: its prompt is read by itself, and it then decodes
in a group of fixed width, among requests with a cache of the same size. Copies fill a short group.
"""

import collections
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp

from jquant.generation import fixed_batch, steps
from jquant.generation.edits import bias_entries
from jquant.generation.limits import Limits
from jquant.generation.requests import Request
from jquant.models.cache import grow_cache, stack_caches
from jquant.models.decoder import Decoder
from jquant.packed import meshes
from pallas_kernels import FEW_ROWS

_MOST_SLOTS = 32768  # In a group's cache, which a lone request pays for too.


def groups(
    decoder: Decoder, requests: dict[int, Request], limits: Limits
) -> Iterator[tuple[dict[int, Request], int]]:
    """Divides requests, given by their indices, into those that decode together; with the width."""
    by_shape = collections.defaultdict(list)
    for index, request in requests.items():
        by_shape[steps.cache_size([request]), bias_entries([request])].append((index, request))
    for (size, _), members in by_shape.items():
        width = min(_width(decoder, size), limits.given_rows(size))
        yield from ((dict(members[i : i + width]), width) for i in range(0, len(members), width))


def draws(
    decoder: Decoder, requests: Sequence[Request], logprobs: steps.Logprobs, width: int
) -> Iterator[steps.Outcome]:
    """As `fixed_batch.draws`, for one of `groups`. Spare rows are copies of the last."""
    if width == 1:
        yield from fixed_batch.draws(decoder, requests, logprobs)
        return
    started = [fixed_batch.first_draw(decoder, [request], logprobs) for request in requests]
    rows = [min(row, len(requests) - 1) for row in range(width)]
    draw = _stack_draws([started[row][0] for row in rows])
    yield draw.outcome
    caches = [grow_cache(cache, steps.cache_size(requests)) for _, cache, _ in started]
    cache = stack_caches([caches[row] for row in rows])
    sampler = steps.gather_settings(decoder, [requests[i] for i in rows], bias_entries(requests))
    yield from fixed_batch.later_draws(decoder, requests, sampler, draw, cache)


def _width(decoder: Decoder, cache_size: int) -> int:
    """A GPU takes a few rows in about the time of one. A CPU does not; a mesh may split rows."""
    if jax.default_backend() == "cpu" or meshes.find_mesh(decoder.norm) is not None:
        return 1
    return max(1, min(FEW_ROWS, _MOST_SLOTS // cache_size))


@jax.jit
def _stack_draws(draws: Sequence[steps.Draw]) -> steps.Draw:
    def join(*parts: jax.Array) -> jax.Array:
        return jnp.concatenate(parts) if parts[0].ndim else parts[0]  # The count is one for all.

    return jax.tree.map(join, *draws)
