"""The delta rule for many tokens, against its recurrence in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pallas_kernels import delta_rule
from tests.pallas_kernels.conftest import interpreted_and_on_gpu
from tests.support.delta_net import check_rule, random_tokens
from tests.support.machine_code import check, compile_kernels, count_kernels
from tests.support.repeats import repeats

by_name = functools.partial(delta_rule, implementation="mosaic_gpu")


@given(st.integers(0, 99), st.sampled_from([0.01, 1, 30]), st.sampled_from([0, 0.05]))
def test_the_jnp_path(seed, forgetting, restarts):
    state, tokens = random_tokens(1, 135, (2, 4), "float32", (8, 4), forgetting, seed)
    tokens = tokens._replace(restart=np.random.default_rng(seed).random((1, 135)) < restarts)
    tokens = tokens._replace(snapshot=np.int32([1 + seed % 2]))
    check_rule(delta_rule(state, tokens), state, tokens, 1e-4)


@interpreted_and_on_gpu
def test_pipeline(place):
    """The ring of stages wraps around, and the last chunk is not full."""
    state, tokens = random_tokens(1, 200, (1, 1), "float16")
    tokens = tokens._replace(snapshot=np.int32([2]))
    check_rule(by_name(state, tokens), state, tokens)


@pytest.mark.kernel
def test_machine_code():
    state, tokens = random_tokens(1, 256, (2, 6), "bfloat16")
    prepare, scan = compile_kernels(by_name, state, tokens._replace(snapshot=np.int32([2])))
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
