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
from pallas_kernels.gemm.gemv.activations import Operand, SharedRows
from pallas_kernels.gemm.gemv.block import Block, add_up
from pallas_kernels.gemm.gemv.plan import Plan
from pallas_kernels.mosaic import ptx
from pallas_kernels.mosaic.floats import PairMath, widen
from pallas_kernels.router.plan import BLOCKS, CHUNK, WARPS
from pallas_kernels.router.reference import Routed
from pallas_kernels.sizes import cdiv

_PIECE = CHUNK // 32  # The inputs in a lane's load.
_SIGN, _HALF = 0x8000, 0xFFFF  # Of a 16-bit float.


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
                ptx.effect(text, keys_at + expert * 4, _key(logit, expert))
        ptx.effect("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;")
        with ptx.when(rank == 1):
            _store_row(block, ptx.advance(normed, token, 2 * k))
        with ptx.when((rank == 0) & (block.warp == 0)):
            results = _choose(block, keys_at, chosen, normalize)
            with ptx.when(block.lane < chosen):
                for to, value in zip((ids, weights), results, strict=True):
                    ptx.store_global(ptx.advance(to, token * chosen + block.lane, 4), value)

    choices = (jax.ShapeDtypeStruct((len(x), chosen), dtype) for dtype in (jnp.int32, jnp.float32))
    outputs = jax.ShapeDtypeStruct(x.shape, x.dtype), *choices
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
        logits.append(ptx.integer(math.splat(total)) & _HALF)
    return logits


def _key(logit: Any, expert: Any) -> Any:
    """An unsigned number that orders experts by logit, and then by lower id. It is never 0."""
    return (logit ^ (logit < _SIGN).select(ptx.integer(_SIGN), _HALF)) << 16 | (expert ^ _HALF)


def _logit(key: Any, dtype: str) -> Any:
    ordered = key >> 16
    pattern = ordered ^ (ordered < _SIGN).select(ptx.integer(_HALF), _SIGN)
    return ptx.floating(widen(ptx.raw(pattern), dtype))


def _choose(block: Block, keys_at: Any, chosen: int, normalize: bool) -> tuple[Any, Any]:
    """In lane i, the id and the weight of the i-th likeliest expert."""
    experts, dtype, zero = block.problem.n, block.problem.dtype.name, ptx.integer(0)
    places = [block.lane + 32 * i for i in range(cdiv(experts, 32))]
    loads = (
        ptx.effect("ld.shared.b32 $0, [$1];", keys_at + e.min(experts - 1) * 4, outs=["i32"])
        for e in places
    )
    keys = [
        (e < experts).select(ptx.integer(key), zero) for e, [key] in zip(places, loads, strict=True)
    ]
    winners, left = [], keys
    for _ in range(chosen):
        winners.append(ptx.warp_reduce("max", left))
        left = [(key == winners[-1]).select(zero, key) for key in left]
    own = add_up([(block.lane == i).select(key, zero) for i, key in enumerate(winners)])

    def mass(key: Any) -> Any:
        return (key != 0).select((_logit(key, dtype) - _logit(winners[0], dtype)).exp(), 0.0)

    [total] = ptx.warp_sums([mass(own) if normalize else add_up(list(map(mass, keys)))])
    return (own & _HALF) ^ _HALF, mass(own) / total


def _store_row(block: Block, to: ir.Value) -> None:
    count = block.problem.k // _PIECE
    for piece in (block.thread + first for first in range(0, count, block.threads)):
        with ptx.when(piece < count):
            ptx.store_global(ptx.advance(to, piece, 16), *_load_piece(block, piece))


def _load_piece(block: Block, piece: Any) -> list[ir.Value]:
    text = "ld.shared.v4.b32 {$0, $1, $2, $3}, [$4];"
    return ptx.effect(text, block.row_at(0) + piece * 16, outs=["i32"] * 4)
