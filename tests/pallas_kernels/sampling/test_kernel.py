"""The sampling kernel with no GPU: interpreted, lowered and compiled to machine code."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jquant
import pallas_kernels
from pallas_kernels.sampling import plan as plans
from pallas_kernels.sampling.plan import Plan
from tests.pallas_kernels.sampling import oracle
from tests.pallas_kernels.sampling.internals import as_settings, kept, on_jnp_path, on_kernel
from tests.support import machine_code

pytestmark = pytest.mark.kernel

VOCAB = 151936
Shape = jax.ShapeDtypeStruct
sample = functools.partial(jquant.sample, implementation="mosaic_gpu")


def test_interpreted_single_block(capfd):
    """Greedy, top_p, top_k and broken rows, read from global memory, with a ragged last tile."""
    logits = oracle.awkward_rows(16, 2500)[[3, 0, 2, 14]]
    logits[1, -1] = 7
    settings = {"temperature": [0, 1, 0.7, 1], "top_k": [0, 0, 20, 0], "top_p": 0.9}
    with pallas_kernels.interpret(), pallas_kernels.gpu_target("sm_80"):
        tokens = np.asarray(sample(logits, 1, **settings))
    np.testing.assert_array_equal(
        tokens, jquant.sample(logits, 1, **settings, implementation="xla")
    )
    assert "RACE" not in capfd.readouterr().out


def test_interpreted_cluster(capfd):
    """Resident tiles: one block has two, the second of them short, and the other block has one."""
    logits = oracle.awkward_rows(2, 4416).astype(jnp.bfloat16)[:1]
    logits[0, [2047, 2048, 4415]] = 5
    settings = as_settings(1, [2], top_k=8)
    with pallas_kernels.interpret():
        got = jax.device_get(on_kernel(logits, settings, Plan(2, 1, resident=True), extra="cut"))
    np.testing.assert_array_equal(got.token, on_jnp_path(logits, settings).token)
    np.testing.assert_array_equal(
        kept(logits, got.cut)[0], oracle.probabilities(logits[0], top_k=8) > 0
    )
    assert "RACE" not in capfd.readouterr().out


def test_interpreted_log_probabilities(capfd):
    """Two blocks share their histograms."""
    logits, settings = oracle.awkward_rows(1, 2080), as_settings(1, [2], top_p=0.9)
    with pallas_kernels.interpret():
        got = jax.device_get(
            on_kernel(logits, settings, Plan(2, 1, resident=True), extra="logprob")
        )
    np.testing.assert_array_equal(got.token, on_jnp_path(logits, settings).token)
    oracle.check_logprobs(logits, got.token, got.logprob, top_p=0.9)
    assert "RACE" not in capfd.readouterr().out


def test_a_call_is_one_launch():
    def draw(logits, keys, step, top_p):
        return jquant.sample(logits, keys, step=step, top_p=top_p, temperature=0.7)

    args = Shape((4, 300), "float16"), jquant.key(range(4)), 0, 0.9
    text = machine_code.lower_for_cuda(draw, *args)
    assert text.count("custom_call @mosaic_gpu") == 1
    assert "stablehlo.while" not in text


def test_one_traced_seed_and_log_probabilities_take_no_launch_of_their_own():
    args = Shape((16, 300), "float32"), Shape((), "int32")
    draw = functools.partial(sample, top_p=0.95, return_logprobs=True)
    assert machine_code.launches(draw, *args) == ["custom-call"]


def test_a_traced_seed_is_split_inside_the_kernel():
    logits, seed = np.zeros((2, 300), np.float32), np.int32(-5)
    with pallas_kernels.interpret(), pallas_kernels.gpu_target("sm_80"):
        tokens = np.asarray(jax.jit(sample)(logits, seed))
    np.testing.assert_array_equal(tokens, jquant.sample(logits, 2**64 - 5, implementation="xla"))


def test_vmap_grad_and_x64_lower_to_one_launch():
    def loss(logits, seeds):
        draw = jax.checkpoint(functools.partial(sample, return_logprobs=True))
        return jax.vmap(draw)(logits, seeds)[1].sum()

    with jax.enable_x64(True):
        args = Shape((2, 3, 300), "float64"), Shape((2, 3), "int64")
        assert machine_code.count_kernels(jax.grad(loss), *args) == 1


@pytest.mark.parametrize("case", ["automatic", "explicit", "shard_map"])
def test_each_device_runs_the_kernel_on_its_own_rows(case):
    axis_type = AxisType.Explicit if case == "explicit" else AxisType.Auto
    mesh = jax.sharding.AbstractMesh((4,), ("x",), axis_types=(axis_type,))
    draw = functools.partial(sample, seed=0, top_p=0.9)
    if case == "shard_map":
        draw = jax.shard_map(draw, mesh=mesh, in_specs=P("x"), out_specs=P("x"))
    logits = Shape((12, 300), "float32", sharding=NamedSharding(mesh, P("x")))
    lines = machine_code.lower_for_cuda(draw, logits).splitlines()
    [call] = [line for line in lines if "custom_call @mosaic_gpu" in line]
    assert "(tensor<3x300xf32>" in call


@pytest.mark.parametrize(("rows", "logprobs"), [(1, False), (128, False), (128, True)])
def test_machine_code_for_hopper(rows, logprobs):
    draw = functools.partial(sample, seed=0, top_k=50, min_p=0.1, return_logprobs=logprobs)
    [kernel] = machine_code.compile_kernels(draw, Shape((rows, VOCAB), "float32"))
    assert "st.async" in machine_code.check([kernel])
    if rows == 128:  # Five blocks share a multiprocessor, which keeps 1 KiB back for each.
        assert 5 * (kernel.shared_bytes + 1024) <= 228 * 1024
        assert 5 * 128 * kernel.registers <= 65536


@pytest.mark.parametrize("capability", [80, 86, 89, 100, 120])
def test_machine_code_for_other_cards(capability):
    if capability == 86:
        draw = functools.partial(pallas_kernels.top_p_sampling, top_p=0.9, seed=0)
    else:
        draw = functools.partial(sample, seed=0, return_logprobs=capability == 120)
    logits = Shape((capability, 262144), "bfloat16")
    [kernel] = machine_code.compile_kernels(draw, logits, capability=capability)
    assert (kernel.spill_bytes, kernel.warnings) == (0, [])
    assert kernel.shared_bytes <= machine_code.SHARED_KIB[capability] * 1024
    assert not re.search(r"st\.async|barrier\.cluster|cp\.async\.bulk", kernel.ptx)


@pytest.mark.parametrize("with_histograms", [False, True])
@pytest.mark.parametrize("target", ["sm_86", "sm_90"])
def test_every_plan_fits_its_card(target, with_histograms):
    from pallas_kernels.sampling.all_reduce import AllReduce
    from pallas_kernels.sampling.histogram import Histogram

    limit = (
        machine_code.SHARED_KIB[int(target[3:])] * 1024 - 1024
    )  # The static byte takes the last.
    vocabs = [1, 2048, 2049, 50257, *range(32768, 2**20, 24576), 2**22, 2**24]
    with pallas_kernels.gpu_target(target):
        for rows in (1, 16, 128, 70_000):
            for vocab, itemsize in ((v, size) for v in vocabs for size in (2, 4)):
                plan = plans.choose(rows, vocab, itemsize, with_histograms)
                tiles = plan.warpgroups * plan.tiles_per_worker(vocab)
                shared = tiles * (2048 * itemsize * plan.resident + 512 * plan.cache_maxima)
                assert (
                    shared + 4 * (AllReduce(plan).scratch_words + Histogram.WORDS) + 2048 <= limit
                )
                assert tiles <= 32 or not plan.resident
                assert plan.blocks <= (16 if target == "sm_90" and rows < 2**16 else 1)
