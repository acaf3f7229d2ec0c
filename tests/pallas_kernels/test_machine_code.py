"""The GEMM and gather kernels, lowered for CUDA and compiled to machine code with no GPU."""

import functools

import jax
import jax.numpy as jnp
import pytest

import jquant
import pallas_kernels
from pallas_kernels.gemm.api import reorder_inputs
from tests.support.machine_code import (
    abstract_weight,
    check,
    compile_kernels,
    count_kernels,
    lower_for_cuda,
)

pytestmark = pytest.mark.kernel

Shape = jax.ShapeDtypeStruct


def product(x, w):
    return x @ w.T


@pytest.mark.parametrize(
    ("m", "k", "n", "dtype", "bits", "group_size", "scale_dtype"),
    [
        (5, 4096, 4096, "bfloat16", 4, 128, "bfloat16"),
        (7, 576, 1536, "bfloat16", 4, 64, "bfloat16"),
        (8, 14336, 4096, "float16", 3, 32, "float16"),
        (16, 4096, 28672, "bfloat16", 2, 128, "float16"),
        (1, 4096, 6144, "float16", 8, 32, "float32"),  # Too heavy for the vector kernel.
        (16, 8192, 57344, "bfloat16", 8, None, "float32"),
        (17, 4864, 896, "float16", 4, 128, "float16"),
        (64, 4096, 28672, "bfloat16", 4, 128, "bfloat16"),
        (128, 14336, 4096, "float16", 4, 32, "bfloat16"),
        (512, 4096, 4096, "bfloat16", 8, 16, "float32"),
        (4096, 4096, 4096, "bfloat16", 4, 128, "float16"),
    ],
)
def test_hopper_gemm(m, k, n, dtype, bits, group_size, scale_dtype):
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
def test_gemm_for_a_few_rows(capability, m, k, n, dtype, bits, group_size, scale_dtype):
    arguments = Shape((m, k), dtype), abstract_weight(n, k, bits, group_size, scale_dtype)
    ptx = check(compile_kernels(product, *arguments, capability=capability), shared_kib=99)
    assert "dequant_gemv" in ptx
    assert "ld.global.nc" not in ptx


@pytest.mark.parametrize(
    ("capability", "m", "bits"),
    [(80, 5, 4), (86, 16, 8), (89, 512, 4), (100, 8, 3), (107, 600, 4), (120, 64, 2)],
)
def test_portable_gemm(capability, m, bits):
    arguments = Shape((m, 4096), "bfloat16"), abstract_weight(4096, 4096, bits)
    ptx = check(compile_kernels(product, *arguments, capability=capability), shared_kib=99)
    assert f".target sm_{capability}" in ptx
    if capability >= 90:  # Mosaic opens a kernel with this fence there, barriers or none.
        ptx = ptx.replace("fence.mbarrier_init.release.cluster;", "", 1)
    assert not any(
        word in ptx for word in ("cp.async.bulk", "wgmma", "mbarrier", "barrier.cluster")
    )


@pytest.mark.parametrize(("capability", "bits"), [(90, 4), (80, 3), (120, 8)])
def test_gathers_and_gptq_gemm(capability, bits):
    ids, table = Shape((4096,), "int32"), Shape((1000, 64 * bits), "int32")
    gptq = (
        Shape((128, 2048), "float16"),
        Shape((64 * bits, 2048), "int32"),
        Shape((16, 64 * bits), "int32"),
        Shape((16, 2048), "float16"),
        Shape((2048,), "int32"),
    )
    for f, *arguments in (
        (jquant.take, abstract_weight(49152, 576, bits, 64), ids),
        (
            functools.partial(pallas_kernels.dequant_gather, hidden=2048, num_bits=bits),
            *(ids, table, Shape((1000, 8), "bfloat16")),
        ),
        (functools.partial(pallas_kernels.gptq_gemm, bits=bits), *gptq),
    ):
        check(compile_kernels(f, *arguments, capability=capability))


@pytest.mark.parametrize(("capability", "k"), [(90, 14336), (80, 1000), (120, 32768)])
def test_reordering_for_act_order(capability, k):
    reorder = functools.partial(reorder_inputs, implementation=None)
    arguments = Shape((16, k), "bfloat16"), Shape((-(-k // 128) * 128,), "int32")
    check(compile_kernels(reorder, *arguments, capability=capability), shared_kib=99)


@pytest.mark.parametrize("target", ["sm_90", "sm_80"])
def test_lowering_with_x64(target):
    def all_kernels(w, ids, *gptq):
        x = jquant.take(w, ids)
        return x @ w.T, x[:1] @ w.T, x[:40] @ w.T, pallas_kernels.gptq_gemm(x[:1], *gptq)

    gptq = Shape((128, 128), "int32"), Shape((8, 16), "int32"), Shape((8, 128), "float16")
    with jax.enable_x64(), pallas_kernels.gpu_target(target):
        w, ids = abstract_weight(16384, 1024), Shape((512,), jnp.int64)
        assert count_kernels(all_kernels, w, ids, *gptq) == 5


def test_what_takes_the_jnp_path():
    w, x = abstract_weight(256, 256), Shape((1, 256), "bfloat16")
    assert count_kernels(product, x, w) == 1
    assert count_kernels(lambda x, w: jquant.matmul(x, w.T, implementation="xla"), x, w) == 0
    assert count_kernels(product, Shape((1, 256), "float32"), w) == 0
    with pallas_kernels.gpu_target("sm_75"):
        assert count_kernels(product, x, w) == 0
        with pytest.raises(jquant.KernelUnavailableError, match="no kernel for sm_75"):
            count_kernels(lambda x, w: jquant.matmul(x, w.T, implementation="mosaic_gpu"), x, w)


def test_the_stored_layouts_lower_inside_shard_map():
    def both(ids, packed, scales, *gptq):
        x = pallas_kernels.dequant_gather(ids, packed, scales, 1024, 4)
        return pallas_kernels.gptq_gemm(x, *gptq)

    mesh = jax.sharding.Mesh(jax.devices()[:2], "data")
    specs = jax.P("data"), *[jax.P()] * 5
    split = jax.shard_map(both, mesh=mesh, in_specs=specs, out_specs=specs[0])
    table = Shape((16,), "int32"), Shape((99, 128), "int32"), Shape((99, 8), "float16")
    gptq = Shape((128, 128), "int32"), Shape((8, 16), "int32"), Shape((8, 128), "float16")
    assert count_kernels(split, *table, *gptq) == 2


@pytest.mark.parametrize("split", [False, True])
def test_a_target_decides_the_instructions_with_no_gpu(split):
    """Hopper has a packed bfloat16 multiplication. Ampere must do with an fma."""
    f = product
    if split:
        specs = jax.P("data"), jax.P()
        mesh = jax.sharding.Mesh(jax.devices()[:2], "data")
        f = jax.shard_map(product, mesh=mesh, in_specs=specs, out_specs=specs[0])
    for target in "sm_90", "sm_80":
        with pallas_kernels.gpu_target(target):
            text = lower_for_cuda(f, Shape((16, 256), "bfloat16"), abstract_weight(256, 256))
        assert ("mul.rn.bf16x2" in text) == (target == "sm_90")
