"""The GEMM and gather kernels in the CPU interpreter, which also looks for races."""

import jax.numpy as jnp
import numpy as np
import pytest

import jquant
import pallas_kernels
from tests.support.stored import gptq_case, table_case
from tests.support.weights import TOLERANCE, random_activations, random_weight, relative_error

pytestmark = [pytest.mark.kernel, pytest.mark.usefixtures("interpreted")]


def test_matmul_with_act_order():
    weight = random_weight(70, 192, group_size=64, order="shuffled")
    x = random_activations(2, 192, dtype="bfloat16")
    y = jquant.matmul(x, weight.pack().T, implementation="mosaic_gpu")
    assert relative_error(y, x.astype("f8") @ weight.exact().T) < TOLERANCE["bfloat16"]


@pytest.mark.parametrize(
    ("bits", "group_size", "scale_dtype", "dtype"),
    [
        (2, 16, "bfloat16", "float32"),
        (3, 32, "float32", "bfloat16"),
        (4, 64, "float16", "float16"),
        (8, None, "float16", "float32"),
    ],
)
def test_take(bits, group_size, scale_dtype, dtype):
    weight, ids = random_weight(70, 150, bits, group_size, scale_dtype), [69, 0, -3, 64, 31, 70]
    rows = np.asarray(jquant.take(weight.pack(), ids, dtype=dtype, implementation="mosaic_gpu"))
    want = weight.exact()[ids[:-1]].astype(np.float32).astype(jnp.dtype(dtype))
    np.testing.assert_array_equal(rows[:-1], want)
    assert np.isnan(rows[-1].astype("f4")).all()


@pytest.mark.parametrize(
    ("bits", "group_size", "dtype"),
    [(2, 64, "float32"), (3, 32, "float16"), (4, 6, "bfloat16"), (8, 192, "bfloat16")],
)
def test_dequant_gather(bits, group_size, dtype):
    packed, scales, table = table_case(10, 192, bits, group_size, dtype)
    ids = np.array([9, 0, -2, 3, 3, 7])
    rows = pallas_kernels.dequant_gather(
        ids, packed, scales, 192, bits, implementation="mosaic_gpu"
    )
    assert np.asarray(rows).tobytes() == table[ids].tobytes()


@pytest.mark.parametrize(("bits", "m"), [(3, 2), (4, 11), (8, 1)])
def test_gptq_gemm(bits, m):
    stored, exact = gptq_case(64, 160, bits, 24, "uneven")
    a = random_activations(m, 64, dtype="float16")
    y = pallas_kernels.gptq_gemm(a, *stored, bits, implementation="mosaic_gpu")
    assert relative_error(y, a.astype("f8") @ exact) < TOLERANCE["float16"]
