"""The log-probabilities of given completions, from the logits of a few positions at a time."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jquant.generation import prefill_plan, steps
from jquant.generation.job import check_progress, counting
from jquant.generation.limits import Limits
from jquant.generation.prompts import (
    Prompt,
    as_batch,
    as_ids,
    check_in_vocabulary,
    encode,
    is_batch,
    is_list,
    named,
)
from jquant.generation.requests import template_variables
from jquant.models import parallel
from jquant.models.decoder import Decoder, logits
from jquant.text.assets import Assets

_FEW_POSITIONS, _MOST_POSITIONS = 16, 128  # The two numbers of rows of logits that are computed.

Pair = tuple[Sequence[int], Sequence[int]]  # The ids of a prompt and of its completion.


class Scores(NamedTuple):
    """For each token of a completion: its log-probability, and whether it was the likeliest."""

    logprobs: np.ndarray
    is_greedy: np.ndarray


def score(
    decoder: Decoder,
    assets: Assets,
    prompts: Any,
    completions: Any,
    *,
    chat: bool | None = None,
    tools: Any = None,
    chat_template_kwargs: Any = None,
    batch_invariant: bool = False,
    max_batch: int | None = None,
    progress: bool | None = None,
) -> Any:
    """See `LanguageModel.score`."""
    limits, progress = Limits(max_batch, None), check_progress(progress)
    many_prompts, prompts = is_batch(prompts), as_batch(prompts)
    many = many_prompts or (is_batch(completions) and len(completions) > 0)
    if many and not is_batch(completions):
        raise TypeError("completions must be a list with an entry for each prompt.")
    completions = as_batch(completions) if many else [completions]
    if many_prompts and len(prompts) != len(completions):
        raise ValueError(f"There are {len(prompts)} prompts, but {len(completions)} completions.")
    variables = template_variables(tools, chat_template_kwargs, len(prompts))
    names = (f"Prompt {i}" if many_prompts else "The prompt" for i in range(len(prompts)))
    encoded = [
        encode(prompt, name, decoder.spec, assets, chat, own)
        for prompt, name, own in zip(prompts, names, variables, strict=True)
    ]
    pairs = []
    for i, completion in enumerate(completions):
        prompt, name = encoded[i * many_prompts], f"Completion {i}" if many else "The completion"
        ids = _encode_completion(completion, name, prompt, assets)
        check_in_vocabulary(ids, name, decoder.spec)
        if (length := len(prompt.ids) + len(ids)) > decoder.spec.context_limit:
            raise ValueError(
                f"{name} and its prompt have {length} tokens, but the model's context limit is "
                f"{decoder.spec.context_limit}. Shorten them."
            )
        pairs.append((prompt.ids, ids))
    most_rows = 1 if batch_invariant else limits.given_rows(1)
    shown = len(pairs) > 1 if progress is None else progress
    results = [scores.logprobs for scores in score_ids(decoder, pairs, most_rows, shown)]
    return results if many else results[0]


def _encode_completion(completion: Any, name: str, prompt: Prompt, assets: Assets) -> list[int]:
    if is_list(completion):
        return as_ids(completion, name)
    if not isinstance(completion, str):
        raise TypeError(
            f"{name} must be a string or a list of token ids; got {type(completion).__name__}."
        )
    tokenizer = assets.tokenizer
    before = tokenizer.decode(prompt.ids[-8:]) if prompt.text is None else prompt.text
    try:
        # Some tokenizers put a space before a text that is encoded by itself.
        head, whole, alone = (
            tokenizer.encode(text, add_special_tokens=False)
            for text in (before, before + completion, completion)
        )
    except ValueError as error:
        raise named(error, name) from None
    return whole[len(head) :] if whole[: len(head)] == head else alone


def score_ids(decoder: Decoder, pairs: Sequence[Pair], most_rows: int, shown: bool) -> list[Scores]:
    """No prompt may be empty. `shown` asks for a progress bar."""
    results = [Scores(np.zeros(0, np.float32), np.zeros(0, bool))] * len(pairs)
    wanted = [i for i, (_, completion) in enumerate(pairs) if completion]
    inputs = [[*pairs[i][0], *pairs[i][1][:-1]] for i in wanted]
    with counting("Scoring", len(wanted), " completions", shown) as count:
        for batch in prefill_plan.batches(list(map(len, inputs)), most_rows):
            indices = [wanted[i] for i in batch.members]
            rows = [inputs[i] for i in batch.members] + [[]] * (batch.rows - len(indices))
            planned = np.array([len(row) + 1 for row in rows])
            x = steps.prefill(decoder, *steps.ids_and_mask(rows, batch.size), planned)[0]
            found = _score_batch(decoder.without_blocks(), x, [pairs[i] for i in indices])
            for index, scores in zip(indices, found, strict=True):
                if np.isnan(scores.logprobs).any():
                    raise ValueError(
                        f"The model gave NaN logits for completion {index}. Check its weights; in "
                        "float16, activations may also overflow: try dtype='bfloat16'."
                    )
                results[index] = scores
            count(len(indices))
    return results


def _score_batch(decoder: Decoder, x: jax.Array, pairs: Sequence[Pair]) -> Iterator[Scores]:
    """From the hidden states x ``[batch, time, hidden]``."""
    places = [
        (row, len(prompt) - 1 + i, token)
        for row, (prompt, completion) in enumerate(pairs)
        for i, token in enumerate(completion)
    ]
    count = _FEW_POSITIONS if len(places) <= _FEW_POSITIONS else _MOST_POSITIONS
    padded = np.array(places + places[-1:] * (-len(places) % count), np.int32)
    parts = [
        _score_states(decoder, _gather(x, part[:, 0], part[:, 1]), part[:, 2:])
        for part in padded.reshape(-1, count, 3)
    ]
    ends = np.cumsum([len(completion) for _, completion in pairs])
    columns = (np.concatenate(column) for column in zip(*jax.device_get(parts), strict=True))
    return map(Scores, *(np.split(column, ends)[:-1] for column in columns))


@jax.jit
def _gather(x: jax.Array, rows: jax.Array, times: jax.Array) -> jax.Array:
    return parallel.replicate(x, x)[rows, times]


@jax.jit
def _score_states(decoder: Decoder, x: jax.Array, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
    scores = logits(decoder, x)
    is_greedy = parallel.replicate(scores.argmax(axis=1) == tokens[:, 0], decoder.norm)
    return steps.token_logprobs(scores, tokens), is_greedy
