"""Packed sequences, embeddings as input, hidden states and the loss."""

import numpy as np
import pytest
import scipy.special

from jquant.models import forward
from tests.support import goldens
from tests.support.reference_model import relative_error

GRANITE = "granite_dense"
MIXERS = ["gemma4_per_layer_dense", "qwen3_5_ct_4bit"]
# A row of padding, 13 tokens, padding within, and 20 tokens of another sequence.
PLACES = np.array([-1, *range(10), -1, 10, 11, 12, -1, *range(20)])
SEGMENTS = (np.arange(len(PLACES)) > 14).astype(int)


def packed(name):
    ids, expected = goldens.expected(goldens.family(name))
    options = {"attention_mask": PLACES[None] >= 0, "segment_ids": SEGMENTS[None]}
    return ids[SEGMENTS, PLACES][None], options, expected[SEGMENTS, PLACES]


@pytest.mark.parametrize(
    "name", [GRANITE, *(pytest.param(n, marks=pytest.mark.slow) for n in MIXERS)]
)
def test_packed_sequences_get_the_logits_that_they_get_alone(name):
    ids, options, expected = packed(name)
    logits = np.asarray(goldens.model(name)(ids, **options)[0])
    assert relative_error(logits[PLACES >= 0], expected[PLACES >= 0]) < 2e-5


def test_the_loss_is_the_cross_entropy_within_each_sequence(monkeypatch):
    monkeypatch.setattr(forward, "_MOST_LOGITS", 5 * 128)
    ids, options, _ = packed(GRANITE)
    whole, expected = goldens.expected(goldens.family(GRANITE))
    scores = scipy.special.log_softmax(np.float64(expected), axis=-1)
    wanted = [(0, t) for t in range(1, 13)] + [(1, t) for t in range(1, 17)]
    labels = np.where(PLACES < 17, ids, -100)
    loss = goldens.model(GRANITE).loss(ids, labels=labels, **options)
    assert loss == pytest.approx(-np.mean([scores[r, t - 1, whole[r, t]] for r, t in wanted]), 1e-5)


def test_embeddings_go_in_and_hidden_states_come_out():
    model, (ids, expected) = goldens.model(GRANITE), goldens.expected(goldens.family(GRANITE))
    stored = goldens.dense_checkpoint(GRANITE)
    table = np.float32(stored["model.embed_tokens.weight"])
    np.testing.assert_array_equal(model.embed(ids), table[ids])
    head = np.float32(stored.get("lm_head.weight", table)) / stored.config["logits_scaling"]
    assert relative_error(model.hidden_states(inputs_embeds=table[ids]) @ head.T, expected) < 1e-5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"input_ids": None}, "input_ids, or labels"),
        ({"inputs_embeds": np.ones((1, 2, 64))}, "not both"),
        ({"input_ids": None, "labels": [[1]], "inputs_embeds": np.ones((1, 1, 3))}, "time, 64"),
        ({"segment_ids": [[0]]}, "segment_ids"),
        ({"labels": [[1, 128]]}, "outside the vocabulary"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        goldens.model(GRANITE).loss(**{"input_ids": [[1, 2]], **arguments})
