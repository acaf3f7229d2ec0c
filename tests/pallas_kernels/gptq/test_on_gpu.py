"""The kernels of `gptq_gemm` on a GPU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels
from tests.support.repeats import repeats
from tests.support.stored import gptq_case
from tests.support.weights import TOLERANCE, random_activations, relative_error

pytestmark = pytest.mark.gpu

product = functools.partial(pallas_kernels.gptq_gemm, implementation="mosaic_gpu")


def check(m, k, n, bits=4, group_size=128, dtype="float16", scale_dtype="float16"):
    """One compiled kernel takes consecutive groups, act-order, and two inputs out of place."""
    a = random_activations(m, k, dtype=dtype)
    for order in None, "shuffled", "swapped":
        stored, exact = gptq_case(k, n, bits, group_size, order, scale_dtype)
        y = product(a, *stored, bits)
        assert relative_error(y, a.astype("f8") @ exact) < TOLERANCE[dtype], order


@pytest.mark.parametrize("m", [3, 40])
def test_pipeline(m):
    """Small enough for the sanitizers."""
    check(m, 1408, 192)


@pytest.mark.parametrize(
    ("m", "k", "n", "bits", "group_size", "dtype", "scale_dtype"),
    [
        (1, 4224, 36, 4, 32, "bfloat16", "float32"),
        (9, 640, 8452, 2, 64, "float16", "float16"),
        (70, 896, 200, 8, None, "bfloat16", "float16"),
        (17, 1408, 448, 4, 32, "bfloat16", "float16"),
        (100, 896, 9024, 4, 256, "float16", "float16"),
        (300, 384, 17024, 4, 96, "bfloat16", "float32"),
        (2040, 512, 4224, 4, 128, "bfloat16", "bfloat16"),
    ],
)
def test_shapes_widths_and_dtypes(m, k, n, bits, group_size, dtype, scale_dtype):
    check(m, k, n, bits, group_size, dtype, scale_dtype)


@pytest.mark.parametrize("order", [None, "shuffled"])
def test_very_many_rows_take_the_faster_path_for_their_g_idx(order):
    stored, exact = gptq_case(256, 128, order=order)
    a = random_activations(1100, 256, dtype="float16")
    y = jax.jit(pallas_kernels.gptq_gemm)(a, *stored)
    assert relative_error(y, a.astype("f8") @ exact) < TOLERANCE["float16"]


@pytest.mark.parametrize("m", [2, 24])
def test_a_traced_g_idx_is_clamped(m):
    (*stored, g_idx), exact = gptq_case(256, 64)
    a = random_activations(m, 256, dtype="float16")
    y = jax.jit(product)(a, *stored, np.where(g_idx, 2**31 - 1, -(2**31)).astype(np.int32))
    assert relative_error(y, a.astype("f8") @ exact) < TOLERANCE["float16"]


@pytest.mark.parametrize(("m", "n"), [(8, 4096), (64, 4096), (128, 28672)])
def test_soak(m, n):
    """Back-to-back calls give the same bits, which are right."""
    (*stored, g_idx), exact = gptq_case(4096, 256)
    stored = *(jnp.tile(part, (1, n // 256)) for part in stored), jnp.asarray(g_idx)
    a = random_activations(m, 4096, dtype="float16")
    first, x = product(a, *stored), jnp.asarray(a)
    assert relative_error(first, np.tile(a.astype("f8") @ exact, n // 256)) < TOLERANCE["float16"]
    same = jax.jit(lambda first, *args: (product(*args) == first).all())
    assert all(jax.device_get([same(first, x, *stored) for _ in range(repeats(3000))]))
