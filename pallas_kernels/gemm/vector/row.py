"""The row of activations: into shared memory, normed on the way, and out again as an operand."""

from typing import Any, NamedTuple

import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith

from pallas_kernels import ptx
from pallas_kernels.gemm.layout import TILE_K
from pallas_kernels.gemm.registers import PairMath, widen
from pallas_kernels.gemm.vector.block import Block, add_up, load_shared, store_shared, synchronize

_PIECE = 8  # Adjacent values, which make one load of x.


class Operand(NamedTuple):
    """An array in global memory."""

    start: ir.Value
    dtype: np.dtype

    def load(self, index: Any, count: int) -> list[ir.Value]:
        """The words of the `index`-th run of `count` values."""
        size = count * self.dtype.itemsize
        return ptx.load_global(ptx.advance(self.start, index, size), size)

    def values(self, words: list[ir.Value], count: int) -> list[Any]:
        """What `load` gave, in float32."""
        patterns = ptx.fields(words, count, 8 * self.dtype.itemsize)
        return [ptx.real(widen(pattern, self.dtype.name)) for pattern in patterns]


class SharedRow:
    """The constructor starts the loads. `finish` waits for them, so other loads go in between."""

    def __init__(self, block: Block, x: Operand, gain: Operand | None) -> None:
        self.block, self.x, self.gain = block, x, gain
        self.count = block.plan.row_bytes(block.problem) // (2 * _PIECE)
        self.pieces = [block.thread + first for first in range(0, self.count, block.threads)]
        inside = [piece.min(block.problem.k // _PIECE - 1) for piece in self.pieces]
        self.x_words = [x.load(piece, _PIECE) for piece in inside]
        self.gain_words = [gain.load(piece, _PIECE) for piece in inside] if gain else []

    def finish(self, epsilon: float) -> None:
        """All threads call this, and afterwards any may read the row. Past K, it holds zeros."""
        pieces = self._cut_off(self.x_words)
        if self.gain is not None:
            pieces = self._cut_off(self._normed(pieces, self.gain, epsilon))
        for piece, words in zip(self.pieces, pieces, strict=True):
            with mgpu.when(ptx.raw(piece < self.count)):
                address = ptx.raw(self.block.row_at + piece * 16)
                ptx.effect("st.shared.v4.b32 [$4], {$0, $1, $2, $3};", *words, address)
        synchronize()

    def operand(self, k_tile: Any) -> list[ir.Value]:
        """A tile's sixteen registers of the right operand of `mma`, the row in each column."""
        at = ptx.raw(self.block.row_at + k_tile * (2 * TILE_K) + self.block.lane // 8 * 16)
        text = "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {{$0, $1, $2, $3}}, [$4 + {}];"
        offsets = range(0, 2 * TILE_K, 64)
        return [r for i in offsets for r in ptx.effect(text.format(i), at, outs=["i32"] * 4)]

    def _cut_off(self, pieces: list[list[ir.Value]]) -> list[list[ir.Value]]:
        inside = (ptx.raw(piece < self.block.problem.k // _PIECE) for piece in self.pieces)
        return [
            [arith.select(keep, word, ptx.constant(0)) for word in words]
            for keep, words in zip(inside, pieces, strict=True)
        ]

    def _normed(
        self, pieces: list[list[ir.Value]], gain: Operand, epsilon: float
    ) -> list[list[ir.Value]]:
        """As `fusion.rms_norm`."""
        xs = [self.x.values(words, _PIECE) for words in pieces]
        total = self._block_sum(add_up([x * x for piece in xs for x in piece]))
        mean = total * (1 / self.block.problem.k) + epsilon
        scale = ptx.real(ptx.pure("rsqrt.approx.f32 $0, $1;", ptx.raw(mean), out="f32"))
        normed, math = [], PairMath(self.x.dtype)
        for piece, words in zip(xs, self.gain_words, strict=True):
            gains = gain.values(words, _PIECE)
            values = [ptx.raw(x * scale * g) for x, g in zip(piece, gains, strict=True)]
            normed.append(list(map(math.pair, values[::2], values[1::2])))
        return normed

    def _block_sum(self, value: Any) -> Any:
        block = self.block
        for distance in 16, 8, 4, 2, 1:
            text = f"shfl.sync.bfly.b32 $0, $1, {distance}, 31, -1;"
            value += ptx.real(ptx.effect(text, ptx.raw(value), outs=["f32"])[0])
        with mgpu.when(ptx.raw(block.lane == 0)):
            store_shared(block.squares_at + block.warp * 4, value)
        synchronize()
        return add_up([load_shared(block.squares_at + 4 * i) for i in range(block.plan.warps)])
