"""The host's side of generation: reads the tokens that the device draws, and ends each request."""

import collections
import itertools
import warnings
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import jax
import numpy as np

from jquant.generation import batch_invariant, steps, warm_up
from jquant.generation.requests import Request
from jquant.generation.steps import Draw
from jquant.models.decoder import Decoder
from jquant.text.assets import Assets
from jquant.text.stream import TextStream

Finish = Literal["stop", "length"] | None


class Token(NamedTuple):
    """One new token, from `LanguageModel.stream`.

    Attributes:
        request: The index of its prompt; 0 if there is only one.
        id: The token id.
        text: The text that became final with it; empty if the prompt was token ids.
        logprob: Under the filtered distribution; None without ``return_logprobs=True``.
        finish: For a request's last token, why it is the last; else None.
    """

    request: int
    id: int
    text: str
    logprob: float | None
    finish: Finish


def stream_tokens(
    decoder: Decoder,
    assets: Assets,
    requests: Sequence[Request],
    with_logprobs: bool,
    invariant: bool,
) -> Iterator[Token]:
    """Runs `requests` as one batch; or, if `invariant`, one group after another."""
    wanted = {i: request for i, request in enumerate(requests) if request.max_new_tokens > 0}
    if not wanted:
        return
    if not invariant:
        warm_up.compile_for(decoder, list(wanted.values()), with_logprobs)
    draws = batch_invariant.draws if invariant else steps.draws
    for group in batch_invariant.groups(decoder, wanted) if invariant else [wanted]:
        answers = [_Answer(index, request, assets) for index, request in group.items()]
        yield from _read(draws(decoder, list(group.values()), with_logprobs), answers, decoder)


def _read(draws: Iterator[Draw], answers: Sequence["_Answer"], decoder: Decoder) -> Iterator[Token]:
    rows = len(answers)  # A draw may have more rows, which are padding.
    for draw in _run_ahead(draws):
        ids = np.asarray(draw.tokens)[:rows, 0].tolist()
        logprobs: Sequence[float | None] = (
            [None] * rows if draw.logprobs is None else np.asarray(draw.logprobs)[:rows].tolist()
        )
        for answer, token, logprob in zip(answers, ids, logprobs, strict=True):
            if token < 0 and not answer.finished:
                raise _nan_logits(answer, decoder)
            if not answer.finished:
                yield answer.add(token, logprob)
        if all(answer.finished for answer in answers):
            return


def _run_ahead(draws: Iterator[Draw]) -> Iterator[Draw]:
    """Keeps later decode steps queued on an accelerator while the host reads this one.

    Decode steps past a stop token are wasted. On a CPU none is queued, since it would compete
    with the host for the same cores.
    """
    ahead = 0 if jax.default_backend() == "cpu" else steps.steps_per_call()
    yield from itertools.islice(draws, 1)  # Hand over the first token before decoding compiles.
    queue: collections.deque[Draw] = collections.deque()
    for draw in draws:
        for array in jax.tree.leaves((draw.tokens, draw.logprobs)):
            array.copy_to_host_async()
        queue.append(draw)
        if len(queue) > ahead:
            yield queue.popleft()
    yield from queue


class _Answer:
    """The progress of one request."""

    def __init__(self, index: int, request: Request, assets: Assets) -> None:
        self.index, self.request = index, request
        self.count, self.finished = 0, False
        self._text: TextStream | None = None
        if request.is_text or request.stop_strings:
            self._text = TextStream(assets.tokenizer, request.ids, request.stop_strings)

    def add(self, token: int, logprob: float | None) -> Token:
        self.count += 1
        stopped, text = token in self.request.stop_ids, ""
        self.finished = stopped or self.count == self.request.max_new_tokens
        if self._text is not None:
            text = self._text.push(token, show=not stopped)
            text += self._text.flush() if self.finished else ""
            stopped |= self._text.stopped
            self.finished |= stopped
        if self.finished and not stopped and self.request.cut_short:
            warnings.warn(
                f"Generation ended at the model's context limit of "
                f"{len(self.request.ids) + self.count} tokens, short of max_new_tokens.",
                stacklevel=2,
            )
        finish: Finish = "stop" if stopped else "length" if self.finished else None
        return Token(self.index, token, text if self.request.is_text else "", logprob, finish)


def _nan_logits(answer: _Answer, decoder: Decoder) -> ValueError:
    advice = "Check the weights for NaN and infinity."
    if decoder.dtype == np.float16:
        advice = "Activations may overflow float16: try dtype='bfloat16'. " + advice
    return ValueError(
        f"The model gave NaN logits for new token {answer.count + 1} of prompt {answer.index}, "
        f"so there is nothing to sample. {advice}"
    )
