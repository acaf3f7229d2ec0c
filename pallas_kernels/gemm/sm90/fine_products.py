"""One warpgroup's products with scaled weights, decoded a little at a time. Below Pallas.

Pallas's wgmma takes a whole slab of weights, so `Products.add_scaled` holds two slabs in 32
registers. Four workers with 128 rows each have no room for that. Here, 12 registers do. A lone
worker gains too: it has wgmmas in flight while it waits for the next stage.

The bits are those of `Products.add_scaled`, which the interpreter uses.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir

from pallas_kernels.gemm.products import Products
from pallas_kernels.gemm.sm90 import wgmma
from pallas_kernels.layout.tiles import TILE_K
from pallas_kernels.mosaic import ptx
from pallas_kernels.mosaic.helpers import SLAB, SWIZZLED, Index
from pallas_kernels.mosaic.operands import Tile, decoders

_PENDING = 2  # The groups of wgmmas that are in flight while the next one's weights are decoded.


def add(
    products: Products, stage: Index, total: jax.Array, release_previous: Callable[[], None]
) -> jax.Array:
    """As `Products.add_scaled`, for one tile. The result is in flight until `finish`."""
    tile = Tile(products.tile_ref(stage, 0, 0), products.problem.layout, products.problem.dtype)
    first, second = (products.x_slab(stage, slab) for slab in range(2))
    group = wgmma.DEPTH * (1 if products.config.workers > 2 else 2)  # In inputs.
    total = _multiply(tile, first, total, range(0, _PENDING * group, group))
    release_previous()
    if _PENDING * group < SLAB:
        total = _multiply(tile, first, total, range(_PENDING * group, SLAB, group))
    return _multiply(tile, second, total, range(SLAB, TILE_K, group))


def finish(total: jax.Array) -> jax.Array:
    result = wgmma.sums_type(total.shape[1])

    @plgpu.inline_mgpu(arg_types=(result.layout,), return_type=result)
    def wait(_: Any, total: Any) -> Any:
        return wgmma.from_registers(wgmma.wait(0, wgmma.to_registers(total)))

    return wait(total)


def _multiply(tile: Tile, x_slab: Any, total: jax.Array, starts: range) -> jax.Array:
    """A group from each of the tile's inputs in `starts`, which all lie in `x_slab`."""
    result = wgmma.sums_type(total.shape[1])
    kinds = plgpu.RefType(SWIZZLED), tile.type.layout, result.layout

    @plgpu.inline_mgpu(arg_types=kinds, return_type=result)
    def multiply(_: Any, x: ir.Value, words: Any, total: Any) -> Any:
        rows = decoders(ptx.from_private(words), tile.layout, tile.dtype)
        sums, name = wgmma.to_registers(total), rows[0].math.name
        for start in starts:
            weights = [row.weights(start // 8 + j) for j in range(starts.step // 8) for row in rows]
            if starts.step > wgmma.DEPTH:  # The one fence must follow all the group's decoding.
                ptx.effect("", *weights)
            for k in range(0, starts.step, wgmma.DEPTH):
                operands = *weights[k // 4 :][:4], wgmma.address(x) + 2 * (start % SLAB + k) // 16
                sums = wgmma.start(name, len(sums), sums, *operands, adds=True, fence=k == 0)
            wgmma.commit()
            wgmma.wait(_PENDING)
        return wgmma.from_registers(sums)

    return multiply(x_slab, tile.words, total)
