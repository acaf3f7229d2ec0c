"""The jnp path of the grouped GEMM. It reads one expert for each tile of rows, and no other."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.blockwise import map_blocks
from pallas_kernels.dense_product import UNROLLED_ROWS, times_weight
from pallas_kernels.gemm import xla
from pallas_kernels.grouped_gemm.row_tiles import RowTiles
from pallas_kernels.layout.tiles import TILE_K, TILE_N, Layout, dequantize
from pallas_kernels.sizes import pad_to_multiple

_TALLEST_TILE = 128
_ACCELERATOR_BLOCK_WEIGHTS = 1 << 26  # Weights dequantized at a time: this bounds the temporaries.


def tile_height(rows_per_group: int) -> int:
    """Taller tiles decode a weight less often, but compute more rows of padding."""
    if rows_per_group <= UNROLLED_ROWS // 2:
        return 1
    return min(max(16, 1 << (rows_per_group - 1).bit_length()), _TALLEST_TILE)


@functools.partial(jax.jit, static_argnames=("layout", "height"))
def grouped_gemm(
    x: jax.Array, stack: jax.Array, ends: jax.Array, layout: Layout | None, height: int
) -> jax.Array:
    """``x[rows of group e] @ stack[e].T`` for each group; the result keeps the padding of N."""
    return lax.platform_dependent(
        x if layout is None else pad_to_multiple(x, TILE_K),
        stack,
        RowTiles.of(ends, len(x), height),
        cpu=functools.partial(_on_cpu, layout=layout),
        default=functools.partial(on_accelerator, layout=layout),
    )


def _on_cpu(x: jax.Array, stack: jax.Array, tiles: RowTiles, layout: Layout | None) -> jax.Array:
    """A loop over the tiles in use."""
    rows = tiles.spread(x.astype(jnp.float32))

    def add_tile(i: jax.Array, y: jax.Array) -> jax.Array:
        weight = stack[tiles.experts[i]]
        if layout is None:
            return y.at[i].set(jnp.dot(rows[i], weight.astype(jnp.float32).T, precision="highest"))
        return y.at[i].set(xla.on_cpu(rows[i], weight, layout))

    n = stack.shape[1] * (1 if layout is None else TILE_N)
    y = lax.fori_loop(0, tiles.used, add_tile, jnp.zeros((*tiles.rows.shape, n), jnp.float32))
    return tiles.collect(y).astype(x.dtype)


def on_accelerator(
    x: jax.Array, stack: jax.Array, tiles: RowTiles, layout: Layout | None
) -> jax.Array:
    """Several tiles at a time, used or not: a loop of unknown length would wait on the host."""

    def product(rows: jax.Array, expert: jax.Array) -> jax.Array:
        if layout is None:
            return times_weight(rows, stack[expert], stack.dtype).astype(x.dtype)
        return times_weight(rows, dequantize(stack[expert], layout), layout.dtype).astype(x.dtype)

    weights = x.shape[1] * stack.shape[1] * (1 if layout is None else TILE_N)
    most = _ACCELERATOR_BLOCK_WEIGHTS // weights
    return tiles.collect(map_blocks(jax.vmap(product), tiles.spread(x), tiles.experts, most=most))
