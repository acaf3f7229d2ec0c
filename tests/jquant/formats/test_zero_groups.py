"""A group of zeros is exact under any scale, so it fits the formats that store float16 scales."""

import hypothesis
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

import jquant
from tests.support.checkpoints import NAME, assert_exact, read_settings, weight


def with_zero_groups(seed, shuffled=False):
    """As rounding leaves them in bfloat16: the least normal scale, and a zero point of 0."""
    w = weight(seed=seed, shuffled=shuffled)
    empty = np.random.default_rng(seed).random(w.scales.shape) < 0.3
    empty[0, 0] = True
    w.scales = np.where(empty, 2.0**-126, w.scales.astype(np.float32)).astype(jnp.bfloat16)
    w.zeros[empty], w.codes[empty[:, w.g_idx]] = 0, 0
    return w


@hypothesis.given(
    seed=st.integers(0, 2**16),
    case=st.sampled_from([("gptq", False), ("gptq", True), ("gptq_v2", False), ("awq", False)]),
)
def test_they_are_saved_exactly(tmp_path_factory, seed, case):
    (format, shuffled), folder = case, tmp_path_factory.mktemp("out")
    w = with_zero_groups(seed, shuffled)
    jquant.save({NAME: w.pack()}, folder, format=format)
    assert read_settings(folder).get("format", "awq") == format
    assert_exact(jquant.load(folder, cache=False)[NAME], w)


def test_one_weight_that_is_not_zero_is_not_rounded_away(tmp_path):
    w = with_zero_groups(0)
    w.codes[0, 31] = 1
    with pytest.raises(ValueError, match="float16 scales"):
        jquant.save({NAME: w.pack()}, tmp_path, format="awq")
