"""A fixed batch: its requests start together in contiguous rows, and run until the last ends."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jquant.generation import prefill_plan, prefixes, steps, warm_up
from jquant.generation.edits import bias_entries
from jquant.generation.prefill import Reader
from jquant.generation.prefill_plan import Pass
from jquant.generation.prefix_cache import PrefixCache
from jquant.generation.requests import Request
from jquant.generation.steps import Draw, Logprobs, Outcome, Sampler
from jquant.models.cache import KVCache, grow_cache, grown_copy
from jquant.models.decoder import Decoder


def draws(
    decoder: Decoder,
    requests: Sequence[Request],
    logprobs: Logprobs,
    kept: PrefixCache | None = None,
) -> Iterator[Outcome]:
    """Starts steps on the device as their draws are asked for, and waits for none.

    `kept` is for a batch of one request.
    """
    one = _plan(decoder, requests, kept)
    _compile_ahead(decoder, requests, logprobs, one)
    draw, cache, sampler = _start(decoder, requests, logprobs, one, kept)
    yield draw.outcome
    is_kept = kept is not None and kept.has_kept
    cache = (grown_copy if is_kept else grow_cache)(cache, steps.cache_size(requests))
    yield from later_draws(decoder, requests, sampler, draw, cache)


def first_draw(
    decoder: Decoder, requests: Sequence[Request], logprobs: Logprobs
) -> tuple[Draw, KVCache, Sampler]:
    return _start(decoder, requests, logprobs, _plan(decoder, requests, None), None)


def later_draws(
    decoder: Decoder, requests: Sequence[Request], sampler: Sampler, draw: Draw, cache: KVCache
) -> Iterator[Outcome]:
    """May run a few steps past the last that is wanted; their tokens mean nothing."""
    most = max(request.max_new_tokens for request in requests)
    count = steps.steps_per_call()
    for _ in range(1, most, count):
        outcomes, draw, cache = steps.advance(decoder, cache, draw, sampler, None, count)
        yield from outcomes


def _plan(decoder: Decoder, requests: Sequence[Request], kept: PrefixCache | None) -> Pass:
    """The pass that reads the prompts."""
    prefix, is_kept = prefixes.NOTHING, False
    if kept is not None:
        [prompt] = (tuple(request.ids) for request in requests)
        prefix = kept.find(prompt[:-1]) or prefix  # The last token is read for its logits.
        ending = prompt[len(prefix.ids) :]
        is_kept = prefill_plan.is_worth_keeping(ending, prefixes.can_rewind(decoder))
    prompts, planned = [r.ids for r in requests], [r.length for r in requests]
    return prefill_plan.unpacked(prefix, prompts, planned)._replace(is_kept=is_kept)


def _start(
    decoder: Decoder,
    requests: Sequence[Request],
    logprobs: Logprobs,
    one: Pass,
    kept: PrefixCache | None,
) -> tuple[Draw, KVCache, Sampler]:
    """The settings are sent first: a GPU would take them, one by one, only after the prefill."""
    sampler = steps.gather_settings(decoder, requests, bias_entries(requests))
    history: Any = None
    lengths: Any = None
    if sampler.edits is not None:
        history = steps.pad([r.ids for r in requests], steps.cache_size(requests))
    if one.prefix.ids:
        lengths = np.array(list(map(len, one.endings)), np.int32)
    first, history, lengths = jax.device_put((np.int32(0), history, lengths))
    x, cache = Reader(decoder, kept).run(one)
    lengths = cache.lengths if lengths is None else lengths
    scores = steps.last_logits(decoder.without_blocks(), x, lengths)
    return steps.edit_and_draw(decoder, scores, sampler, first, history, logprobs), cache, sampler


def _compile_ahead(
    decoder: Decoder, requests: Sequence[Request], logprobs: Logprobs, one: Pass
) -> None:
    decodes, size = any(r.max_new_tokens > 1 for r in requests), steps.cache_size(requests)

    def run() -> None:
        draw, cache, sampler = _start(decoder, requests, logprobs, one, None)
        if decodes:
            steps.advance(
                decoder, grown_copy(cache, size), draw, sampler, None, steps.steps_per_call()
            )

    key = one.shape, size if decodes else None, warm_up.sampling_key(requests, logprobs)
    warm_up.side_by_side(decoder, {key: run})
