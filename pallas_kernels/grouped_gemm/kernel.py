"""The grouped GEMM on a GPU: the GEMM's own kernels, with an expert for each tile or row."""

import jax
import jax.numpy as jnp

from pallas_kernels import target
from pallas_kernels.gemm import group_search
from pallas_kernels.gemm.config import Config, Problem
from pallas_kernels.gemm.fusion import NO_FUSION, Fusion
from pallas_kernels.gemm.gemv import indexed
from pallas_kernels.gemm.gemv import plan as gemv_plan
from pallas_kernels.gemm.groups import Groups
from pallas_kernels.gemm.sm80 import kernel as sm80
from pallas_kernels.gemm.sm90 import kernel as sm90
from pallas_kernels.grouped_gemm import xla
from pallas_kernels.grouped_gemm.row_tiles import RowTiles, most_tiles
from pallas_kernels.layout.tiles import TILE_N, Layout


def grouped_gemm(
    x: jax.Array,
    stack: jax.Array,
    sizes: jax.Array,
    layout: Layout,
    config: Config,
    fusion: Fusion = NO_FUSION,
    sources: jax.Array | None = None,
) -> jax.Array:
    """`api.ragged_gemm`, by the sm90 or sm80 kernel."""
    on_hopper = target.compute_capability() == target.HOPPER
    if sources is not None and (target.interpreting() or not on_hopper):
        x, sources = x[sources], None
    gemm, m = sm90.gemm if on_hopper else sm80.gemm, len(x if sources is None else sources)
    count = most_tiles(m, len(sizes), config.rows)
    if not target.interpreting():
        groups = Groups(group_search.tile_table(sizes, m, config.rows, count), sources)
        return gemm(x, stack, layout, config, fusion, groups)
    # The interpreter's stores cannot stop inside a tile, so jnp pads each to its full height.
    tiles, first = RowTiles.of(sizes, m, config.rows), jnp.arange(count + 1) * config.rows
    stop = first + jnp.append((tiles.rows < m).sum(1), 0)
    fields = jnp.append(tiles.experts, 0), first, stop, jnp.full_like(first, tiles.used)
    rows, table = tiles.spread(x).reshape(-1, x.shape[1]), jnp.stack(fields, 1, dtype="i4")
    return tiles.collect(gemm(rows, stack, layout, config, fusion, Groups(table)))


def indexed_gemm(
    x: jax.Array,
    stack: jax.Array,
    ids: jax.Array,
    fusion: Fusion,
    weights: jax.Array | None,
    layout: Layout,
) -> jax.Array:
    """`api.indexed_gemm`, by the GEMV. The interpreter takes the jnp path in its place."""
    problem = _one_row(x, stack, layout, fusion)
    teams = 1 if weights is None else ids.shape[1]
    if weights is not None and not gemv_plan.can_sum(problem, teams):
        terms = indexed_gemm(x, stack, ids, fusion, None, layout)
        return xla.weighted_sum(terms, weights, ids, len(stack)).astype(x.dtype)
    if target.interpreting():
        return xla.indexed_gemm(x, stack, ids, fusion, weights, layout)
    plan = gemv_plan.choose_for_stack(problem, target.multiprocessors(), ids.size // teams, teams)
    return indexed.gemm(x, stack, layout, plan, fusion, ids=ids, weights=weights)


def ragged_gemv(
    x: jax.Array, stack: jax.Array, sizes: jax.Array, layout: Layout, fusion: Fusion
) -> jax.Array:
    """`api.ragged_gemm`, by the GEMV."""
    problem = _one_row(x, stack, layout, fusion)
    plan = gemv_plan.choose_for_stack(problem, target.multiprocessors(), len(x), 1)
    return indexed.gemm(x, stack, layout, plan, fusion, sizes=sizes)


def _one_row(x: jax.Array, stack: jax.Array, layout: Layout, fusion: Fusion) -> Problem:
    return fusion.applied_to(Problem(1, x.shape[1], stack.shape[1] * TILE_N, x.dtype, layout))
