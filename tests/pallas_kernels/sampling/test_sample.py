"""The distribution, the seeds and the argument checks of `sample` and `top_p_sampling`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.random import threefry_2x32

import jquant
import pallas_kernels
from pallas_kernels.sampling import noise
from tests.pallas_kernels.sampling import oracle
from tests.pallas_kernels.sampling.test_faults import ROWS, SEEDS, VOCAB, draws

ROW = np.random.default_rng(1).standard_normal(VOCAB, np.float32)
FLAT = np.zeros((ROWS, VOCAB), np.float32)


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 2.5},
        {"top_k": 5},
        {"top_p": 0.7},
        {"min_p": 0.3},
        {"temperature": 0.7, "top_k": 12, "top_p": 0.9, "min_p": 0.15},
    ],
    ids=str,
)
def test_draws_and_log_probabilities_follow_float64(sample, settings):
    p = oracle.probabilities(ROW, **settings)
    tokens = [draws(sample, ROW, step=step, **settings) for step in range(8)]
    assert oracle.chi_square(tokens, p) > 1e-3
    same, logprobs = draws(sample, ROW, return_logprobs=True, **settings)
    np.testing.assert_array_equal(same, tokens[0])
    np.testing.assert_allclose(logprobs, np.log(p[tokens[0]]), atol=2e-6)


def test_tokens_of_one_noise_group_compete_fairly(sample):
    """Ids 128 apart share their group's variate; 2048 apart they do not."""
    row = np.full(4096, -np.inf, np.float32)
    row[[5, 133, 261, 1925, 6, 2053]] = np.log([8, 4, 1, 2, 3, 2])
    logits = jnp.broadcast_to(row.astype(jnp.bfloat16), (1024, 4096))
    tokens = [sample(logits, SEEDS[:1024], step=step) for step in range(8)]
    assert oracle.chi_square(tokens, oracle.probabilities(logits[0])) > 1e-3


def test_the_noise_is_independent_exponential_variates():
    keys = noise.row_key(*np.uint32([[0], [0]]), np.arange(64, dtype=np.uint32), np.uint32(0))
    gumbel = jax.jit(jax.vmap(noise.gumbel, (0, None)))(keys, np.arange(16384))
    uniform = np.exp2(-np.exp2(-np.asarray(gumbel, np.float64)))
    assert oracle.chi_square((uniform * 1024).astype(int), np.full(1024, 1 / 1024)) > 1e-3
    eighths = (uniform * 8).astype(int)
    for distance in (1, 2, 128, 1024, 2048):
        pairs = eighths.reshape(64, -1, 2, distance)
        assert oracle.independence(pairs[:, :, 0], pairs[:, :, 1]) > 1e-3
    assert oracle.independence(eighths[::2], eighths[1::2]) > 1e-3


def test_the_row_key_is_threefry():
    words = np.random.default_rng(0).integers(0, 2**32, (4, 1), np.uint32)
    np.testing.assert_array_equal(
        np.ravel(noise.row_key(*words)), threefry_2x32(words[:2, 0], words[2:, 0])
    )


def test_the_stream_of_a_seed_does_not_change(sample):
    """These pin the noise: a release that changes them must say so."""
    logits = np.zeros((16, 50257), np.float32)
    assert sample(logits, 2**40 + SEEDS[:16], step=3)[:4].tolist() == [25523, 44214, 1135, 8405]


def test_a_row_alone_gets_the_token_it_gets_in_a_batch(sample):
    logits, settings = oracle.awkward_rows(32, 300), oracle.random_settings(32)
    alone = [
        sample(x, **{name: v[i] for name, v in settings.items()}) for i, x in enumerate(logits)
    ]
    np.testing.assert_array_equal(sample(logits, **settings), alone)


def test_one_seed_gives_each_row_its_own_stream(sample):
    tokens = np.asarray(sample(FLAT, 7)) % 8
    assert oracle.independence(tokens[::2], tokens[1::2]) > 1e-3
    assert oracle.independence(tokens[1:], np.asarray(sample(FLAT, 8))[:-1] % 8) > 1e-3
    np.testing.assert_array_equal(sample(FLAT, jax.random.key(7)) % 8, tokens)


@pytest.mark.parametrize(
    ("seed", "words"),
    [
        (5, [0, 5]),
        (2**32 + 5, [1, 5]),
        (-2, [2**32 - 1, 2**32 - 2]),
        (np.int8(-2), [2**32 - 1, 2**32 - 2]),
        (np.array(2**64 - 1, np.uint64), [2**32 - 1, 2**32 - 1]),
        ([-1, 2**63], [[2**32 - 1, 2**32 - 1], [2**31, 0]]),
    ],
    ids=str,
)
def test_key_holds_all_64_bits(seed, words):
    np.testing.assert_array_equal(jax.random.key_data(jquant.key(seed)), words)


def test_traced_seeds_mean_what_concrete_ones_do():
    for seeds in (np.int32([-5, 0, 7]), np.uint32([2**32 - 1, 0, 7])):
        assert (jax.jit(jquant.key)(seeds) == jquant.key(seeds)).all()
        assert (jax.jit(jquant.sample)(FLAT[:3], seeds) == jquant.sample(FLAT[:3], seeds)).all()


def test_other_kinds_of_key_are_taken():
    tokens = [jquant.sample(FLAT, jax.random.key(seed, impl="rbg")) for seed in (1, 2)]
    assert oracle.independence(*(np.asarray(t) % 8 for t in tokens)) > 1e-3


def test_a_row_with_a_key_of_another_kind_draws_as_it_does_alone():
    keys = jax.random.split(jax.random.key(0, impl="rbg"), 4)
    alone = [jquant.sample(FLAT[:1], keys[i : i + 1])[0] for i in range(4)]
    np.testing.assert_array_equal(jquant.sample(FLAT[:4], keys), alone)


def test_traced_settings_are_clamped_and_never_recompile(sample):
    traces = []

    @jax.jit
    def draw(temperature, top_k, top_p, min_p):
        traces.append(None)
        settings = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
        return sample(np.tile(ROW, (ROWS, 1)), SEEDS, **settings)

    np.testing.assert_array_equal(draw(1.0, -3, 1.5, -1.0), draws(sample, ROW))
    for settings in [(-1.0, 0, 1.0, 0.0), (1.0, 0, -0.5, 0.0), (1.0, 0, 1.0, 7.0)]:
        assert set(draw(*settings).tolist()) == {ROW.argmax()}
    assert oracle.chi_square(draw(np.inf, 0, 1.0, 0.0), np.full(VOCAB, 1 / VOCAB)) > 1e-3
    assert len(traces) == 1


def test_an_empty_batch():
    tokens, logprobs = jquant.sample(np.zeros((0, 3, 5)), 0, return_logprobs=True)
    assert tokens.shape == logprobs.shape == (0, 3)


def test_top_p_sampling(implementation):
    row = np.float32([0, 4, 1, 3, 0, 2, 2, 0.5])
    probs, seeds = np.tile(row, (ROWS, 1)), 4 * SEEDS[:, None]
    probs[0], probs[1, 3] = 0, np.nan

    def draw(top_p, seeds):
        top_p = np.full(ROWS, top_p)
        return pallas_kernels.top_p_sampling(probs, top_p, seeds, implementation=implementation)

    with np.errstate(divide="ignore"):
        logits = np.log(row.astype(np.float64))
    for top_p in (0.5, 0.8, 0.95, 1.0):
        chosen, ids = map(np.asarray, draw(top_p, seeds))
        assert (ids.shape, ids.dtype, ids[:2].tolist()) == ((ROWS, 1), np.int32, [[-1], [-1]])
        np.testing.assert_array_equal(chosen, np.where(ids < 0, np.nan, row[ids]))
        assert oracle.chi_square(ids[2:], oracle.probabilities(logits, top_p=top_p)) > 1e-3
    np.testing.assert_array_equal(draw(1.0, seeds)[1], ids)
    assert 0.7 < np.mean(draw(1.0, seeds + 2**32)[1] != ids) < 0.85  # 1 - sum(p^2) is 0.78.


def test_top_p_sampling_tells_neighbouring_probabilities_apart(implementation):
    """Their float32 logarithms would be equal."""
    row = np.float32(1e-6) + np.spacing(np.float32(1e-6)) * np.arange(8, dtype=np.float32)
    probs, top_p = np.tile(row, (ROWS, 1)), np.full(ROWS, 0.45)
    _, ids = pallas_kernels.top_p_sampling(
        probs, top_p, SEEDS[:, None], implementation=implementation
    )
    assert set(np.ravel(ids)) == {4, 5, 6, 7}


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"logits": np.zeros((3, 5), int)}, TypeError, "logits must be floating-point"),
        ({"logits": 1.0}, ValueError, r"logits must be \[\.\.\., vocab\]"),
        ({"logits": np.zeros((3, 0))}, ValueError, r"got \[3, 0\]"),
        ({"seed": 1.5}, TypeError, "seed must be an integer"),
        ({"seed": None}, TypeError, "seed must be an integer"),
        ({"seed": 2**64}, ValueError, "64 bits"),
        ({"seed": np.uint32([0, 7])}, TypeError, "jax.random.wrap_key_data"),
        ({"seed": np.zeros((3, 2), np.uint32)}, TypeError, "jax.random.wrap_key_data"),
        ({"seed": [1, 2]}, ValueError, r"seed must be .* shape \[3\]; got shape \[2\]"),
        ({"top_p": np.ones((3, 1))}, ValueError, r"top_p must be .* got shape \[3, 1\]"),
        ({"top_p": None}, TypeError, "top_p must be a number"),
        ({"top_k": 2.5}, TypeError, "top_k must be an integer"),
        ({"implementation": "triton"}, ValueError, "implementation must be"),
    ],
    ids=str,
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        jquant.sample(**{"logits": np.zeros((3, 5)), "seed": 0} | arguments)


def test_top_p_sampling_checks_its_arguments():
    with pytest.raises(ValueError, match=r"probs must be \[batch, vocab\]"):
        pallas_kernels.top_p_sampling(np.ones(5), 0.9, 0)
    with pytest.raises(ValueError, match="top_p must be between 0 and 1"):
        pallas_kernels.top_p_sampling(np.ones((1, 5)), [1.5], [[0]])


def test_check_settings_gives_one_dtype_for_each():
    checked = jquant.sampling.check_settings(temperature=1, top_k=2**40)
    assert [value.dtype for value in checked.values()] == ["float32", "int32", "float32", "float32"]
    with pytest.raises(ValueError, match="min_p"):
        jquant.sampling.check_settings(min_p=3)
