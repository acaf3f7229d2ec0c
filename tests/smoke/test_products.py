"""Every kind of GEMM configuration, at a real layer's size, against float64."""

import functools
import json
import pathlib

import jax
import numpy as np
import pytest

import jquant
from pallas_kernels.layout.tiles import TILE_N
from tests.smoke.kinds import Case
from tests.support import fusion
from tests.support.floats import rounded_to_fp8
from tests.support.weights import TOLERANCE, random_activations, random_weight

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(90)]

LINES = pathlib.Path(__file__).with_name("kinds.jsonl").read_text().splitlines()
KINDS = [Case(*json.loads(line)) for line in LINES]
LLAMA_8B = [
    Case(m, *layer)
    for m in (1, 16, 512, 4096)
    for layer in [(4096, 6144, "norm"), (4096, 28672, "norm gated"), (14336, 4096, "residual")]
]
POOL = 5  # A weight's tiles along N are drawn from this many, which keeps the reference cheap.


@functools.cache
def pool(k, bits, group_size):
    weight = random_weight(POOL * TILE_N, k, bits, group_size, "bfloat16")
    return weight.pack(), weight.exact()


@pytest.mark.parametrize("case", LLAMA_8B + KINDS, ids=str)
def test_product(case):
    few, exact = pool(case.k, case.bits, case.group_size)
    picks = np.random.default_rng(0).integers(POOL, size=case.n // TILE_N)
    w = jax.tree.map(lambda tiles: jax.device_put(np.asarray(tiles)[picks]), few)
    x = random_activations(case.m, case.k, dtype=case.dtype)
    ops = fusion.random_steps(case.ops, (case.m,), case.k, case.n, case.dtype)
    with jquant.gpu_target(case.target):
        options = {"batch_invariant": case.batch_invariant, "implementation": "mosaic_gpu"}
        y = np.asarray(
            jquant.matmul(x, w.T, **ops, **options, activations=case.activations or None)
        )

    x = rounded_to_fp8(x) if case.activations else x
    want = fusion.exact(x, exact, (picks[:, None] * TILE_N + np.arange(TILE_N)).ravel(), **ops)
    errors = np.linalg.norm(y.astype("f8") - want, axis=1) / np.linalg.norm(want, axis=1)
    tolerance = (fusion.TOLERANCE if case.ops else TOLERANCE)[case.dtype]
    assert errors.mean() < tolerance
    assert errors.max() < 1.5 * tolerance  # The worst row.
