"""Inputs that break other samplers, on every path."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jquant
from tests.pallas_kernels.sampling import oracle

ROWS, VOCAB = 4096, 16  # Most tests share one shape, and so one compiled program.
SEEDS = np.arange(ROWS)


def draws(sample, row, seeds=SEEDS, **settings):
    logits = np.full((ROWS, VOCAB), -np.inf, np.float32)
    logits[:, : len(row)] = row
    return np.asarray(sample(logits, seeds, **settings))


@pytest.mark.parametrize(
    "setting",
    [{"top_p": 0}, {"top_p": 1e-9}, {"top_k": 1}, {"temperature": 1e-8}, {"temperature": 0}],
    ids=str,
)
def test_the_narrowest_settings_take_the_largest_logit(sample, setting):
    tokens, logprobs = draws(sample, [0.3, 30.01, 30.02, -4], return_logprobs=True, **setting)
    assert (tokens == 2).all()
    np.testing.assert_allclose(logprobs, 0, atol=1e-7)


def test_every_token_of_a_long_flat_row_is_reachable(sample):
    vocab, rows = 151936, 64
    logits = np.tile(1e-3 * np.random.default_rng(0).standard_normal(vocab, np.float32), (rows, 1))
    tokens, logprobs = sample(logits, SEEDS[:rows], top_p=1.0, return_logprobs=True)
    exact = np.log(oracle.probabilities(logits[0]))
    np.testing.assert_allclose(logprobs, exact[np.asarray(tokens)], atol=3e-6)  # None is left out.
    ranks = np.argsort(np.argsort(logits[0]))[np.asarray(tokens)]
    assert oracle.chi_square(ranks * 3 // vocab, np.full(3, 1 / 3)) > 1e-3


@pytest.mark.parametrize("top_k", [0, VOCAB, VOCAB + 1, 2**40, 2**70])
def test_top_k_of_zero_or_past_the_vocabulary_is_off(sample, top_k):
    row = np.linspace(0, 1, VOCAB)
    assert oracle.chi_square(draws(sample, row, top_k=top_k), oracle.probabilities(row)) > 1e-3


@pytest.mark.parametrize("setting", [{"top_k": 2}, {"top_p": 0.5}], ids=str)
def test_equal_logits_at_the_cut_are_all_kept(sample, setting):
    assert set(draws(sample, [1, 0, 2, 1, 1, 0.5], **setting)) == {0, 2, 3, 4}


def test_a_masked_token_is_never_drawn(sample):
    row = np.full(VOCAB, -np.inf)
    row[[1, 7, 15]] = -100, -101, -102
    tokens = [draws(sample, row, step=step) for step in range(256)]
    assert oracle.chi_square(tokens, oracle.probabilities(row)) > 1e-3


@pytest.mark.parametrize("setting", [{}, {"temperature": 0}, {"top_k": 2, "top_p": 0.5}], ids=str)
def test_a_broken_row_affects_itself_alone(sample, setting):
    logits = np.random.default_rng(0).standard_normal((ROWS, VOCAB), np.float32)
    before = np.asarray(sample(logits, SEEDS, **setting))
    logits[1, 5], logits[2, 0], logits[3], logits[4, [3, 9]] = np.nan, -np.nan, -np.inf, np.inf
    logits[5, :2] = np.inf, np.nan
    tokens, logprobs = map(np.asarray, sample(logits, SEEDS, return_logprobs=True, **setting))
    assert tokens[1:6].tolist() == [-1, -1, -1, 3, -1]
    np.testing.assert_array_equal(np.isnan(logprobs), tokens == -1)
    np.testing.assert_array_equal(np.delete(tokens, range(1, 6)), np.delete(before, range(1, 6)))


def test_equal_bfloat16_logits_are_uniform(sample):
    logits = jnp.ones((1024, 4096), jnp.bfloat16)
    tokens = np.array([sample(logits, SEEDS[:1024], step=step) for step in range(4)])
    for digit in (tokens % 64, tokens // 64):
        assert oracle.chi_square(digit, np.full(64, 1 / 64)) > 1e-3


def test_related_seeds_give_independent_streams(sample):
    def tokens(seeds, **settings):
        return draws(sample, np.zeros(8), seeds, **settings)

    base, by_four = tokens(SEEDS), tokens(4 * SEEDS)
    assert oracle.independence(base, tokens(SEEDS + 2**32)) > 1e-3
    assert oracle.independence(by_four[::2], by_four[1::2]) > 1e-3
    assert oracle.independence(tokens(SEEDS + 1), tokens(SEEDS, step=1)) > 1e-3
    assert oracle.independence(base, tokens(SEEDS, step=1)) > 1e-3


def test_a_key_carries_64_bits_through_jit(sample):
    logits = np.zeros((ROWS, VOCAB), np.float32)
    jitted = jax.jit(lambda keys: sample(logits, keys))
    low, high = jitted(jquant.key(SEEDS)), jitted(jquant.key(SEEDS + 2**32))
    np.testing.assert_array_equal(high, sample(logits, SEEDS + 2**32))
    assert oracle.independence(np.asarray(low) % 8, np.asarray(high) % 8) > 1e-3


def test_every_rows_seed_is_used(sample):
    row, order = np.zeros(VOCAB), np.random.default_rng(0).permutation(ROWS)
    tokens = draws(sample, row)
    assert oracle.chi_square(tokens, oracle.probabilities(row)) > 1e-3
    np.testing.assert_array_equal(draws(sample, row, SEEDS[order]), tokens[order])


def test_top_p_is_measured_on_what_top_k_kept(sample):
    # The first two hold 0.65 of the whole row, but 0.81 of the first three.
    tokens = draws(sample, np.log([0.4, 0.25, 0.15, 0.12, 0.08]), top_k=3, top_p=0.8)
    assert oracle.chi_square(tokens, np.array([0.4, 0.25]) / 0.65) > 1e-3


@pytest.mark.parametrize("vocab", [1, 7, 50257, 262144])
def test_odd_vocabularies_never_give_a_padding_id(sample, vocab):
    logits = np.full((16, vocab), -1e4, np.float32)  # Far below any padding of zeros.
    logits[:, [0, -1]] += 30
    for settings in ({}, {"top_k": 2, "top_p": 0.9}):
        assert set(np.asarray(sample(logits, SEEDS[:16], **settings))) == {0, vocab - 1}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("top_p", 1.5),
        ("top_p", -0.1),
        ("top_p", float("nan")),
        ("temperature", -1),
        ("temperature", float("inf")),
        ("top_k", -1),
        ("min_p", 2),
        ("min_p", np.array([0, 0, -1.0])),
        ("step", -1),
        ("step", 2**32),
    ],
    ids=str,
)
def test_concrete_settings_out_of_range_are_named(sample, name, value):
    with pytest.raises(ValueError, match=f"^{name} must be"):
        sample(np.zeros((3, 5)), 0, **{name: value})
