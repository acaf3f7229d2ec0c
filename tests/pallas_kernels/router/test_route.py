"""The router, against float64: in jnp, as machine code, and on a GPU."""

import functools

import jax
import numpy as np
import pytest

from pallas_kernels import Fusion, choose_experts, route
from tests.support.machine_code import check, compile_kernels
from tests.support.weights import TOLERANCE, random_activations, relative_error


def random_router(tokens, experts, k, dtype, has_bias):
    """The last expert is a copy of the first, so the two tie."""
    rng = np.random.default_rng(0)
    weight, bias = rng.standard_normal((experts, k)) * k**-0.5, rng.standard_normal(experts)
    weight[-1], bias[-1] = weight[0], bias[0]
    norm, bias = rng.uniform(0.5, 2, k).astype("f4"), bias.astype(dtype) if has_bias else None
    x = random_activations(tokens, k, dtype=dtype)
    return x, weight.astype(dtype), Fusion(norm, bias, epsilon=1e-5)


@pytest.mark.parametrize(
    ("tokens", "experts", "k", "chosen", "dtype", "has_bias", "normalize"),
    [
        (3, 5, 72, 5, "bfloat16", True, False),
        *(
            pytest.param(*case, marks=pytest.mark.gpu)
            for case in [
                (3, 5, 72, 5, "float16", True, False),
                (1, 128, 2048, 8, "bfloat16", False, True),
                (16, 200, 2000, 32, "float16", False, False),
                (2, 32, 4096, 4, "bfloat16", True, True),
            ]
        ),
    ],
)
def test_pipeline_of_the_router(tokens, experts, k, chosen, dtype, has_bias, normalize):
    x, weight, fusion = random_router(tokens, experts, k, dtype, has_bias)
    normed, ids, weights = jax.device_get(route(x, weight, fusion, chosen, normalize))
    wide, tolerance = x.astype("f8"), TOLERANCE[dtype]
    want = wide / np.sqrt((wide**2).mean(1, keepdims=True) + 1e-5) * fusion.norm
    assert relative_error(normed, want) < tolerance
    logits = want @ weight.astype("f8").T + (fusion.bias.astype("f8") if has_bias else 0)
    # Rounding may swap two logits that are close, so the ids are checked by their logits.
    picked = np.take_along_axis(logits, ids, axis=1)
    assert relative_error(picked, -np.sort(-logits)[:, :chosen]) < tolerance
    total = np.exp(picked if normalize else logits).sum(1, keepdims=True)
    assert relative_error(weights, np.exp(picked) / total) < np.abs(logits).max() * tolerance
    for row in ids.tolist():
        assert len(set(row)) == chosen
        assert experts - 1 not in row[: row.index(0) if 0 in row else None]


@pytest.mark.parametrize(
    ("tokens", "experts", "chosen", "dtype", "normalize"),
    [
        (3, 5, 2, "bfloat16", True),
        *(
            pytest.param(*case, marks=pytest.mark.gpu)
            for case in [
                (1, 5, 5, "float16", False),
                (70, 256, 8, "bfloat16", True),
                (9, 1001, 32, "bfloat16", False),
            ]
        ),
    ],
)
def test_pipeline_of_the_top_k(tokens, experts, chosen, dtype, normalize):
    """The logits are coarse, so many tie."""
    logits = np.random.default_rng(0).integers(-20, 20, (tokens, experts)) / 4
    ids, weights = choose_experts(logits.astype(dtype), chosen, normalize)
    np.testing.assert_array_equal(ids, np.argsort(-logits, kind="stable")[:, :chosen])
    picked = np.take_along_axis(logits, np.asarray(ids), axis=1)
    total = np.exp(picked if normalize else logits).sum(1, keepdims=True)
    np.testing.assert_allclose(weights, np.exp(picked) / total, rtol=1e-5)


@pytest.mark.kernel
def test_machine_code():
    arguments = random_router(1, 256, 2048, "bfloat16", True)
    check(compile_kernels(functools.partial(route, chosen=8, normalize=True), *arguments))
    choose = functools.partial(choose_experts, chosen=8, normalize=True)
    check(compile_kernels(choose, jax.ShapeDtypeStruct((2048, 256), "bfloat16")))
