"""What changes the logits before a draw: a bias, the penalties, and the user's own function."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jquant.generation.requests import Request
from jquant.models import parallel
from jquant.models.programs import program
from jquant.text.generation_config import PENALTIES
from pallas_kernels import next_power_of_2

_LEAST_BIASES = 64


class Edits(NamedTuple):
    """Each row's settings. The biases are ``[batch, entries]``, with -1 for an unused id."""

    prompt_length: jax.Array
    bias_ids: jax.Array
    bias_amounts: jax.Array
    repetition_penalty: jax.Array
    presence_penalty: jax.Array
    frequency_penalty: jax.Array


def bias_entries(requests: Sequence[Request]) -> int | None:
    """The size that their biases are padded to; None if none of them edits its logits."""
    if not any(request.edits_logits for request in requests):
        return None
    most = max(len(request.logit_bias) for request in requests)
    return max(_LEAST_BIASES, next_power_of_2(most))


def gather_edits(requests: Sequence[Request], entries: int) -> Edits:
    ids = np.full((len(requests), entries), -1, np.int32)
    amounts = np.zeros(ids.shape, np.float32)
    for row, request in enumerate(requests):
        ids[row, : len(request.logit_bias)] = list(request.logit_bias)
        amounts[row, : len(request.logit_bias)] = list(request.logit_bias.values())
    lengths = np.array([len(request.ids) for request in requests], np.int32)
    penalties = {n: np.array([r.settings[n] for r in requests], np.float32) for n in PENALTIES}
    return Edits(*jax.device_put((lengths, ids, amounts)), **jax.device_put(penalties))


@program(static_from=4)
def edit_logits(
    scores: jax.Array, history: jax.Array, edits: Edits, processor: Partial | None
) -> jax.Array:
    """float32 logits. `history` ``[batch, slots]`` holds each row's tokens so far, and then -1."""
    each_row = jax.vmap(_edit_row, in_axes=(0, 0, 0, None))
    return parallel.automatically(each_row, scores, history, edits, processor, like=scores)


def _edit_row(
    scores: jax.Array, history: jax.Array, edits: Edits, processor: Partial | None
) -> jax.Array:
    def add_up(ids: jax.Array, amounts: jax.Array | int) -> jax.Array:
        places = jnp.zeros(scores.shape, jnp.float32).at[ids]
        return places.add(amounts, mode="drop", wrap_negative_indices=False)

    places = edits.prompt_length + jnp.arange(len(history), dtype=jnp.int32)
    answer = history.at[places].get(mode="fill", fill_value=-1)
    x = scores.astype(jnp.float32) + add_up(edits.bias_ids, edits.bias_amounts)
    penalized = jnp.where(x > 0, x / edits.repetition_penalty, x * edits.repetition_penalty)
    x = jnp.where(add_up(history, 1) > 0, penalized, x)
    counts = add_up(answer, 1)
    x -= edits.frequency_penalty * counts + edits.presence_penalty * (counts > 0)
    return x if processor is None else processor(answer, x).astype(jnp.float32)


@program(static_from=4)
def remember(history: jax.Array, tokens: jax.Array, edits: Edits, drawn: jax.Array) -> jax.Array:
    """`history` with `tokens` ``[batch, 1]``, which follow `drawn` earlier new tokens."""
    is_next = jnp.arange(history.shape[1]) == (edits.prompt_length + drawn)[:, None]
    return jnp.where(is_next, tokens, history)
