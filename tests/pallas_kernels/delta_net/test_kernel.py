"""The delta net's kernel: in the interpreter, as machine code, and on a GPU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import gpu_target
from tests.support.delta_net import check_step, random_step, step
from tests.support.machine_code import check, compile_kernels, lower_for_cuda
from tests.support.repeats import repeats

by_name = functools.partial(step, implementation="mosaic_gpu")


@pytest.mark.kernel
@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize(
    ("target", "mask", "key_heads", "group", "dtype", "taps"),
    [("sm_90", [False, True], 1, 3, "bfloat16", 4), ("sm_80", [True], 2, 2, "float32", 2)],
)
def test_interpreted(target, mask, key_heads, group, dtype, taps):
    inputs = random_step(mask, key_heads, key_heads * group, dtype, taps=taps)
    with gpu_target(target):
        check_step(by_name(*inputs), *inputs)


@pytest.mark.kernel
@pytest.mark.parametrize("capability", [90, 80])
def test_machine_code(capability):
    inputs = random_step([True], 16, 48, "bfloat16")
    ptx = check(compile_kernels(by_name, *inputs, capability=capability), shared_kib=99)
    # A thread's 128 numbers of the state pass once each way, 16 bytes at a time.
    assert ptx.count("ld.v4.b32") == ptx.count("st.v4.b32") == 32
    assert ("mbarrier.arrive.shared::cluster" in ptx) == (capability == 90)


@pytest.mark.kernel
def test_under_vmap_and_shard_map_it_is_one_kernel_that_works_in_place():
    rows, weights = random_step([True] * 2, 1, 2, "float16")
    mesh = jax.make_mesh((1,), ("data",), (jax.sharding.AxisType.Auto,))
    specs = {"in_specs": (jax.P("data"), jax.P()), "out_specs": jax.P("data")}
    f = jax.shard_map(jax.vmap(by_name, (0, None)), mesh=mesh, **specs)
    text = lower_for_cuda(f, jax.tree.map(lambda x: x[:, None], rows), weights)
    [call] = (line for line in text.splitlines() if "custom_call @mosaic_gpu" in line)
    assert call.count("stablehlo.output_operand_alias") == 2


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("target", "batch", "key_heads", "value_heads", "dtype", "taps"),
    [
        ("sm_90", 1, 16, 48, "bfloat16", 4),
        ("sm_90", 3, 3, 3, "float32", 2),
        ("sm_80", 21, 16, 32, "float16", 4),
    ],
)
def test_pipeline(target, batch, key_heads, value_heads, dtype, taps):
    inputs = random_step(np.arange(batch) % 3 != 1, key_heads, value_heads, dtype, taps=taps)
    with gpu_target(target):
        check_step(by_name(*inputs), *inputs)


@pytest.mark.gpu
@pytest.mark.parametrize("target", ["sm_90", "sm_80"])
def test_soak(target):
    """Many steps in place give the same bits each time, and a row gets them in any batch."""
    rows, weights = random_step([True] * 40, 16, 48, "bfloat16")

    @jax.jit
    def run(rows):
        def advance(rows, shift):
            y, state, recent = by_name(rows._replace(qkvz=jnp.roll(rows.qkvz, shift, 1)), weights)
            return rows._replace(state=state, recent=recent), y

        return jax.lax.scan(advance, rows, jnp.arange(repeats(200)))[1]

    with gpu_target(target):
        first = run(rows)
        assert all(jnp.array_equal(run(rows), first) for _ in range(repeats(20)))
        assert jnp.array_equal(run(jax.tree.map(lambda x: x[-1:], rows)), first[:, -1:])
