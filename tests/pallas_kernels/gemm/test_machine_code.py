"""The GEMM kernels, lowered for CUDA and compiled to machine code with no GPU."""

import functools

import jax
import pytest

import jquant
from pallas_kernels import reorder_inputs
from tests.support.machine_code import (
    abstract_weight,
    check,
    compile_kernels,
)

pytestmark = pytest.mark.kernel

Shape = jax.ShapeDtypeStruct


def product(x, w):
    return x @ w.T


@pytest.mark.parametrize(
    ("m", "k", "n", "dtype", "bits", "group_size", "scale_dtype"),
    [
        (5, 8192, 4096, "bfloat16", 4, 128, "bfloat16"),
        (7, 576, 1536, "bfloat16", 4, 64, "bfloat16"),
        (8, 14336, 4096, "float16", 3, 32, "float16"),
        (16, 4096, 28672, "float16", 2, 128, "float16"),
        (1, 4096, 6144, "float16", 8, 32, "float32"),  # Too heavy for the GEMV.
        (16, 8192, 57344, "bfloat16", 8, None, "float32"),
        (17, 4864, 896, "float16", 4, 128, "float16"),
        (64, 4096, 28672, "bfloat16", 4, 128, "bfloat16"),
        (128, 14336, 4096, "float16", 4, 32, "bfloat16"),
        (128, 4096, 28672, "bfloat16", 4, 128, "float16"),  # Blocks share a tile.
        (261, 2048, 2048, "bfloat16", 4, 128, "bfloat16"),  # A fifth stage just fails to fit.
        (512, 4096, 4096, "bfloat16", 8, 16, "float32"),
        (4096, 4096, 4096, "bfloat16", 4, 128, "float16"),
    ],
)
def test_sm90(m, k, n, dtype, bits, group_size, scale_dtype):
    w = abstract_weight(n, k, bits, group_size, scale_dtype)
    assert "cp.async.bulk" in check(compile_kernels(product, Shape((m, k), dtype), w))


@pytest.mark.parametrize(
    ("capability", "m", "k", "n", "dtype", "bits", "group_size", "scale_dtype"),
    [
        (90, 1, 14336, 4096, "bfloat16", 4, 128, "bfloat16"),
        (90, 1, 4096, 6144, "float16", 8, 32, "float16"),
        (90, 1, 4096, 6144, "float16", 4, 64, "float16"),
        (90, 4, 4096, 6144, "float16", 4, 64, "float16"),
        (90, 1, 32768, 2048, "float16", 4, 64, "float32"),
        (80, 1, 576, 49152, "bfloat16", 3, 64, "float16"),
        (80, 2, 576, 49152, "bfloat16", 3, 64, "float16"),
        (86, 1, 16384, 262144, "float16", 2, 32, "float16"),
        (89, 1, 100, 250, "bfloat16", 4, None, "float32"),
        (89, 3, 100, 250, "bfloat16", 4, None, "float32"),
        (100, 1, 4096, 4096, "bfloat16", 8, 128, "bfloat16"),
        (120, 1, 2048, 2048, "float16", 4, 32, "float16"),
        (120, 4, 2048, 2048, "float16", 4, 32, "float16"),
    ],
)
def test_gemv(capability, m, k, n, dtype, bits, group_size, scale_dtype):
    arguments = Shape((m, k), dtype), abstract_weight(n, k, bits, group_size, scale_dtype)
    ptx = check(compile_kernels(product, *arguments, capability=capability), shared_kib=99)
    assert "dequant_gemv" in ptx
    assert "ld.global.nc" not in ptx


@pytest.mark.parametrize(
    ("capability", "m", "bits"),
    [(80, 5, 4), (86, 16, 8), (89, 512, 4), (100, 8, 3), (107, 600, 4), (120, 64, 2)],
)
def test_sm80(capability, m, bits):
    arguments = Shape((m, 4096), "bfloat16"), abstract_weight(4096, 4096, bits)
    ptx = check(compile_kernels(product, *arguments, capability=capability), shared_kib=99)
    assert f".target sm_{capability}" in ptx
    if capability >= 90:  # Mosaic opens a kernel with this fence there, barriers or none.
        ptx = ptx.replace("fence.mbarrier_init.release.cluster;", "", 1)
    assert not any(
        word in ptx for word in ("cp.async.bulk", "wgmma", "mbarrier", "barrier.cluster")
    )


@pytest.mark.parametrize(("capability", "k"), [(90, 14336), (80, 1000), (120, 32768)])
def test_reordering_for_act_order(capability, k):
    reorder = functools.partial(reorder_inputs, implementation=None)
    arguments = Shape((16, k), "bfloat16"), Shape((-(-k // 128) * 128,), "int32")
    check(compile_kernels(reorder, *arguments, capability=capability), shared_kib=99)


@pytest.mark.parametrize(
    ("m", "group_size", "name"),
    [
        (2, 128, "ordered_gemv"),
        (13, 128, "ordered_gemv"),
        (4096, 128, "dequant_gemm_sm90"),
        (4096, 32, "dequant_gemm_sm90"),
    ],
)
def test_batch_invariant_products(m, group_size, name):
    def invariant(x, w):
        return jquant.matmul(x, w.T, batch_invariant=True)

    arguments = Shape((m, 2048), "bfloat16"), abstract_weight(2048, 2048, 4, group_size)
    assert name in check(compile_kernels(invariant, *arguments))
