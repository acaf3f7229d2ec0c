"""Two tiny models for these tests, so that they share their programs."""

import dataclasses
import functools

import numpy as np
import scipy.special

from jquant.text.assets import Assets
from tests.support import reference_model, tiny

CONFIG = tiny.config("mistral", sliding_window=6)
PAGED = tiny.config(max_position_embeddings=512)
WEIGHTS = tiny.weights(CONFIG)
PROMPTS = [tiny.token_ids(n, seed=n).tolist() for n in (9, 1, 30)]
PROMPT = PROMPTS[0]


@functools.cache
def tiny_model():
    return tiny.model(CONFIG, files=tiny.tokenizer_files(chat_template=tiny.TEMPLATE))


@functools.cache
def paged_model():
    """The same weights with no window, so that every layer is paged."""
    return tiny.model(PAGED, WEIGHTS)


def greedy(prompt, count, config=CONFIG):
    return reference_model.greedy(config, WEIGHTS, prompt, count)


def logits_of(prompt, ids, config=CONFIG):
    """In float64, the logits that each of `ids` was drawn from."""
    return reference_model.logits(config, WEIGHTS, [*prompt, *ids])[len(prompt) - 1 : -1]


def logprobs_of(prompt, ids, temperature=1, config=CONFIG):
    logprobs = scipy.special.log_softmax(logits_of(prompt, ids, config) / temperature, axis=-1)
    return logprobs[np.arange(len(ids)), ids]


def as_text(ids):
    return bytes(i for i in ids if i < 256).decode(errors="replace")


def with_defaults(model, **generation_config):
    files = tiny.as_files({"generation_config.json": generation_config})
    return dataclasses.replace(model, assets=Assets(CONFIG, model.assets.files | files))
