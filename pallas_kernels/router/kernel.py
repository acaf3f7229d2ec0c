"""The router's kernel for Hopper. All of it is below the Pallas level, with no fallback.

One multiprocessor would take several microseconds to read the weight, so a cluster shares each
token. Every block norms x as the GEMV does, and every warp computes a few logits. They go to the
first block's shared memory, where one warp picks the largest.
"""

import functools
import operator
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir

from pallas_kernels.gemm.config import Problem
from pallas_kernels.gemm.fusion import Fusion
from pallas_kernels.gemm.gemv.activations import SharedRows
from pallas_kernels.gemm.gemv.block import Block
from pallas_kernels.gemm.gemv.plan import Plan
from pallas_kernels.mosaic import ptx
from pallas_kernels.mosaic.floats import PairMath, add_up, widen
from pallas_kernels.mosaic.global_memory import Operand
from pallas_kernels.router import top_k
from pallas_kernels.router.plan import BLOCKS, CHUNK, WARPS
from pallas_kernels.router.reference import Routed

_PIECE = CHUNK // 32  # The inputs in a lane's load.


@functools.partial(jax.jit, static_argnames=("chosen", "normalize"))
def route(x: jax.Array, weight: jax.Array, fusion: Fusion, chosen: int, normalize: bool) -> Routed:
    (experts, k), plan = weight.shape, Plan(strips=1, workers=WARPS, blocks=1)
    problem = Problem(1, k, experts, x.dtype, layout=cast(Any, None))
    arrays, tree = jax.tree.flatten((x, weight, fusion))
    dtypes = [array.dtype for array in arrays]

    def body(token: Any, smem: ir.Value, normed: Any, ids: Any, weights: Any, *inputs: Any) -> None:
        x, weight, fusion = jax.tree.unflatten(tree, map(Operand, inputs, dtypes))
        block = Block(problem, plan, token, smem)
        rank = ptx.integer(ptx.effect("mov.u32 $0, %cluster_ctarank;", outs=["i32"])[0])
        keys_at = ptx.shared_address(smem) + plan.input_bytes(problem)
        ptx.effect("barrier.cluster.arrive.relaxed.aligned;")
        own = [block.warp * BLOCKS + rank + first for first in range(0, experts, BLOCKS * WARPS)]
        logits = _logits(block, x.row(token, k), weight, fusion, [e.min(experts - 1) for e in own])
        ptx.effect("barrier.cluster.wait.aligned;")  # The first block has started.
        for expert, logit in zip(own, logits, strict=True):
            with ptx.when((block.lane == 0) & (expert < experts)):
                text = """{ .reg .b32 to; mapa.shared::cluster.u32 to, $0, 0;
                    st.shared::cluster.b32 [to], $1; }"""
                ptx.effect(text, keys_at + expert * 4, top_k.key(logit, expert))
        ptx.effect("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;")
        with ptx.when(rank == 1):
            _store_row(block, ptx.advance(normed, token, 2 * k))
        with ptx.when((rank == 0) & (block.warp == 0)):
            key_of = functools.partial(_load_key, keys_at)
            results = top_k.choose(key_of, experts, x.dtype.name, chosen, normalize)
            top_k.store(results, (ids, weights), token, chosen)

    outputs = jax.ShapeDtypeStruct(x.shape, x.dtype), *top_k.out_types(len(x), chosen)
    smem = plgpu.SMEM((plan.input_bytes(problem) // 4 + experts,), jnp.float32)
    return Routed(*ptx.launch(body, outputs, smem, len(x), 32 * WARPS, "route", BLOCKS)(*arrays))


def _logits(block: Block, x: Operand, weight: Operand, fusion: Any, own: list[Any]) -> list[Any]:
    """The 16-bit patterns of a warp's logits. All loads start before any is awaited."""
    k, math, rows = block.problem.k, PairMath(x.dtype), SharedRows(block, x, fusion.norm)
    pieces = [block.lane + first for first in range(0, k // _PIECE, 32)]
    inside = [piece.min(k // _PIECE - 1) for piece in pieces]  # Past K, x is zero.
    held = [[weight.row(e, k).load(piece, _PIECE) for piece in inside] for e in own]
    biases = [fusion.bias and fusion.bias.load(e, 1) for e in own]
    rows.finish(fusion)
    totals, logits = [0.0] * len(own), []
    for i, piece in enumerate(pieces):
        values = x.values(_load_piece(block, piece), _PIECE)
        terms = (map(operator.mul, values, weight.values(row[i], _PIECE)) for row in held)
        totals = [add_up(list(some)) + total for some, total in zip(terms, totals, strict=True)]
    for total, bias in zip(ptx.warp_sums(totals), biases, strict=True):
        if bias:  # As in jnp, the product is rounded first.
            total = ptx.floating(widen(math.splat(total), x.dtype.name))
            total += fusion.bias.values(bias, 1)[0]
        logits.append(ptx.integer(math.splat(total)) & top_k.HALF)
    return logits


def _load_key(keys_at: Any, expert: Any) -> Any:
    return ptx.integer(ptx.effect("ld.shared.b32 $0, [$1];", keys_at + expert * 4, outs=["i32"])[0])


def _store_row(block: Block, to: ir.Value) -> None:
    count = block.problem.k // _PIECE
    for piece in (block.thread + first for first in range(0, count, block.threads)):
        with ptx.when(piece < count):
            ptx.store_global(ptx.advance(to, piece, 16), *_load_piece(block, piece))


def _load_piece(block: Block, piece: Any) -> list[ir.Value]:
    text = "ld.shared.v4.b32 {$0, $1, $2, $3}, [$4];"
    return ptx.effect(text, block.row_at(0) + piece * 16, outs=["i32"] * 4)
