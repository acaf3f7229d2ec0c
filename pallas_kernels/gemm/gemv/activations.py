"""The rows of activations: into shared memory, normed on the way, and out as an operand."""

from typing import Any

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith

from pallas_kernels.gemm.gemv.block import Block
from pallas_kernels.layout.tiles import TILE_K
from pallas_kernels.mosaic import ptx
from pallas_kernels.mosaic.floats import PairMath, add_up
from pallas_kernels.mosaic.global_memory import Operand

PIECE = 8  # Adjacent values, which make one load of x.
Pieces = list[list[ir.Value]]  # The words of a thread's pieces of one row.


class SharedRows:
    """The constructor starts the loads. `finish` waits for them, so others can start between."""

    def __init__(self, block: Block, x: Operand, norm: Operand | None) -> None:
        self.block, self.x, self.norm = block, x, norm
        self.count = block.plan.row_bytes(block.problem) // (2 * PIECE)
        self.pieces = [block.thread + first for first in range(0, self.count, block.threads)]
        inside = [piece.min(block.problem.k // PIECE - 1) for piece in self.pieces]
        starts = (row * block.problem.k // PIECE for row in range(block.problem.m))

        def load_norm() -> Pieces:
            return [norm.load(piece, PIECE) for piece in inside] if norm else []

        early_words = load_norm() if block.is_early else []
        if block.is_early:
            ptx.wait_for_last_kernel()
        self.x_words = [[x.load(piece + start, PIECE) for piece in inside] for start in starts]
        self.norm_words = early_words or load_norm()

    def finish(self, fusion: Any, divides: bool = True) -> None:
        """All threads call this, and afterwards any may read the rows. Past K, they hold zeros.

        Unless it `divides`, a norm leaves its factor `inverse_rms` to the caller.
        """
        rows = list(map(self._zero_past_k, self.x_words))
        if self.norm is not None:
            rows = list(map(self._zero_past_k, self._normed(rows, self.norm, fusion, divides)))
        for i, piece in enumerate(self.pieces):
            with ptx.when(piece < self.count):
                for row, pieces in enumerate(rows):
                    address = self.block.row_at(row) + piece * 16
                    ptx.effect("st.shared.v4.b32 [$4], {$0, $1, $2, $3};", *pieces[i], address)
        ptx.effect("bar.sync 0;")

    def operand(self, k_tile: Any) -> list[ir.Value]:
        """A tile's sixteen registers of the right operand of `mma`.

        A lane gets two columns of the result, so a row of x fills two. The last row fills the rest.
        """
        block = self.block
        row = (block.lane % 8 // 2).min(block.problem.m - 1)
        at = block.row_at(row) + k_tile * (2 * TILE_K) + block.lane // 8 * 16
        return [word for i in range(0, 2 * TILE_K, 64) for word in ptx.load_matrices(at, i, 4)]

    def _zero_past_k(self, pieces: Pieces) -> Pieces:
        inside = (ptx.raw(piece < self.block.problem.k // PIECE) for piece in self.pieces)
        return [
            [arith.select(keep, word, ptx.raw(0)) for word in words]
            for keep, words in zip(inside, pieces, strict=True)
        ]

    def _normed(
        self, rows: list[Pieces], norm: Operand, fusion: Any, divides: bool
    ) -> list[Pieces]:
        """As `norm.rms_norm`."""
        wide = [[self.x.values(words, PIECE) for words in pieces] for pieces in rows]
        self._share([add_up([x * x for piece in xs for x in piece]) for xs in wide])
        math, offset = PairMath(self.x.dtype), fusion.norm_offset
        if divides:
            ptx.effect("bar.sync 0;")

        def scaled(row: int, xs: list[list[Any]]) -> Pieces:
            normed: Pieces = []
            if divides:
                scale = inverse_rms(self.block, row, fusion.epsilon)
                xs = [[x * scale for x in piece] for piece in xs]
            for piece, words in zip(xs, self.norm_words, strict=True):
                factors = [g + offset if offset else g for g in norm.values(words, PIECE)]
                values = [x * g for x, g in zip(piece, factors, strict=True)]
                normed.append(list(map(math.pair, values[::2], values[1::2])))
            return normed

        return [scaled(row, xs) for row, xs in enumerate(wide)]

    def _share(self, squares: list[Any]) -> None:
        """Leaves each row's sum over the warp in shared memory."""
        block, sums = self.block, ptx.warp_sums(squares)
        with ptx.when(block.lane == 0):
            for row, total in enumerate(sums):
                ptx.store_shared(block.squares_at(row, block.warp), total)


def divides_last(block: Block) -> bool:
    """Whether the norm's `inverse_rms` multiplies the sums, so that x need not wait for it.

    float16 lacks the range for x times the norm's weight.
    """
    return block.problem.dtype != np.float16


def inverse_rms(block: Block, row: Any, epsilon: float) -> Any:
    """Of a row of x, once a barrier has followed `SharedRows._share`."""
    sums = [ptx.load_shared(block.squares_at(row, i)) for i in range(block.plan.square_sums)]
    return ptx.rsqrt(add_up(sums) * (1 / block.problem.k) + epsilon)
