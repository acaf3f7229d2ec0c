"""Whatever the problem, the chosen configuration covers it and fits the card."""

import jax.numpy as jnp
from hypothesis import given, settings
from hypothesis import strategies as st

from pallas_kernels.gemm.choose import hopper_config, portable_config
from pallas_kernels.gemm.config import Problem, Schedule
from pallas_kernels.gemm.layout import BITS, RUNS, SCALE_DTYPES, Layout

sizes = st.one_of(st.integers(1, 700), st.integers(1, 70_000))
problems = st.builds(
    Problem,
    m=st.one_of(st.integers(1, 40), sizes),
    k=sizes,
    n=sizes,
    dtype=st.sampled_from([jnp.dtype("float16"), jnp.dtype("bfloat16")]),
    layout=st.builds(Layout, *map(st.sampled_from, (BITS, RUNS, SCALE_DTYPES))),
)


@settings(max_examples=300)
@given(problems, st.sampled_from([28, 114, 132]), st.booleans())
def test_a_configuration_covers_its_problem_and_fits(p, sms, batch_invariant):
    for choose, kib in (hopper_config, 227), (portable_config, 99):
        c = choose(p, sms, batch_invariant)
        s = Schedule(p, c)
        assert s.m_blocks * c.rows >= p.m
        assert s.steps * c.depth * c.split * 128 >= p.k
        assert (s.n_blocks * (c.width - 1) + s.wide_blocks) * 64 >= p.n
        assert c.stages >= 2
        assert c.split <= 8  # The largest cluster that CUDA promises.
        assert c.stages * c.stage_bytes(p.layout) < kib * 1024
        assert p.can_scale_weights or c.math != "wgmma_scaled"
