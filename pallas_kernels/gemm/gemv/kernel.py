"""The dequant-GEMM kernel for up to four rows. All of it is below the Pallas level.

With so few rows, the time is that of reading the weights, plus the delay before the first load and
the work after the last. So the weights pass through no shared memory and no barrier, and partial
sums are added inside a block, with no cluster.

    plan.py, block.py   who does what        activations.py   x and its norm
    weights.py          loads, products      this file        the sums and the epilogue
    indexed.py          a weight from a stack for each row
    resident.py         5 to 16 rows, on Hopper
    ordered.py          the sums in the order of the sm90 kernel

It has no interpreter fallback: the interpreter gives these rows to the sm90 or sm80 kernel.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith

from pallas_kernels.gemm import register_gate
from pallas_kernels.gemm.config import Problem
from pallas_kernels.gemm.fusion import NO_FUSION, Fusion
from pallas_kernels.gemm.gemv.activations import SharedRows, divides_last, inverse_rms
from pallas_kernels.gemm.gemv.block import Block
from pallas_kernels.gemm.gemv.plan import STRIP, Plan
from pallas_kernels.gemm.gemv.weights import Strips
from pallas_kernels.layout.tiles import LANES, TILE_N, Layout
from pallas_kernels.mosaic import overlap, ptx
from pallas_kernels.mosaic.floats import PairMath, add_up
from pallas_kernels.mosaic.global_memory import Operand
from pallas_kernels.sizes import pad_to_multiple


@functools.partial(jax.jit, static_argnames=("layout", "plan"))
def gemm(
    x: jax.Array, tiles: jax.Array, layout: Layout, plan: Plan, fusion: Fusion = NO_FUSION
) -> jax.Array:
    """``x @ w.T`` for x ``[M, K]``; the result keeps the padding of N.

    `fusion` holds only ops that `Fusion.divide` gives to the kernel.
    """
    return launch(partial_sums, "dequant_gemv", pad_to_multiple(x, 8), tiles, layout, plan, fusion)


def launch(
    multiply: Callable[..., None],
    name: str,
    x: jax.Array,
    tiles: jax.Array,
    layout: Layout,
    plan: Plan,
    fusion: Fusion,
) -> jax.Array:
    """A kernel that calls `multiply`, which is as `partial_sums`, and then stores the `result`.

    x is read 16 bytes at a time.
    """
    problem = fusion.applied_to(Problem(len(x), x.shape[1], len(tiles) * TILE_N, x.dtype, layout))
    arrays, tree = jax.tree.flatten((x, tiles, fusion))
    dtypes, is_early = [array.dtype for array in arrays], overlap.is_early()

    def body(index: Any, smem: ir.Value, y: ir.Value, *inputs: ir.Value) -> None:
        x, tiles, fusion = jax.tree.unflatten(tree, map(Operand, inputs, dtypes))
        block = Block(problem, plan, index, smem, is_early)
        multiply(block, x, tiles, fusion)
        store(block, y, functools.partial(result, block, fusion))

    y = jax.ShapeDtypeStruct((len(x), problem.n // (1 + problem.gated)), x.dtype)
    size = max(plan.shared_bytes(problem), overlap.least_shared_bytes(plan.blocks))
    smem, threads = plgpu.SMEM((size // 4,), jnp.float32), 32 * plan.warps
    return ptx.launch(body, y, smem, plan.blocks, threads, name, waits=not is_early)(*arrays)


def partial_sums(block: Block, x: Operand, tiles: Operand, fusion: Any, wanted: Any = None) -> None:
    """Leaves them in shared memory. All first loads start before any is awaited.

    `fusion` is a `Fusion` of `Operand`s. Where the scalar `wanted` is false, the sums are
    undefined, and only the first weights are read.
    """
    strips = Strips(block, tiles.start)
    ahead = strips.load_early(fusion.norm is None) if block.is_early else []
    rows = SharedRows(block, x, fusion.norm)
    ahead = ahead or [strips.load(0, block.warp)]
    if fusion.has_addends:
        block.for_outputs(block.plan.strips, functools.partial(stage_addends, block, fusion))
    rows.finish(fusion, divides=not divides_last(block))
    if block.is_early:
        ptx.start_next_kernel()
    is_worker = block.warp < block.plan.workers
    with ptx.when(is_worker if wanted is None else is_worker & wanted):
        _multiply(block, rows, strips, ahead)
    ptx.effect("bar.sync 0;")


def _multiply(block: Block, rows: SharedRows, strips: Strips, ahead: list[list[ir.Value]]) -> None:
    zero = mgpu.c(0, ir.F32Type.get())

    def add(turn: Any, step: Any, words: list[ir.Value], sums: list[ir.Value]) -> list[ir.Value]:
        """Every step stores its job's sums so far, so that the last needs no branch."""
        sums = [arith.select(ptx.raw(step == 0), zero, total) for total in sums]
        sums = strips.add(sums, words, rows.operand(block.k_tile(step)))
        _share_sums(block, turn, sums)
        return sums

    strips.stream(ahead, add, [zero] * 2 * block.plan.strips)


def _share_sums(block: Block, turn: Any, sums: Sequence[ir.Value]) -> None:
    """Each lane of a quad stores the sums of one row of x. If M is 1, each stores a part.

    No lane may skip its store: ptxas would move the scales' loads into the branch, and wait there.
    """
    m, lane = block.problem.m, block.lane % LANES
    at_once = LANES if m == 1 else 1
    for first in range(0, len(sums), at_once):
        j, total = (lane % at_once + first).min(len(sums) - 1), sums[first]
        for other in range(first + 1, min(first + at_once, len(sums))):
            # Inline PTX keeps LLVM from selecting among the scales, which would delay their loads.
            choices = sums[other], total, j == other
            total = ptx.pure("selp.f32 $0, $1, $2, $3;", *choices, out="f32")
        output = lane.min(m - 1) * STRIP + block.lane // LANES + j % 2 * 8
        ptx.store_shared(block.sum_at(turn, j // 2, block.warp, output), total)
    # Where spare lanes repeated a store, the next iteration must not overtake it.
    if (len(sums) if m == 1 else m) % LANES:
        ptx.effect("bar.warp.sync -1;")


def stage_addends(block: Block, fusion: Any, turn: Any, i: Any, output: Any) -> None:
    """Leaves the bias plus the residual beside the workers' partial sums."""
    column, index = block.place_in_y(turn, i, output)
    addends = [(a, at) for a, at in ((fusion.bias, column), (fusion.residual, index)) if a]
    total = add_up([addend.read(at, 1)[0] for addend, at in addends])
    ptx.store_shared(block.sum_at(turn, i, block.plan.workers, output), total)


def result(block: Block, fusion: Any, turn: Any, i: Any, output: Any) -> Any:
    """One output of a job's i-th strip, in float32, from the `partial_sums`."""
    workers, scale = block.plan.workers, None
    if fusion.norm and divides_last(block):
        scale = inverse_rms(block, output // STRIP, fusion.epsilon)

    def total(strip: Any) -> Any:
        sources = range(workers + fusion.has_addends)
        terms = [ptx.load_shared(block.sum_at(turn, strip, at, output)) for at in sources]
        return add_up(
            terms if scale is None else [add_up(terms[:workers]) * scale, *terms[workers:]]
        )

    if fusion.gated:
        return register_gate.of_scalars(fusion.activation, total(i), total(1))
    return total(i)


def store(block: Block, y: ir.Value, value_of: Callable[[Any, Any, Any], Any]) -> None:
    """Rounds ``value_of(turn, i, output)`` and writes it, for each of the block's outputs."""

    def one(turn: Any, i: Any, output: Any) -> None:
        value = value_of(turn, i, output)
        to = ptx.advance(y, block.place_in_y(turn, i, output)[1], 2)
        ptx.effect("st.global.b16 [$0], $1;", to, PairMath(block.problem.dtype).splat(value))

    block.for_outputs(1 if block.problem.gated else block.plan.strips, one)
