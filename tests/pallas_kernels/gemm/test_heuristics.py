"""Whatever the problem, the chosen configuration covers it and fits the card."""

import dataclasses

import jax
import jax.numpy as jnp
from hypothesis import given, settings
from hypothesis import strategies as st

from pallas_kernels.gemm.config import Problem, Schedule
from pallas_kernels.gemm.fusion import Fusion
from pallas_kernels.gemm.gemv import plan as gemv_plan
from pallas_kernels.gemm.heuristics import (
    exact_config,
    fine_config,
    fp8_config,
    invariant_config,
    scaled_configs,
    sm80_config,
    sm90_config,
)
from pallas_kernels.layout.encodings import BITS, SCALE_BLOCKS, SCALE_DTYPES
from pallas_kernels.layout.tiles import Layout

sizes = st.one_of(st.integers(1, 700), st.integers(1, 70_000))
problems = st.builds(
    Problem,
    m=st.one_of(st.integers(1, 40), sizes),
    k=sizes,
    n=sizes,
    dtype=st.sampled_from([jnp.dtype("float16"), jnp.dtype("bfloat16")]),
    layout=st.builds(Layout, *map(st.sampled_from, (BITS, SCALE_BLOCKS, SCALE_DTYPES))),
)


@settings(max_examples=300)
@given(problems, st.sampled_from([28, 114, 132]), st.booleans())
def test_a_configuration_covers_its_problem_and_fits(p, sms, batch_invariant):
    hopper = exact_config(p, sms) if batch_invariant else sm90_config(p, sms)
    for c, kib in (hopper, 227), (sm80_config(p, sms, batch_invariant), 99):
        s = Schedule(p, c)
        assert s.m_blocks * c.rows >= p.m
        assert s.iterations * c.depth * c.split * 128 >= p.k
        assert (s.n_blocks * (c.width - 1) + s.wide_blocks) * 64 >= p.n
        assert c.stages >= 2
        assert c.split <= 8  # The largest cluster that CUDA promises.
        assert c.stages * c.stage_bytes(p.layout) < kib * 1024
        assert p.can_scale_weights or c.math != "wgmma_scaled"


@settings(max_examples=150)
@given(problems)
def test_every_candidate_for_hopper_can_be_launched(p):
    for c in scaled_configs(p, 132):
        assert_can_be_launched(p, c)


@settings(max_examples=100)
@given(problems, st.sampled_from(SCALE_DTYPES))
def test_the_choices_for_fp8_can_be_launched(p, scale_dtype):
    integers, floats = (
        dataclasses.replace(p, m=p.m + 255, dtype=jnp.dtype("bfloat16"), layout=layout)
        for layout in (Layout(4, 128, scale_dtype), Layout(8, 128, scale_dtype, "fp8"))
    )
    assert_can_be_launched(integers, fp8_config(integers, 132))
    assert_can_be_launched(floats, fp8_config(floats, 132))
    assert_can_be_launched(floats, sm90_config(floats, 132))


@settings(max_examples=200)
@given(problems, st.sampled_from([28, 132]))
def test_batch_invariance_cuts_k_in_the_same_place_at_every_m(p, sms):
    def cut(c):
        s = Schedule(p, c)
        assert c.math in ("mma", "wgmma") and c.k_workers == 1 and c.split <= 2
        return c.segment or min(s.iterations * c.depth, p.k_tiles)

    config = invariant_config(p, sms)
    assert_can_be_launched(p, config)
    assert cut(config) == cut(exact_config(dataclasses.replace(p, m=1), sms))


@settings(max_examples=100)
@given(st.integers(65, 128), st.integers(265, 528))
def test_blocks_with_a_worker_for_each_tile_cover_the_outputs_in_one_wave(m, n_tiles):
    p = Problem(m, 4096, 64 * n_tiles, jnp.dtype("bfloat16"), Layout(4, 128, "float32"))
    s = Schedule(p, c := fine_config(p, 132))
    assert_can_be_launched(p, c)
    assert s.m_blocks == 1 and s.jobs <= 132
    assert s.n_blocks * (c.width - c.shares_tile / 2) >= n_tiles


@settings(max_examples=200)
@given(st.integers(5, 16), st.integers(1, 16), st.integers(1, 600), st.booleans())
def test_a_plan_with_resident_rows_covers_its_problem_in_one_wave(m, k_pieces, n_pairs, gated):
    layout = Layout(4, 128, "bfloat16")
    p = Problem(m, 256 * k_pieces, 128 * n_pairs, jnp.dtype("bfloat16"), layout, gated)
    if plan := gemv_plan.choose_resident(p, 132):
        assert plan.blocks <= 132 and plan.jobs(p) * plan.strips * 16 == p.n
        assert plan.blocks * (plan.warps // plan.workers) >= plan.jobs(p)
        assert plan.iterations(p) * plan.workers * 128 == p.k
        assert plan.shared_bytes(p) <= 226 * 1024


def assert_can_be_launched(p, c):
    """Each buffer is padded to a kilobyte, and every kernel has a static byte besides."""
    Schedule(p, c)  # It refuses what it cannot do.
    units = -(-c.width * c.rows // 2 // c.split) * c.sources
    y = 16 + 512 * units if c.sources > 1 else 128 * c.n_workers * c.piece_rows
    x, w = 2 * c.x_columns * c.rows * c.depth, 4 * p.layout.words * c.width * c.depth + 24
    assert sum(-(-size // 1024) for size in (1, y, c.stages * x, c.stages * w)) <= 227


@settings(max_examples=300)
@given(st.data(), st.integers(1, 17), st.integers(1, 150), st.integers(1, 900), st.booleans())
def test_the_kernel_has_a_configuration_for_the_ops_it_takes(data, m, k_tiles, n_tiles, gated):
    p = dataclasses.replace(data.draw(problems), m=m, k=128 * k_tiles, n=64 * n_tiles)
    inside, outside = Fusion("norm", "bias", "residual", gated=gated).divide(p)
    assert sorted(jax.tree.leaves((inside, outside))) == ["bias", "norm", "residual"]
    assert inside.gated + outside.gated == gated
    fused = inside.applied_to(p)
    s = Schedule(fused, c := sm90_config(fused, 132))  # It refuses what it cannot do.
    assert inside.is_empty or (c.math == "mma" and not s.persistent and s.m_blocks == 1)
    assert c.stages * c.stage_bytes(p.layout) < 227 * 1024


@settings(max_examples=300)
@given(problems, st.integers(1, gemv_plan.MOST_VALUES), st.sampled_from([28, 132]), st.booleans())
def test_a_plan_for_a_few_rows_covers_its_problem_and_fits(p, k, sms, gated):
    m = 1 + p.m % gemv_plan.MOST_ROWS
    p = dataclasses.replace(p, m=m, k=max(k // m, 1), n=128 * p.n if gated else p.n, gated=gated)
    plan = gemv_plan.choose(p, sms)
    assert plan.jobs(p) * plan.strips * 16 == -(-p.n // 64) * 64
    assert 1 <= plan.blocks <= plan.jobs(p)
    assert plan.iterations(p) * plan.workers * 128 >= p.k
    assert plan.workers <= plan.warps <= 32
    assert plan.strips == 2 or not gated
    assert plan.shared_bytes(p) <= 98 * 1024
