import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jquant.layers import delta_rule
from tests.support import goldens
from tests.support.reference_model import relative_error

TIME = 2 * delta_rule.CHUNK + 7
by_chunks = jax.jit(delta_rule.by_chunks)


@given(st.integers(0, 99), st.sampled_from([0.01, 1, 30]), st.sampled_from([0, 0.05]))
def test_chunks_follow_the_recurrence_in_float64(seed, forgetting, restarts):
    rng = np.random.default_rng(seed)
    (q, k), v, start = rng.normal(size=(2, TIME, 8)), rng.normal(size=(TIME, 4)), np.ones((8, 4))
    k /= np.linalg.norm(k, axis=1, keepdims=True)
    decay, beta = -forgetting * rng.random(TIME), rng.random(TIME)
    restart, state, outputs = rng.random(TIME) < restarts, start, []
    for t in range(TIME):
        state = state * np.exp(decay[t]) * (not restart[t])
        state = state + np.outer(k[t], beta[t] * (v[t] - k[t] @ state))
        outputs.append(q[t] @ state)
    tokens = delta_rule.Tokens(*(x[None, None] for x in (q, k, v, decay, beta, restart)))
    found, last = by_chunks(start[None, None], tokens)
    assert relative_error(found[0, 0], np.array(outputs)) < 1e-4
    assert relative_error(last[0, 0], state) < 1e-4


@pytest.mark.slow
def test_padding_anywhere_changes_no_state():
    model = goldens.model("qwen3_5_ct_4bit")
    ids, expected = goldens.expected(goldens.family("qwen3_5_ct_4bit"))
    rng, cache, read = np.random.default_rng(0), model.init_cache(2, 40), np.zeros((2, 1), int)
    for share in 0.5, 0, 0.2, 0.9:
        mask = rng.random((2, 10)) < share
        places = read + mask.cumsum(axis=1) - mask
        chunk = np.where(mask, np.take_along_axis(ids, places, 1), 3)
        logits, cache = model.decode(chunk, cache, attention_mask=mask)
        wanted = np.take_along_axis(expected, places[..., None], 1)
        np.testing.assert_allclose(np.asarray(logits)[mask], wanted[mask], atol=5e-4)
        read += mask.sum(axis=1, keepdims=True)
