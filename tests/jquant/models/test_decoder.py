import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jquant.layers import contiguous_cache, rope
from jquant.layers.cache import Scores
from tests.support import reference_model, tiny
from tests.support.reference_model import relative_error

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
SLIDING = {"use_sliding_window": True, "sliding_window": 5}
ARCHITECTURES = {
    "llama": tiny.config(),
    "llama3 tied": tiny.config(rope_scaling=LLAMA3, tie_word_embeddings=True),
    "llama biases": tiny.config(
        attention_bias=True, mlp_bias=True, rope_scaling={"type": "linear", "factor": 4}
    ),
    "mistral": tiny.config("mistral", sliding_window=5, num_key_value_heads=1),
    "qwen2": tiny.config("qwen2", **SLIDING, max_window_layers=1),
    "qwen3": tiny.config(
        "qwen3",
        **SLIDING,
        layer_types=["sliding_attention", "full_attention"],
        head_dim=32,
        rope_parameters={"rope_type": "default", "rope_theta": 1e6},
    ),
}
IDS = tiny.token_ids(2, 20)


def expected_logits(config, weights, ids=IDS):
    return np.stack([reference_model.logits(config, weights, row) for row in ids])


@pytest.fixture(scope="module")
def model():
    return tiny.model(ARCHITECTURES["mistral"])


@pytest.fixture(scope="module")
def expected():
    return expected_logits(ARCHITECTURES["mistral"], tiny.weights(ARCHITECTURES["mistral"]))


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_logits_match_float64(name):
    config = ARCHITECTURES[name]
    logits = tiny.model(config)(IDS)
    assert logits.dtype == np.float32
    assert relative_error(logits, expected_logits(config, tiny.weights(config))) < 1e-5


@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 4e-3), ("bfloat16", 3e-2)])
def test_16_bit_logits(dtype, tolerance, expected):
    logits = tiny.model(ARCHITECTURES["mistral"], dtype=dtype)(IDS)
    assert logits.dtype == jnp.dtype(dtype)
    assert relative_error(logits, expected) < tolerance


def test_quantized_logits_match_float64_on_the_rounded_weights():
    config = ARCHITECTURES["llama3 tied"]
    model = tiny.model(config, bits=4, embedding_bits=8)
    assert relative_error(model(IDS), expected_logits(config, tiny.dense_weights(model))) < 1e-5


@given(mask=st.lists(st.booleans(), min_size=IDS.size, max_size=IDS.size))
def test_padding_anywhere_changes_nothing(model, expected, mask):
    check_padding(model, expected, np.reshape(mask, IDS.shape))


def test_left_and_right_padding(model, expected):
    check_padding(model, expected, np.stack([np.arange(20) >= 7, np.arange(20) < 11]))


def check_padding(model, expected, mask):
    padded = np.full_like(IDS, -100)
    for row, real, ids in zip(padded, mask, IDS, strict=True):
        row[real] = ids[: real.sum()]
    logits = np.asarray(model(padded, attention_mask=mask.astype(int)))
    assert np.isfinite(logits).all()
    for row, real, alone in zip(logits, mask, expected, strict=True):
        np.testing.assert_allclose(row[real], alone[: real.sum()], atol=1e-4)


def test_ragged_prefill_then_steps_in_a_scan_match_one_pass(model, expected):
    lengths, steps = np.array([9, 4]), np.arange(11)
    mask = np.arange(9) < lengths[:, None]
    later = np.take_along_axis(IDS, lengths[:, None] + steps, axis=1)

    @jax.jit
    def run(model, cache):
        _, cache = model.decode(IDS[:, :9], cache, attention_mask=mask)
        step = lambda cache, ids: model.decode(ids[:, None], cache)[::-1]  # noqa: E731
        return jax.lax.scan(step, cache, later.T)

    cache, logits = run(model, model.init_cache(2, 20))
    assert cache.lengths.tolist() == [20, 15]
    for row, length in enumerate(lengths):
        assert relative_error(logits[:, row, 0], expected[row, length + steps]) < 1e-5


def test_decode_leaves_its_cache_alone(model):
    cache = model.init_cache(2, 20)
    first, _ = model.decode(IDS, cache)
    assert not any(np.asarray(leaf).any() for leaf in jax.tree.leaves(cache))
    np.testing.assert_array_equal(first, model.decode(IDS, cache)[0])


def test_a_full_cache_raises_or_gives_nan_under_jit(model, expected):
    _, cache = model.decode(IDS, model.init_cache(2, 20))
    with pytest.raises(ValueError, match="max_length 20, but 21"):
        model.decode(IDS[:, :1], cache)
    mask = np.arange(20) < np.array([[20], [19]])
    _, nearly_full = model.decode(IDS, model.init_cache(2, 20), attention_mask=mask)
    logits, _ = jax.jit(type(model).decode)(model, IDS[:, -1:], nearly_full)
    assert np.isnan(logits[0]).all()
    assert relative_error(logits[1], expected[1, -1:]) < 1e-5


def test_long_inputs_attend_in_blocks(monkeypatch):
    q, k, v = np.random.default_rng(0).normal(size=(3, 1, 50, 2, 8)).astype(np.float32)
    monkeypatch.setattr(contiguous_cache, "_MOST_SCORES", 2 * 50 * 13)

    def run(q, k, v):
        cache = contiguous_cache.ContiguousCache(*jnp.zeros((2, 1, 2, 50, 8)))
        positions = rope.locate(jnp.arange(50)[None], None, rope.Rope((0.0,) * 4))
        return cache.attend(q, k, v, positions, Scores(8**-0.5, 20), None)[0]

    assert "50,1,50]" not in str(jax.make_jaxpr(run)(q, k, v))
    assert (
        relative_error(jax.jit(run)(q, k, v)[0], reference_model.attention(q[0], k[0], v[0], 20))
        < 1e-5
    )


def test_gradients_reach_the_weights(model):
    config = ARCHITECTURES["mistral"]
    weights = {name: w.astype(np.float64) for name, w in tiny.weights(config).items()}
    name, losses = "model.layers.0.self_attn.k_proj.weight", []
    for nudge in 1e-5, -1e-5:
        nudged = weights | {name: weights[name] + nudge * np.eye(16, 64)}
        losses.append(expected_logits(config, nudged)[..., 0].sum())
    gradient = jax.jit(jax.grad(lambda model: model(IDS)[..., 0].sum()))(model)
    slope = np.trace(gradient.decoder.blocks[0].qkv_proj[0].weight[64:80])
    assert slope == pytest.approx((losses[0] - losses[1]) / 2e-5, rel=1e-3)


@pytest.mark.parametrize(
    ("ids", "mask", "message"),
    [
        (IDS[0], None, r"\[batch, time\].*\[20\]"),
        (IDS[:, :0], None, "not empty"),
        (IDS.astype(np.float32), None, "integers; got float32"),
        ([[1, 2], [3]], None, "differ in length"),
        ("text", None, "got text"),
        ([[1, 258]], None, "258, outside the vocabulary"),
        ([[1, -1]], None, "-1, outside the vocabulary"),
        (IDS, np.ones((2, 19)), r"attention_mask must be \[2, 20\]"),
        (IDS, np.full((2, 20), -np.inf), "1 for a token and 0 for padding"),
    ],
)
def test_bad_inputs_are_named(model, ids, mask, message):
    with pytest.raises((ValueError, TypeError), match=message):
        model(ids, attention_mask=mask)


def test_bad_caches_are_named(model):
    with pytest.raises(ValueError, match="max_length must be a positive integer; got 0"):
        model.init_cache(1, 0)
    with pytest.raises(ValueError, match="batch of 1, but the cache has 2"):
        model.decode(IDS[:1], model.init_cache(2, 20))
    with pytest.raises(ValueError, match="another model's"):
        model.decode(IDS, tiny.model(tiny.config()).init_cache(2, 20))
    with pytest.raises(TypeError, match="init_cache; got NoneType"):
        model.decode(IDS, None)
