"""A warp's weights: from global memory straight into registers, and through the tensor cores."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import math

from pallas_kernels.gemm.gemv.block import Block
from pallas_kernels.gemm.gemv.plan import STRIP
from pallas_kernels.layout.tiles import LANES, TILE_N
from pallas_kernels.mosaic import ptx
from pallas_kernels.mosaic.operands import Row
from pallas_kernels.sizes import cdiv


class Strips:
    """Of each strip, a thread holds rows ``quad`` and ``quad + 8``, as in `registers.py`."""

    def __init__(self, block: Block, tiles: ir.Value) -> None:
        self.block, self.tiles, self.layout = block, tiles, block.problem.layout
        # The count and the bits of a thread's codes, scales and zero points in one row.
        layout = self.layout
        self._parts = (
            (layout.bits, 32),
            (layout.runs, layout.scale_bits),
            (layout.runs, layout.zero_bits),
        )

    def load(self, turn: Any, k_tile: Any) -> list[ir.Value]:
        """One tile along K of each of a job's strips. Past K the last stands in, to meet zeros."""
        block, p, layout = self.block, self.block.problem, self.layout
        sizes = [count * bits // 8 for count, bits in self._parts]
        starts, words = (0, 4 * layout.scales_at, 4 * layout.zeros_at), []
        for i in range(block.plan.strips):
            strip, per_tile = block.strip(turn, i), TILE_N // STRIP
            index = strip // per_tile * p.k_tiles + k_tile.min(p.k_tiles - 1)
            tile = ptx.advance(self.tiles, index, 4 * layout.words)
            row = strip % per_tile * STRIP + block.lane // LANES
            places, rows = (row * LANES + block.lane % LANES, row, row), (LANES, 1, 1)
            firsts = [ptx.advance(tile, at * size) for at, size in zip(places, sizes, strict=True)]
            for hi, part in np.ndindex(2, 3):
                offset = starts[part] + 8 * hi * rows[part] * sizes[part]
                words += ptx.load_global(ptx.advance(firsts[part], offset), sizes[part], part > 0)
        return words

    def add(
        self, sums: Sequence[ir.Value], words: Sequence[ir.Value], x: Sequence[ir.Value]
    ) -> list[ir.Value]:
        """Adds `load`'s `words` times a tile's `x` to the sums of the thread's rows."""
        rows, sums = self._rows(words), list(sums)
        zero, per_run = mgpu.c(0, ir.F32Type.get()), self.layout.run // 8
        for first, run in np.ndindex(len(rows) // 2, self.layout.runs):
            pair, part = rows[2 * first : 2 * first + 2], [zero] * 4
            for j in range(run * per_run, (run + 1) * per_run, 2):
                steps = [row.steps(j + far) for far in range(2) for row in pair]
                part = ptx.mma(pair[0].math.name, part, *steps, x[j], x[j + 1])
            for hi, row in enumerate(pair):
                sums[2 * first + hi] = math.fma(part[2 * hi], row.scale(run), sums[2 * first + hi])
        return sums

    def _rows(self, words: Sequence[ir.Value]) -> list[Row]:
        """Only now are the words taken apart: sooner, that would wait for their loads."""
        remaining, rows = iter(words), []
        for _ in range(2 * self.block.plan.strips):
            fields = []
            for count, bits in self._parts:
                part = [next(remaining) for _ in range(cdiv(count * bits, 32))]
                fields += ptx.fields(part, count, bits)
            rows.append(Row(fields, self.layout, self.block.problem.dtype))
        return rows
