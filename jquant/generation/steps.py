"""The device's side of generation: a prefill, then a decode step for each token.

Shapes come from a few buckets and every setting is a run-time value, so programs are reused.
"""

import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jquant.generation.requests import Request
from jquant.models import parallel
from jquant.models.cache import KVCache, grow_cache
from jquant.models.decoder import Decoder, hidden_states, logits
from jquant.models.programs import program
from jquant.sampling import sample
from pallas_kernels import Implementation

_LEAST_PROMPT, _LEAST_CACHE = 32, 256
_DOUBLING_ENDS = 512
_STEPS_ON_GPU = 4


class Sampler(NamedTuple):
    """The arguments of `jquant.sample` that stay the same at each step, ``[batch]`` each."""

    seed: jax.Array
    temperature: jax.Array
    top_k: jax.Array
    top_p: jax.Array
    min_p: jax.Array


class Draw(NamedTuple):
    """A token for each row, ``[batch, 1]``; their log-probabilities; and how many were drawn."""

    tokens: jax.Array
    logprobs: jax.Array | None
    drawn: jax.Array


def bucket(length: int, least: int) -> int:
    """The next of ..., 128, 256, 512, 768, 1024, 1536, 2048, 3072, ..."""
    power = 1 << (max(length, least) - 1).bit_length()
    between = power // 4 * 3
    return between if power > _DOUBLING_ENDS and length <= between else power


def prompt_size(requests: Sequence[Request]) -> int:
    return bucket(max(len(request.ids) for request in requests), _LEAST_PROMPT)


def cache_size(requests: Sequence[Request]) -> int:
    return bucket(max(len(r.ids) + r.max_new_tokens for r in requests), _LEAST_CACHE)


def draws(decoder: Decoder, requests: Sequence[Request], with_logprobs: bool) -> Iterator[Draw]:
    """Starts steps on the device as their draws are asked for, and waits for none."""
    draw, cache, sampler = first_draw(decoder, requests, with_logprobs)
    yield draw
    cache = grow_cache(cache, cache_size(requests))
    yield from later_draws(decoder, requests, sampler, draw, cache)


def first_draw(
    decoder: Decoder, requests: Sequence[Request], with_logprobs: bool
) -> tuple[Draw, KVCache, Sampler]:
    """The prefill is started before anything else, since the device is idle until then."""
    x, cache = prefill(decoder, *_pad_prompts(requests))
    sampler, first = gather_settings(decoder, requests), jax.device_put(np.int32(0))
    scores = _last_logits(decoder.without_blocks(), x, cache.lengths)
    draw = draw_tokens(scores, sampler, first, with_logprobs, decoder.implementation)
    return draw, cache, sampler


def later_draws(
    decoder: Decoder, requests: Sequence[Request], sampler: Sampler, draw: Draw, cache: KVCache
) -> Iterator[Draw]:
    """May run a few steps past the last that is wanted; their tokens mean nothing."""
    count = steps_per_call()
    for _ in range(1, max(request.max_new_tokens for request in requests), count):
        if count == 1:
            draw, cache = decode_step(decoder, cache, draw, sampler)
            yield draw
        else:
            (*earlier, draw), cache = decode_steps(decoder, cache, draw, sampler, count)
            yield from (*earlier, draw)


def steps_per_call() -> int:
    """A CPU loses little by a call for each layer, and then compiles one block instead of all.

    A GPU needs a step as one program, to launch its kernels back to back. Even so, the host can
    take longer to start that program than the GPU takes to run it, so each call makes a few steps.
    """
    return 1 if jax.default_backend() == "cpu" else _STEPS_ON_GPU


def prefill(decoder: Decoder, ids: jax.Array, mask: jax.Array) -> tuple[jax.Array, KVCache]:
    """Reads right-padded prompts into a cache of just their size."""
    cache = decoder.empty_cache(len(ids), ids.shape[1], shared=True)
    return hidden_states(decoder, ids, mask, cache, is_prompt=True)


def decode_step(
    decoder: Decoder, cache: KVCache, last: Draw, sampler: Sampler
) -> tuple[Draw, KVCache]:
    """Reads the last tokens and draws the next. `cache` is updated in place."""
    x, cache = hidden_states(decoder, last.tokens, None, cache, donate=True)
    scores = _last_logits(decoder.without_blocks(), x, None)
    with_logprobs = last.logprobs is not None
    return draw_tokens(scores, sampler, last.drawn, with_logprobs, decoder.implementation), cache


@program(
    static_from=4, donate_argnums=1, result_like=lambda _, cache, last, __, n: ([last] * n, cache)
)
def decode_steps(
    decoder: Decoder, cache: KVCache, last: Draw, sampler: Sampler, count: int
) -> tuple[list[Draw], KVCache]:
    def step(i: jax.Array, carry: tuple[Draw, Draw, KVCache]) -> tuple[Draw, Draw, KVCache]:
        # A scan would write at an offset that changes, and XLA would record its launches anew.
        def put(stack: jax.Array, new: jax.Array) -> jax.Array:
            return jnp.where(jax.lax.broadcasted_iota(i.dtype, stack.shape, 0) == i, new, stack)

        stacks, draw, cache = carry
        draw, cache = decode_step(decoder, cache, draw, sampler)
        return jax.tree.map(put, stacks, draw), draw, cache

    stacks = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (count, *leaf.shape)), last)
    stacks, _, cache = jax.lax.fori_loop(0, count, step, (stacks, last, cache))
    draws = [jax.tree.map(operator.itemgetter(i), stacks) for i in range(count)]
    return parallel.replicate(draws, decoder.norm), cache


@program(static_from=3, result_like=lambda _, x, __: x)
def _last_logits(decoder: Decoder, x: jax.Array, lengths: jax.Array | None) -> jax.Array:
    """The logits ``[batch, vocab]`` after each row's last token. One token needs no `lengths`."""
    if lengths is None:
        return logits(decoder, x[:, 0])
    is_last = jnp.arange(x.shape[1]) == lengths[:, None] - 1
    # Unlike a gather, a sum suits rows that a mesh has split.
    return logits(decoder, jnp.where(is_last[..., None], x, 0).sum(axis=1))


@program(static_from=3, result_like=lambda x, _, __, both, ___: Draw(x, x if both else None, x))
def draw_tokens(
    scores: jax.Array,
    sampler: Sampler,
    count: jax.Array,
    with_logprobs: bool,
    implementation: Implementation | None,
) -> Draw:
    """Draws each row's token number `count` from the logits `scores`."""
    settings = {**sampler._asdict(), "step": count, "implementation": implementation}
    if with_logprobs:
        tokens, logprobs = sample(scores, return_logprobs=True, **settings)
    else:
        tokens, logprobs = sample(scores, **settings), None
    return parallel.replicate(Draw(tokens[:, None], logprobs, count + 1), scores)


def _pad_prompts(requests: Sequence[Request]) -> tuple[jax.Array, jax.Array]:
    ids = np.full((len(requests), prompt_size(requests)), -1, np.int32)
    for row, request in zip(ids, requests, strict=True):
        row[: len(request.ids)] = request.ids
    return jax.device_put((ids, ids >= 0))


def gather_settings(decoder: Decoder, requests: Sequence[Request]) -> Sampler:
    def column(name: str, dtype: str = "float32", most: float = np.inf) -> jax.Array:
        return jax.device_put(np.array([min(r.settings[name], most) for r in requests], dtype))

    # On the host, since jnp.stack would compile a program for each number of requests.
    words = jax.device_put(np.stack([jax.random.key_data(request.key) for request in requests]))
    keys = jax.random.wrap_key_data(words, impl=jax.random.key_impl(requests[0].key))
    top_k = column("top_k", "int32", decoder.spec.vocab_size)
    return Sampler(keys, column("temperature"), top_k, column("top_p"), column("min_p"))
