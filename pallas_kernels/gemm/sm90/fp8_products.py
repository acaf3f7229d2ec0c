"""One warpgroup's products with FP8 activations, from `fp8_rows.py`. Below Pallas.

With FP8 operands, tensor cores keep only about 14 bits of a sum. So they sum one tile at a time,
starting from nothing, and its sum is then scaled and added to a true float32. While one warpgroup
does that, the other has the tensor cores. The interpreter uses jnp.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import math, vector

from pallas_kernels import target
from pallas_kernels.gemm.products import Products, Sums
from pallas_kernels.gemm.sm90.fp8_rows import PIECE, in_operand_order
from pallas_kernels.layout.tiles import LANES, TILE_K, TILE_N, dequantize
from pallas_kernels.mosaic import ptx
from pallas_kernels.mosaic.decoders import Decoder
from pallas_kernels.mosaic.helpers import SWIZZLED, Index
from pallas_kernels.mosaic.operands import decoders, fragments, load_words

# The upper word of a wgmma's descriptor of shared memory: each 8 rows start 1024 bytes after the
# last, and bytes are swizzled in rows of 128. The lower word has the address, in units of 16 bytes.
_DESCRIPTOR = 1024 // 16 | 1 << 30


def add(products: Products, stage: Index, totals: Sums) -> Sums:
    """Adds each of a stage's tiles times its activations to that tile's sums."""
    layout, x_slab = products.problem.layout, products.x_slab(stage, 0)
    tiles = [products.tile_ref(stage, n_tile, 0) for n_tile in range(len(totals))]
    if target.interpreting():
        x = x_slab[...].view(jnp.float8_e4m3fn).astype(jnp.float32)
        weights = (dequantize(tile[...][None, None], layout) for tile in tiles)
        terms = (in_operand_order(weight, layout.bits) @ x.T for weight in weights)
        return list(map(jnp.add, totals, terms))
    result = _sums_type(products.config.rows)
    kinds = plgpu.RefType(SWIZZLED), *[ptx.REF] * len(tiles), *[result.layout] * len(tiles)

    @plgpu.inline_mgpu(arg_types=kinds, return_type=[result] * len(tiles))
    def add_all(_: Any, x: ir.Value, *others: Any) -> list[Any]:
        of_tile, results = _TileSums(x, products.config.rows), []
        for tile, total in zip(others[: len(tiles)], others[len(tiles) :], strict=True):
            rows = decoders(load_words(tile, layout), layout, np.dtype(jnp.bfloat16))
            sums = [vector.extract(pair, [], [i]) for pair in total.registers.flat for i in (0, 1)]
            scales, part = [row.fp8_scale() for row in rows], of_tile.multiply(rows)
            sums = [math.fma(part[i], scales[i // 2 % 2], sums[i]) for i in range(len(sums))]
            pairs = [_pair(sums[i : i + 2]) for i in range(0, len(sums), 2)]
            results.append(fragments(result, lambda j, hi: pairs[2 * j + hi]))  # noqa: B023
        return results

    return add_all(x_slab, *tiles, *totals)


class _TileSums:
    """The tensor cores' sums. Tiles take turns in the same registers: no more would fit."""

    def __init__(self, x: ir.Value, rows: int) -> None:
        self.x_at, self.count = ptx.shared_address(x) % 2**18 // 16, rows // 2
        self.sums: list[ir.Value] = []

    def multiply(self, rows: Sequence[Decoder]) -> list[ir.Value]:
        """A tile's unscaled sums."""
        for start in range(0, TILE_K, PIECE):
            weights = [row.fp8(start // 16 + far) for far in range(2) for row in rows]
            self._start_wgmma([*weights, self.x_at + start // 16], adds=start > 0)
        text = "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
        self.sums = ptx.update(text, self.sums)
        return self.sums

    def _start_wgmma(self, operands: list[Any], adds: bool) -> None:
        *registers, x_at = (f"${i}" for i in range(self.count + len(operands)))
        sums, weights = ", ".join(registers[: self.count]), ", ".join(registers[self.count :])
        text = f"""{{ .reg .b64 x; .reg .pred adds;
            mov.b64 x, {{{x_at}, {_DESCRIPTOR}}}; setp.ne.b32 adds, {int(adds)}, 0;
            wgmma.fence.sync.aligned;
            wgmma.mma_async.sync.aligned.m64n{2 * self.count}k32.f32.e4m3.e4m3
                {{{sums}}}, {{{weights}}}, x, adds, 1, 1; }}"""
        if self.sums:
            self.sums = ptx.update(text, self.sums, *operands)
        else:
            self.sums = ptx.effect(text, *operands, outs=["f32"] * self.count)


def row_scales(scales_gmem: Any, first: Index, rows: int) -> jax.Array:
    """The scales of `rows` rows of x, as an accumulator. Rows past M repeat the last."""
    last = scales_gmem.shape[0] - 1
    if target.interpreting():
        scales = scales_gmem[...][jnp.minimum(first + jnp.arange(rows), last)]
        return jnp.broadcast_to(scales, (TILE_N, rows))

    @plgpu.inline_mgpu(arg_types=(ptx.INPUT, ptx.SCALAR), return_type=_sums_type(rows))
    def read(_: Any, scales: ir.Value, first: Any) -> Any:
        own = ptx.integer(first) + ptx.thread() % LANES * 2

        def scale(row: Any) -> ir.Value:
            start = ptx.advance(ptx.pointer(scales), row.min(last), 4)
            return ptx.effect("ld.global.f32 $0, [$1];", start, outs=["f32"])[0]

        pairs = [_pair([scale(own + at), scale(own + at + 1)]) for at in range(0, rows, 8)]
        return fragments(_sums_type(rows), lambda j, _: pairs[j])

    return read(scales_gmem, jnp.int32(first))


def _sums_type(rows: int) -> Any:
    return plgpu.ShapeDtypeStruct((TILE_N, rows), np.dtype(np.float32), plgpu.Layout.WGMMA)


def _pair(values: Sequence[ir.Value]) -> ir.Value:
    return vector.from_elements(ir.VectorType.get((2,), ir.F32Type.get()), values)
