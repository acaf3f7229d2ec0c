"""`gptq_gemm` against NumPy, on the jnp path and on a GPU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import gptq_gemm
from tests.support.paths import both_paths
from tests.support.stored import gptq_case
from tests.support.weights import random_activations, relative_error


@both_paths
@pytest.mark.parametrize("k", [2048, 4096])
@pytest.mark.parametrize("n", [2048, 4096])
def test_gptq_gemm_at_model_sizes(k, n, implementation):
    stored, exact = gptq_case(k, n)
    for m in 1, 8, 128:
        a = random_activations(m, k, dtype="float16")
        y = gptq_gemm(a, *stored, implementation=implementation)
        assert y.dtype == jnp.float16
        assert relative_error(y, a.astype("f8") @ exact) < 2e-3


@both_paths
@pytest.mark.parametrize(
    ("bits", "order", "m"), [(2, "uneven", 3), (3, "shuffled", 70), (4, "uneven", 9), (8, None, 20)]
)
def test_gptq_gemm_with_any_width_and_a_traced_g_idx(bits, order, m, implementation):
    stored, exact = gptq_case(352, 160, bits, 64, order)
    a = random_activations(m, 352, dtype="bfloat16")
    y = jax.jit(lambda *args: gptq_gemm(*args, bits, implementation=implementation))(a, *stored)
    assert relative_error(y, a.astype("f8") @ exact) < 4e-3


def test_gptq_gemm_without_g_idx_and_with_any_batch():
    (*stored, _), exact = gptq_case(256, 64)
    a = random_activations(2, 3, 256, dtype="float16")
    for g_idx in None, np.zeros(0, np.int32):
        assert relative_error(gptq_gemm(a, *stored, g_idx), a.astype("f8") @ exact) < 2e-3
    assert gptq_gemm(a[:0], *stored).shape == (0, 3, 64)


@pytest.mark.parametrize(
    "implementation", [None, pytest.param("mosaic_gpu", marks=pytest.mark.gpu)]
)
def test_gptq_gemm_has_a_gradient(implementation):
    stored, exact = gptq_case(128, 64)
    a = random_activations(130, 128, dtype="float16")
    multiply = functools.partial(gptq_gemm, implementation=implementation)
    gradient = jax.jit(jax.grad(lambda a: multiply(a, *stored).astype("f4").sum()))(a)
    assert relative_error(gradient, np.tile(exact.sum(1), (130, 1))) < 2e-3


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"bits": 5}, ValueError, "bits must be"),
        ({"a": np.ones((1, 128), "f2")}, ValueError, r"qweight must be \[16, 64\]"),
        ({"a": np.ones((1, 256), "i4")}, TypeError, "a must be"),
        ({"qweight": np.ones((32, 64), "f4")}, TypeError, "qweight must be"),
        ({"qzeros": np.ones((2, 64), "i4")}, ValueError, r"qzeros must be \[2, 8\]"),
        ({"scales": np.ones(64, "f2")}, ValueError, r"scales \[groups, N\]"),
        ({"g_idx": np.full(256, 2)}, ValueError, r"g_idx must lie in 0\.\.1"),
        ({"g_idx": np.zeros(255, int)}, ValueError, r"g_idx must be \[256\]"),
    ],
)
def test_gptq_gemm_names_a_bad_argument(change, error, message):
    stored = dict(zip(("qweight", "qzeros", "scales", "g_idx"), gptq_case(256, 64)[0], strict=True))
    with pytest.raises(error, match=message):
        gptq_gemm(**{"a": np.ones((1, 256), "f2")} | stored | change)
