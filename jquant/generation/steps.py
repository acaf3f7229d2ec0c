"""The device's side of generation: a prefill, then a decode step for each token.

Shapes come from a few buckets and every setting is a run-time value, so programs are reused.
"""

import dataclasses
import functools
import inspect
import operator
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jax.typing import ArrayLike

from jquant.generation import seeds
from jquant.generation.edits import Edits, edit_logits, gather_edits, remember
from jquant.generation.requests import Request
from jquant.models import parallel
from jquant.models.cache import KVCache
from jquant.models.decoder import Decoder, hidden_states, logits
from jquant.models.programs import program
from jquant.packed import meshes
from jquant.sampling import sample
from jquant.text.generation_config import SETTINGS
from pallas_kernels import Implementation, constant_weights, next_power_of_2

# Which log-probabilities to compute: none, those of the draw, or the model's own too.
Logprobs = Literal[None, "drawn", "both"]

LEAST_PROMPT, LEAST_CACHE = 32, 256
_DOUBLING_ENDS = 512
_STEPS_ON_GPU = 4


class Sampler(NamedTuple):
    """What stays the same at each step: arguments of `jquant.sample`, and edits of the logits."""

    seed: jax.Array
    temperature: jax.Array
    top_k: jax.Array
    top_p: jax.Array
    min_p: jax.Array
    edits: Edits | None = None
    processor: Partial | None = None


class Outcome(NamedTuple):
    """What the host reads of a step.

    Attributes:
        tokens: ``[batch, 1]``.
        logprobs: Under the distribution that they were drawn from.
        model_logprobs: Under the model's own distribution.
    """

    tokens: jax.Array
    logprobs: jax.Array | None = None
    model_logprobs: jax.Array | None = None


class Draw(NamedTuple):
    """A step's `Outcome`, and what else the next step needs.

    Attributes:
        drawn: How many tokens have been drawn: one count for all rows, or one for each.
        history: For `edit_logits`, if any row has edits.
    """

    tokens: jax.Array
    logprobs: jax.Array | None
    drawn: jax.Array
    model_logprobs: jax.Array | None = None
    history: jax.Array | None = None

    @property
    def outcome(self) -> Outcome:
        return Outcome(self.tokens, self.logprobs, self.model_logprobs)


class Restart(NamedTuple):
    """What the rows that do not go on start from: a draw, and a cache with counts and no layers."""

    goes_on: jax.Array
    draw: Draw
    counts: KVCache


def bucket(length: int, least: int) -> int:
    """The next of ..., 128, 256, 512, 768, 1024, 1536, 2048, 3072, ..."""
    power = next_power_of_2(max(length, least))
    between = power // 4 * 3
    return between if power > _DOUBLING_ENDS and length <= between else power


def cache_size(requests: Sequence[Request]) -> int:
    return bucket(max(request.length for request in requests), LEAST_CACHE)


def advance(
    decoder: Decoder,
    cache: KVCache,
    last: Draw,
    sampler: Sampler,
    restart: Restart | None,
    count: int,
) -> tuple[list[Outcome], Draw, KVCache]:
    """Starts `count` decode steps, up to `steps_per_call`. `cache` is updated in place."""
    if steps_per_call() == 1:
        draw, cache = decode_step(decoder, *_restarted(cache, last, restart), sampler)
        return [draw.outcome], draw, cache
    run = decode_steps if sampler.processor is None else _decode_steps_with_processor
    earlier, draw, cache = run(decoder, cache, last, sampler, restart, count)
    return [*earlier, draw.outcome], draw, cache


def _restarted(cache: KVCache, last: Draw, restart: Restart | None) -> tuple[KVCache, Draw]:
    if restart is None:
        return cache, last
    last, counts = _choose_rows(restart, last, KVCache((), cache.lengths, cache.planned))
    return dataclasses.replace(counts, layers=cache.layers, pages=cache.pages), last


@jax.jit
def _choose_rows(restart: Restart, last: Draw, counts: KVCache) -> tuple[Draw, KVCache]:
    choose = functools.partial(jax.vmap(jnp.where), restart.goes_on)
    return jax.tree.map(choose, (last, counts), (restart.draw, restart.counts))


def steps_per_call() -> int:
    """A CPU loses little by a call for each layer, and then compiles one block instead of all.

    A GPU needs a step as one program, to launch its kernels back to back. Even so, the host can
    take longer to start that program than the GPU takes to run it, so each call makes a few steps.
    """
    return 1 if jax.default_backend() == "cpu" else _STEPS_ON_GPU


def prefill(
    decoder: Decoder, ids: jax.Array, mask: jax.Array, planned: ArrayLike | None = None
) -> tuple[jax.Array, KVCache]:
    """Reads right-padded prompts into a cache of just their size. See `Decoder.empty_cache`."""
    cache = decoder.empty_cache(len(ids), ids.shape[1], shared=True, planned=planned)
    return hidden_states(decoder, ids, mask, cache, is_prompt=True)


def decode_step(
    decoder: Decoder, cache: KVCache, last: Draw, sampler: Sampler
) -> tuple[Draw, KVCache]:
    """Reads the last tokens and draws the next. `cache` is updated in place."""
    # Just before a weight is read, XLA may move it across a mesh, or a user's layer compute it.
    with constant_weights(decoder.spec.is_built_in and meshes.is_off_mesh(decoder.norm)):
        x, cache = hidden_states(decoder, last.tokens, None, cache, donate=True)
        scores = last_logits(decoder.without_blocks(), x, None)
    drawn: Logprobs = None if last.logprobs is None else "drawn"
    logprobs: Logprobs = drawn if last.model_logprobs is None else "both"
    return edit_and_draw(decoder, scores, sampler, last.drawn, last.history, logprobs), cache


@program(
    static_from=5,
    donate_argnums=1,
    result_like=lambda _, cache, last, *others: ([last.outcome] * (others[-1] - 1), last, cache),
)
def decode_steps(
    decoder: Decoder,
    cache: KVCache,
    last: Draw,
    sampler: Sampler,
    restart: Restart | None,
    count: int,
) -> tuple[list[Outcome], Draw, KVCache]:
    """The outcomes of all steps but the last, and then as `decode_step`.

    Each array that the loop updates costs a launch in every step, so it carries few.
    """
    first_cache, first = _restarted(cache, last, restart)

    def carried(draw: Draw, cache: KVCache) -> Any:
        return draw.outcome, draw.history, cache.layers

    def after(steps: Any, state: Any) -> tuple[KVCache, Draw]:
        outcome, history, layers = state
        cache = dataclasses.replace(first_cache, layers=layers, lengths=first_cache.lengths + steps)
        return cache, Draw(**outcome._asdict(), drawn=first.drawn + steps, history=history)

    def step(i: jax.Array, carry: tuple[Outcome, Any]) -> tuple[Outcome, Any]:
        # A scan would write at an offset that changes, and XLA would record its launches anew.
        def put(stack: jax.Array, new: jax.Array) -> jax.Array:
            return jnp.where(jax.lax.broadcasted_iota(i.dtype, stack.shape, 0) == i, new, stack)

        cache, draw = after(i, carry[1])
        # Else XLA would add up the count between two kernels that overlap.
        draw, cache = decode_step(decoder, cache, jax.lax.optimization_barrier(draw), sampler)
        return jax.tree.map(put, carry[0], draw.outcome), carried(draw, cache)

    stacks = jax.tree.map(lambda x: jnp.broadcast_to(x, (count - 1, *x.shape)), first.outcome)
    stacks, state = jax.lax.fori_loop(0, count, step, (stacks, carried(first, first_cache)))
    cache, last = after(count, state)
    earlier = [jax.tree.map(operator.itemgetter(i), stacks) for i in range(count - 1)]
    earlier, last = parallel.replicate((earlier, last), decoder.norm)
    return earlier, last, cache


# Its trace is not cached on disk, since no digest could tell when the user's function has changed.
_decode_steps_with_processor = program(static_from=5, donate_argnums=1)(
    inspect.unwrap(decode_steps)
)


def edit_and_draw(
    decoder: Decoder,
    scores: jax.Array,
    sampler: Sampler,
    drawn: jax.Array,
    history: jax.Array | None,
    logprobs: Logprobs,
) -> Draw:
    """Runs no program for what no request asks for."""
    edits, edited = sampler.edits, scores
    if edits is not None and history is not None:
        edited = edit_logits(scores, history, edits, sampler.processor)
    plain = sampler._replace(edits=None, processor=None)
    draw = draw_tokens(edited, plain, drawn, logprobs is not None, decoder.implementation)
    if edits is not None and history is not None:
        draw = draw._replace(history=remember(history, draw.tokens, edits, drawn))
    if logprobs == "both":
        draw = draw._replace(model_logprobs=token_logprobs(scores, draw.tokens))
    return draw


@program(static_from=2)
def token_logprobs(scores: jax.Array, tokens: jax.Array) -> jax.Array:
    """The float32 log-softmax of `scores` ``[batch, vocab]`` at `tokens` ``[batch, 1]``."""
    is_chosen = jnp.arange(scores.shape[1]) == tokens
    chosen = jnp.where(is_chosen, jax.nn.log_softmax(scores.astype(jnp.float32)), 0).sum(axis=1)
    return parallel.replicate(chosen, scores)


@program(static_from=3, result_like=lambda _, x, __: x)
def last_logits(decoder: Decoder, x: jax.Array, lengths: jax.Array | None) -> jax.Array:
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
    settings = {name: getattr(sampler, name) for name in ("seed", *SETTINGS)}
    settings |= {"step": count, "implementation": implementation}
    if with_logprobs:
        tokens, logprobs = sample(scores, return_logprobs=True, **settings)
    else:
        tokens, logprobs = sample(scores, **settings), None
    return parallel.replicate(Draw(tokens[:, None], logprobs, count + 1), scores)


def pad(rows: Sequence[Sequence[int]], size: int) -> np.ndarray:
    """Token ids as ``[len(rows), size]``, with -1 after each row's end."""
    ids = np.full((len(rows), size), -1, np.int32)
    for padded, row in zip(ids, rows, strict=True):
        padded[: len(row)] = row
    return ids


def ids_and_mask(rows: Sequence[Sequence[int]], size: int) -> tuple[jax.Array, jax.Array]:
    ids = pad(rows, size)
    return jax.device_put((ids, ids >= 0))


def gather_settings(decoder: Decoder, requests: Sequence[Request], biases: int | None) -> Sampler:
    """For requests with the same processor. `biases` comes from `bias_entries`."""

    def column(name: str, dtype: str = "float32", most: float = np.inf) -> np.ndarray:
        return np.array([min(r.settings[name], most) for r in requests], dtype)

    keys = seeds.on_device([request.key for request in requests])
    top_k = column("top_k", "int32", decoder.spec.vocab_size)
    edits = None if biases is None else gather_edits(requests, biases)
    columns = column("temperature"), top_k, column("top_p"), column("min_p")
    filters: tuple[jax.Array, jax.Array, jax.Array, jax.Array] = jax.device_put(columns)
    return Sampler(keys, *filters, edits, requests[0].processor)
