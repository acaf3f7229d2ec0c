"""The rows of a continuous batch: the device's state, and the answer that each is writing."""

import dataclasses
from collections.abc import Hashable, Sequence

import jax
import numpy as np

from jquant.generation import answers, sizing, steps
from jquant.generation.answers import Answer
from jquant.generation.edits import bias_entries
from jquant.generation.page_table import PageTable
from jquant.generation.prefill import take_rows
from jquant.generation.prefill_plan import Place
from jquant.generation.requests import Request
from jquant.generation.sizing import Size
from jquant.generation.steps import Draw, Logprobs, Outcome, Restart, Sampler
from jquant.models import paging
from jquant.models.cache import KVCache
from jquant.models.decoder import Decoder
from pallas_kernels import PAGE_SIZE


class Rows:
    """Only `narrow` waits for the device. A free row decodes too, with no page, and is not read."""

    def __init__(
        self, decoder: Decoder, requests: Sequence[Request], size: Size, logprobs: Logprobs
    ) -> None:
        self.answers: list[Answer | None] = [None] * size.rows
        self._decoder, self._logprobs, self._filler = decoder, logprobs, requests[0]
        self._length, self._biases = sizing.row_length(decoder, requests), bias_entries(requests)
        self.pages = PageTable(size.rows, self._length // PAGE_SIZE, size.pages, size.most_pages)
        self._layers = paging.empty(decoder, size.rows, self._length, size.pages)
        self._pool, self._steps = size.pages, size.steps
        self._started = [0] * size.rows  # The steps that each row's request has been given.
        self._last, self._counts = self._starting_state()
        # What `admit` has left for `fill` to copy.
        self._page_moves, self._row_moves = list[np.ndarray](), list[tuple[int, int]]()
        # These are None while the device's copy is out of date.
        self._sampler: Sampler | None = None
        self._fresh: tuple[Draw, KVCache] | None = None
        self._table: jax.Array | None = None

    def release(self) -> None:
        """Frees the rows of requests that have stopped, or whose last step has been started."""
        for row, answer in enumerate(self.answers):
            if answer and (answer.finish or self._started[row] >= answer.request.max_new_tokens):
                self.answers[row], self._started[row] = None, 0
                self._sampler = self._table = None
                self.pages.release(row)

    def admit(self, answer: Answer, place: Place) -> bool:
        """Gives an answer a row and pages, if there is room. `fill` must then follow."""
        if None not in self.answers:
            return False
        request, row, known = answer.request, self.answers.index(None), len(place.prefix.ids)
        new = self.pages.admit(row, _page_keys(request, place), request.length - 1)
        if new is None:
            return False
        self.answers[row], self._sampler, self._table = answer, None, None
        self._row_moves.append((row, place.row))
        for i in new:
            tokens = np.minimum(i * PAGE_SIZE + np.arange(PAGE_SIZE), len(request.ids) - 2)
            slots = np.where(tokens < known, tokens, tokens - known + place.start)
            self._page_moves.append(np.r_[self.pages.table[row, i], place.row, slots])
        return True

    def fill(self, source: KVCache) -> None:
        """Copies the prompts of the answers that have been admitted, from their pass's cache."""
        self._grow_pools()
        self._layers = paging.fill_pages(self._layers, source.layers, self._page_moves)
        self._layers = paging.fill_rows(self._layers, source.layers, self._row_moves)
        self._page_moves, self._row_moves = [], []

    def narrow(self, width: int) -> None:
        """Moves the requests into `width` rows. Their pages stay where they are."""
        kept = sorted(range(len(self.answers)), key=lambda row: self.answers[row] is None)[:width]
        rows = jax.device_put(np.array(kept, np.int32))
        self._layers = paging.keep_rows(self._layers, lambda layer: take_rows(layer, rows))
        # These are small, and on the host they need no program for each pair of widths.
        state = jax.tree.map(lambda x: np.asarray(x)[kept], (self._last, self._counts))
        self._last, self._counts = jax.device_put(state)
        self.answers = [self.answers[row] for row in kept]
        self._started = [self._started[row] for row in kept]
        self._sampler = self._table = None
        self.pages.narrow(kept)

    def advance(self) -> list[Outcome]:
        """Starts a call's decode steps."""
        if self._sampler is None:
            self._sampler, self._fresh = self._settings(), None
        restart, count = self._restart(), self._steps
        for row, answer in enumerate(self.answers):
            if answer:
                self._started[row] += count
                if self.pages.extend(row, len(answer.request.ids) - 1 + self._started[row]):
                    self._table = None
        self._grow_pools()
        draws, self._last, cache = steps.advance(
            self._decoder, self._cache(), self._last, self._sampler, restart, count
        )
        for draw in draws:
            answers.fetch(draw)
        self._layers, self._table = cache.layers, cache.pages
        self._counts = KVCache((), cache.lengths, cache.planned)
        return draws

    def compile(self) -> None:
        """For `warm_up.side_by_side`."""
        steps.advance(
            self._decoder, self._cache(), self._last, self._settings(), self._restart(), self._steps
        )

    def compile_fill(self, source: KVCache) -> None:
        """Likewise."""
        paging.fill_pages(self._layers, source.layers, [np.zeros(2 + PAGE_SIZE, np.int32)])

    def _restart(self) -> Restart:
        """Free rows start over too, so that attention reads next to nothing for them."""
        self._fresh = self._fresh or self._starting_state()
        return Restart(jax.device_put(np.array(self._started) > 0), *self._fresh)

    def _cache(self) -> KVCache:
        # A copy, since a CPU's array may use the very memory of the table, which goes on changing.
        table = jax.device_put(self.pages.table.copy()) if self._table is None else self._table
        return dataclasses.replace(self._counts, layers=self._layers, pages=table)

    def _grow_pools(self) -> None:
        if self._pool < self.pages.size:
            self._pool = self.pages.size
            self._layers = paging.grow_pools(self._layers, self._pool)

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
            None if self._biases is None else steps.pad(prompts, self._length),
        )
        planned = np.array([request.length for request in self._requests()], np.int32)
        counts = lengths, planned if self._decoder.spec.has_length_dependent_rope else None
        return Draw(*jax.device_put(draw)), KVCache((), *jax.device_put(counts))


def _page_keys(request: Request, place: Place) -> list[Hashable]:
    """Names each page of a prompt after the shortest prefix that fills it, or else the prompt.

    A last page that is not full gets a key of its own, since the answer is written there.
    """
    tokens, keys = len(request.ids) - 1, list[Hashable]()
    ends: dict[Hashable, int] = {prefix: len(prefix.ids) for prefix in place.prefix.chain()}
    for owner, end in (ends | {place.copies[0]: tokens}).items():
        keys += [(owner, i) for i in range(len(keys), end // PAGE_SIZE)]
    return [*keys, object()] if tokens % PAGE_SIZE else keys
