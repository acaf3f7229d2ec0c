"""Rounding and GPTQ in FP8, NVFP4, MXFP4 and NF4. Most tests share one shape, to share programs."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jquant
from jquant.quantization.float_codes import nearest_float_codes
from jquant.quantization.hessian import Moments
from jquant.quantization.solver import Scheme, solve
from tests.support.floats import FLOAT_ENCODINGS, GROUP_SIZES, VALUES, FloatWeight, random_floats

N, K = 130, 136  # Every last block is short.
FINITE = {name: np.unique(values[~np.isnan(values)]) for name, values in VALUES.items()}
each_encoding = pytest.mark.parametrize("encoding", FLOAT_ENCODINGS)


def weights(seed=0, spread=0.02):
    return (np.random.default_rng(seed).standard_t(4, (N, K)) * spread).astype(np.float32)


def parts(w):
    codes, scales, factor = jax.device_get(w.to_codes())
    return FloatWeight(w.encoding, codes, scales, w.group_size, factor)


def rounded(dense, encoding):
    return parts(jquant.quantize(dense, encoding=encoding)).exact()


def scale_of_each(w):
    scales = w.scales.astype(np.float64).repeat(w.group_size or K, axis=1)[:, :K]
    return scales * np.float64(1 if w.global_scale is None else w.global_scale)


def nearest(x, scale, encoding):
    levels = FINITE[encoding]
    return levels[np.searchsorted((levels[1:] + levels[:-1]) / 2, x / scale)] * scale


def group_maxima(dense, size, rows=1):
    blocks = np.pad(np.abs(np.float64(dense)), ((0, -N % rows), (0, -K % size)))
    maxima = blocks.reshape(len(blocks) // rows, rows, -1, size).max(axis=(1, 3))
    return maxima.repeat(rows, axis=0).repeat(size, axis=1)[:N, :K]


def usual_scales(dense, encoding):
    """For each weight, the scales that the formats' own tools take."""
    largest = group_maxima(dense, GROUP_SIZES[encoding], 128 if encoding == "fp8" else 1)
    if encoding == "mxfp4":
        return [2 ** (np.floor(np.log2(largest)) - 2), 2 ** np.ceil(np.log2(largest / 6))]
    if encoding == "nvfp4":
        factor = largest.max() / (6 * 448)
        return [nearest(largest / 6, factor, "fp8").clip(factor * 2**-9)]
    return [largest / FINITE[encoding][-1]]


@each_encoding
@given(
    seed=st.integers(0, 2**32),
    spread=st.sampled_from([1e-28, 0.02, 300, 1e35]),
    outlier=st.sampled_from([1, 100]),
)
def test_each_weight_takes_the_nearest_level_of_a_good_scale(encoding, seed, spread, outlier):
    dense = weights(seed, spread)
    dense[3, 5] *= outlier
    w = parts(jquant.quantize(dense, encoding=encoding))
    errors, scale = np.abs(w.exact() - dense), scale_of_each(w)
    assert (errors <= np.abs(nearest(dense, scale, encoding) - dense) + 1e-6 * np.abs(dense)).all()
    for usual in usual_scales(dense, encoding):
        usual_errors = nearest(dense, usual, encoding) - dense
        assert ((errors**2).sum(axis=1) <= (usual_errors**2).sum(axis=1) * (1 + 1e-4)).all()
    if encoding == "nvfp4":  # compressed-tensors stores the inverse.
        assert w.global_scale.shape == () and 1 / (1 / w.global_scale) == w.global_scale


@pytest.mark.parametrize(
    ("encoding", "dtype"), [("fp8", ml_dtypes.float8_e4m3fn), ("nvfp4", ml_dtypes.float4_e2m1fn)]
)
def test_ties_go_to_even_and_large_numbers_saturate(encoding, dtype):
    levels = FINITE[encoding]
    ties = np.float32(levels[1:] + levels[:-1]) / 2
    x = np.float32([*levels, *ties, *ties * (1 + 2**-20), *ties * (1 - 2**-20), 1e30, -1e30])
    expected = x.clip(levels[0], levels[-1]).astype(dtype).view(np.uint8)
    codes = jax.jit(nearest_float_codes, static_argnums=2)
    for scale in np.float32([1, 7, 11 * 2.0**-40]):
        np.testing.assert_array_equal(codes(x * scale, scale, encoding), expected)


@each_encoding
def test_weights_that_lie_on_a_grid_keep_their_values(encoding):
    for seed in range(4):
        once = rounded(weights(seed), encoding).astype(np.float32)
        np.testing.assert_array_equal(rounded(once, encoding).astype(np.float32), once)


@pytest.mark.parametrize("encoding", ["nvfp4", "mxfp4"])
def test_another_tools_grid_is_found(encoding):
    """Its global scale may have been chosen for a larger matrix, and its codes need not reach 6."""
    other = random_floats(N, K, encoding)
    other.codes[:, -8] = 6  # So that the short group reaches 4.
    if encoding == "nvfp4":
        other.scales = (other.scales.view(np.uint8) % 70 + 30).view(other.scales.dtype)
    np.testing.assert_allclose(rounded(np.float32(other.exact()), encoding), other.exact(), 5e-7)


@each_encoding
def test_zeros_and_the_ends_of_float32(encoding):
    assert not rounded(np.zeros((N, K), np.float32), encoding).any()
    dense = weights()
    dense[:128, :128] = 0
    assert not rounded(dense, encoding)[:128, :128].any()
    dense = np.float64(weights()) / np.abs(weights()).max()
    for largest in 1e-34, float(np.finfo(np.float32).max):
        result = rounded(np.float32(dense * largest), encoding)
        assert np.isfinite(np.float32(result)).all()
        assert np.linalg.norm(result / largest - dense) < 0.15 * np.linalg.norm(dense)
    assert np.abs(rounded(np.float32(dense * 1e-40), encoding)).max() <= 2e-40


def test_fp8_has_a_scale_for_each_block_or_row():
    dense = weights()
    for size, largest in ("auto", group_maxima(dense, 128, 128)), (None, group_maxima(dense, K)):
        w = parts(jquant.quantize(dense, bits=8, group_size=size, encoding="fp8"))
        np.testing.assert_allclose(scale_of_each(w), largest / 448, 2e-7)


@each_encoding
def test_a_stacks_shapes_and_types_are_known_without_values(encoding):
    dense = jax.ShapeDtypeStruct((2, 1, 3), jnp.float16)
    w = jax.eval_shape(jax.vmap(lambda dense: jquant.quantize(dense, encoding=encoding)), dense)
    assert (w.shape, w.encoding, w.group_size) == (dense.shape, encoding, GROUP_SIZES[encoding])
    assert w.dtype == {"nf4": "float16", "mxfp4": "bfloat16"}.get(encoding, "float32")


def test_a_stack_of_bfloat16_under_jit():
    stack = np.stack([weights(), weights(1, 50)]).astype(jnp.bfloat16)
    both = jax.jit(jax.vmap(lambda dense: jquant.quantize(dense, encoding="mxfp4")))(stack)
    for i, dense in enumerate(stack):
        w = jax.tree.map(lambda leaf, i=i: np.asarray(leaf)[i], both)
        np.testing.assert_array_equal(parts(w).exact(), rounded(np.float32(dense), "mxfp4"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"encoding": "fp8", "bits": 4}, "has 8 bits; got bits=4"),
        ({"encoding": "nvfp4", "group_size": 128}, "groups of 16; got group_size=128"),
        ({"encoding": "mxfp4", "group_size": None}, "groups of 32; got group_size=None"),
        ({"encoding": "fp4"}, "encoding must be one of"),
    ],
)
def test_contradictions_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        jquant.quantize(weights(), **settings)
    with pytest.raises(ValueError, match=message):
        jquant.quantize_gptq(weights(), weights(), **settings)


@each_encoding
def test_nan_is_refused(encoding):
    with pytest.raises(ValueError, match="NaN or infinity"):
        jquant.quantize(np.where(weights() > 0.1, np.nan, weights()), encoding=encoding)


def correlated_inputs():
    rng = np.random.default_rng(0)
    mixing = rng.normal(size=(K, K)) * 0.95 ** np.arange(K)[:, None]
    return np.float32(rng.normal(size=(600, K)) @ mixing * np.exp(rng.normal(0, 0.5, K)))


def check_gptq(w, dense, x):
    """Against Algorithm 1 of the GPTQ paper in float64, on the scales of `w`, and rounding."""
    encoding, x = w.encoding, np.float64(x)
    hessian, scale = x.T @ x, scale_of_each(w)
    order = np.argsort(-np.diag(hessian))
    hessian += 0.05 * np.diag(np.diag(hessian) + np.diag(hessian).mean()) / 2
    upper = np.linalg.cholesky(np.linalg.inv(hessian[np.ix_(order, order)])).T
    moved, expected = np.float64(dense)[:, order], np.zeros((N, K))
    for i, column in enumerate(order):
        expected[:, column] = nearest(moved[:, i], scale[:, column], encoding)
        moved[:, i:] -= np.outer((moved[:, i] - expected[:, column]) / upper[i, i], upper[i, i:])
    # A value within float32's error of a tie may fall either way, and changes the rest of its row.
    assert (w.exact() == expected).all(axis=1).sum() >= N - 2
    errors = [np.linalg.norm(x @ (q - dense).T) for q in (w.exact(), rounded(dense, encoding))]
    assert errors[0] < 0.7 * errors[1]


def test_gptq_takes_an_encoding_with_its_own_groups():
    def calibrate(dense, x):
        return jquant.quantize_gptq(dense, x, encoding="mxfp4")

    w = jax.eval_shape(calibrate, weights(), correlated_inputs())
    assert (w.shape, w.encoding, w.bits, w.group_size) == ((N, K), "mxfp4", 4, 32)


def test_gptq_gives_matrices_that_read_one_input_one_global_scale():
    pair, x = (weights(), weights(1, 0.1)), correlated_inputs()
    scheme = Scheme(4, 16, False, True, True, jnp.float16, "nvfp4")
    with jax.default_matmul_precision("highest"):
        solutions = solve(pair, Moments(x.T @ x, np.zeros((K, 2 * N), "f4")), len(x), 0.05, scheme)
    for solution, dense in zip(solutions, pair, strict=True):
        w = parts(solution.pack(scheme))
        assert w.global_scale == pytest.approx(np.abs(pair).max() / (6 * 448), 3e-7)
        check_gptq(w, dense, x)
