"""One row times dense 16-bit weights, with the norm, bias and residual, in one launch.

XLA reads such a weight as fast, but takes two more launches for the norm and one for the addends.

A thread holds eight adjacent inputs, so a block spans K. A block takes a few outputs of each
weight, and starts all its loads at once. The norm's factor ``1 / rms(x)`` comes last.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith

from pallas_kernels import target
from pallas_kernels.gemm.fusion import Fusion
from pallas_kernels.mosaic import ptx
from pallas_kernels.mosaic.floats import PairMath, add_up
from pallas_kernels.mosaic.global_memory import Operand
from pallas_kernels.sizes import cdiv

_PIECE = 8  # The inputs in a thread's load.
_MOST_LOADS = 8  # Of weights, for a thread.


@jax.jit
def gemv(x: jax.Array, weights: Sequence[jax.Array], fusion: Fusion) -> list[jax.Array]:
    """``[N]`` for each weight ``[N, K]``, for x ``[K]``. `fusion` has no gate."""
    (n, k), count = weights[0].shape, len(weights)
    threads = cdiv(k, _PIECE * ptx.WARPGROUP) * ptx.WARPGROUP
    most = min(_MOST_LOADS // count, n // target.multiprocessors())
    outputs = max([1, *(size for size in (2, 4, 8) if size <= most and n % size == 0)])
    arrays, tree = jax.tree.flatten((x, weights, fusion))
    dtypes = [array.dtype for array in arrays]

    def body(block: Any, smem: ir.Value, *pointers: ir.Value) -> None:
        operands = jax.tree.unflatten(tree, map(Operand, pointers[count:], dtypes))
        sums = _Sums(ptx.shared_address(smem), threads // 32)
        _run(*operands, ys=pointers[:count], first=block * outputs, outputs=outputs, k=k, sums=sums)

    smem = plgpu.SMEM(((count * outputs + 1) * threads // 32,), jnp.float32)
    out_type = [jax.ShapeDtypeStruct((n,), x.dtype)] * count
    return ptx.launch(body, out_type, smem, n // outputs, threads, "dense_gemv")(*arrays)


class _Sums:
    """Sums over a block's threads. Shared memory has each warp's part of each."""

    def __init__(self, smem: Any, warps: int) -> None:
        self._smem, self._warps = smem, warps

    def add(self, values: list[Any]) -> None:
        values, thread = ptx.warp_sums(values), ptx.thread()
        with ptx.when(thread % 32 == 0):
            for i, value in enumerate(values):
                ptx.store_shared(self._at(i, thread // 32), value)
        ptx.effect("bar.sync 0;")

    def __getitem__(self, i: Any) -> Any:
        return add_up([ptx.load_shared(self._at(i, warp)) for warp in range(self._warps)])

    def _at(self, i: Any, warp: Any) -> Any:
        return self._smem + i * (4 * self._warps) + warp * 4


def _run(
    x: Operand,
    weights: Sequence[Operand],
    fusion: Any,
    *,
    ys: Sequence[ir.Value],
    first: Any,
    outputs: int,
    k: int,
    sums: _Sums,
) -> None:
    """One block's `outputs`, from `first` on. `fusion` is a `Fusion` of `Operand`s."""
    thread, norm = ptx.thread(), fusion.norm
    piece, output = thread.min(k // _PIECE - 1), thread.min(outputs - 1)
    rows = (weight.row(first + i, k) for weight in weights for i in range(outputs))
    loaded = [ptx.load_global(ptx.advance(row.start, piece, 16), 16, reused=False) for row in rows]
    x_words, norm_words = x.load(piece, _PIECE), norm and norm.load(piece, _PIECE)
    addends = [(a, a.load(first + output, 1)) for a in (fusion.bias, fusion.residual) if a]

    is_inside = ptx.raw(thread < k // _PIECE)
    xs = x.values([arith.select(is_inside, word, ptx.raw(0)) for word in x_words], _PIECE)
    squares = []
    if norm:
        squares = [_dot(xs, xs)]
        factors = norm.values(norm_words, _PIECE)
        xs = [value * (g + fusion.norm_offset) for value, g in zip(xs, factors, strict=True)]
    sums.add([_dot(xs, x.values(words, _PIECE)) for words in loaded] + squares)

    with ptx.when(thread < outputs):
        for i, y in enumerate(ys):
            total = sums[output + i * outputs]
            if norm:
                mean = sums[len(loaded)] * (1 / k) + fusion.epsilon
                total *= ptx.rsqrt(mean)
            total = add_up([total, *(a.values(words, 1)[0] for a, words in addends)])
            to = ptx.advance(y, first + output, 2)
            ptx.effect("st.global.b16 [$0], $1;", to, PairMath(x.dtype).splat(total))


def _dot(a: Sequence[Any], b: Sequence[Any]) -> Any:
    def add_product(total: Any, pair: tuple[Any, Any]) -> Any:
        return ptx.floating(ptx.pure("fma.rn.f32 $0, $1, $2, $3;", *pair, total, out="f32"))

    return functools.reduce(add_product, zip(a[1:], b[1:], strict=True), a[0] * b[0])
