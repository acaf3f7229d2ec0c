"""The gather kernels: interpreted, compiled, and on a GPU."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jquant
import pallas_kernels
from tests.support.machine_code import (
    abstract_weight,
    check,
    compile_kernels,
)
from tests.support.stored import table_case
from tests.support.weights import random_weight

Shape = jax.ShapeDtypeStruct


@pytest.mark.kernel
@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize(
    ("bits", "group_size", "scale_dtype", "dtype"),
    [
        (2, 16, "bfloat16", "float32"),
        (3, 32, "float32", "bfloat16"),
        (4, 64, "float16", "float16"),
        (8, None, "float16", "float32"),
    ],
)
def test_interpreted_take(bits, group_size, scale_dtype, dtype):
    weight, ids = random_weight(70, 150, bits, group_size, scale_dtype), [69, 0, -3, 64, 31, 70]
    rows = np.asarray(jquant.take(weight.pack(), ids, dtype=dtype, implementation="mosaic_gpu"))
    want = weight.exact()[ids[:-1]].astype(np.float32).astype(jnp.dtype(dtype))
    np.testing.assert_array_equal(rows[:-1], want)
    assert np.isnan(rows[-1].astype("f4")).all()


@pytest.mark.kernel
@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize(
    ("bits", "group_size", "dtype"),
    [(2, 64, "float32"), (3, 32, "float16"), (4, 6, "bfloat16"), (8, 192, "bfloat16")],
)
def test_interpreted_dequant_gather(bits, group_size, dtype):
    packed, scales, table = table_case(10, 192, bits, group_size, dtype)
    ids = np.array([9, 0, -2, 3, 3, 7])
    rows = pallas_kernels.dequant_gather(
        ids, packed, scales, 192, bits, implementation="mosaic_gpu"
    )
    assert np.asarray(rows).tobytes() == table[ids].tobytes()


@pytest.mark.kernel
@pytest.mark.parametrize(("capability", "bits"), [(90, 4), (80, 3), (120, 8)])
def test_machine_code(capability, bits):
    ids, table = Shape((4096,), "int32"), Shape((1000, 64 * bits), "int32")
    weight = abstract_weight(49152, 576, bits, 64)
    check(compile_kernels(jquant.take, weight, ids, capability=capability))
    stored = functools.partial(pallas_kernels.dequant_gather, hidden=2048, num_bits=bits)
    check(compile_kernels(stored, ids, table, Shape((1000, 8), "bfloat16"), capability=capability))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("bits", "dtype"), list(itertools.product([2, 3, 4, 8], ["float16", "bfloat16", "float32"]))
)
def test_take(bits, dtype):
    scale_dtype = {2: "float32", 3: "bfloat16"}.get(bits, "float16")
    weight = random_weight(1000, 580, bits, {2: 16, 3: 32, 4: 64, 8: None}[bits], scale_dtype)
    ids = np.random.default_rng(0).integers(-1000, 1000, 9000)
    rows = jquant.take(weight.pack(), ids, dtype=dtype, implementation="mosaic_gpu")
    np.testing.assert_array_equal(rows, weight.exact().astype("f4").astype(jnp.dtype(dtype))[ids])


@pytest.mark.gpu
def test_take_with_an_output_larger_than_l2():
    weight, ids = random_weight(100, 2048), np.random.default_rng(0).integers(0, 100, 40_000)
    rows = jquant.take(weight.pack(), ids, implementation="mosaic_gpu")
    np.testing.assert_array_equal(rows, weight.exact().astype("f2")[ids])
