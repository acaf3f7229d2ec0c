"""`complete`, `score` and the progress bar."""

import dataclasses

import jax
import numpy as np
import pytest

from jquant.checkpoint import progress
from jquant.generation import scoring
from jquant.text.assets import Assets
from tests.jquant.generation.shared import (
    CONFIG,
    PROMPT,
    PROMPTS,
    WEIGHTS,
    as_text,
    greedy,
    logprobs_of,
)
from tests.jquant.text import samples
from tests.support import tiny
from tests.support.compiling import compilations


def test_samples_come_with_their_text_and_both_logprobs(model):
    options = {"max_new_tokens": [5, 0], "temperature": 2.0, "seed": 3, "stop": []}
    first, second = model.complete(PROMPTS[:2], n=4, **options)
    assert second == [("", [], "length", [], [])] * 4
    assert len({tuple(sample.ids) for sample in first}) == 4
    assert first[0].ids == model.generate(PROMPTS[:2], **options)[0]
    for text, ids, finish, logprobs, model_logprobs in first:
        assert (text, len(ids), finish) == (as_text(ids), 5, "length")
        np.testing.assert_allclose(logprobs, logprobs_of(PROMPT, ids, 2), atol=1e-4)
        np.testing.assert_allclose(model_logprobs, logprobs_of(PROMPT, ids), atol=1e-4)


def test_one_prompt_gives_a_list_and_needs_no_tokenizer(model):
    mute, ids = dataclasses.replace(model, assets=Assets(CONFIG, {})), greedy(PROMPT, 4)
    [found] = mute.complete(PROMPT, max_new_tokens=9, stop=ids[-1])
    assert found[:4] == ("", ids, "stop", [0] * 4)
    assert model.complete([], max_new_tokens=1) == model.score([], []) == []
    with pytest.raises(ValueError, match="n must be a positive integer"):
        model.complete(PROMPT, n=0, max_new_tokens=1)


def test_scores_match_float64_from_a_few_logits_at_a_time(model):
    prompts = [PROMPT, [1], PROMPTS[2], [5, 6], PROMPT]
    completions = [tiny.token_ids(n, seed=n).tolist() for n in (100, 100, 98, 0, 1)]
    scores = model.score(prompts, completions)
    assert [(row.dtype, len(row)) for row in scores] == [("float32", len(c)) for c in completions]
    for prompt, ids, row in zip(prompts, completions, scores, strict=True):
        np.testing.assert_allclose(row, logprobs_of(prompt, ids), atol=1e-4)
    assert model.score(PROMPT, completions[4]).tolist() == scores[4].tolist()
    assert model.score(PROMPT, []).shape == (0,)
    [best, other] = scoring.score_ids(
        model.decoder, [(PROMPT, greedy(PROMPT, 3)), (PROMPT, [*greedy(PROMPT, 1), 0])], 1, False
    )
    assert (best.is_greedy.tolist(), other.is_greedy.tolist()) == ([True] * 3, [True, False])


def test_text_is_scored_after_the_template_or_without_it(model):
    yes, no = model.score("Hi", ["yes", "no"])
    chat = [tiny.BOS, *b"[user]Hi[assistant]"]
    np.testing.assert_allclose(yes, logprobs_of(chat, list(b"yes")), atol=1e-4)
    np.testing.assert_allclose(no, logprobs_of(chat, list(b"no")), atol=1e-4)
    plain = model.score("Hi", "no", chat=False)
    np.testing.assert_allclose(plain, logprobs_of([tiny.BOS, *b"Hi"], list(b"no")), atol=1e-4)


def test_a_completion_gets_no_space_of_its_own():
    assets = Assets({}, samples.files(samples.SENTENCEPIECE))
    prompt = scoring.Prompt(assets.tokenizer.encode("one"), "one")
    for text in " two", ", two":
        ids = scoring._encode_completion(text, "", prompt, assets)
        assert assets.tokenizer.decode(prompt.ids + ids) == "one" + text


@pytest.mark.parametrize(
    ("prompts", "completions", "message"),
    [
        ([[1], [2]], [[1]], "2 prompts, but 1 completions"),
        ([[1], [2]], "ab", "a list with an entry for each prompt"),
        ([[1], []], [[1], [2]], "Prompt 1 is empty"),
        ([[1], [2]], [[1], [258]], "Completion 1 holds token id 258"),
        ([[1], [2]], ["a", None], "Completion 1 must be a string"),
        ([1] * 100, [1] * 29, "129 tokens.* limit is 128"),
    ],
)
def test_a_bad_pair_is_named(model, prompts, completions, message):
    with pytest.raises((ValueError, TypeError), match=message):
        model.score(prompts, completions)


def test_nan_scores_are_an_error():
    broken = WEIGHTS | {"model.norm.weight": np.full(64, np.nan, np.float16)}
    with pytest.raises(ValueError, match="NaN logits for completion 0"):
        tiny.model(CONFIG, broken).score(PROMPT, [1])


def test_new_weights_compile_nothing(model):
    def run(model):
        found = model.complete(PROMPT, n=4, max_new_tokens=3, temperature=1.0)
        return found, model.score(PROMPT, [1]).tolist()

    before, trained = run(model), jax.tree.map(lambda w: jax.device_put(np.asarray(w) * 2), model)
    with compilations() as compiled:
        assert run(trained) != before
    assert not compiled


def test_a_long_call_shows_a_bar_unless_it_streams(model, monkeypatch, capsys):
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    monkeypatch.setattr(progress.constants, "HF_HUB_DISABLE_PROGRESS_BARS", None)
    model.generate(PROMPTS, max_new_tokens=2)
    assert "3/3" in capsys.readouterr().err
    model.generate(PROMPTS, max_new_tokens=2, progress=False)
    model.generate(PROMPT, max_new_tokens=2)
    list(model.stream(PROMPTS, max_new_tokens=2))
    assert capsys.readouterr().err == ""
    list(model.stream(PROMPT, max_new_tokens=2, progress=True))
    assert "1/1" in capsys.readouterr().err
