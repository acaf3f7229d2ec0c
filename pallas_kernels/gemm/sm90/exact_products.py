"""One warpgroup's products with unscaled weights, one wgmma at a time. Below Pallas.

Pallas's wgmma takes a whole slab, which may hold several scale blocks, and cannot take turns. Here,
a part is one scale block for a chunk of the rows. It is scaled while the next part is multiplied.

The bits are those of `Products.add_by_mma`, which the interpreter uses.
"""

import collections
import itertools
from collections.abc import Sequence
from typing import Any

from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir

from pallas_kernels import target
from pallas_kernels.gemm.config import Config
from pallas_kernels.gemm.products import Products, Sums
from pallas_kernels.gemm.sm90 import turns, wgmma
from pallas_kernels.layout.tiles import TILE_K
from pallas_kernels.mosaic import ptx
from pallas_kernels.mosaic.decoders import Decoder
from pallas_kernels.mosaic.helpers import SLAB, SWIZZLED, Index
from pallas_kernels.mosaic.operands import decoders, load_words


def add(products: Products, stage: Index, totals: Sums) -> Sums:
    """Adds the warpgroup's tiles of a stage, times their activations, to the sums."""
    if target.interpreting():
        return products.add_by_mma(stage, totals)
    p, result = products.problem, wgmma.sums_type(products.config.rows)
    slab_count = TILE_K // SLAB
    kinds = result.layout, ptx.REF, *[plgpu.RefType(SWIZZLED)] * slab_count

    @plgpu.inline_mgpu(arg_types=kinds, return_type=result)
    def add_tile(_: Any, total: Any, tile: ir.Value, *slabs: ir.Value) -> Any:
        rows, sums = (
            decoders(load_words(tile, p.layout), p.layout, p.dtype),
            wgmma.to_registers(total),
        )
        _add_parts(products.config, rows, list(map(wgmma.address, slabs)), sums)
        return wgmma.from_registers(sums)

    [total] = totals
    for k_tile in range(products.config.k_tiles):
        slabs = (products.x_slab(stage, k_tile * slab_count + i) for i in range(slab_count))
        total = add_tile(total, products.tile_ref(stage, 0, k_tile), *slabs)
    return [total]


def _add_parts(
    c: Config, rows: Sequence[Decoder], slabs: list[Any], totals: list[ir.Value]
) -> None:
    """Updates `totals`. A chunk is a range of those: one for every two rows."""
    layout, name = rows[0].layout, rows[0].math.name
    weights = [row.unscaled(j) for j in range(TILE_K // 8) for row in rows]
    size = len(totals) // (2 if layout.scales_per_row > 1 and c.rows > 64 else 1)
    chunks = [range(first, first + size) for first in range(0, len(totals), size)]
    # Two parts' sums take as many registers as a total. The producer's give room for two more.
    has_room = c.takes_turns and c.registers and not c.segment
    in_flight = 4 if has_room and layout.scales_per_row == 4 else 2
    flight: collections.deque[tuple[int, range, list[ir.Value]]] = collections.deque()

    def start(block: int, chunk: range, sums: list[ir.Value]) -> None:
        first = block * layout.scale_block
        for k in range(first, first + layout.scale_block, wgmma.DEPTH):
            x_at = slabs[k // SLAB] + 2 * (2 * chunk.start * SLAB + k % SLAB) // 16
            # Without turns, a fence for each wgmma lets it start before the next is decoded.
            fence = k == first or not (c.takes_turns or chunk.start)
            operands = *weights[k // 4 : k // 4 + 4], x_at
            sums = wgmma.start(name, size, sums, *operands, adds=k > first, fence=fence)
        wgmma.commit()
        flight.append((block, chunk, sums))

    def finish_oldest() -> list[ir.Value]:
        block, chunk, sums = flight.popleft()
        return wgmma.promote(totals, chunk, sums, [row.scale(block) for row in rows], len(flight))

    if c.takes_turns:
        turns.begin(weights)
    for block, chunk in itertools.product(range(layout.scales_per_row), chunks):
        start(block, chunk, finish_oldest() if len(flight) == in_flight else [])
    if c.takes_turns:
        turns.end()
    while flight:
        finish_oldest()
