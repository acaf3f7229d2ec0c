"""The kernel's search, the jnp path, the sort and float64 agree on hard rows."""

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest

from pallas_kernels.sampling import levels, reference
from tests.pallas_kernels.sampling import oracle
from tests.pallas_kernels.sampling.internals import as_settings, kept, on_jnp_path, on_search

ROWS, VOCAB = 96, 4500
FILTERS = ("temperature", "top_k", "top_p", "min_p")


@hypothesis.settings(max_examples=6)
@hypothesis.given(st.integers(0, 2**32))
def test_all_agree_on_hard_rows(seed):
    logits, named = oracle.awkward_rows(ROWS, VOCAB, seed), oracle.random_settings(ROWS, seed)
    settings = as_settings(ROWS, **named)
    tokens = np.asarray(reference.sample(logits, settings))
    draws = on_jnp_path(logits, settings), on_search(logits, settings, extra="cut")[0]
    for draw in draws:
        np.testing.assert_array_equal(draw.token, tokens)
    np.testing.assert_array_equal(*(kept(logits, draw.cut)[tokens >= 0] for draw in draws))

    sets = kept(logits, draws[0].cut)
    for row in np.flatnonzero(
        (tokens >= 0) & (named["temperature"] > 0) & (logits < np.inf).all(1)
    ):
        own = {name: named[name][row].item() for name in FILTERS}
        # Float32 may put the cut one token off where a mass lies within 1e-6 of top_p.
        margin = 1e-6 * (own["top_p"] < 1)
        must, may = (
            oracle.kept(logits[row], **own | {"top_p": own["top_p"] + m}) for m in (-margin, margin)
        )
        assert (must <= sets[row]).all() and (sets[row] <= may).all(), (row, own)


def test_log_probabilities_at_a_model_s_vocabulary():
    """The first rows, flat, peaked and tied, each take one survey."""
    logits, settings = oracle.awkward_rows(16, 151936), as_settings(16, range(16), top_p=0.953)
    draw, counts = jax.device_get(on_search(logits, settings, extra="logprob"))
    oracle.check_logprobs(logits, draw.token, draw.logprob, top_p=0.953)
    assert counts[0].tolist() == [1, 0, 0, 0, 1] and counts[1:3, -1].tolist() == [1, 1]


def test_log_probabilities_leave_the_tokens_of_short_nuclei_alone():
    """There the winner is often the last token kept, or the first rejected."""
    logits = 4 * np.random.default_rng(0).standard_normal((ROWS, VOCAB), np.float32)
    logits[::2], top_p = oracle.bfloat16_values(logits[::2]), np.linspace(0.01, 0.99, ROWS)
    for step in range(8):
        settings = as_settings(ROWS, range(ROWS), step, top_p=top_p)
        draw = jax.device_get(on_search(logits, settings, extra="logprob")[0])
        np.testing.assert_array_equal(draw.token, on_jnp_path(logits, settings).token)
    oracle.check_logprobs(logits, draw.token, draw.logprob, top_p=settings.top_p)


@pytest.mark.parametrize(
    ("filters", "passes"),
    [({"top_p": 0.95}, 2.5), ({"top_p": 0.1}, 5), ({"top_k": 50, "top_p": 0.95}, 4.6)],
    ids=str,
)
def test_ordinary_rows_take_few_passes(filters, passes):
    logits = 2 * np.random.default_rng(0).standard_normal((ROWS, VOCAB), np.float32)
    settings = as_settings(ROWS, range(ROWS), **filters)
    draw, counts = on_search(logits, settings)
    np.testing.assert_array_equal(draw.token, on_jnp_path(logits, settings).token)
    assert np.sum(counts) / ROWS < passes


@hypothesis.given(st.lists(st.floats(width=32, allow_nan=False), min_size=8, max_size=8))
def test_levels_order_like_floats(values):
    x = np.array([*values, 0.0, -0.0, 1e-40, -1e-40, np.inf, -np.inf], np.float32)
    level = np.asarray(jax.jit(levels.level_of)(x))
    edge = np.asarray(jax.jit(levels.value_of)(level))
    flushed = np.where(abs(x) < np.finfo(np.float32).smallest_normal, 0, x)
    np.testing.assert_array_equal(level[:, None] > level, flushed[:, None] > flushed)
    np.testing.assert_array_equal(level[:, None] > level, x[:, None] > edge)
