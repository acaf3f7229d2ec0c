"""The GEMV with the sums in the order of the sm90 kernel, for `batch_invariant`. Below Pallas.

That kernel goes through K, and adds each scale block's product times its scale with one fma. Only
those fmas depend on each other. So the warps share the products as usual, and leave each one in
shared memory beside its scale. Then a thread goes through them in order, for one output.

    a strip: | scale block 0: a product and a scale, for 16 outputs of each row | scale block 1 ...
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import math

from pallas_kernels.gemm.config import Problem
from pallas_kernels.gemm.fusion import NO_FUSION
from pallas_kernels.gemm.gemv import kernel, resident
from pallas_kernels.gemm.gemv.activations import SharedRows
from pallas_kernels.gemm.gemv.block import Block
from pallas_kernels.gemm.gemv.plan import STRIP, Plan, ResidentPlan
from pallas_kernels.gemm.gemv.weights import Strips
from pallas_kernels.layout.tiles import LANES, TILE_N, Layout
from pallas_kernels.mosaic import ptx
from pallas_kernels.mosaic.floats import add_up
from pallas_kernels.mosaic.global_memory import Operand
from pallas_kernels.sizes import pad_to_multiple


@functools.partial(jax.jit, static_argnames=("layout", "plan"))
def gemm(x: jax.Array, tiles: jax.Array, layout: Layout, plan: Plan) -> jax.Array:
    """As `kernel.gemm`, for a plan with a `segment`."""
    x = pad_to_multiple(x, 8)  # It is read 16 bytes at a time.
    problem = Problem(len(x), x.shape[1], len(tiles) * TILE_N, x.dtype, layout)

    def body(index: Any, smem: ir.Value, y: ir.Value, x: ir.Value, tiles: ir.Value) -> None:
        block = Block(problem, plan, index, smem)
        multiply = _multiply_resident if isinstance(plan, ResidentPlan) else _multiply
        multiply(block, Operand(x, problem.dtype), Operand(tiles, np.dtype(np.uint32)))
        ptx.effect("bar.sync 0;")
        kernel.store(block, y, functools.partial(_total, block))

    y = jax.ShapeDtypeStruct((len(x), problem.n), x.dtype)
    smem = plgpu.SMEM((plan.shared_bytes(problem) // 4,), jnp.float32)
    return ptx.launch(body, y, smem, plan.blocks, 32 * plan.warps, "ordered_gemv")(x, tiles)


def _multiply(block: Block, x: Operand, tiles: Operand) -> None:
    p, rows, strips = block.problem, SharedRows(block, x, None), Strips(block, tiles.start)
    first = strips.load(0, block.warp)
    rows.finish(NO_FUSION)
    # Spare lanes repeat the last row's store.
    output = (block.lane % LANES).min(p.m - 1) * STRIP + block.lane // LANES

    def leave(turn: Any, step: Any, words: list[ir.Value], _: Any) -> list[ir.Value]:
        k_tile = block.k_tile(step)
        for row, scale_block, *term in strips.terms(words, rows.operand(k_tile)):
            index = k_tile * p.layout.scales_per_row + scale_block
            at = _term_at(block, turn, row // 2, index, output + row % 2 * 8)
            ptx.effect("st.shared.v2.f32 [$0], {$1, $2};", at, *term)
        return []

    with ptx.when(block.warp < block.plan.workers):
        strips.stream([first], leave, [])


def _multiply_resident(block: Block, x: Operand, tiles: Operand) -> None:
    warp = resident.Warp(block, x, tiles, NO_FUSION)

    def leave(k_tile: Any, products: Any, scales: Any, _: Any) -> list[ir.Value]:
        for (strip, output, exists), *term in zip(warp.outputs(), products, scales, strict=True):
            at = _term_at(block, warp.turn, strip, k_tile, output)
            ptx.effect("@$3 st.shared.v2.f32 [$0], {$1, $2};", at, *term, exists)
        return []

    with ptx.when(warp.has_job):
        warp.stream(leave, [])


def _total(block: Block, turn: Any, i: Any, output: Any) -> Any:
    p, segment, sums = block.problem, block.plan.segment, []
    assert segment is not None
    count, step = (tiles * p.layout.scales_per_row for tiles in (p.k_tiles, segment))
    for first in range(0, count, step):
        total = mgpu.c(0, ir.F32Type.get())
        for index in range(first, min(first + step, count)):
            at = _term_at(block, turn, i, index, output)
            product, scale = ptx.effect("ld.shared.v2.f32 {$0, $1}, [$2];", at, outs=["f32"] * 2)
            total = math.fma(product, scale, total)
        sums.append(ptx.floating(total))
    return add_up(sums)


def _term_at(block: Block, turn: Any, i: Any, index: Any, output: Any) -> Any:
    return block.sum_at(turn, i, 2 * index, 2 * output)
