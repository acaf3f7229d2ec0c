"""Which calls reach a kernel, and that nothing imports Pallas before one does."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

import jquant
import pallas_kernels
from pallas_kernels.dispatch import dispatch
from tests.support.machine_code import abstract_weight, count_kernels, lower_for_cuda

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
@pytest.mark.parametrize(
    "transform",
    [jax.grad, jax.jacfwd, jax.hessian, lambda f: jax.grad(jax.checkpoint(f))],
    ids=["grad", "jacfwd", "hessian", "checkpoint"],
)
def test_a_named_kernel_is_differentiated_for_cuda_and_refused_on_a_cpu(transform):
    """`sinh` stands for a kernel. The integer result has no derivative."""
    paths = (lambda x: (jnp.exp(x), x.argmax())), (lambda x: (jnp.sinh(x), x.argmax()))
    derivative = transform(lambda x: dispatch("f", "mosaic_gpu", *paths)(x)[0].sum())
    text = lower_for_cuda(derivative, Shape((3,), "float32"))
    assert ("cosh" in text or "sinh" in text) and "exponential" not in text
    with pytest.raises(jquant.KernelUnavailableError, match="needs an NVIDIA GPU"):
        jax.jit(derivative).trace(Shape((3,), "float32")).lower(lowering_platforms=("cpu",))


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
