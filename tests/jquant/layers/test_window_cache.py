import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jquant.layers.cache import Scores
from jquant.layers.contiguous_cache import ContiguousCache
from jquant.layers.rope import Rope, locate
from jquant.layers.window_cache import WindowCache
from tests.support import reference_model

WINDOW, CHUNK = 4, 6
Q, K, V = np.random.default_rng(0).normal(size=(3, 60, 2, 8)).astype(np.float32)
EXPECTED = reference_model.attention(Q, K, V, WINDOW)


def empty(max_length):
    slots = ContiguousCache(*jnp.zeros((2, 1, 2, min(WINDOW, max_length), 8)))
    return WindowCache(slots, WINDOW, max_length)


@jax.jit(static_argnums=3)
def attend(cache, offset, mask, is_prompt=False):
    positions = locate(offset[None], None if mask is None else mask[None], Rope((0.0,) * 4))
    q, k, v = (jnp.asarray(x)[offset][None] for x in (Q, K, V))
    if mask is not None:
        k, v = (jnp.where(mask[:, None, None], x, 9.0) for x in (k, v))
    positions = positions.as_prompt() if is_prompt else positions
    mixed, cache = cache.attend(q, k, v, positions, Scores(8**-0.5, WINDOW), None)
    return mixed[0], cache


chunks = st.lists(st.booleans(), min_size=CHUNK, max_size=CHUNK)


@given(st.sampled_from([3, CHUNK]), st.integers(0, CHUNK), st.lists(st.none() | chunks, max_size=8))
def test_any_mix_of_a_prompt_steps_and_padded_chunks_sees_its_window(size, prompt, masks):
    read = min(prompt, size)
    mixed, cache = attend(empty(size), np.arange(size), np.arange(size) < read, True)
    np.testing.assert_allclose(mixed[:read], EXPECTED[:read], atol=1e-5)
    cache = cache.grow(60)
    for mask in [*masks, None]:
        is_token = np.array([True] if mask is None else mask)
        offset = read + np.cumsum(is_token) - is_token
        mixed, cache = attend(cache, offset, None if mask is None else is_token)
        np.testing.assert_allclose(
            np.asarray(mixed)[is_token], EXPECTED[offset[is_token]], atol=1e-5
        )
        read += is_token.sum()
    assert cache.slots.max_length == WINDOW
