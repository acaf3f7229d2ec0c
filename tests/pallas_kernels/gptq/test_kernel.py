"""The kernels of `gptq_gemm` with no GPU: interpreted, and compiled to machine code."""

import functools

import jax
import pytest

import pallas_kernels
from tests.support.machine_code import (
    check,
    compile_kernels,
    count_kernels,
)
from tests.support.stored import gptq_case
from tests.support.weights import TOLERANCE, random_activations, relative_error

Shape = jax.ShapeDtypeStruct


@pytest.mark.kernel
@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize(("bits", "m"), [(3, 2), (4, 11), (8, 1)])
def test_interpreted(bits, m):
    stored, exact = gptq_case(64, 160, bits, 24, "uneven")
    a = random_activations(m, 64, dtype="float16")
    y = pallas_kernels.gptq_gemm(a, *stored, bits, implementation="mosaic_gpu")
    assert relative_error(y, a.astype("f8") @ exact) < TOLERANCE["float16"]


@pytest.mark.kernel
def test_a_gradient_lowers_inside_shard_map_for_another_card():
    stored, mesh = gptq_case(64, 64, 4, 32)[0], jax.sharding.AbstractMesh((2,), ("x",))

    @functools.partial(jax.shard_map, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))
    def product(a):
        return pallas_kernels.gptq_gemm(a, *stored, implementation="mosaic_gpu")

    a = Shape((4, 64), "float16", sharding=jax.NamedSharding(mesh, jax.P("x")))
    with pallas_kernels.gpu_target("sm_80"):
        assert count_kernels(jax.value_and_grad(lambda a: product(a).sum()), a) == 1


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("capability", "bits", "m"), [(90, 4, 128), (90, 4, 16), (80, 3, 128), (120, 8, 128)]
)
def test_machine_code(capability, bits, m):
    arguments = (
        Shape((m, 2048), "float16"),
        Shape((64 * bits, 2048), "int32"),
        Shape((16, 64 * bits), "int32"),
        Shape((16, 2048), "float16"),
        Shape((2048,), "int32"),
    )
    product = functools.partial(pallas_kernels.gptq_gemm, bits=bits)
    check(compile_kernels(product, *arguments, capability=capability))
