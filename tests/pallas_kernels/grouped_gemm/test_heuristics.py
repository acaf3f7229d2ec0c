"""The choice of a grouped product's configuration."""

import dataclasses
import itertools

import jax.numpy as jnp
import pytest

from pallas_kernels import BITS, SCALE_DTYPES, Layout, gpu_target
from pallas_kernels.gemm.config import Problem, Schedule
from pallas_kernels.grouped_gemm.heuristics import choose

LAYOUTS = list(itertools.starmap(Layout, itertools.product(BITS, (16, 128), SCALE_DTYPES[::2])))
ROWS = (1, 8, 128, 1000, 8192, 100_000)


@pytest.mark.parametrize(("target", "shared_kib"), [("sm_90", 226), ("sm_80", 98)])
def test_every_product_gets_blocks_that_fit(target, shared_kib):
    shapes = (704, 2880, False), (4096, 28672, False), (2880, 1408, True)
    dtypes = map(jnp.dtype, ("float16", "bfloat16"))
    with gpu_target(target):
        for layout, m, (k, n, gated), dtype in itertools.product(LAYOUTS, ROWS, shapes, dtypes):
            p = Problem(m, k, n, dtype, layout, gated)
            config = choose(p, 32, -(-m // 32), False)
            assert Schedule(p, config).jobs and config.columns is None
            assert 2 <= config.stages <= shared_kib * 1024 // config.stage_bytes(layout)


@pytest.mark.parametrize("target", ["sm_90", "sm_80"])
def test_batch_invariance_keeps_the_order_of_the_sums(target):
    p = Problem(1, 2048, 1536, jnp.dtype("bfloat16"), Layout(4, 128, "bfloat16"))
    with gpu_target(target):
        configs = [choose(dataclasses.replace(p, m=m), 32, -(-m // 32), True) for m in ROWS]
    assert len({(c.math, c.split, c.k_workers) for c in configs}) == 1


def test_one_wave_of_tiles_has_room_for_a_popular_expert():
    p = Problem(256, 14336, 4096, jnp.dtype("bfloat16"), Layout(4, 128, "bfloat16"))
    with gpu_target("sm_90"):
        config = choose(p, 8, 32, False)
    assert config.rows >= 3 * 32 and min(config.heights) <= 40
    assert 8 * Schedule(p, config).n_blocks <= 132
