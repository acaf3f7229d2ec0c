"""The grouped GEMM on a GPU: the GEMM's own kernels, with an expert for each tile or row.

The grid of tiles has room for any sizes. A block whose tile is unused reads its expert's index, and
ends.
"""

import jax
import jax.numpy as jnp

from pallas_kernels import target
from pallas_kernels.gemm.config import Config, Problem
from pallas_kernels.gemm.fusion import NO_FUSION, Fusion
from pallas_kernels.gemm.gemv import indexed
from pallas_kernels.gemm.gemv import plan as gemv_plan
from pallas_kernels.gemm.sm80 import kernel as sm80
from pallas_kernels.gemm.sm90 import kernel as sm90
from pallas_kernels.grouped_gemm import xla
from pallas_kernels.grouped_gemm.row_tiles import RowTiles
from pallas_kernels.layout.tiles import TILE_N, Layout


def grouped_gemm(
    x: jax.Array,
    stack: jax.Array,
    ends: jax.Array,
    layout: Layout,
    config: Config,
    fusion: Fusion = NO_FUSION,
) -> jax.Array:
    """`api.ragged_gemm`, by the sm90 or sm80 kernel."""
    tiles = RowTiles.of(ends, len(x), config.rows)
    experts = jnp.where(jnp.arange(len(tiles.experts)) < tiles.used, tiles.experts, -1)
    gemm = sm90.gemm if target.compute_capability() == target.HOPPER else sm80.gemm
    rows = tiles.spread(x).reshape(-1, x.shape[1])
    return tiles.collect(gemm(rows, stack, layout, config, fusion, experts))


def indexed_gemm(
    x: jax.Array,
    stack: jax.Array,
    ids: jax.Array,
    fusion: Fusion,
    weights: jax.Array | None,
    layout: Layout,
) -> jax.Array:
    """`api.indexed_gemm`, by the GEMV. The interpreter takes the jnp path in its place."""
    problem = fusion.applied_to(Problem(1, x.shape[1], stack.shape[1] * TILE_N, x.dtype, layout))
    teams = 1 if weights is None else ids.shape[1]
    if weights is not None and not gemv_plan.can_sum(problem, teams):
        terms = indexed_gemm(x, stack, ids, fusion, None, layout)
        return xla.weighted_sum(terms, weights, ids, len(stack)).astype(x.dtype)
    if target.interpreting():
        return xla.indexed_gemm(x, stack, ids, fusion, weights, layout)
    plan = gemv_plan.choose_for_stack(problem, target.multiprocessors(), ids.size // teams, teams)
    return indexed.gemm(x, stack, ids, layout, plan, fusion, weights)
