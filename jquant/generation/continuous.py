"""Continuous batching: requests join and leave the rows of one cache between decode steps.

A prompt is read beforehand, all but its last token. That token goes through a decode step like any
other, so joining is only a copy into a row, and needs no program for logits or sampling.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jquant.generation import answers, prefill, steps, warm_up
from jquant.generation.answers import Answer, Token
from jquant.generation.edits import bias_entries
from jquant.generation.prefill import without_layers
from jquant.generation.requests import Request
from jquant.generation.steps import Draw, Logprobs, Sampler
from jquant.layers.cache import LayerCache
from jquant.models.cache import KVCache, grow_layer
from jquant.models.decoder import Decoder
from pallas_kernels import FEW_ROWS

T = TypeVar("T")


def widths(count: int, most_rows: int) -> list[int]:
    """The rows that `count` requests start in, and the powers of 4 that they then narrow to."""
    first = min(most_rows, 1 << (count - 1).bit_length())
    least = 1 if jax.default_backend() == "cpu" else FEW_ROWS  # A GPU gains little below that.
    powers = (4**i for i in reversed(range(first.bit_length())))
    return [first, *(width for width in powers if least <= width <= first // 2)]


def run(
    decoder: Decoder,
    requests: Sequence[Request],
    most_rows: int,
    logprobs: Logprobs,
    start: Callable[[int], Answer],
) -> Iterator[tuple[Answer, Token]]:
    """Decodes requests that have the same processor. ``start(i)`` makes the answer to number i."""
    width, *narrower = widths(len(requests), most_rows)
    planned = [r.length if decoder.spec.has_length_dependent_rope else 0 for r in requests]
    passes = list(prefill.plan([request.ids[:-1] for request in requests], planned, width))
    _compile_ahead(decoder, requests, passes, [width, *narrower], logprobs)
    rows = Rows(decoder, requests, width, logprobs)
    reads = zip(prefill.read(decoder, passes), passes, strict=True)
    source, places, waiting = None, collections.deque[tuple[int, int]](), len(requests)
    # An accelerator has a call queued while the host reads the one before.
    ahead = 0 if jax.default_backend() == "cpu" else 1
    queue = collections.deque[tuple[list[Draw], list[Answer | None]]]()
    while True:
        rows.release()
        while waiting and (free := rows.free()):
            if not places:
                source, one = next(reads)
                places.extend(one.places)
            joining = [places.popleft() for _ in range(min(free, len(places), prefill.ROWS[-1]))]
            assert source is not None
            rows.join([(start(i), row) for i, row in joining], source)
            waiting -= len(joining)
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


def _compile_ahead(
    decoder: Decoder,
    requests: Sequence[Request],
    passes: Sequence[prefill.Pass],
    widths: Sequence[int],
    logprobs: Logprobs,
) -> None:
    def read(one: prefill.Pass) -> None:
        list(prefill.read(decoder, [one]))

    def decode(width: int) -> None:
        Rows(decoder, requests, width, logprobs).compile()

    key = steps.cache_size(requests), warm_up.sampling_key(requests, logprobs)
    work: dict[Hashable, Callable[[], None]] = {
        **{(width, key): functools.partial(decode, width) for width in widths},
        **{one.shape: functools.partial(read, one) for one in passes},
    }
    warm_up.side_by_side(decoder, work)


class Rows:
    """The device's state, and the answer that each row is writing. No method waits for the device.

    A free row decodes too, but its tokens are not read.
    """

    def __init__(
        self, decoder: Decoder, requests: Sequence[Request], width: int, logprobs: Logprobs
    ) -> None:
        self.answers: list[Answer | None] = [None] * width
        self._decoder, self._logprobs, self._filler = decoder, logprobs, requests[0]
        self._size, self._biases = steps.cache_size(requests), bias_entries(requests)
        self._cache = decoder.empty_cache(width, self._size)
        self._started = [0] * width  # The steps that each row's request has been given.
        self._last = self._starting_state()[0]
        self._sampler: Sampler | None = None  # None once the rows have changed hands.

    def free(self) -> int:
        return self.answers.count(None)

    def release(self) -> None:
        """Frees the rows of requests that have stopped, or whose last step has been started."""
        for row, answer in enumerate(self.answers):
            if answer and (answer.finish or self._started[row] >= answer.request.max_new_tokens):
                self.answers[row], self._started[row], self._sampler = None, 0, None

    def join(self, joining: Sequence[tuple[Answer, int]], source: KVCache) -> None:
        """Gives each answer a free row, and copies its prompt there from its row of `source`."""
        count = min(rows for rows in prefill.ROWS if rows >= len(joining))
        moves = np.array([[0] * count, [len(self.answers)] * count], np.int32)
        free = (row for row, answer in enumerate(self.answers) if answer is None)
        for i, ((answer, source_row), row) in enumerate(zip(joining, free, strict=False)):
            self.answers[row], moves[:, i] = answer, (source_row, row)
        pairs, on_device = (
            zip(self._cache.layers, source.layers, strict=True),
            jax.device_put(moves),
        )
        layers = tuple(_copy_rows(layer, new, on_device, self._size) for layer, new in pairs)
        self._cache, self._sampler = dataclasses.replace(self._cache, layers=layers), None

    def narrow(self, width: int) -> None:
        """Moves the requests into `width` rows, freeing the old cache layer by layer."""
        kept = sorted(range(len(self.answers)), key=lambda row: self.answers[row] is None)[:width]
        rows, layers = jax.device_put(np.array(kept, np.int32)), []
        for layer in self._cache.layers:
            layers.append(prefill.take_rows(layer, rows))
            jax.tree.map(lambda array: array.delete(), layer)
        self._last, counts = prefill.take_rows((self._last, without_layers(self._cache)), rows)
        self._cache, self._sampler = dataclasses.replace(counts, layers=tuple(layers)), None
        self.answers = [self.answers[row] for row in kept]
        self._started = [self._started[row] for row in kept]

    def advance(self) -> list[Draw]:
        """Starts a call's decode steps."""
        if self._sampler is None:
            self._sampler = self._settings()
            # Free rows start over too, so that attention reads next to nothing for them.
            old, goes_on = (self._last, without_layers(self._cache)), np.array(self._started) > 0
            self._last, counts = _choose_rows(goes_on, old, self._starting_state())
            self._cache = dataclasses.replace(counts, layers=self._cache.layers)
        draws, self._cache = steps.advance(self._decoder, self._cache, self._last, self._sampler)
        for draw in draws:
            answers.fetch(draw)
        for row, answer in enumerate(self.answers):
            self._started[row] += len(draws) if answer else 0
        self._last = draws[-1]
        return draws

    def compile(self) -> None:
        """For `warm_up.side_by_side`."""
        steps.advance(self._decoder, self._cache, self._last, self._settings())

    def _requests(self) -> list[Request]:
        return [answer.request if answer else self._filler for answer in self.answers]

    def _settings(self) -> Sampler:
        return steps.gather_settings(self._decoder, self._requests(), self._biases)

    def _starting_state(self) -> tuple[Draw, KVCache]:
        """The last draw and the cache's counts, for the rows that have had no step yet."""
        rows = zip(self.answers, self._started, strict=True)
        prompts = [answer.request.ids if answer and not count else [0] for answer, count in rows]
        lengths = np.array([len(prompt) - 1 for prompt in prompts], np.int32)
        zeros = np.zeros(len(prompts), np.float32)
        draw = (
            np.array([prompt[-1:] for prompt in prompts], np.int32),
            None if self._logprobs is None else zeros,
            np.zeros_like(lengths),
            zeros if self._logprobs == "both" else None,
            None if self._biases is None else steps.pad(prompts, self._size),
        )
        planned = np.array([request.length for request in self._requests()], np.int32)
        counts = lengths, None if self._cache.planned is None else planned
        return Draw(*jax.device_put(draw)), KVCache((), *jax.device_put(counts))


@functools.partial(jax.jit, static_argnums=3, donate_argnums=0)
def _copy_rows(layer: LayerCache, source: LayerCache, moves: jax.Array, size: int) -> LayerCache:
    """Copies the rows ``moves[0]`` of `source` to ``moves[1]``, but for those past the last."""
    new = grow_layer(prefill.take_rows(source, moves[0]), size)
    return jax.tree.map(lambda old, new: old.at[moves[1]].set(new, mode="drop"), layer, new)


@jax.jit
def _choose_rows(is_old: jax.Array, old: T, new: T) -> T:
    return jax.tree.map(functools.partial(jax.vmap(jnp.where), is_old), old, new)
