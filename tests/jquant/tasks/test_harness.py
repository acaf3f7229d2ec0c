import types

import pytest

from tests.jquant.generation.shared import as_text, greedy, logprobs_of, tiny_model
from tests.support import tiny

pytest.importorskip("lm_eval", reason="needs the lm-eval extra")


@pytest.fixture
def harness():
    from lm_eval.api.registry import get_model

    import jquant.tasks.harness  # noqa: F401

    arguments = {"pretrained": tiny_model(), "max_length": 16}
    return get_model("jquant").create_from_arg_obj(arguments, {"batch_size": 1, "device": "cuda"})


def requests(*arguments):
    return [types.SimpleNamespace(args=args) for args in arguments]


def total(context, continuation):
    return pytest.approx(logprobs_of(list(context), list(continuation)).sum(), abs=1e-3)


def test_a_long_context_loses_its_beginning(harness):
    long = "0123456789abcdefghij"
    found = harness.loglikelihood(requests(("Hi ", "you"), ("", "a"), (long, "kl")))
    expected = total([tiny.BOS, *b"Hi"], b" you"), total([tiny.BOS], b"a")
    assert found == [(each, False) for each in (*expected, total(long[-15:].encode(), b"kl"))]
    with pytest.raises(ValueError, match="20 tokens, but max_length is 16"):
        harness.loglikelihood(requests(("a", long)))


def test_each_token_of_a_long_text_is_scored_once(harness):
    ids = [tiny.BOS, *b"0123456789abcdefghij"]
    [found] = harness.loglikelihood_rolling(requests(("0123456789abcdefghij",)))
    assert found - logprobs_of([tiny.BOS], ids[:16]).sum() == total(ids[4:16], ids[16:])


def test_generation_is_greedy_unless_the_task_samples(harness):
    text = as_text(greedy([tiny.BOS, *b"Hi"], 12))
    stop = next(c for c in text[2:] if c.isascii())
    options = [{"until": ""}, {"until": [stop]}, {"do_sample": True, "temperature": 9.0}]
    found = harness.generate_until(requests(*(("Hi", o | {"max_gen_toks": 12}) for o in options)))
    assert found[:2] == [text, text.partition(stop)[0]]
    assert found[2] != text
    with pytest.raises(TypeError, match="num_beams"):
        harness.generate_until(requests(("Hi", {"max_gen_toks": 1, "num_beams": 4})))


def test_a_chat_may_be_left_open(harness):
    chat = [{"role": "user", "content": "Hi"}]
    assert harness.apply_chat_template(chat) == "<s>[user]Hi[assistant]"
    assert harness.apply_chat_template(chat, add_generation_prompt=False) == "<s>[user]Hi"
    assert harness.chat_template(True) == tiny.TEMPLATE
