"""Attention over a long prompt: by cuDNN on a GPU where it can, else in jnp."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jquant.layers.cache import Scores
from jquant.layers.contiguous_cache import ContiguousCache
from jquant.layers.rope import Rope, locate
from tests.support.reference_model import relative_error

TIME = 1024


def exact(q, k, v, window, sinks):
    """For q ``[time, heads, size]``, and k and v ``[time, size]``."""
    scores = q.swapaxes(0, 1) @ k.T / np.sqrt(k.shape[1])
    distance = np.arange(TIME)[:, None] - np.arange(TIME)
    weights = np.exp(scores) * ((distance >= 0) & (distance < (window or TIME)))
    sunk = 0 if sinks is None else np.exp(sinks)[:, None, None]
    return (weights / (weights.sum(-1, keepdims=True) + sunk) @ v).swapaxes(0, 1)


@pytest.mark.parametrize(
    ("head_dim", "dtype", "window", "has_sinks"),
    [
        (8, "float32", 300, True),
        pytest.param(64, "bfloat16", None, True, marks=pytest.mark.gpu),
        pytest.param(64, "bfloat16", 128, True, marks=pytest.mark.gpu),
        pytest.param(96, "float16", None, False, marks=pytest.mark.gpu),
        pytest.param(256, "bfloat16", 200, False, marks=pytest.mark.gpu),
        pytest.param(512, "bfloat16", None, False, marks=pytest.mark.gpu),
    ],
)
def test_it_matches_float64(head_dim, dtype, window, has_sinks):
    qkv = np.random.default_rng(0).normal(size=(1, TIME, 4, head_dim)).astype(jnp.dtype(dtype))
    # These take most of the mass, so the result shows any rounding of the mass's logarithm.
    sinks = np.array([8.0, 9.0], np.float32) if has_sinks else None

    @jax.jit
    def attend(q, k, v):
        cache = ContiguousCache(*jnp.zeros((2, 1, 1, TIME, head_dim), dtype))
        at = locate(np.arange(TIME)[None], None, Rope((0.0,))).as_prompt()
        return cache.attend(q, k, v, at, Scores(head_dim**-0.5, window, sinks), None)

    mixed, cache = attend(*np.split(qkv, [2, 3], axis=2))
    q, k, v = (x.astype("f8") for x in (qkv[0, :, :2], qkv[0, :, 2], qkv[0, :, 3]))
    bound = max(1e-5, 0.6 * float(jnp.finfo(dtype).eps))  # Three roundings give about 0.4 eps.
    assert relative_error(mixed[0], exact(q, k, v, window, sinks)) < bound
    np.testing.assert_array_equal(np.asarray(cache, "f8")[:, 0, 0], [k, v])
