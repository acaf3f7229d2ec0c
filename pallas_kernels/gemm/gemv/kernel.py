"""The dequant-GEMM kernel for up to four rows, on every card since Ampere. Below the Pallas level.

With so few, what counts beside the bytes is how soon the first load starts and how little follows
the last. So the weights pass through no shared memory and no barrier, and the partial sums meet
inside a block, with no cluster.

    plan.py, block.py   who does what        row.py      x and its norm
    strips.py           weights, products    this file   the loop, and the steps after a product

It has no twin for the interpreter, which gives these rows to the pipelined kernels instead.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith

from pallas_kernels.gemm.config import Problem
from pallas_kernels.gemm.fusion import NO_FUSION, Fusion
from pallas_kernels.gemm.gemv.activations import Operand, SharedRows
from pallas_kernels.gemm.gemv.block import (
    Block,
    add_up,
    load_shared,
    loop,
    store_shared,
    synchronize,
)
from pallas_kernels.gemm.gemv.plan import STRIP, Plan
from pallas_kernels.gemm.gemv.weights import Strips
from pallas_kernels.layout.tiles import LANES, TILE_N, Layout
from pallas_kernels.mosaic import ptx
from pallas_kernels.mosaic.floats import PairMath
from pallas_kernels.sizes import pad_to_multiple


@functools.partial(jax.jit, static_argnames=("layout", "plan"))
def gemm(
    x: jax.Array, tiles: jax.Array, layout: Layout, plan: Plan, fusion: Fusion = NO_FUSION
) -> jax.Array:
    """``x @ w.T`` for x ``[M, K]``; the result keeps the padding of N.

    `fusion` holds only steps that `Fusion.divide` gives to the kernel.
    """
    x = pad_to_multiple(x, 8)  # It is read 16 bytes at a time.
    problem = fusion.applied_to(Problem(len(x), x.shape[1], len(tiles) * TILE_N, x.dtype, layout))
    arrays, tree = jax.tree.flatten((x, tiles, fusion))
    dtypes = [array.dtype for array in arrays]

    def body(index: Any, smem: ir.Value, y: ir.Value, *inputs: ir.Value) -> None:
        x, tiles, fusion = jax.tree.unflatten(tree, map(Operand, inputs, dtypes))
        _run(Block(problem, plan, index, smem), x, tiles, fusion, y)

    y = jax.ShapeDtypeStruct((len(x), problem.n // (1 + fusion.gated)), x.dtype)
    smem = plgpu.SMEM((plan.shared_bytes(problem) // 4,), jnp.float32)
    return ptx.launch(body, y, smem, plan.blocks, 32 * plan.warps, "dequant_gemv")(*arrays)


def _run(block: Block, x: Operand, tiles: Operand, fusion: Any, y: ir.Value) -> None:
    """`fusion` is a `Fusion` of `Operand`s. Every first load starts before any is awaited."""
    has_addends = fusion.bias is not None or fusion.residual is not None
    rows, strips = SharedRows(block, x, fusion.gain), Strips(block, tiles.start)
    words = strips.load(0, block.warp)
    if has_addends:
        block.for_outputs(block.plan.strips, functools.partial(_stage_addends, block, fusion))
    rows.finish(fusion.epsilon)
    with ptx.when(block.warp < block.plan.workers):
        _multiply(block, rows, strips, words)
    synchronize()
    store = functools.partial(_store, block, y, block.plan.workers + has_addends)
    block.for_outputs(1 if fusion.gated else block.plan.strips, store)


def _multiply(block: Block, rows: SharedRows, strips: Strips, words: list[ir.Value]) -> None:
    """A worker's share of all the block's jobs, from the first step's `words` on."""
    steps, workers = block.plan.steps(block.problem), block.plan.workers
    zero, count = mgpu.c(0, ir.F32Type.get()), 2 * block.plan.strips

    def load(i: Any) -> list[ir.Value]:
        return strips.load(i // steps, block.warp + i % steps * workers)

    def add(i: Any, sums: Sequence[ir.Value], words: Sequence[ir.Value]) -> list[ir.Value]:
        """Every step writes its job's sums so far, which needs no branch."""
        sums = [arith.select(ptx.raw(i % steps == 0), zero, total) for total in sums]
        sums = strips.add(sums, words, rows.operand(block.warp + i % steps * workers))
        _share_sums(block, i // steps, sums)
        return sums

    def step(i: Any, carry: list[ir.Value]) -> list[ir.Value]:
        next_words = load(i + 1)
        return add(i, carry[:count], carry[count:]) + next_words

    last = block.turns * steps - 1
    carry = loop(last, step, [zero] * count + words)
    add(last, carry[:count], carry[count:])


def _share_sums(block: Block, turn: Any, sums: Sequence[ir.Value]) -> None:
    """A quad's lanes each write their own row's sums. Of a single row, each writes another sum.

    None may skip its store: ptxas would move the scales' loads into the branch, and wait there.
    """
    m, lane = block.problem.m, block.lane % LANES
    at_once = LANES if m == 1 else 1
    for first in range(0, len(sums), at_once):
        j, total = (lane % at_once + first).min(len(sums) - 1), sums[first]
        for other in range(first + 1, min(first + at_once, len(sums))):
            # In PTX, or LLVM would select among the scales instead, and their loads would wait.
            choices = sums[other], total, j == other
            total = ptx.pure("selp.f32 $0, $1, $2, $3;", *choices, out="f32")
        output = lane.min(m - 1) * STRIP + block.lane // LANES + j % 2 * 8
        store_shared(block.sum_at(turn, j // 2, block.warp, output), ptx.floating(total))
    # Where spare lanes repeated a store, the next step must not overtake it.
    if (len(sums) if m == 1 else m) % LANES:
        ptx.effect("bar.warp.sync -1;")


def _stage_addends(block: Block, fusion: Any, turn: Any, i: Any, output: Any) -> None:
    column, index = block.place_in_y(turn, i, output)
    addends = [(a, at) for a, at in ((fusion.bias, column), (fusion.residual, index)) if a]
    total = add_up([addend.values(addend.load(at, 1), 1)[0] for addend, at in addends])
    store_shared(block.sum_at(turn, i, block.plan.workers, output), total)


def _store(block: Block, y: ir.Value, sources: int, turn: Any, i: Any, output: Any) -> None:
    def total(strip: Any) -> Any:
        return add_up([load_shared(block.sum_at(turn, strip, s, output)) for s in range(sources)])

    value = total(i)
    if block.problem.gated:
        below = (value * -1.0).exp(approx=True) + 1.0
        value *= ptx.floating(ptx.pure("rcp.approx.f32 $0, $1;", below, out="f32")) * total(1)
    to = ptx.advance(y, block.place_in_y(turn, i, output)[1], 2)
    ptx.effect("st.global.b16 [$0], $1;", to, PairMath(block.problem.dtype).splat(value))
