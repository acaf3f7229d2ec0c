"""Cuts tokens into windows. A model reads each window without seeing the others."""

import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jquant.checkpoint import progress
from jquant.language_model import LanguageModel
from jquant.models import inputs
from jquant.models.spec import ModelSpec
from jquant.text.corpus import join_documents, read_documents

WINDOW = 512
SAMPLES = 128

_CPU_GENERATED_SAMPLES = 16
_GENERATION_BATCH = 32
_MOST_CHARACTERS_PER_TOKEN = 16  # A generous bound on the average over a window.


class Windows(NamedTuple):
    """int32 `ids` ``[windows, time]``, and a `mask` that is False for the padding at their ends."""

    ids: np.ndarray
    mask: np.ndarray

    @classmethod
    def of(cls, rows: Sequence[Any]) -> "Windows":
        lengths = np.array([len(row) for row in rows])
        mask = np.arange(lengths.max()) < lengths[:, None]
        ids = np.zeros(mask.shape, np.int32)
        ids[mask] = np.concatenate(rows)
        return cls(ids, mask)

    @property
    def tokens(self) -> int:
        return int(self.mask.sum())

    def batches(self, most: int) -> Iterator["Windows"]:
        """Batches of one shape, with up to `most` windows each and the least padding."""
        count = -(-len(self.ids) // most)
        padded = (np.pad(x, [(0, -len(x) % count), (0, 0)]) for x in self)
        return map(Windows, *(np.split(x, count) for x in padded))


def check_window(window: int | None, *configs: ModelSpec) -> int:
    """The window's length: by default `WINDOW`, or the context limit if that is less."""
    limit = min(config.context_limit for config in configs)
    if window is None:
        return min(WINDOW, limit)
    if not 2 <= inputs.check_size("window", window) <= limit:
        raise ValueError(f"window must be from 2 to the context limit of {limit}; got {window}.")
    return int(window)


def as_text(source: Any, model: LanguageModel) -> str | None:
    """The text of a string, a list of strings or a file's path; None for anything else."""
    if isinstance(source, os.PathLike):
        return join_documents(read_documents(source), model.assets)
    if isinstance(source, str):
        if os.path.isfile(source):
            raise ValueError(f"A string is taken as text: to read {source}, pass a pathlib.Path.")
        return source
    if isinstance(source, list | tuple) and all(isinstance(item, str) for item in source):
        return join_documents(list(source), model.assets)
    return None


def token_rows(source: Any, model: LanguageModel, window: int | None) -> list[np.ndarray]:
    """Checks token ids and cuts them into windows.

    Ids that are already in rows are cut only where a row exceeds `window` or the context limit.
    """
    listed = isinstance(source, list | tuple)
    if not listed and not isinstance(source, np.ndarray | jax.Array):
        raise TypeError(
            "Expected text, a list of texts, a pathlib.Path or token ids; "
            f"got {type(source).__name__}."
        )
    flat = not any(np.ndim(item) for item in source[:1]) if listed else source.ndim < 2
    rows = [np.asarray(source)] if flat else list(source if listed else np.asarray(source))
    length = check_window(window, model.config) if flat or window else model.config.context_limit
    return [
        piece
        for row in rows
        if np.size(row)
        for piece in cut(
            inputs.check_tokens(np.asarray(row)[None], None, model.config)[0][0], length
        )
    ]


def cut(ids: Sequence[int] | np.ndarray, length: int) -> list[np.ndarray]:
    return [np.asarray(ids[start : start + length]) for start in range(0, len(ids), length)]


def calibration_windows(
    model: LanguageModel, source: Any, samples: int | None, window: int | None, seed: int
) -> Windows:
    """See `jquant.quantize_model`."""
    samples = None if samples is None else inputs.check_size("samples", samples)
    length = check_window(window, model.config)
    if source is None:
        usual = _CPU_GENERATED_SAMPLES if jax.default_backend() == "cpu" else SAMPLES
        return Windows.of(_generate(model, samples or usual, length, seed))
    if (text := as_text(source, model)) is not None:
        rows = token_rows(_text_rows(model, text, samples or SAMPLES, length), model, length)
    else:
        rows = token_rows(source, model, window)
        rows = _spread(rows, samples or len(rows))
    if not rows:
        raise ValueError(
            "The calibration text is empty. Give some, or leave it out to have the model write it."
        )
    return Windows.of(rows)


def _text_rows(model: LanguageModel, text: str, samples: int, length: int) -> list[np.ndarray]:
    """Windows from all over the text. Each starts as a prompt would, with any BOS token."""
    prefix, encode = _prefix(model), model.tokenizer.encode
    room = max(1, length - len(prefix))
    if not text.strip():
        return []
    if (stride := len(text) // samples) > (span := room * _MOST_CHARACTERS_PER_TOKEN):
        pieces = (text[i * stride : i * stride + span] for i in range(samples))
        rows = [np.array(encode(piece, add_special_tokens=False)[:room]) for piece in pieces]
    else:
        rows = _spread(cut(encode(text, add_special_tokens=False), room), samples)
    rows = [row[len(prefix) :] if row[: len(prefix)].tolist() == prefix else row for row in rows]
    return [np.array([*prefix, *row], np.int32) for row in rows]


def _spread(rows: list[np.ndarray], most: int) -> list[np.ndarray]:
    return rows if len(rows) <= most else [rows[i * len(rows) // most] for i in range(most)]


def _prefix(model: LanguageModel) -> list[int]:
    """The BOS token, if the tokenizer adds one."""
    if "tokenizer.json" not in model.assets.files:
        return []
    marked, plain = (model.tokenizer.encode("a", add_special_tokens=add) for add in (True, False))
    return marked[:1] if marked[:1] != plain[:1] else []


def _generate(model: LanguageModel, samples: int, length: int, seed: int) -> list[list[int]]:
    """Text that the model writes itself. Each sample starts with a random token, for variety."""
    if not isinstance(seed, int | np.integer):
        raise TypeError(f"seed must be an integer; got {seed!r}.")
    random, prefix = np.random.default_rng(int(seed) % 2**64), _prefix(model)
    rows = [[*prefix, i] for i in random.integers(model.config.vocab_size, size=samples).tolist()]
    new = length - len(rows[0])
    if new <= 0:
        return rows
    unfiltered: dict[str, Any] = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
    unfiltered |= {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
    unfiltered |= {"logit_bias": {}}
    with progress.bar("Generating text", samples * new, " tokens") as bar:
        for start in range(0, samples, _GENERATION_BATCH):
            batch, key = rows[start : start + _GENERATION_BATCH], int(random.integers(2**63))
            prompts = [list(row) for row in batch]
            for token in model.stream(prompts, max_new_tokens=new, seed=key, stop=[], **unfiltered):
                batch[token.request].append(token.id)
                bar.update()
    return rows
