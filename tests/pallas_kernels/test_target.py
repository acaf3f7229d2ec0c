"""Building for another card, and for the interpreter with its race detector."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jquant
import pallas_kernels
from tests.pallas_kernels.conftest import interpreted_without_races
from tests.support.machine_code import abstract_weight, count_kernels, lower_for_cuda

Shape = jax.ShapeDtypeStruct


pytestmark = pytest.mark.kernel


def product(x, w):
    return x @ w.T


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


def test_a_kernel_that_reads_scalars_lowers_for_a_target_inside_shard_map():
    mesh, spec = jax.sharding.Mesh(jax.devices()[:2], "data"), jax.P("data")
    draw = jax.shard_map(
        lambda x: jquant.sample(x, 0) + 1, mesh=mesh, in_specs=spec, out_specs=spec
    )
    with pallas_kernels.gpu_target("sm_80"):
        assert count_kernels(draw, Shape((2, 256), "float32")) == 1


def exchange(with_barrier):
    """Each of two warpgroups writes its row of shared memory, and then reads the other's."""
    from jax.experimental.pallas import mosaic_gpu as plgpu

    def kernel(x_gmem, y_gmem, rows_smem, barrier):
        own = jax.lax.axis_index("warpgroup")
        rows_smem[own] = x_gmem[own]
        if with_barrier:
            plgpu.barrier_arrive(barrier)
            plgpu.barrier_wait(barrier)
        y_gmem[own] = rows_smem[1 - own]

    x = jnp.arange(256, dtype=jnp.float32).reshape(2, 128)
    y = plgpu.kernel(
        kernel,
        out_type=Shape(x.shape, x.dtype),
        scratch_types=[plgpu.SMEM(x.shape, x.dtype), plgpu.Barrier(num_arrivals=2)],
        num_threads=2,
        thread_name="warpgroup",
    )(x)
    return np.asarray(y)


def test_the_race_detector_fires_without_a_barrier_and_not_with_one(capfd):
    with pytest.raises(Exception, match="RACE DETECTED"), interpreted_without_races(capfd):
        exchange(with_barrier=False)
    with interpreted_without_races(capfd):
        rows = exchange(with_barrier=True)
    np.testing.assert_array_equal(rows, np.arange(256).reshape(2, 128)[::-1])
