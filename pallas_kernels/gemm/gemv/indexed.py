"""The GEMV with a weight from a stack for each row. All of it is below the Pallas level.

A team of warps reads its row's id, moves its pointers to that row and that expert, and then runs
the plain GEMV for one row. For a weighted sum, a block has one team for each term.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir

from pallas_kernels.gemm.config import Problem
from pallas_kernels.gemm.fusion import NO_FUSION, Fusion
from pallas_kernels.gemm.gemv import kernel
from pallas_kernels.gemm.gemv.block import Block
from pallas_kernels.gemm.gemv.plan import Plan
from pallas_kernels.gemm.group_search import find_expert
from pallas_kernels.layout.tiles import TILE_N, Layout
from pallas_kernels.mosaic import ptx
from pallas_kernels.mosaic.global_memory import Operand
from pallas_kernels.sizes import pad_to_multiple


@functools.partial(jax.jit, static_argnames=("layout", "plan"))
def gemm(
    x: jax.Array,
    stack: jax.Array,
    layout: Layout,
    plan: Plan,
    fusion: Fusion = NO_FUSION,
    *,
    ids: jax.Array | None = None,
    weights: jax.Array | None = None,
    sizes: jax.Array | None = None,
) -> jax.Array:
    """As `indexed_gemm` with `ids`, or as `ragged_gemm` with `sizes`.

    With `weights`, the plan has a team for each of a token's ids.
    """
    x = pad_to_multiple(x, 8)  # It is read 16 bytes at a time.
    problem = fusion.applied_to(Problem(1, x.shape[1], stack.shape[1] * TILE_N, x.dtype, layout))
    experts, expert_words = len(stack), math.prod(stack.shape[1:])
    terms = len(x) if ids is None else ids.size
    rows, ids_per_row = terms // plan.teams, terms // len(x)
    width = problem.n // (1 + problem.gated)
    arrays, tree = jax.tree.flatten((x, stack, fusion, ids, weights, sizes))
    dtypes = [array.dtype for array in arrays]

    def body(index: Any, smem: ir.Value, y: ir.Value, *inputs: ir.Value) -> None:
        operands = map(Operand, inputs, dtypes)
        x, stack, fusion, ids, weights, sizes = jax.tree.unflatten(tree, operands)
        row, block = index // plan.blocks, Block(problem, plan, index % plan.blocks, smem)
        term = row * plan.teams + block.team
        if ids is None:
            given = find_expert(sizes.start, experts, rows, row)
        else:
            given = ptx.integer(ids.load(term, 1)[0])
        # Read as unsigned, a negative id is too large. Such a term points to the last expert.
        exists, expert = given < experts, given.min(experts - 1)
        weight = weights and weights.load(term, 1)
        if fusion.bias is not None:
            fusion = dataclasses.replace(fusion, bias=fusion.bias.row(expert, problem.n))
        x_row, tiles = x.row(term // ids_per_row, problem.k), stack.row(expert, expert_words)
        kernel.partial_sums(block, x_row, tiles, fusion, wanted=exists)

        def own_term(*place: Any) -> Any:
            value = kernel.result(block, fusion, *place)
            value = value * weights.values(weight, 1)[0] if weights else value
            return exists.select(value, 0.0)

        y_row = ptx.advance(y, row, 2 * width)
        if plan.teams == 1:
            kernel.store(block, y_row, own_term)
        else:
            _store_sum(block, y_row, own_term)

    y = jax.ShapeDtypeStruct((rows, width), x.dtype)
    smem = plgpu.SMEM((plan.shared_bytes(problem) // 4,), jnp.float32)
    threads = 32 * plan.warps * plan.teams
    return ptx.launch(body, y, smem, rows * plan.blocks, threads, "indexed_gemv")(*arrays)


def _store_sum(block: Block, y: ir.Value, own_term: Any) -> None:
    """Each team puts its terms in place of its first partial sums. Then team 0 adds them up."""
    plan = block.plan

    def share(turn: Any, i: Any, output: Any) -> None:
        ptx.store_shared(block.sum_at(turn, i, 0, output), own_term(turn, i, output))

    def total(turn: Any, i: Any, output: Any) -> Any:
        first, stride = block.sum_at(turn, i, 0, output), plan.team_bytes(block.problem)
        terms = [ptx.load_shared(first + team * stride) for team in range(plan.teams)]
        return sum(terms[1:], terms[0])

    block.for_outputs(plan.strips, share)
    ptx.effect("bar.sync 0;")
    with ptx.when(block.team == 0):
        kernel.store(block, y, total)
