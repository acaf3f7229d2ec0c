"""Up to 16 rows of x: into shared memory, times any norm's weight, and out as operands.

A warp takes 256 inputs of each row. Where K needs fewer warps than there are, groups of warps share
the rows.
"""

from collections.abc import Iterator
from typing import Any

from jaxlib.mlir import ir

from pallas_kernels.gemm.gemv.activations import PIECE
from pallas_kernels.gemm.gemv.block import Block
from pallas_kernels.gemm.gemv.plan import INPUTS_A_WARP
from pallas_kernels.layout.tiles import TILE_K
from pallas_kernels.mosaic import ptx
from pallas_kernels.mosaic.floats import PairMath, add_up
from pallas_kernels.mosaic.global_memory import Operand
from pallas_kernels.sizes import cdiv, next_power_of_2


class ResidentRows:
    """As `SharedRows`."""

    def __init__(self, block: Block, x: Operand, fusion: Any) -> None:
        self.block, self.x, self.fusion, p = block, x, fusion, block.problem
        across = self._across = p.k // INPUTS_A_WARP
        self.count = cdiv(p.m, block.plan.warps // across)
        self._warp, self._own = block.warp % across, block.warp // across * self.count
        if across == block.plan.warps:  # Constants spare each row its test.
            self._warp, self._own = block.warp, ptx.integer(0)
        # The last group loads as many rows as the others, and stores those from `_own` on.
        self._first, self._piece = self._own.min(p.m - self.count), self._warp * 32 + block.lane
        self._weights = fusion.norm.load(self._piece, PIECE) if fusion.norm else []
        if block.is_early:
            ptx.wait_for_last_kernel()
        first = x.row(self._first, p.k).row(self._piece, PIECE)
        self._words = [first.load(i * p.k // PIECE, PIECE) for i in range(self.count)]

    def finish(self) -> None:
        """All threads call this. Then any may read the rows, and after another barrier call
        `inverse_rms`.
        """
        block, m, rows = self.block, self.block.problem.m, self._words
        if self.fusion.norm:
            self._share([add_up([x * x for x in self.x.values(words, PIECE)]) for words in rows])
            rows = list(map(self._weighted, rows))
        for i, words in enumerate(rows):
            row, text = self._first + i, "@$5 st.shared.v4.b32 [$4], {$0, $1, $2, $3};"
            ptx.effect(text, *words, block.row_at(row) + self._piece * 16, row >= self._own)
        ptx.effect("bar.sync 0;")
        if self.fusion.norm:  # The last warp, which may have no job, adds up each row's.
            with ptx.when((block.warp == block.plan.warps - 1) & (block.lane < m)):
                sums = [
                    ptx.load_shared(block.squares_at(block.lane, i)) for i in range(self._across)
                ]
                ptx.store_shared(block.squares_at(block.lane, 0), add_up(sums))

    def operands(self, k_tile: Any) -> Iterator[list[ir.Value]]:
        """For each 16 inputs of a tile, `mma`'s right operand: two words for each eight rows."""
        block, m = self.block, self.block.problem.m
        row = (block.lane % 8 + block.lane // 16 * 8).min(m - 1)  # The last row fills the rest.
        at = block.row_at(row) + k_tile * (2 * TILE_K) + block.lane // 8 % 2 * 16
        for offset in range(0, 2 * TILE_K, 32):
            yield ptx.load_matrices(at, offset, 2 * cdiv(m, 8))

    def _share(self, squares: list[Any]) -> None:
        """Leaves each row's sum over the warp in shared memory."""
        block, count = self.block, next_power_of_2(self.count)
        total = _warp_sums_apart(squares + squares[: count - self.count], block.lane)
        i, spare = block.lane // (32 // count), block.lane % (32 // count)
        with ptx.when((spare == 0) & (i < self.count) & (self._first + i >= self._own)):
            ptx.store_shared(block.squares_at(self._first + i, self._warp), total)

    def _weighted(self, words: list[ir.Value]) -> list[ir.Value]:
        """The norm's weight has the dtype of x, and its offset is 0 or 1."""
        math = PairMath(self.x.dtype)
        if self.fusion.norm_offset:
            return list(map(math.fma, words, self._weights, words))
        return list(map(math.mul, words, self._weights))


def _warp_sums_apart(values: list[Any], lane: Any) -> Any:
    """Sums each scalar over the warp; the i-th run of lanes gets the i-th sum.

    Their number is a power of two. At each step, a lane hands over the half that it will not keep.
    """
    distance = 16
    while half := len(values) // 2:
        is_upper = (lane & distance) > 0
        values = [
            is_upper.select(high, low) + ptx.exchange(is_upper.select(low, high), distance)
            for low, high in zip(values[:half], values[half:], strict=True)
        ]
        distance //= 2
    return ptx.warp_sums(values, 2 * distance)[0]
