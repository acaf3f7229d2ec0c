import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jquant
from jquant.quantization.hessian import factorize

N, K, TOKENS, GROUP = 24, 80, 400, 32  # The last group is short.


def problem(seed=0):
    """A weight, and correlated inputs of many sizes."""
    rng = np.random.default_rng(seed)
    mixing = rng.normal(size=(K, K)) * 0.93 ** np.arange(K)[:, None]
    x = rng.normal(size=(TOKENS, K)) @ mixing * np.exp(rng.normal(0, 0.5, K))
    return rng.normal(size=(N, K)).astype(np.float32), x.astype(np.float32)


def gptq(w, x, **settings):
    return jquant.quantize_gptq(w, x, **{"group_size": GROUP, **settings})


def dense(q):
    codes, scales, zeros, g_idx = q.to_codes()
    group = np.arange(K) // (q.group_size or K) if g_idx is None else np.asarray(g_idx)
    return (np.float64(codes) - np.float64(zeros)[:, group]) * np.float64(scales)[:, group]


def output_error(q, w, x):
    return np.linalg.norm(np.float64(x) @ (dense(q) - w).T)


def paper_codes(w, x, q, damping, act_order):
    """Algorithm 1 of the GPTQ paper in float64, on the grids of `q`."""
    _, scales, zeros, g_idx = q.to_codes()
    scales, zeros = np.float64(scales), np.float64(zeros)
    group = np.arange(K) // (q.group_size or K) if g_idx is None else np.asarray(g_idx)
    hessian = np.float64(x).T @ np.float64(x)
    order = np.argsort(-np.diag(hessian)) if act_order else np.arange(K)
    hessian += damping * np.diag(np.diag(hessian) + np.diag(hessian).mean()) / 2
    upper = np.linalg.cholesky(np.linalg.inv(hessian[np.ix_(order, order)])).T
    w, codes = np.float64(w)[:, order], np.zeros((N, K))
    for i, column in enumerate(order):
        scale, zero = scales[:, group[column]], zeros[:, group[column]]
        codes[:, column] = np.clip(np.round(w[:, i] / scale) + zero, 0, 2**q.bits - 1)
        error = (w[:, i] - (codes[:, column] - zero) * scale) / upper[i, i]
        w[:, i:] -= np.outer(error, upper[i, i:])
    return codes


@pytest.mark.parametrize(
    "settings",
    [
        {"bits": 4},
        {"bits": 2, "act_order": False, "group_size": None},
        {"bits": 3, "symmetric": True, "static_groups": False},
    ],
    ids=str,
)
def test_codes_are_those_of_the_paper(settings):
    w, x = problem()
    with jax.default_matmul_precision("highest"):
        q = gptq(w, x, damping=0.05, **settings)
    codes, scales, zeros, g_idx = q.to_codes()
    expected = paper_codes(w, x, q, 0.05, settings.get("act_order", True))
    # A value within float32's error of a tie may fall either way, and changes the rest of its row.
    assert (np.asarray(codes) == expected).all(axis=1).sum() >= N - 1
    assert (g_idx is None) == settings.get("static_groups", True)
    assert scales.dtype == np.float16 and (np.asarray(scales) > 0).all()
    assert (np.asarray(zeros) == 2 ** (q.bits - 1)).all() == settings.get("symmetric", False)


@hypothesis.given(seed=st.integers(0, 2**32))
def test_it_beats_rounding_on_inputs_it_has_not_seen(seed):
    w, x = problem(seed)
    seen, unseen = np.tile(x[:200], (2, 1)), x[200:]
    rounded = jquant.quantize(w, group_size=GROUP)
    assert output_error(gptq(w, seen), w, unseen) < 0.8 * output_error(rounded, w, unseen)


def test_dense_inputs_make_up_for_earlier_errors():
    w, x = problem()
    damaged = 0.8 * x
    errors = [
        np.linalg.norm(damaged @ dense(q).T - x @ w.T)
        for q in (gptq(w, damaged), gptq(w, damaged, dense_inputs=x, damping=0.01))
    ]
    assert errors[1] < 0.3 * errors[0]


def test_an_outlier_on_a_dead_input_is_clipped():
    w, x = problem()
    w[:, 5], x[:, 5] = 8, 0
    scales = [q.to_codes().scales[:, 0] for q in (gptq(w, x), jquant.quantize(w, group_size=GROUP))]
    assert np.median(np.float32(scales[0]) / np.float32(scales[1])) < 0.97


@pytest.mark.parametrize("damping", [None, 0])
@pytest.mark.parametrize("kind", ["zero", "dead", "one token", "repeated column", "huge", "tiny"])
def test_degenerate_inputs_do_no_worse_than_rounding(kind, damping):
    w, x = problem()
    x = {
        "zero": 0 * x,
        "dead": x * (np.arange(K) % 2),
        "one token": np.tile(x[:1], (TOKENS, 1)),
        "repeated column": np.tile(x[:, :8], (1, K // 8)),
        "huge": x * 1e30,
        "tiny": x * 1e-30,
    }[kind].astype(np.float32)
    q, rounded = gptq(w, x, damping=damping), jquant.quantize(w, group_size=GROUP)
    assert output_error(q, w, x) <= output_error(rounded, w, x)
    assert np.linalg.norm(dense(q) - w) < 0.5 * np.linalg.norm(w)


@pytest.mark.parametrize("damping", [0, 1e-4])
@pytest.mark.parametrize("distinct", [20, 50, 79])
def test_a_singular_hessian_that_factorizes_is_not_trusted(distinct, damping):
    w, x = problem()[0], np.random.default_rng(1).normal(size=(TOKENS, K)).astype(np.float32)
    q = gptq(w, x[np.arange(TOKENS) % distinct], damping=damping)
    rounded = jquant.quantize(w, group_size=GROUP)
    assert output_error(q, w, x[100:]) < 1.2 * output_error(rounded, w, x[100:])


def test_weights_that_lie_on_a_grid_keep_it():
    w, x = problem()
    w = np.float32(dense(jquant.quantize(w, group_size=GROUP)))
    np.testing.assert_array_equal(dense(gptq(w, x)), w)


def test_damping_grows_until_the_factor_exists():
    hessian = np.float32([[1, 1.5], [1.5, 1]])  # Its least eigenvalue is -0.5.
    factor, damping = jax.jit(factorize)(hessian, np.float32(0.01), np.float32(0.5))
    assert damping == pytest.approx(1)
    assert factor[1, 0] == 0
    np.testing.assert_allclose(np.float64(factor) @ np.float64(factor).T, hessian + np.eye(2), 1e-6)


def test_zero_and_positive_rows_are_kept_and_need_no_zero_point_of_0():
    w, x = problem()
    w[0], w[1] = 0, np.abs(w[1])
    q = gptq(w, x)
    assert not dense(q)[0].any()
    assert np.linalg.norm(dense(q)[1] - w[1]) < 0.15 * np.linalg.norm(w[1])
    assert np.asarray(q.to_codes().zeros).min() == 1


def test_it_runs_under_jit_on_batched_bfloat16():
    w, x = (jnp.asarray(a, jnp.bfloat16) for a in problem())
    q = jax.jit(lambda w, x: gptq(w, x, bits=8))(w, x.reshape(4, -1, K))
    w, x = np.float32(w), np.float32(x)
    assert q.dtype == jnp.bfloat16
    steps = np.repeat(np.float64(q.to_codes().scales), GROUP, axis=1)[:, :K]
    rounding_error = np.linalg.norm(x @ (np.round(w / steps) * steps - w).T)
    assert output_error(q, w, x) < 0.8 * rounding_error


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w, x: {"inputs": x.T}, r"inputs must be \[\.\.\., 80\]"),
        (lambda w, x: {"inputs": x[:0]}, "not empty"),
        (lambda w, x: {"inputs": x.astype(np.int32)}, "inputs must be floating-point"),
        (lambda w, x: {"inputs": np.where(x > 9, np.nan, x)}, "inputs holds NaN"),
        (lambda w, x: {"dense": np.where(w > 2, np.inf, w)}, "dense holds NaN"),
        (lambda w, x: {"dense": w * 1e9}, "too large for float16"),
        (lambda w, x: {"dense_inputs": x[:5]}, "the shape of inputs"),
        (lambda w, x: {"damping": -1}, "damping must"),
        (lambda w, x: {"bits": 5}, "bits must"),
    ],
)
def test_bad_arguments_are_named(change, message):
    w, x = problem()
    with pytest.raises((ValueError, TypeError), match=message):
        jquant.quantize_gptq(**{"dense": w, "inputs": x, "group_size": GROUP} | change(w, x))
