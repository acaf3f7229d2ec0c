"""Whole sequences through a decoder, with no cache to keep: for logits, and for training."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jquant.layers.contiguous_cache import split_time
from jquant.models import inputs, parallel
from jquant.models.decoder import Decoder, hidden_states, logits

_MOST_LOGITS = 2**25  # That the loss holds at a time: 128 MiB of float32.


class Sequences(NamedTuple):
    """A checked batch. `mask` is False for padding; `embeds` take the place of the embedding."""

    ids: jax.Array
    mask: jax.Array | None
    embeds: jax.Array | None
    segments: jax.Array | None


def check(
    decoder: Decoder, input_ids: Any, attention_mask: Any, inputs_embeds: Any, segment_ids: Any
) -> Sequences:
    """Takes the arguments of `LanguageModel.__call__`."""
    spec, embeds = decoder.spec, None
    if inputs_embeds is not None:
        embeds = inputs.check_embeds(inputs_embeds, input_ids is not None, spec).astype(
            decoder.dtype
        )
        input_ids = jnp.zeros(embeds.shape[:2], jnp.int32) if input_ids is None else input_ids
    elif input_ids is None:
        raise TypeError("Give input_ids or inputs_embeds.")
    ids, mask = inputs.check_tokens(input_ids, attention_mask, spec)
    if embeds is not None and embeds.shape[:2] != ids.shape:
        raise ValueError(f"inputs_embeds is {list(embeds.shape)}, but input_ids {list(ids.shape)}.")
    segments = None if segment_ids is None else inputs.check_like("segment_ids", segment_ids, ids)
    return Sequences(ids, mask, embeds, segments)


def last_outputs(decoder: Decoder, batch: Sequences, remat: bool) -> jax.Array:
    """The last block's, ``[batch, time, hidden]``."""
    ids, mask, embeds, segments = batch
    cache, first = decoder.empty_cache(len(ids), ids.shape[1], shared=True), None
    if segments is not None or (cache.planned is not None and mask is not None):
        first, lengths = _bounds(batch)
        cache = cache if cache.planned is None else dataclasses.replace(cache, planned=lengths)
    first = None if segments is None else first
    return hidden_states(decoder, ids, mask, cache, embeds=embeds, first=first, remat=remat)[0]


def loss(decoder: Decoder, batch: Sequences, labels: Any, remat: bool) -> jax.Array:
    """See `LanguageModel.loss`."""
    labels = batch.ids if labels is None else inputs.check_labels(labels, batch.ids, decoder.spec)
    x = last_outputs(decoder, batch, remat)
    return _mean_loss(decoder.without_blocks(), x, batch._replace(embeds=None), labels)


@jax.jit
def _bounds(batch: Sequences) -> tuple[jax.Array, jax.Array]:
    """For each token, the offset at which its sequence begins, and that sequence's length."""

    def stage(batch: Sequences) -> tuple[jax.Array, jax.Array]:
        is_token, starts = _starts(batch)
        after = jnp.cumsum(is_token, axis=1, dtype=jnp.int32)
        first = lax.cummax(jnp.where(starts, after - 1, 0), axis=1)
        ends = jnp.where(starts, after - 1, after[:, -1:])
        ends = jnp.concatenate([ends[:, 1:], after[:, -1:]], axis=1)
        return first, lax.cummin(ends, axis=1, reverse=True) - first

    return parallel.automatically(stage, batch, like=(batch.ids, batch.ids))


def _starts(batch: Sequences) -> tuple[jax.Array, jax.Array]:
    """Which places hold a token, and which the first token of a sequence."""
    is_token = jnp.ones(batch.ids.shape, bool) if batch.mask is None else batch.mask
    previous = _previous(is_token)
    starts = previous < 0
    if batch.segments is not None:
        starts |= batch.segments != jnp.take_along_axis(batch.segments, previous.clip(0), axis=1)
    return is_token, is_token & starts


def _previous(is_token: jax.Array) -> jax.Array:
    """The place of the last token before each place; -1 if there is none."""
    places = jnp.where(is_token, jnp.arange(is_token.shape[1], dtype=jnp.int32), -1)
    return jnp.pad(lax.cummax(places, axis=1)[:, :-1], ((0, 0), (1, 0)), constant_values=-1)


@jax.jit
def _mean_loss(decoder: Decoder, x: jax.Array, batch: Sequences, labels: jax.Array) -> jax.Array:
    def stage(decoder: Decoder, x: jax.Array, batch: Sequences, labels: jax.Array) -> jax.Array:
        is_token, starts = _starts(batch)
        counts = is_token & ~starts & (labels >= 0)
        x = jnp.take_along_axis(x, _previous(is_token).clip(0)[..., None], axis=1)

        @jax.checkpoint  # Else a gradient would keep every chunk's logits.
        def summed(chunk: tuple[jax.Array, ...]) -> jax.Array:
            x, labels, counts = chunk
            scores = jax.nn.log_softmax(logits(decoder, x).astype(jnp.float32))
            chosen = jnp.take_along_axis(scores, labels.clip(0)[..., None], axis=-1)
            return -jnp.where(counts, chosen[..., 0], 0).sum()

        rows, time = labels.shape
        chunks = -(-time // max(1, _MOST_LOGITS // (rows * decoder.spec.vocab_size)))

        by_chunk = tuple(split_time(array, chunks) for array in (x, labels, counts))
        total = lax.map(summed, by_chunk).sum()
        return total / counts.sum().clip(1)

    return parallel.automatically(stage, decoder, x, batch, labels, like=jnp.float32(0))
