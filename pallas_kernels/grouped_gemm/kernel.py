"""The grouped GEMM on a GPU: the GEMM's own kernels, with an expert for each tile of rows.

The grid has room for any sizes. A block whose tile is unused reads its expert's index, and ends.
"""

import jax
import jax.numpy as jnp

from pallas_kernels import target
from pallas_kernels.gemm.config import Config
from pallas_kernels.gemm.sm80 import kernel as sm80
from pallas_kernels.gemm.sm90 import kernel as sm90
from pallas_kernels.grouped_gemm.row_tiles import RowTiles
from pallas_kernels.layout.tiles import Layout


def grouped_gemm(
    x: jax.Array, stack: jax.Array, ends: jax.Array, layout: Layout, config: Config
) -> jax.Array:
    """``x[rows of group e] @ stack[e].T`` for each group; the result keeps the padding of N."""
    tiles = RowTiles.of(ends, len(x), config.rows)
    experts = jnp.where(jnp.arange(len(tiles.experts)) < tiles.used, tiles.experts, -1)
    gemm = sm90.gemm if target.compute_capability() == target.HOPPER else sm80.gemm
    rows = tiles.spread(x).reshape(-1, x.shape[1])
    return tiles.collect(gemm(rows, stack, layout, config, experts=experts))
