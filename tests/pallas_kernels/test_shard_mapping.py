"""Kernels can be called inside `shard_map`."""

import jax
import pytest

import pallas_kernels
from tests.support.machine_code import count_kernels

Shape = jax.ShapeDtypeStruct


@pytest.mark.kernel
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
