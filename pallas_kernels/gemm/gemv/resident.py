"""The GEMV for 5 to 16 rows on Hopper, which fuses the norm. Below Pallas.

One block on each multiprocessor keeps all of x resident in shared memory, and the weights go
straight into registers. With so many rows, partial sums are too large to store at every step. So a
block works on all its jobs at once, each with warps of its own, which keep their sums in registers.

A norm's weight multiplies x on its way there, and `inverse_rms` multiplies the sums.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import math

from pallas_kernels.gemm.fusion import NO_FUSION, Fusion
from pallas_kernels.gemm.gemv import kernel
from pallas_kernels.gemm.gemv.block import Block
from pallas_kernels.gemm.gemv.plan import STRIP, ResidentPlan
from pallas_kernels.gemm.gemv.resident_rows import ResidentRows
from pallas_kernels.gemm.gemv.weights import Strips, multiply
from pallas_kernels.layout.tiles import LANES, Layout
from pallas_kernels.mosaic import ptx
from pallas_kernels.mosaic.global_memory import Operand
from pallas_kernels.sizes import cdiv

Words = list[ir.Value]


@functools.partial(jax.jit, static_argnames=("layout", "plan"))
def gemm(
    x: jax.Array, tiles: jax.Array, layout: Layout, plan: ResidentPlan, fusion: Fusion = NO_FUSION
) -> jax.Array:
    """As `kernel.gemm`."""
    return kernel.launch(_partial_sums, "resident_gemv", x, tiles, layout, plan, fusion)


def _partial_sums(block: Block, x: Operand, tiles: Operand, fusion: Any) -> None:
    """As `kernel.partial_sums`."""

    def add(_: Any, products: Words, scales: Words, sums: Words) -> Words:
        return list(map(math.fma, products, scales, sums))

    warp = Warp(block, x, tiles, fusion)
    with ptx.when(warp.has_job):
        sums = warp.stream(add, [mgpu.c(0, ir.F32Type.get())] * warp.count)
        for total, (strip, output, exists) in zip(sums, warp.outputs(), strict=True):
            at = block.sum_at(warp.turn, strip, warp.worker, output)
            ptx.effect("@$2 st.shared.f32 [$0], $1;", at, total, exists)
    ptx.effect("bar.sync 0;")


class Warp:
    """A warp's share of its job. All threads call the constructor, which loads x.

    A thread has `count` outputs: the four registers of an `mma`, for each strip and eight rows.
    """

    def __init__(self, block: Block, x: Operand, tiles: Operand, fusion: Any) -> None:
        self.block, self.strips, plan = block, Strips(block, tiles.start), block.plan
        self.turn, self.worker = block.warp // plan.workers, block.warp % plan.workers
        self.has_job, self._eights = self.turn < block.turns, cdiv(block.problem.m, 8)
        self.count = 4 * plan.strips * self._eights
        # A warp with no job repeats the last job's first loads.
        first = self.turn.min(block.turns - 1), self.worker
        words = self.strips.load(*first) if block.is_early else []
        self.rows = ResidentRows(block, x, fusion)
        self._words = words or self.strips.load(*first)
        if fusion.has_addends:
            block.for_outputs(plan.strips, functools.partial(kernel.stage_addends, block, fusion))
        self.rows.finish()
        if block.is_early:
            ptx.start_next_kernel()

    def stream(self, use: Callable[[Any, Words, Words, Words], Words], carry: Words) -> Words:
        """Calls ``carry = use(k_tile, products, scales, carry)`` for each of the warp's tiles."""
        plan, kept = self.block.plan, len(carry)

        def take(step: Any, state: Words) -> Words:
            k_tile = self.worker + step * plan.workers
            return use(k_tile, *self._terms(k_tile, state[kept:]), state[:kept])

        def iterate(step: Any, state: Words) -> Words:
            next_words = self.strips.load(self.turn, self.worker + (step + 1) * plan.workers)
            return take(step, state) + next_words

        last = plan.iterations(self.block.problem) - 1
        return take(last, ptx.loop(last, iterate, carry + self._words))

    def outputs(self) -> Iterator[tuple[int, Any, Any]]:
        """For each: its strip, its place there, and whether its row exists."""
        block = self.block
        for strip, eight, hi, odd in np.ndindex(block.plan.strips, self._eights, 2, 2):
            row = block.lane % LANES * 2 + (8 * eight + odd)
            yield strip, row * STRIP + block.lane // LANES + 8 * hi, row < block.problem.m

    def _terms(self, k_tile: Any, words: Words) -> tuple[Words, Words]:
        """A tile's product and scale, for each output."""
        decoders, eights = self.strips.decoders(words), self._eights
        parts = [[mgpu.c(0, ir.F32Type.get())] * 4] * (self.count // 4)
        for i, inputs in enumerate(self.rows.operands(k_tile)):
            for at, (strip, eight) in enumerate(np.ndindex(self.block.plan.strips, eights)):
                pair, x = decoders[2 * strip :][:2], inputs[2 * eight :][:2]
                parts[at] = multiply(parts[at], pair, 2 * i, x)
        owners = (decoders[i // (4 * eights) * 2 + i // 2 % 2] for i in range(self.count))
        return [term for part in parts for term in part], [row.scale(0) for row in owners]
