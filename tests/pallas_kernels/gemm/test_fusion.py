"""The ops that the GEMM kernels do themselves: interpreted, compiled, and on a GPU."""

import functools

import jax
import numpy as np
import pytest

import jquant
from pallas_kernels import constant_weights
from pallas_kernels.gemm.config import Config
from pallas_kernels.gemm.fusion import Fusion
from pallas_kernels.gemm.gemv.plan import Plan, ResidentPlan
from tests.pallas_kernels.conftest import interpreted_and_on_gpu
from tests.support.fusion import TOLERANCE, exact, random_steps
from tests.support.machine_code import abstract_weight, check, compile_kernels
from tests.support.weights import random_activations, random_weight, relative_error

# (ops, M, K, N, config)
PIPELINES = {
    "past the end of K": ("bias residual", 1, 384, 64, Config(k_tiles=2, split=2)),
    "gate": ("bias gated", 1, 384, 256, Config(n_tiles=2)),
    "two workers along K": (
        *("bias residual", 3, 500, 64),
        Config(k_workers=2, split=2, producer=True),
    ),
}
# (ops, K, N, bits, group size, dtype of their operands, plan)
FEW_ROWS = {
    "an idle warp, past K": ("norm bias residual", 840, 128, 4, 128, "float32", Plan(1, 3, 8)),
    "uneven turns": ("norm offset bias gated", 512, 640, 3, 32, "bfloat16", Plan(2, 4, 3)),
    "more outputs than threads": ("residual", 100, 768, 8, 64, "float16", Plan(3, 1, 2)),
    "a full block": ("norm", 4224, 64, 2, 128, "float16", Plan(1, 32, 4)),
}
# (ops, M, K, N, bits, plan)
RESIDENT = {
    "one step": ("norm bias residual", 16, 512, 192, 4, ResidentPlan(3, 4, 2)),
    "uneven turns": ("norm offset bias gated", 13, 1280, 640, 3, ResidentPlan(2, 2, 3)),
    "eight rows or fewer": ("norm", 5, 4096, 64, 2, ResidentPlan(1, 16, 4)),
}
# A decoder's four products: (ops, K, N).
LLAMA = [
    ("norm bias", 4096, 6144),
    ("residual", 4096, 4096),
    ("norm gated", 4096, 28672),
    ("residual", 14336, 4096),
]
SMALL = [("norm bias", 896, 1152), ("norm gated", 576, 3072), ("bias gated residual", 200, 70)]
SMALL += [("norm gated", 2048, 1024)]


@interpreted_and_on_gpu
@pytest.mark.parametrize("name", PIPELINES)
def test_pipeline(name, place):
    from pallas_kernels.gemm.sm90 import kernel

    names, m, k, n, config = PIPELINES[name]
    weight, x = random_weight(n, k), random_activations(m, k, dtype="float16")
    w, ops = weight.pack(), random_steps(names, (m,), k, n, "float16")
    y = kernel.gemm(x, w._tiles_v1, w._packing.layout, config, Fusion(**ops))
    assert relative_error(y, exact(x, weight.exact(), **ops)) < TOLERANCE["float16"]


@pytest.mark.gpu
@pytest.mark.parametrize("m", [1, 2, 3, 4])
@pytest.mark.parametrize("name", FEW_ROWS)
def test_pipeline_for_a_few_rows(name, m):
    from pallas_kernels.gemm.gemv import kernel

    names, k, n, bits, group_size, dtype, plan = FEW_ROWS[name]
    x_dtype = "bfloat16" if m % 2 else "float16"  # Each applies the norm in its own way.
    weight, x = random_weight(n, k, bits, group_size), random_activations(m, k, dtype=x_dtype)
    x *= np.arange(1, m + 1, dtype=x.dtype)[:, None]  # Each row has a norm of its own.
    w, ops = weight.pack(), random_steps(names, (m,), k, n, dtype)
    fusion = Fusion(**ops)
    y = kernel.gemm(x, w._tiles_v1, w._packing.layout, plan, fusion)
    assert relative_error(y, exact(x, weight.exact(), **ops)) < TOLERANCE[x_dtype]


@pytest.mark.gpu
@pytest.mark.parametrize("name", RESIDENT)
def test_pipeline_with_resident_rows(name):
    from pallas_kernels.gemm.gemv import resident

    names, m, k, n, bits, plan = RESIDENT[name]
    weight, x = random_weight(n, k, bits), random_activations(m, k, dtype="bfloat16")
    x *= np.arange(1, m + 1, dtype=x.dtype)[:, None]  # Each row has a norm of its own.
    w, ops = weight.pack(), random_steps(names, (m,), k, n, "bfloat16")
    y = resident.gemm(x, w._tiles_v1, w._packing.layout, plan, Fusion(**ops))
    assert relative_error(y, exact(x, weight.exact(), **ops)) < TOLERANCE["bfloat16"]


@pytest.mark.gpu
@pytest.mark.parametrize("m", [1, 16])
def test_kernels_that_start_early_wait_for_their_inputs(m):
    shapes = (4096, 4096), (8192, 4096), (4096, 8192)
    w, norm = [random_weight(*shape).pack() for shape in shapes], np.ones(4096, "bfloat16")
    product = functools.partial(jquant.matmul, implementation="mosaic_gpu")

    @jax.jit
    def chain(x, w, norm):
        for _ in range(8):
            x = product(product(product(x, w[0].T), w[1].T, norm=norm), w[2].T, residual=x)
        return x

    x = random_activations(m, 4096, dtype="bfloat16")
    with constant_weights():
        early = np.asarray(chain(x, w, norm))
    assert np.isfinite(early).all()
    np.testing.assert_array_equal(early, chain(x, w, norm))


@pytest.mark.kernel
def test_the_ops_that_the_kernel_leaves_are_done_around_it(interpreted):
    weight, x = random_weight(128, 128), random_activations(2, 128, dtype="bfloat16")
    ops = random_steps("norm bias gated residual", (2,), 128, 128, "bfloat16")
    y = jquant.matmul(x, weight.pack().T, **ops, implementation="mosaic_gpu")
    assert relative_error(y, exact(x, weight.exact(), **ops)) < TOLERANCE["bfloat16"]


@pytest.mark.kernel
@pytest.mark.parametrize(("m", "case"), [(1, 0), (1, 2), (2, 2), (16, 2), (16, 3)])
def test_machine_code(m, case):
    names, k, n = LLAMA[case]
    ops = random_steps(names, (m,), k, n, "bfloat16")
    arrays = {key: ops.pop(key) for key in ("norm", "bias", "residual") if key in ops}
    product = functools.partial(jquant.matmul, **ops, implementation="mosaic_gpu")
    arguments = jax.ShapeDtypeStruct((m, k), "bfloat16"), abstract_weight(n, k), arrays
    kernels = compile_kernels(lambda x, w, arrays: product(x, w.T, **arrays), *arguments)
    ptx = check([kernel for kernel in kernels if "norm_rows" not in kernel.ptx])
    assert ("rsqrt" in ptx) == ("norm" in names)
    assert ("ex2" in ptx) == ("gated" in names)


@pytest.mark.kernel
@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="no kernel starts early")
@pytest.mark.parametrize("m", [1, 16])
def test_a_kernel_that_starts_early_reads_only_weights_before_it_waits(m):
    """Those are six loads for each of two strips, and one for the norm's weight."""

    def product(x, w, norm):
        with constant_weights():
            return jquant.matmul(x, w.T, norm=norm, gated=True, implementation="mosaic_gpu")

    x, norm = (jax.ShapeDtypeStruct(shape, "bfloat16") for shape in ((m, 4096), (4096,)))
    [kernel] = compile_kernels(product, x, abstract_weight(28672, 4096), norm)
    before, _, after = kernel.ptx.partition("griddepcontrol.wait")
    assert before.count("ld.global") == 2 * 6 + 1 and "st.global" not in before
    assert "launch_dependents" in after and "launch_dependents" not in before
    assert kernel.spill_bytes == 0


@pytest.mark.gpu
@pytest.mark.parametrize("m", [1, 3, 13])
@pytest.mark.parametrize("names", ["norm gated=gelu", "bias gated=clamped"])
def test_other_activations(names, m):
    weight, x = random_weight(1408, 704), random_activations(m, 704, dtype="float16")
    ops = random_steps(names, (m,), 704, 1408, "float16")
    y = jquant.matmul(x, weight.pack().T, **ops, implementation="mosaic_gpu")
    assert relative_error(y, exact(x, weight.exact(), **ops)) < TOLERANCE["float16"]


@pytest.mark.gpu
@pytest.mark.parametrize("target", ["sm_90", "sm_80"])
@pytest.mark.parametrize(("names", "k", "n"), LLAMA + SMALL)
def test_a_decoders_products(names, k, n, target):
    weight = random_weight(n, k, scale_dtype="bfloat16")
    w, dense = weight.pack(), weight.exact()
    rows = 1, 13, 40, *[1024] * (n == 3072)  # With so many, the kernel takes the gate again.
    for m, dtype in *((m, "bfloat16") for m in rows), (1, "float16"), (2, "float16"):
        x, ops = random_activations(m, k, dtype=dtype), random_steps(names, (m,), k, n, dtype)
        with jquant.gpu_target(target):
            y = np.asarray(jquant.matmul(x, w.T, **ops, implementation="mosaic_gpu"))
        assert relative_error(y, exact(x, dense, **ops)) < TOLERANCE[dtype], m
