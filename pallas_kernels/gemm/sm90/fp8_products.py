"""One warpgroup's products with FP8 activations, from `fp8_rows.py`. Below Pallas.

With FP8 operands, tensor cores keep only about 14 bits of a sum. So they sum one tile at a time,
starting from nothing, and its sum is then scaled and added to a true float32: it is "promoted".
While one warpgroup does that, the other has the tensor cores. The interpreter uses jnp.

A tall block has no registers for all of a tile's sums. It takes its rows in chunks, and promotes
one chunk while the next is multiplied. Its two warpgroups take turns, a tile each:

    warpgroup 0   | multiply c0, c1, c2 | promote c2, decode  | multiply c0, c1, c2 |
    warpgroup 1   | decode              | multiply c0, c1, c2 | promote c2, decode  |
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir

from pallas_kernels import target
from pallas_kernels.gemm.products import Products, Sums
from pallas_kernels.gemm.sm90 import fp8_gate, turns, wgmma
from pallas_kernels.gemm.sm90.fp8_rows import PIECE, in_operand_order
from pallas_kernels.layout.tiles import LANES, TILE_K, TILE_N, dequantize
from pallas_kernels.mosaic import ptx
from pallas_kernels.mosaic.decoders import Decoder
from pallas_kernels.mosaic.helpers import SWIZZLED, Index
from pallas_kernels.mosaic.operands import decoders, float_pair, fragments, load_words
from pallas_kernels.sizes import cdiv


def add(products: Products, stage: Index, totals: Sums) -> Sums:
    """Adds the warpgroup's one tile of a stage, times its activations, to the sums."""
    c, layout, [total] = products.config, products.problem.layout, totals
    x_slab, tile = products.x_slab(stage, 0), products.tile_ref(stage, 0, 0)
    if target.interpreting():
        x = x_slab[...].view(jnp.float8_e4m3fn).astype(jnp.float32)
        weight = dequantize(tile[...][None, None], layout)
        return [total + in_operand_order(weight, layout.bits) @ x.T]
    result = wgmma.sums_type(c.rows)
    tiles = [products.w_smem.at[stage, i, 0] for i in (0, 1)] if products.problem.gated else [tile]
    kinds = plgpu.RefType(SWIZZLED), result.layout, *[ptx.REF] * len(tiles)

    @plgpu.inline_mgpu(arg_types=kinds, return_type=result)
    def add_tile(_: Any, x: ir.Value, total: Any, first: ir.Value, *ups: ir.Value) -> Any:
        words = fp8_gate.load_words(first, ups[0], layout) if ups else load_words(first, layout)
        sums = wgmma.to_registers(total)
        product = _TileProduct(x, decoders(words, layout, np.dtype(jnp.bfloat16)), sums)
        if c.takes_turns:
            product.in_chunks()
        else:
            product.at_once()
        return wgmma.from_registers(product.totals)

    return [add_tile(x_slab, total, *tiles)]


class _TileProduct:
    """Adds a tile's product to `totals`. A chunk is a range of those: one for every two rows."""

    def __init__(self, x: ir.Value, rows: Sequence[Decoder], totals: list[ir.Value]) -> None:
        self.x_at, self.totals = wgmma.address(x), totals
        self.weights = [row.fp8(i) for i in range(TILE_K // 16) for row in rows]
        self.scales = [row.fp8_scale() for row in rows]

    def at_once(self) -> None:
        """With a fence for each wgmma, the first starts before the others' weights are decoded."""
        whole = range(len(self.totals))
        self._promote(whole, self._start(whole, [], fences=TILE_K // PIECE), pending=0)

    def in_chunks(self) -> None:
        """256 rows go as 96, 64 and 96: two chunks' sums just fit in registers beside the totals.

        The last reuses the registers of the first. If it were smaller, ptxas would run out of them.
        """
        every, size = range(len(self.totals)), 4 * cdiv(3 * len(self.totals), 32)
        first, middle, last = every[:size], every[size:-size], every[-size:]
        turns.begin(self.weights)
        outer, inner = self._start(first, []), self._start(middle, [])
        outer = self._start(last, self._promote(first, outer, pending=1))
        turns.end()
        self._promote(middle, inner, pending=1)
        self._promote(last, outer, pending=0)

    def _start(self, chunk: range, sums: list[ir.Value], fences: int = 1) -> list[ir.Value]:
        """Starts a chunk's wgmmas, in the registers of `sums` if there are any."""
        for i in range(TILE_K // PIECE):
            start = self.x_at + (2 * chunk.start * TILE_K + i * PIECE) // 16
            operands = *self.weights[4 * i : 4 * i + 4], start
            sums = wgmma.start("e4m3", len(chunk), sums, *operands, adds=i > 0, fence=i < fences)
        wgmma.commit()
        return sums

    def _promote(self, chunk: range, sums: list[ir.Value], pending: int) -> list[ir.Value]:
        return wgmma.promote(self.totals, chunk, sums, self.scales, pending)


def row_scales(scales_gmem: Any, first: Index, rows: int) -> jax.Array:
    """The scales of `rows` rows of x from an even row on, as an accumulator."""
    if target.interpreting():
        return jnp.broadcast_to(scales_gmem[pl.ds(first, rows)], (TILE_N, rows))

    @plgpu.inline_mgpu(arg_types=(ptx.INPUT, ptx.SCALAR), return_type=wgmma.sums_type(rows))
    def read(_: Any, scales: ir.Value, first: Any) -> Any:
        own = ptx.advance(ptx.pointer(scales), ptx.integer(first) + ptx.thread() % LANES * 2, 4)
        loads = (f"ld.global.v2.f32 {{$0, $1}}, [$2 + {4 * at}];" for at in range(0, rows, 8))
        pairs = [float_pair(ptx.effect(text, own, outs=["f32"] * 2)) for text in loads]
        return fragments(wgmma.sums_type(rows), lambda j, _: pairs[j])

    return read(scales_gmem, jnp.int32(first))
