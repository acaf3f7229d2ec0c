"""The host's side of a request: takes the tokens that the device draws, and ends the request."""

import warnings
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import jax
import numpy as np

from jquant.generation.requests import Request
from jquant.generation.steps import Outcome
from jquant.text.assets import Assets
from jquant.text.stream import TextStream

Finish = Literal["stop", "length"]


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
    finish: Finish | None


class Completion(NamedTuple):
    """One continuation of a prompt, from `LanguageModel.complete`.

    Attributes:
        text: Without the stop token or string; empty if the model has no tokenizer.
        ids: The new tokens, with the one that ended them.
        finish: ``"stop"`` for a stop token or string, else ``"length"``.
        logprobs: Of each token, under the distribution that it was drawn from.
        model_logprobs: The same before any bias, penalty, processor, temperature and filter.
    """

    text: str
    ids: list[int]
    finish: Finish
    logprobs: list[float]
    model_logprobs: list[float]


class Answer:
    """The progress of request number `index`. With `always_text`, ids are decoded too."""

    def __init__(
        self, index: int, request: Request, assets: Assets, dtype: np.dtype, always_text: bool
    ) -> None:
        self.index, self.request, self._dtype = index, request, dtype
        self.finish: Finish | None = None if request.max_new_tokens else "length"
        self._ids: list[int] = []
        self._logprobs: list[float] = []
        self._model_logprobs: list[float] = []
        self._pieces: list[str] = []
        self._text: TextStream | None = None
        if request.is_text or request.stop_strings or always_text:
            self._text = TextStream(assets.tokenizer, request.ids, request.stop_strings)

    def add(self, token: int, logprob: float | None, model_logprob: float | None) -> Token:
        if token < 0:
            raise self._nothing_to_sample()
        request, text = self.request, ""
        self._ids.append(token)
        if logprob is not None:
            self._logprobs.append(logprob)
        if model_logprob is not None:
            self._model_logprobs.append(model_logprob)
        stopped, is_full = token in request.stop_ids, len(self._ids) == request.max_new_tokens
        if self._text is not None:
            text = self._text.push(token, show=not stopped)
            text += self._text.flush() if stopped or is_full else ""
            stopped |= self._text.stopped
            self._pieces.append(text)
        self.finish = "stop" if stopped else "length" if is_full else None
        if self.finish == "length" and request.cut_short:
            warnings.warn(
                f"Generation ended at the model's context limit of {request.length} tokens, "
                "short of max_new_tokens.",
                stacklevel=2,
            )
        return Token(request.prompt, token, text if request.is_text else "", logprob, self.finish)

    def completion(self) -> Completion:
        assert self.finish is not None
        text = "".join(self._pieces)
        return Completion(text, self._ids, self.finish, self._logprobs, self._model_logprobs)

    def _nothing_to_sample(self) -> ValueError:
        advice = "Check the weights for NaN and infinity."
        if self._dtype == np.float16:
            advice = "Activations may overflow float16: try dtype='bfloat16'. " + advice
        cause = "The model gave NaN logits"
        if self.request.logit_bias or self.request.processor is not None:
            cause = (
                "logit_bias or logits_processor ruled out every token, or there were NaN logits,"
            )
        return ValueError(
            f"{cause} for new token {len(self._ids) + 1} of prompt {self.request.prompt}, "
            f"so there is nothing to sample. {advice}"
        )


def fetch(draw: Outcome) -> None:
    """Starts to copy it to the host, for `read`."""
    for array in jax.tree.leaves(draw):
        array.copy_to_host_async()


def read(draw: Outcome, answers: Sequence[Answer | None]) -> Iterator[tuple[Answer, Token]]:
    """Waits for `draw`, and gives each row's token to that row's answer, unless it has ended."""
    ids = np.asarray(draw.tokens)[:, 0].tolist()
    logprobs, model_logprobs = (
        [None] * len(ids) if array is None else np.asarray(array).tolist()
        for array in (draw.logprobs, draw.model_logprobs)
    )
    for row, answer in enumerate(answers):
        if answer is not None and answer.finish is None:
            yield answer, answer.add(ids[row], logprobs[row], model_logprobs[row])
