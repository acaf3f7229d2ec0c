import dataclasses

import jax
import numpy as np
import pytest

from jquant.generation import limits
from tests.jquant.generation.shared import PAGED, greedy, logprobs_of
from tests.support import goldens, tiny

FIRST, SECOND = (tiny.token_ids(100, seed=seed).tolist() for seed in (1, 2))


def tokens_read(spy):
    total = sum(tokens for tokens, _ in spy.read)
    spy.read.clear()
    return total


def test_the_next_turn_reads_only_what_is_new(paged, spy):
    answer = paged.generate(FIRST, max_new_tokens=5, stop=[])
    turn = FIRST + answer + [7, 8, 9]
    assert tokens_read(spy) == 100
    [found] = paged.complete(turn, max_new_tokens=4)
    assert tokens_read(spy) == 8
    assert found.ids == greedy(turn, 4, PAGED)
    expected = logprobs_of(turn, found.ids, config=PAGED)
    np.testing.assert_allclose(found.model_logprobs, expected, atol=1e-4)


def test_another_question_reads_the_whole_pages_of_a_system_prompt_once(paged, spy):
    paged.generate(FIRST + SECOND, max_new_tokens=1)
    spy.read.clear()
    prompt = [*FIRST[:80], 1, 2, 3]
    assert paged.generate(prompt, max_new_tokens=3) == greedy(prompt, 3, PAGED)
    assert tokens_read(spy) == 83 - 64


def test_several_chats_go_on_in_one_call(paged, spy):
    paged.generate([FIRST, SECOND[:90]], max_new_tokens=2)
    spy.read.clear()
    turns = [[*FIRST, 1, 2], SECOND, FIRST[:3]]
    assert paged.generate(turns, max_new_tokens=3) == [greedy(turn, 3, PAGED) for turn in turns]
    assert tokens_read(spy) == 2 + 10 + 2


def test_a_window_is_kept_from_before_the_tokens_that_a_template_may_drop(model, spy):
    assert model.generate(FIRST, max_new_tokens=2) == greedy(FIRST, 2)
    assert spy.read == [(100, 128)]  # In one pass.
    spy.read.clear()
    turn, other = FIRST[:96] + SECOND[:9], FIRST[:63] + SECOND[:9]
    assert model.generate(turn, max_new_tokens=3) == greedy(turn, 3)
    assert tokens_read(spy) == 105 - 64
    assert model.generate(other, max_new_tokens=3) == greedy(other, 3)
    assert tokens_read(spy) == 72  # A window cannot be wound back.


def test_a_repeated_call_reads_the_same_pieces(paged, spy):
    def run(prompt):
        spy.read.clear()
        return paged.complete(prompt, max_new_tokens=2, temperature=1.0), list(spy.read)

    first, second = run(FIRST), run(FIRST + SECOND)
    assert [run(FIRST), run(FIRST + SECOND)] == [first, second]
    assert second[1] == [(100, 128)]


@pytest.mark.parametrize("option", [{"prefix_cache": False}, {"batch_invariant": True}])
def test_a_call_may_neither_keep_nor_use_anything(paged, spy, option):
    for prompt, options in (FIRST, option), ([*FIRST, 1], {}), ([*FIRST, 1, 2], option):
        paged.generate(prompt, max_new_tokens=1, **options)
        assert tokens_read(spy) == len(prompt)


def test_other_weights_use_nothing_and_memory_goes_with_its_model(paged, spy):
    paged.generate(FIRST, max_new_tokens=1)
    doubled = dataclasses.replace(paged.decoder, embedding=paged.decoder.embedding * 2)
    other, before = dataclasses.replace(paged, decoder=doubled), len(jax.live_arrays())
    other.generate([*FIRST, 1], max_new_tokens=1)
    assert tokens_read(spy) == 100 + 101
    assert len(jax.live_arrays()) > before
    embedding = doubled.embedding
    del other, doubled
    assert len(jax.live_arrays()) == before
    paged.clear_prefix_cache()
    assert len(jax.live_arrays()) < before and not embedding.is_deleted()


def test_numpy_weights_keep_nothing_since_they_may_change_in_place(paged, spy):
    on_host = jax.device_get(paged)
    for prompt in FIRST, [*FIRST, 1]:
        assert on_host.generate(prompt, max_new_tokens=1) == greedy(prompt, 1, PAGED)
        assert tokens_read(spy) == len(prompt)


def test_the_oldest_prompt_makes_room(paged, spy, monkeypatch):
    one = sum(array.nbytes for array in jax.tree.leaves(paged.init_cache(1, 128).layers))
    monkeypatch.setattr(limits.Limits, "prefix_cache_bytes", lambda *_: one)
    for prompt, read in (FIRST, 100), (SECOND, 100), ([*SECOND, 1], 1), ([*FIRST, 1], 101):
        paged.generate(prompt, max_new_tokens=1)
        assert tokens_read(spy) == read


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma4_per_layer_dense", "qwen3_5_ct_4bit"])
def test_states_and_shared_caches_are_kept_too(name, spy):
    model, first = goldens.model(name), [i % 64 for i in FIRST[:85]]
    alone = model.generate(first, max_new_tokens=4, prefix_cache=False)
    assert model.generate(first, max_new_tokens=4) == alone
    turn = [*first[:-3], 5, 6, 7, 8]
    for n in 1, 2:  # A fixed batch, and a continuous one.
        spy.read.clear()
        found = model.complete(turn, n=n, max_new_tokens=4, stop=[])[-1]
        assert tokens_read(spy) <= 86 - 64
        logprobs = jax.nn.log_softmax(model(np.array([turn + found.ids])))[0, 85:-1]
        expected = logprobs[np.arange(4), np.array(found.ids)]
        np.testing.assert_allclose(found.model_logprobs, expected, atol=1e-4)
