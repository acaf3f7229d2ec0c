import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

from tests.jquant.generation.shared import PROMPT, PROMPTS, greedy, logits_of, with_defaults
from tests.support.compiling import compilations

# Greedy, from transformers 5.27.1 in float32, which calls the bias sequence_bias.
PENALIZED = [54, 44, 177, 113, 51, 96, 165, 130, 215, 243, 60, 37, 91, 231, 137, 200, 144, 8]
ENCOURAGED = [54, 54, 54, 54, 54, 173, 228, 246, 228, 228, 135, 228, 135, 135, 135, 135, 135, 135]
BIASED = [40, 7, 7, 7, 116, 7, 248, 213, 7, 159, 7, 218, 254, 121, 257]


def test_the_bias_and_the_repetition_penalty_match_transformers(model):
    columns = {"repetition_penalty": [1.8, 0.6, 1.5, None]}
    columns["logit_bias"] = [None, {}, {7: 9, 40: 6.0}, None]
    expected = [PENALIZED, ENCOURAGED, BIASED, greedy(PROMPT, 17)]
    assert model.generate([PROMPT] * 4, max_new_tokens=[18, 18, 18, 17], **columns) == expected


def test_they_come_from_generation_config_and_leave_a_model_greedy(model):
    stored = with_defaults(model, repetition_penalty=1.5, logit_bias={"7": 9, "40": 6})
    assert stored.generate(PROMPT, max_new_tokens=18) == BIASED
    assert stored.generate(PROMPT, max_new_tokens=18, logit_bias={}, repetition_penalty=1.8) == (
        PENALIZED
    )
    for key in "repetition_penalty", "presence_penalty", "logit_bias":
        with pytest.raises((ValueError, TypeError), match=key):
            with_defaults(model, **{key: "much"}).stream(PROMPT, max_new_tokens=1)


def test_each_edit_in_its_order_matches_float64(model):
    stored = with_defaults(model, presence_penalty=-3.0, frequency_penalty=0.7)
    bias = {PROMPT[0]: 5.0, 54: -np.inf}
    settings = {"logit_bias": bias, "repetition_penalty": 1.3, "temperature": 0.5}
    [found] = stored.complete(PROMPT, max_new_tokens=40, stop=[], **settings)
    assert max(np.bincount(found.ids)) > 2
    for i, x in enumerate(logits_of(PROMPT, found.ids)):
        token, counts = found.ids[i], np.bincount(np.array(found.ids[:i], int), minlength=len(x))
        assert found.model_logprobs[i] == pytest.approx(x[token] - np.logaddexp.reduce(x), abs=1e-4)
        x[list(bias)] += list(bias.values())
        for seen in {*PROMPT, *found.ids[:i]}:
            x[seen] *= 1 / 1.3 if x[seen] > 0 else 1.3
        x = (x + 3.0 * (counts > 0) - 0.7 * counts) / 0.5
        assert found.logprobs[i] == pytest.approx(x[token] - np.logaddexp.reduce(x), abs=1e-4)


def count_up(step, ids, logits):
    """A grammar: each token is `step` more than the one before."""
    wanted = jnp.maximum(ids.max(), 0) + step
    return jnp.where(jnp.arange(len(logits)) == wanted, logits, -jnp.inf)


def test_a_processor_sees_its_own_answer_and_its_arrays_may_change(model):
    def run(step):
        processors = [Partial(count_up, jnp.int32(step))] * 3 + [None]
        options = {"logits_processor": processors, "logit_bias": {200: 1e6}}
        return model.generate([*PROMPTS, PROMPT], max_new_tokens=3, **options)

    assert run(2) == [[2, 4, 6]] * 3 + [[200] * 3]
    with compilations() as compiled:
        assert run(5)[:3] == [[5, 10, 15]] * 3
    assert not compiled


def test_ruling_out_every_token_is_an_error(model):
    with pytest.raises(ValueError, match=r"ruled out every token.* new token 1 of prompt 0"):
        model.generate(PROMPT, max_new_tokens=2, logit_bias=dict.fromkeys(range(258), -np.inf))


@pytest.mark.slow
def test_an_accelerator_keeps_no_trace_of_a_users_function(model, tmp_path, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr("jquant.models.trace_cache._root", lambda: str(tmp_path))
    for invariant in False, True:
        options = {"max_new_tokens": 6, "batch_invariant": invariant}
        ids = model.generate(PROMPT, logits_processor=lambda *xs: count_up(3, *xs), **options)
        assert ids == [3, 6, 9, 12, 15, 18]
    assert not list(tmp_path.glob("*/decode_steps*"))
    assert model.generate(PROMPT, max_new_tokens=18, repetition_penalty=1.8) == PENALIZED
    assert list(tmp_path.glob("*/decode_steps*"))
