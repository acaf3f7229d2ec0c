"""One call of `generate`, `stream` or `complete`: checks all of it, and arranges its results."""

import contextlib
from collections.abc import Callable, Container, Iterator
from typing import Any

from jquant.checkpoint.progress import bar
from jquant.generation import prefix_cache, scheduler
from jquant.generation.answers import Answer, Completion, Token
from jquant.generation.limits import Limits
from jquant.generation.prompts import is_batch
from jquant.generation.requests import make_requests
from jquant.generation.steps import Logprobs
from jquant.models.decoder import Decoder
from jquant.models.inputs import check_size
from jquant.text.assets import Assets


class Job:
    """Making one does no work on the device. Request ``i * n + j`` is sample j of prompt i."""

    def __init__(
        self,
        decoder: Decoder,
        assets: Assets,
        prompts: Any,
        n: Any = 1,
        /,
        *,
        return_logprobs: bool = False,
        batch_invariant: bool = False,
        max_batch: int | None = None,
        cache_tokens: int | None = None,
        prefix_cache: bool = True,
        progress: bool | None = None,
        **settings: Any,
    ) -> None:
        self._decoder, self._assets, self._is_batch = decoder, assets, is_batch(prompts)
        self._n, self._limits = check_size("n", n), Limits(max_batch, cache_tokens)
        self._logprobs: Logprobs = "drawn" if return_logprobs else None
        self._invariant, self._progress = bool(batch_invariant), check_progress(progress)
        if prefix_cache not in (True, False):
            raise TypeError(f"prefix_cache must be True or False; got {prefix_cache!r}.")
        self._keeps_prefixes = prefix_cache and not batch_invariant
        self._requests = make_requests(prompts, decoder.spec, assets, self._n, **settings)
        for request in self._requests:
            if (
                cache_tokens is not None
                and request.max_new_tokens
                and request.length > cache_tokens
            ):
                raise ValueError(
                    f"Prompt {request.prompt} and its max_new_tokens come to {request.length} "
                    f"tokens, but cache_tokens is {cache_tokens}. Raise it, or ask for fewer."
                )

    def stream(self) -> Iterator[Token]:
        events = self._run(self._logprobs, False, bool(self._progress), ())
        return (token for _, token in events if token is not None)

    def generate(self) -> Any:
        completions = dict(self._finished(self._logprobs, False, ()))
        outputs = [
            completions[i].text if request.is_text else completions[i].ids
            for i, request in enumerate(self._requests)
        ]
        logprobs = [completions[i].logprobs for i in range(len(outputs))]
        results = (outputs, logprobs) if self._is_batch else (outputs[0], logprobs[0])
        return results if self._logprobs else results[0]

    def complete(self) -> Any:
        found, n = dict(self.completions()), self._n
        by_prompt = [[found[i + j] for j in range(n)] for i in range(0, len(found), n)]
        return by_prompt if self._is_batch else by_prompt[0]

    def completions(self, skip: Container[int] = ()) -> Iterator[tuple[int, Completion]]:
        """Each request's index and result as it ends, but for the indices in `skip`."""
        return self._finished("both", self._assets.has_tokenizer, skip)

    def _finished(
        self, logprobs: Logprobs, always_text: bool, skip: Container[int]
    ) -> Iterator[tuple[int, Completion]]:
        shown = len(self._requests) > 1 if self._progress is None else self._progress
        for answer, _ in self._run(logprobs, always_text, shown, skip):
            if answer.finish is not None:
                yield answer.index, answer.completion()

    def _run(
        self, logprobs: Logprobs, always_text: bool, shown: bool, skip: Container[int]
    ) -> Iterator[tuple[Answer, Token | None]]:
        """Each new token with its answer; None for a request that wants no tokens."""

        def start(i: int) -> Answer:
            return Answer(i, self._requests[i], self._assets, self._decoder.dtype, always_text)

        left = {i: request for i, request in enumerate(self._requests) if i not in skip}
        yield from ((start(i), None) for i, request in left.items() if not request.max_new_tokens)
        wanted = {i: request for i, request in left.items() if request.max_new_tokens}
        kept = None
        if self._keeps_prefixes and prefix_cache.suits(self._decoder):
            prompts = [request.ids for request in self._requests[:: self._n]]
            kept = prefix_cache.PrefixCache(self._decoder, prompts, self._limits)
        options = self._limits, logprobs, self._invariant, kept
        with counting("Generating", len(wanted), " requests", shown) as count:
            for answer, token in scheduler.run(self._decoder, wanted, *options, start):
                if answer.finish is not None:
                    count(1)
                yield answer, token


def check_progress(progress: Any) -> bool | None:
    if progress not in (None, True, False):
        raise TypeError(f"progress must be None, True or False; got {progress!r}.")
    return progress


@contextlib.contextmanager
def counting(
    description: str, total: int, unit: str, shown: bool
) -> Iterator[Callable[[int], Any]]:
    """Gives a function that moves a progress bar on, if one is `shown`."""
    if not shown:
        yield lambda _: None
        return
    with bar(description, total, unit) as progress:
        yield progress.update
