"""The decode-attention kernel: interpreted, compiled, and on a GPU."""

import functools

import jax
import numpy as np
import pytest

import jquant
from pallas_kernels.attention import reference
from pallas_kernels.attention.plan import LARGEST_GROUPS, Plan, choose
from pallas_kernels.attention.reference import Inputs, Options
from tests.pallas_kernels.conftest import interpreted_and_on_gpu
from tests.support import machine_code
from tests.support.attention import (
    EVERYTHING,
    FAMILIES,
    check,
    in_pages,
    in_rows,
    random_case,
    random_inputs,
    shapes,
)
from tests.support.repeats import repeats

on_the_kernel = functools.partial(jquant.decode_attention, implementation="mosaic_gpu")
CARDS = "sm_90", "sm_80"  # Hopper runs the other cards' kernel too.


def check_kernel(inputs, options, paged):
    if paged:
        pool, table = in_pages(inputs)
        results = in_rows(on_the_kernel(*pool, pages=table, **options), table)
    else:
        results = on_the_kernel(*inputs, **options)
    check(inputs, results, **options)


def compile_case(sizes, extras, capability=90):
    """The kernels of a `random_case`, with any join."""
    inputs, options = random_case(sizes, extras)
    arrays = {name: x for name, x in options.items() if isinstance(x, np.ndarray)}

    def attend(arrays, *inputs):
        return on_the_kernel(*inputs, **options | arrays)

    return machine_code.compile_kernels(attend, arrays, *inputs, capability=capability)


# (lengths, heads, kv_heads, max_length, head_dim, dtype, window, plan). Unused slots hold NaN.
PIPELINES = {
    "stages reused, a full row": ([149, 150], 3, 1, 150, 64, "float16", None, Plan(1, 2)),
    "splits, some idle": ([0, 192], 9, 1, 256, 64, "bfloat16", None, Plan(3, 2)),
    "a cache shorter than a tile": ([0, 39], 2, 1, 40, 64, "float16", None, Plan(1, 1)),
    "window": ([200], 2, 2, 256, 64, "bfloat16", 70, Plan(2, 1)),
}


@interpreted_and_on_gpu
@pytest.mark.parametrize("name", PIPELINES)
def test_pipeline(name, place):
    from pallas_kernels.attention import kernel

    *sizes, window, plan = PIPELINES[name]
    inputs = random_inputs(*sizes)
    check(inputs, kernel.decode_attention(Inputs(*inputs), plan, Options(window)), window)


@interpreted_and_on_gpu
def test_pipeline_with_pages(place):
    """Row 0's last two splits are idle, and the page of row 2's token does not exist."""
    from pallas_kernels.attention import kernel

    inputs = random_inputs([3, 255, 0], 2, 1, 256, 64, "bfloat16")
    paged, table = in_pages(inputs, seed=1)
    assert 0 not in table[:2, [0, 3]]  # Page 0 is read in place of a missing one, so keep it still.
    used = np.where([[1, 0, 0, 0], [1, 1, 1, 1], [0, 0, 0, 0]], table, -1)
    results = kernel.decode_attention(Inputs(*paged, used), Plan(3, 1), Options())
    check(inputs._replace(lengths=np.array([3, 255, -1])), in_rows(results, table))


@pytest.mark.gpu
@pytest.mark.parametrize("splits", [2, 8])
def test_pipeline_with_a_cluster(splits):
    """Some blocks are idle, and a thread stores several of the nine heads' features."""
    from pallas_kernels.attention import kernel

    inputs = random_inputs([0, 330], 18, 2, 600, 128, "bfloat16")
    plan = Plan(splits, 2, clustered=True)
    check(inputs, kernel.decode_attention(Inputs(*inputs), plan, Options()))


@interpreted_and_on_gpu
def test_a_scale_replaces_the_default(place):
    inputs = random_inputs([70], 2, 1, 128, 64, "float16")
    check(inputs, on_the_kernel(*inputs, scale=1 / 64), scale=1 / 64)


# (sizes, extras, whether it is paged). A row of 320 slots has five splits, of which some are idle.
OPTIONS = {
    "all, in heads of 96": (([70], 4, 2, 320, 96, "bfloat16"), EVERYTHING | {"pairs": 16}, True),
    "reading": (([0, 69], 2, 1, 70, 64, "float16"), {"arrays": "sinks", "append": False}, False),
    "a ring": (([5, 130, 395], 2, 1, 130, 64, "float16"), {"ring": True}, False),
}


@interpreted_and_on_gpu
@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("name", OPTIONS)
def test_pipeline_with_options(name, card, place):
    sizes, extras, paged = OPTIONS[name]
    with jquant.gpu_target(card):
        check_kernel(*random_case(sizes, extras), paged)


@interpreted_and_on_gpu
@pytest.mark.parametrize(("splits", "stages", "window"), [(1, 1, None), (1, 4, None), (2, 3, 290)])
def test_pipeline_for_every_card(splits, stages, window, place):
    """The ring wraps around, and the last tile passes the end of the cache."""
    from pallas_kernels.attention import kernel

    inputs = random_inputs([329], 2, 1, 330, 64, "float16")
    plan = Plan(splits, stages, "sm80")
    check(inputs, kernel.decode_attention(Inputs(*inputs), plan, Options(window)), window)


@pytest.mark.gpu
@pytest.mark.parametrize(("card", "paged"), [("sm_90", False), ("sm_90", True), ("sm_80", False)])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_families(family, card, paged):
    """One row is split over many blocks, and many rows are not."""
    (head_dim, extras), lengths = FAMILIES[family], range(0, 1024, 15) if paged else [1000]
    with jquant.gpu_target(card):
        check_kernel(*random_case((lengths, 16, 2, 1024, head_dim, "bfloat16"), extras), paged)


@pytest.mark.kernel
def test_machine_code_for_other_cards():
    kernels = compile_case(([0], 8, 2, 130, 128, "bfloat16"), {"arrays": "sinks"}, 86)
    ptx = machine_code.check(kernels, shared_kib=99)
    assert ".target sm_86" in ptx and "cp.async.wait_group 3" in ptx and "ldmatrix" in ptx


@pytest.mark.kernel
def test_the_kernel_does_not_claim_to_write_a_cache_that_it_only_reads():
    """XLA would copy the cache."""
    attend = functools.partial(on_the_kernel, append=False)
    with jquant.gpu_target("sm_80"):
        text = machine_code.lower_for_cuda(attend, *shapes(1, 1, 1, 64, 64, "float16"))
    assert "decode_attention_sm80" in text and "output_operand_alias<" not in text


@pytest.mark.parametrize("head_dim", LARGEST_GROUPS)
def test_the_ring_for_other_cards_leaves_room_in_99_kb(head_dim):
    with jquant.gpu_target("sm_86"):
        plan = choose((200, 1, 4096, head_dim), None)
    assert plan.pipeline == "sm80"
    assert 0 < plan.stages * 64 * 2 * (head_dim + -head_dim % 64) <= 64 * 1024


@pytest.mark.kernel
def test_machine_code_with_heads_of_512():
    head_dim, extras = FAMILIES["Gemma 4"]
    machine_code.check(compile_case(([0], 8, 1, 256, head_dim, "bfloat16"), extras))


@pytest.mark.kernel
@pytest.mark.usefixtures("interpreted")
def test_a_rope_that_the_kernel_does_not_take_runs_before_it(monkeypatch):
    from pallas_kernels.attention import kernel

    def stand_in(inputs, plan, options):
        pairs.append(inputs.cos.shape[1])
        return reference.decode_attention(inputs, options)

    pairs, sizes = [], ([3, 9], 4, 2, 11, 64, "float16")
    monkeypatch.setattr(kernel, "decode_attention", stand_in)
    check_kernel(*random_case(sizes, EVERYTHING | {"pairs": 5}, unused=7.0), paged=False)
    assert pairs == [32]


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("sizes", "window"),
    [
        ((1, 32, 8, 8192, 128, "bfloat16"), None),
        ((16, 9, 3, 256, 64, "float16"), 100),
        ((32, 128, 8, 1024, 256, "bfloat16"), None),
    ],
)
def test_machine_code(sizes, window):
    attend = functools.partial(on_the_kernel, window=window)
    kernels = machine_code.compile_kernels(attend, *shapes(*sizes))  # And any join.
    assert sum("wgmma" in machine_code.check([kernel]) for kernel in kernels) == 1


@pytest.mark.kernel
def test_machine_code_with_pages():
    qkv, _, _, *rest = shapes(256, 32, 8, 64, 128, "float16")
    pool = jax.ShapeDtypeStruct((20000, 8, 64, 128), "float16")
    table = jax.ShapeDtypeStruct((256, 48), "int32")

    def attend(pages, *inputs):
        return on_the_kernel(*inputs, pages=pages)

    machine_code.check(machine_code.compile_kernels(attend, table, qkv, pool, pool, *rest))


@pytest.mark.gpu
@pytest.mark.parametrize("lengths", [[4000], range(0, 4096, 105)])
def test_the_chosen_plans_with_pages(lengths):
    inputs = random_inputs(lengths, 32, 8, 4096, 128, "bfloat16")
    paged, table = in_pages(inputs)
    check(inputs, in_rows(on_the_kernel(*paged, pages=table), table))


@pytest.mark.kernel
def test_it_lowers_under_vmap_and_shard_map_with_x64():
    inputs = [np.stack([x, x]) for x in random_inputs([3], 4, 2, 100, 64, "float16")]
    mesh, spec = jax.sharding.Mesh(jax.devices()[:2], "data"), jax.P("data")
    split = jax.shard_map(jax.vmap(on_the_kernel), mesh=mesh, in_specs=spec, out_specs=spec)
    with jax.enable_x64():
        assert machine_code.count_kernels(split, *inputs) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 1, 200])
@pytest.mark.parametrize(
    "sizes",
    [
        ([8000], 32, 8, 8192, 128, "bfloat16"),
        ([0, 63, 64, 999, 1000, -1], 9, 3, 1000, 64, "float16"),
        (range(0, 1000, 25), 64, 4, 1024, 256, "bfloat16"),
    ],
)
def test_the_chosen_plans(sizes, window):
    inputs = random_inputs(*sizes)
    in_place = jax.jit(functools.partial(on_the_kernel, window=window), donate_argnums=(1, 2))
    first, *others = (in_place(*jax.device_put(inputs)) for _ in range(repeats(20)))
    check(inputs, first, window)
    used = (inputs.lengths >= 0) & (inputs.lengths < inputs.keys.shape[2])
    for other in others:
        np.testing.assert_array_equal(other[0][used], first[0][used])
