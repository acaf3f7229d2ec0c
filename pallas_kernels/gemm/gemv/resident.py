"""The GEMV for 5 to 16 rows on Hopper, which fuses the norm. Below Pallas.

One block on each multiprocessor keeps all of x resident in shared memory, and the weights go
straight into registers. With so many rows, partial sums are too large to store at every step. So a
block works on all its jobs at once, each with warps of its own, which keep their sums in registers.

A norm's weight multiplies x on its way there, and `inverse_rms` multiplies the sums.
"""

import functools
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
from pallas_kernels.gemm.gemv.weights import Strips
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


def _partial_sums(block: Block, x: Operand, tiles: Operand, fusion: Any, is_early: bool) -> None:
    """As `kernel.partial_sums`. A warp with no job repeats the last job's first loads."""
    plan, strips = block.plan, Strips(block, tiles.start)
    turn, worker = block.warp // plan.workers, block.warp % plan.workers
    first = turn.min(block.turns - 1), worker
    words = strips.load(*first) if is_early else []
    rows = ResidentRows(block, x, fusion, is_early)
    words = words or strips.load(*first)
    if fusion.has_addends:
        block.for_outputs(plan.strips, functools.partial(kernel.stage_addends, block, fusion))
    rows.finish()
    if is_early:
        ptx.start_next_kernel()
    with ptx.when(turn < block.turns):
        _share_sums(block, turn, worker, _multiply(rows, strips, turn, worker, words))
    ptx.effect("bar.sync 0;")


def _multiply(rows: ResidentRows, strips: Strips, turn: Any, worker: Any, words: Words) -> Words:
    """A warp's share of its job, starting with the first tile's `words`.

    The sums are the four registers of an `mma`, for each strip and each eight rows.
    """
    p, plan = strips.block.problem, strips.block.plan
    eights, zero = cdiv(p.m, 8), mgpu.c(0, ir.F32Type.get())
    count = 4 * plan.strips * eights

    def add(step: Any, sums: Words, words: Words) -> Words:
        decoders, parts = strips.decoders(words), [[zero] * 4] * (count // 4)
        for i, inputs in enumerate(rows.operands(worker + step * plan.workers)):
            for strip, eight in np.ndindex(plan.strips, eights):
                pair, at = decoders[2 * strip : 2 * strip + 2], strip * eights + eight
                unscaled = [row.unscaled(2 * i + far) for far in range(2) for row in pair]
                x = inputs[2 * eight : 2 * eight + 2]
                parts[at] = ptx.mma(pair[0].math.name, parts[at], *unscaled, *x)
        scales = (decoders[i // (4 * eights) * 2 + i // 2 % 2].scale(0) for i in range(count))
        return list(map(math.fma, (term for part in parts for term in part), scales, sums))

    def iterate(step: Any, state: Words) -> Words:
        next_words = strips.load(turn, worker + (step + 1) * plan.workers)
        return add(step, state[:count], state[count:]) + next_words

    last = plan.iterations(p) - 1
    state = ptx.loop(last, iterate, [zero] * count + words)
    return add(last, state[:count], state[count:])


def _share_sums(block: Block, turn: Any, worker: Any, sums: Words) -> None:
    m = block.problem.m
    places = np.ndindex(block.plan.strips, cdiv(m, 8), 2, 2)
    for total, (strip, eight, hi, odd) in zip(sums, places, strict=True):
        row = block.lane % LANES * 2 + (8 * eight + odd)
        at = block.sum_at(turn, strip, worker, row * STRIP + block.lane // LANES + 8 * hi)
        ptx.effect("@$2 st.shared.f32 [$0], $1;", at, total, row < m)
