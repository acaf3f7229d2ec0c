"""The kernel for one row and dense weights. It has no interpreter fallback."""

import jax
import numpy as np
import pytest

from jquant.layers.linear import Compute, Linear, linear
from pallas_kernels import Fusion, dense_gemv, suits_dense_gemv
from tests.support.fusion import TOLERANCE, exact, random_steps
from tests.support.machine_code import check, compile_kernels, count_kernels
from tests.support.weights import random_activations, relative_error


def random_case(names, k, n, count, dtype):
    weights = [random_activations(n, k, dtype=dtype, seed=5 + i) for i in range(count)]
    weights = [(w.astype("f4") * k**-0.5).astype(w.dtype) for w in weights]
    return random_activations(1, k, dtype=dtype), weights, random_steps(names, (1,), k, n, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    [
        ("norm bias", 2880, 5120, 1, "bfloat16"),
        ("bias residual", 8192, 1057, 1, "float16"),
        ("norm offset", 5120, 48, 2, "bfloat16"),
        ("norm offset bias residual", 8, 1, 1, "float16"),
    ],
)
def test_pipeline(case):
    x, weights, ops = random_case(*case)
    assert suits_dense_gemv(x, weights, Fusion(**ops))
    for y, weight in zip(dense_gemv(x, weights, Fusion(**ops)), weights, strict=True):
        assert relative_error(y, exact(x, weight.astype("f8"), **ops)) < TOLERANCE[case[-1]]


@pytest.mark.kernel
def test_machine_code():
    x, weights, ops = random_case("norm offset bias residual", 8192, 1056, 1, "bfloat16")
    kernels = compile_kernels(dense_gemv, x, weights, Fusion(**ops))
    assert check(kernels).count("no_allocate.v4") == 8
    assert kernels[0].registers <= 64  # The most that a full block can have.


@pytest.mark.kernel
def test_a_layer_takes_it_for_one_row_but_not_for_a_gradient():
    x, [weight], _ = random_case("", 16, 8, 1, "float16")

    def layer(x):
        return linear(x, Linear(weight), Compute(), np.ones(16, "f2")).sum()

    assert count_kernels(layer, x) == 1
    assert count_kernels(jax.grad(layer), x) == count_kernels(jax.vmap(layer), x[None]) == 0
