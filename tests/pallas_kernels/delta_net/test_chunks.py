"""The delta rule for many tokens, against its recurrence in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pallas_kernels import DeltaRuleTokens, delta_rule
from tests.pallas_kernels.conftest import interpreted_and_on_gpu
from tests.support.machine_code import check, compile_kernels, count_kernels
from tests.support.repeats import repeats
from tests.support.weights import relative_error

by_name = functools.partial(delta_rule, implementation="mosaic_gpu")


def random_tokens(batch, time, heads, dtype, sizes=(128, 128), forgetting=0.05, seed=0):
    """A state and tokens. The keys are alike, so each token's write depends on the earlier ones."""
    rng, by_value_head = np.random.default_rng(seed), (batch, time, heads[1])
    q, k = rng.standard_normal((2, batch, time, heads[0], sizes[0]), np.float32) + 1
    k /= np.linalg.norm(k, axis=-1, keepdims=True)
    v = rng.standard_normal((*by_value_head, sizes[1]), np.float32)
    decay, beta = rng.random((2, *by_value_head), np.float32)
    qkv = (x.astype(jnp.dtype(dtype)) for x in (q, k, v))
    state = rng.standard_normal((batch, heads[1], *sizes), np.float32)
    return state, DeltaRuleTokens(*qkv, -np.float32(forgetting) * decay, beta)


def check_rule(results, state, tokens, tolerance=None):
    """By default, within a few roundings to the tokens' dtype."""
    q, k, v, decay, beta = (np.asarray(x, np.float64) for x in tokens[:5])
    state, outputs = state.astype(np.float64), np.zeros_like(v)
    for row, t, head in np.ndindex(beta.shape):
        at, shared = (row, t, head), (row, t, head * k.shape[2] // v.shape[2])
        s = state[row, head]
        s *= np.exp(decay[at]) * (tokens.restart is None or not tokens.restart[row, t])
        s += np.outer(k[shared], beta[at] * (v[at] - k[shared] @ s))
        outputs[at] = q[shared] @ s
    assert (results[0].dtype, results[1].dtype) == (tokens.v.dtype, np.float32)
    for found, exact in zip(results, (outputs, state), strict=True):
        assert relative_error(found, exact) < (tolerance or 2 * jnp.finfo(tokens.v.dtype).eps)


@given(st.integers(0, 99), st.sampled_from([0.01, 1, 30]), st.sampled_from([0, 0.05]))
def test_the_jnp_path(seed, forgetting, restarts):
    state, tokens = random_tokens(1, 135, (2, 4), "float32", (8, 4), forgetting, seed)
    tokens = tokens._replace(restart=np.random.default_rng(seed).random((1, 135)) < restarts)
    check_rule(delta_rule(state, tokens), state, tokens, 1e-4)


@interpreted_and_on_gpu
def test_pipeline(place):
    """The ring of stages wraps around, and the last chunk is not full."""
    inputs = random_tokens(1, 200, (1, 1), "float16")
    check_rule(by_name(*inputs), *inputs)


@pytest.mark.kernel
def test_machine_code():
    prepare, scan = compile_kernels(by_name, *random_tokens(1, 256, (2, 6), "bfloat16"))
    assert "wgmma" in check([prepare]) and "wgmma" in check([scan])


@pytest.mark.kernel
def test_a_gradient_takes_the_jnp_path():
    state, tokens = random_tokens(1, 8, (1, 1), "bfloat16")
    assert count_kernels(jax.grad(lambda state: by_name(state, tokens)[1].sum()), state) == 0


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("batch", "time", "heads", "dtype", "forgetting"),
    [
        (3, 5, (2, 6), "bfloat16", 1),
        (2, 333, (2, 4), "float16", 30),
        (1, 2048, (1, 2), "bfloat16", 0),
    ],
)
def test_on_gpu(batch, time, heads, dtype, forgetting):
    inputs = random_tokens(batch, time, heads, dtype, forgetting=forgetting)
    check_rule(by_name(*inputs), *inputs)


@pytest.mark.gpu
def test_soak():
    """Every run gives the same bits, and a row gets them alone and under `vmap` too."""
    inputs = jax.device_put(random_tokens(4, 1024, (16, 48), "bfloat16"))
    first = by_name(*inputs)
    for _ in range(repeats(100)):
        assert all(map(jnp.array_equal, by_name(*inputs), first))
    alone = jax.vmap(by_name)(*jax.tree.map(lambda x: x[:, None], inputs))
    assert all(jnp.array_equal(x[:, 0], y) for x, y in zip(alone, first, strict=True))


@pytest.mark.gpu
def test_padding_keeps_the_states_bits():
    state, tokens = random_tokens(1, 70, (1, 2), "bfloat16")
    padding = tokens._replace(decay=0 * tokens.decay, beta=0 * tokens.beta)
    np.testing.assert_array_equal(by_name(state, padding)[1], state)
