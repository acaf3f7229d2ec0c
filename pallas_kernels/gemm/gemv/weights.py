"""A warp's weights: from global memory straight into registers, and through the tensor cores."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import math

from pallas_kernels.gemm.gemv.block import Block
from pallas_kernels.gemm.gemv.plan import STRIP
from pallas_kernels.layout.tiles import LANES, TILE_N, Section
from pallas_kernels.mosaic import ptx
from pallas_kernels.mosaic.decoders import DECODERS, Decoder
from pallas_kernels.sizes import cdiv


class Strips:
    """Of each strip, a thread holds rows ``quad`` and ``quad + 8``, as in `mosaic/operands.py`."""

    def __init__(self, block: Block, tiles: ir.Value) -> None:
        self.block, self.tiles, self.layout = block, tiles, block.problem.layout
        # A row's lanes each have codes of their own, but share the rest.
        self._parts = [Section(0, 32, self.layout.bits), *self.layout.sections]

    def load(self, turn: Any, k_tile: Any) -> list[ir.Value]:
        """One tile along K of each of a job's strips.

        Past the end of K, it reloads the last tile: x is zero there, so it adds nothing.
        """
        block, p, words = self.block, self.block.problem, []
        sizes = [part.count * part.bits // 8 for part in self._parts]
        for i in range(block.plan.strips):
            strip, per_tile = block.strip(turn, i), TILE_N // STRIP
            index = strip // per_tile * p.k_tiles + k_tile.min(p.k_tiles - 1)
            tile = ptx.advance(self.tiles, index, 4 * self.layout.words)
            row = strip % per_tile * STRIP + block.lane // LANES
            places = [row * LANES + block.lane % LANES]
            places += [row // section.rows for section in self.layout.sections]
            firsts = [ptx.advance(tile, places[part] * size) for part, size in enumerate(sizes)]
            for hi, part in np.ndindex(2, len(sizes)):
                section, row_bytes = self._parts[part], sizes[part] * (LANES if part == 0 else 1)
                offset = 4 * section.start + 8 * hi // section.rows * row_bytes
                start = ptx.advance(firsts[part], offset)
                words += ptx.load_global(start, sizes[part], reused=part > 0)
        return words

    def load_early(self, may_take_all: bool) -> list[list[ir.Value]]:
        """What a warp loads before the kernel before has ended: its first tile, or its only two.

        The second pays after attention, which leaves memory idle. Elsewhere it delays x.
        """
        block, p, plan = self.block, self.block.problem, self.block.plan
        has_two = plan.iterations(p) == 2 and plan.jobs(p) == plan.blocks
        return [self.load(0, block.k_tile(step)) for step in range(1 + (may_take_all and has_two))]

    def stream(
        self, ahead: list[list[ir.Value]], use: Callable[..., list[ir.Value]], carry: list[ir.Value]
    ) -> None:
        """Goes through a worker's share of all the block's jobs, loading one tile ahead.

        `ahead` has the words of the first tile, or of all. Each tile calls
        ``carry = use(turn, step, words, carry)``; `step` counts the worker's tiles in that job.
        """
        block, count = self.block, len(carry)
        steps = block.plan.iterations(block.problem)
        if len(ahead) > 1:
            for step, words in enumerate(ahead):
                carry = use(ptx.integer(0), ptx.integer(step), words, carry)
            return

        def iterate(i: Any, state: list[ir.Value]) -> list[ir.Value]:
            next_words = self.load((i + 1) // steps, block.k_tile((i + 1) % steps))
            return use(i // steps, i % steps, state[count:], state[:count]) + next_words

        last = block.turns * steps - 1
        state = ptx.loop(last, iterate, carry + ahead[0])
        use(last // steps, last % steps, state[count:], state[:count])

    def add(
        self, sums: Sequence[ir.Value], words: Sequence[ir.Value], x: Sequence[ir.Value]
    ) -> list[ir.Value]:
        """Multiplies the `words` from `load` by a tile's `x`, and adds that to the rows' sums."""
        sums = list(sums)
        for row, _, product, scale in self.terms(words, x):
            sums[row] = math.fma(product, scale, sums[row])
        return sums

    def terms(
        self, words: Sequence[ir.Value], x: Sequence[ir.Value]
    ) -> Iterator[tuple[int, int, ir.Value, ir.Value]]:
        """For each of the thread's rows and scale blocks: those two, its product and its scale."""
        rows = self.decoders(words)
        zero, registers = mgpu.c(0, ir.F32Type.get()), self.layout.scale_block // 8
        for strip, scale_block in np.ndindex(len(rows) // 2, self.layout.scales_per_row):
            pair, part = rows[2 * strip : 2 * strip + 2], [zero] * 4
            for j in range(scale_block * registers, (scale_block + 1) * registers, 2):
                part = multiply(part, pair, j, x[j : j + 2])
            for hi, row in enumerate(pair):
                yield 2 * strip + hi, scale_block, part[2 * hi], row.scale(scale_block)

    def decoders(self, words: Sequence[ir.Value]) -> list[Decoder]:
        """Takes the words apart. Doing that in `load` would make it wait for them to arrive."""
        remaining, rows = iter(words), []
        for _ in range(2 * self.block.plan.strips):
            fields = []
            for count, bits in (section.loads for section in self._parts):
                part = [next(remaining) for _ in range(cdiv(count * bits, 32))]
                fields += ptx.fields(part, count, bits)
            rows.append(
                DECODERS[self.layout.encoding](fields, self.layout, self.block.problem.dtype)
            )
        return rows


def multiply(
    sums: Sequence[ir.Value], pair: Sequence[Decoder], register: int, x: Sequence[ir.Value]
) -> list[ir.Value]:
    """Adds a strip's product with 16 inputs, whose weights start at a `register` of its rows."""
    unscaled = [row.unscaled(register + far) for far in range(2) for row in pair]
    return ptx.mma(pair[0].math.name, sums, *unscaled, *x)
