"""How well a model predicts a text, and how far it is from another model."""

import math
import os
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jquant.checkpoint import progress
from jquant.language_model import LanguageModel
from jquant.models import inputs
from jquant.models.decoder import hidden_states, logits
from jquant.tasks.windows import Windows, as_text, check_window, token_rows
from jquant.text.corpus import Document, join_documents, read_gradually

_LOGIT_ROWS = 512  # How many tokens have their logits in memory at once.
# Cutting a text changes its last few tokens, so this many more are read than will be scored.
_SPARE_TOKENS = 1024


class Evaluation(NamedTuple):
    """Means over the predicted tokens. The last three are None with no model to compare against.

    Attributes:
        tokens: How many were predicted: all but the first of each window.
        perplexity: ``exp(mean(-log p(token)))``.
        against_perplexity: The same for the other model.
        kl_divergence: ``KL(other || model)`` of the next token's distribution, in nats.
        top1_agreement: The share of tokens at which both find the same one likeliest.
    """

    tokens: int
    perplexity: float
    against_perplexity: float | None = None
    kl_divergence: float | None = None
    top1_agreement: float | None = None


def evaluate(
    model: LanguageModel,
    text: Any,
    *,
    against: LanguageModel | None = None,
    window: int | None = None,
    max_tokens: int | None = None,
) -> Evaluation:
    """Scores a text in consecutive windows that do not overlap; the last may be short.

    Args:
        model: The model to score.
        text: A text, a list of texts, the `pathlib.Path` of a text or JSON Lines file, or token
            ids: one sequence, or a row for each window.
        against: A model with the same tokenizer, usually the dense one.
        window: Tokens in a window; by default 512, or a row of token ids.
        max_tokens: Read no more than this many of the first tokens.
    """
    models = [model] if against is None else [model, against]
    _check_models(models)
    windows = _windows(models, text, window, max_tokens)
    sums = np.zeros(1 if against is None else 4)
    with progress.bar("Evaluating", windows.tokens, " tokens") as bar:
        for one in windows.batches(1):
            sums += _window_sums(models, one)
            bar.update(one.tokens)
    tokens = windows.tokens - len(windows.ids)
    means = (sums / tokens).tolist()
    for name, loss in zip(("The model", "The model to compare against"), means, strict=False):
        if not math.isfinite(loss):
            raise ValueError(
                f"{name} gave NaN or infinite logits. Check its weights; in float16, activations "
                "may also overflow: try the dtype bfloat16."
            )
    with np.errstate(over="ignore"):
        return Evaluation(tokens, *np.exp(means[:2]).tolist(), *(max(0.0, x) for x in means[2:]))


def _check_models(models: list[LanguageModel]) -> None:
    for name, model in zip(("model", "against"), models, strict=False):
        if not isinstance(model, LanguageModel):
            raise TypeError(f"{name} must be a LanguageModel; got {type(model).__name__}.")
    sizes = [model.config.vocab_size for model in models]
    if sizes[0] != sizes[-1]:
        raise ValueError(
            f"The models' vocabularies differ ({sizes[0]} and {sizes[1]} tokens), so their "
            "predictions cannot be compared. Evaluate each alone."
        )


def _windows(
    models: list[LanguageModel], source: Any, window: int | None, max_tokens: int | None
) -> Windows:
    length = check_window(window, *(model.config for model in models))
    if max_tokens is not None:
        max_tokens = inputs.check_size("max_tokens", max_tokens)
        if isinstance(source, os.PathLike):
            source = [read_enough(models, read_gradually(source), max_tokens)]
    if (text := as_text(source, models[0])) is not None:
        if max_tokens is not None:
            text = read_enough(models, [[text]], max_tokens)
        source, window = np.array(_encode(models, text), np.int32), length
    rows = token_rows(source, min(models, key=lambda model: model.config.context_limit), window)
    if max_tokens is not None:
        room = np.maximum(max_tokens - np.cumsum([0, *map(len, rows)]), 0)
        rows = [row[:most] for row, most in zip(rows, room, strict=False)]
    if not (rows := [row for row in rows if len(row) > 1]):
        raise ValueError("The text is too short: it takes 2 tokens to predict one.")
    return Windows.of(rows)


def read_enough(
    models: list[LanguageModel], beginnings: Iterable[list[Document]], tokens: int
) -> str:
    """Enough of a text to settle its first `tokens` tokens, from its ever longer `beginnings`."""
    end = 4 * (wanted := tokens + _SPARE_TOKENS)
    for documents in beginnings:
        text = join_documents(documents, models[0].assets)
        while end < len(text):
            if len(_encode(models, text[:end])) >= wanted:
                return text[:end]
            end *= 2
    return text


def _encode(models: list[LanguageModel], text: str) -> list[int]:
    """The ids of `text`. If both models have a tokenizer, the two must agree."""
    with_tokenizer = [model for model in models if "tokenizer.json" in model.assets.files] or models
    first, *others = (model.tokenizer.encode(text) for model in with_tokenizer)
    if any(ids != first for ids in others):
        raise ValueError(
            "The models' tokenizers split this text differently, so their predictions cannot be "
            "compared. Evaluate each alone."
        )
    return first


def _window_sums(models: list[LanguageModel], window: Windows) -> np.ndarray:
    ids = jnp.asarray(window.ids)
    caches = [m.decoder.empty_cache(1, ids.shape[1], planned=window.tokens) for m in models]
    both = zip(models, caches, strict=True)
    states = [hidden_states(m.decoder, ids, None, cache)[0][0] for m, cache in both]
    targets, scored = np.roll(window.ids[0], -1), np.append(window.mask[0, 1:], False)
    sums = []
    for start in range(0, window.tokens - 1, _LOGIT_ROWS):
        part = slice(start, start + _LOGIT_ROWS)
        pairs = zip(models, states, strict=True)
        scores = _score(
            [logits(m.decoder.without_blocks(), x[part]) for m, x in pairs], targets[part]
        )
        sums.append(np.asarray(scores, np.float64)[:, scored[part]].sum(axis=1))
    return np.sum(sums, axis=0)


@jax.jit
def _score(all_logits: list[jax.Array], targets: jax.Array) -> jax.Array:
    """A row of each model's losses; then, for two models, rows of KL and of agreement."""
    log_probs = [jax.nn.log_softmax(z.astype(jnp.float32)) for z in all_logits]
    rows = [-jnp.take_along_axis(p, targets[:, None], axis=1)[:, 0] for p in log_probs]
    if len(log_probs) == 2:
        own, other = log_probs
        rows.append(jnp.sum(jnp.exp(other) * (other - own), axis=1))
        rows.append(jnp.equal(*(z.argmax(axis=1) for z in all_logits)).astype(jnp.float32))
    return jnp.stack(rows)
