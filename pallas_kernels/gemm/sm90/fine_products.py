"""One warpgroup's products with scaled weights, decoded for one wgmma at a time. Below Pallas.

Pallas's wgmma takes a whole slab of weights, so `Products.add_scaled` holds two slabs in 32
registers. Four workers with 128 rows each have no room for that. Here, 12 registers do.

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

_DEPTH = 16  # The inputs in one wgmma.
_PENDING = 2  # The wgmmas that are in flight while the next one's weights are decoded.


def add(
    products: Products, stage: Index, total: jax.Array, release_previous: Callable[[], None]
) -> jax.Array:
    """As `Products.add_scaled`, for one tile. The result is in flight until `finish`."""
    tile = Tile(products.tile_ref(stage, 0, 0), products.problem.layout, products.problem.dtype)
    first, second = (products.x_slab(stage, slab) for slab in range(2))
    total = _multiply(tile, first, total, range(0, _PENDING * _DEPTH, _DEPTH))
    release_previous()
    total = _multiply(tile, first, total, range(_PENDING * _DEPTH, SLAB, _DEPTH))
    return _multiply(tile, second, total, range(SLAB, TILE_K, _DEPTH))


def finish(total: jax.Array) -> jax.Array:
    result = wgmma.sums_type(total.shape[1])

    @plgpu.inline_mgpu(arg_types=(result.layout,), return_type=result)
    def wait(_: Any, total: Any) -> Any:
        return wgmma.from_registers(wgmma.wait(0, wgmma.to_registers(total)))

    return wait(total)


def _multiply(tile: Tile, x_slab: Any, total: jax.Array, starts: range) -> jax.Array:
    """A wgmma from each of the tile's inputs in `starts`, which all lie in `x_slab`."""
    result = wgmma.sums_type(total.shape[1])
    kinds = plgpu.RefType(SWIZZLED), tile.type.layout, result.layout

    @plgpu.inline_mgpu(arg_types=kinds, return_type=result)
    def multiply(_: Any, x: ir.Value, words: Any, total: Any) -> Any:
        rows = decoders(ptx.from_private(words), tile.layout, tile.dtype)
        sums, name = wgmma.to_registers(total), rows[0].math.name
        for start in starts:
            weights = [row.weights(start // 8 + j) for j in range(2) for row in rows]
            x_at = wgmma.address(x) + 2 * (start % SLAB) // 16
            sums = wgmma.start(name, len(sums), sums, *weights, x_at, adds=True, fence=True)
            wgmma.commit()
            wgmma.wait(_PENDING)
        return wgmma.from_registers(sums)

    return multiply(x_slab, tile.words, total)
