"""Which calls reach a kernel, and that nothing imports Pallas before one does."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

import jquant
import pallas_kernels
from tests.support.machine_code import abstract_weight, count_kernels

Shape = jax.ShapeDtypeStruct


def product(x, w):
    return x @ w.T


def test_importing_the_package_leaves_pallas_alone():
    code = "import sys, pallas_kernels; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "pallas_kernels.dispatch" in modules
    assert not {"jax.experimental.pallas", "jax.experimental.mosaic.gpu"} & set(modules)


@pytest.mark.kernel
@pytest.mark.parametrize("target", ["sm_90", "sm_80"])
def test_lowering_with_x64(target):
    def all_kernels(w, ids, *gptq):
        x = jquant.take(w, ids)
        return x @ w.T, x[:1] @ w.T, x[:40] @ w.T, pallas_kernels.gptq_gemm(x[:1], *gptq)

    gptq = Shape((128, 128), "int32"), Shape((8, 16), "int32"), Shape((8, 128), "float16")
    with jax.enable_x64(), pallas_kernels.gpu_target(target):
        w, ids = abstract_weight(16384, 1024), Shape((512,), jnp.int64)
        assert count_kernels(all_kernels, w, ids, *gptq) == 5


@pytest.mark.kernel
def test_what_takes_the_jnp_path():
    w, x = abstract_weight(256, 256), Shape((1, 256), "bfloat16")
    assert count_kernels(product, x, w) == 1
    assert count_kernels(lambda x, w: jquant.matmul(x, w.T, implementation="xla"), x, w) == 0
    assert count_kernels(product, Shape((1, 256), "float32"), w) == 0
    with pallas_kernels.gpu_target("sm_75"):
        assert count_kernels(product, x, w) == 0
        with pytest.raises(jquant.KernelUnavailableError, match="no kernel for sm_75"):
            count_kernels(lambda x, w: jquant.matmul(x, w.T, implementation="mosaic_gpu"), x, w)
