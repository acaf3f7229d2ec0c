"""One thread's view of its block: its place, its jobs and its shared memory. Below Pallas.

shared memory: | the rows of x | sums of squares, by row and warp | turn 0: strip 0, strip 1 ... |
a strip:       | 16 sums for each row, from worker 0 | from worker 1 | ... | bias plus residual |

If a block has several teams, each has all of that for itself, and sees itself as the whole block.
"""

from collections.abc import Callable
from typing import Any

from jax.experimental.mosaic import gpu as mgpu
from jaxlib.mlir import ir

from pallas_kernels.gemm.config import Problem
from pallas_kernels.gemm.gemv.plan import MOST_ROWS, STRIP, Plan, source_words
from pallas_kernels.layout.tiles import TILE_N
from pallas_kernels.mosaic import ptx
from pallas_kernels.sizes import cdiv


class Block:
    """Indices and addresses are scalars from `ptx.integer`.

    A block that `is_early` has yet to wait for the kernel before, and does so when it loads x.
    """

    def __init__(
        self, problem: Problem, plan: Plan, index: Any, smem: ir.Value, is_early: bool = False
    ) -> None:
        self.problem, self.plan, self.index, self.is_early = problem, plan, index, is_early
        self.thread, self.threads = ptx.thread(), 32 * plan.warps
        self.warp, self.lane = ptx.integer(mgpu.warp_idx()), self.thread % 32
        self._smem, self.team = ptx.shared_address(smem), ptx.integer(0)
        if plan.teams > 1:
            self.team, self.warp = self.warp // plan.warps, self.warp % plan.warps
            self.thread %= self.threads
            self._smem += self.team * plan.team_bytes(problem)

    @property
    def turns(self) -> Any:
        """How many jobs this block takes. A job's `turn` is its number among them."""
        jobs, blocks = self.plan.jobs(self.problem), self.plan.blocks
        if jobs % blocks == 0:  # A constant lets the compiler drop loops that run once.
            return ptx.integer(jobs // blocks)
        return (ptx.integer(jobs + blocks - 1) - self.index) // blocks

    def job(self, turn: Any) -> Any:
        return self.index + turn * self.plan.blocks

    def k_tile(self, step: Any) -> Any:
        """Where this warp's tile number `step` of a job lies along K."""
        return self.warp + step * self.plan.workers

    def strip(self, turn: Any, i: Any) -> Any:
        """Where a job's i-th strip lies along N."""
        if self.problem.gated:
            return self.job(turn) + i * (self.problem.n_tiles * TILE_N // STRIP // 2)
        return self.job(turn) * self.plan.strips + i

    def place_in_y(self, turn: Any, i: Any, output: Any) -> tuple[Any, Any]:
        """For one output of a job's i-th strip: its column in y, and its index in y flattened."""
        column = self.strip(turn, i) * STRIP + output % STRIP
        return column, output // STRIP * (self.problem.n // (1 + self.problem.gated)) + column

    def row_at(self, row: Any) -> Any:
        """The address of a row of x."""
        return self._smem + row * self.plan.row_stride(self.problem)

    def squares_at(self, row: Any, warp: Any) -> Any:
        """The address of a warp's sum of a row's squares."""
        return self.row_at(self.problem.m) + (row * self.plan.warps + warp) * 4

    def sum_at(self, turn: Any, i: Any, source: Any, output: Any) -> Any:
        """The address of one partial sum of a job's i-th strip; `output` runs through all rows."""
        p, plan = self.problem, self.plan
        strip = self._smem + plan.input_bytes(p) + (turn * plan.strips + i) * plan.strip_bytes(p)
        if p.m > MOST_ROWS:  # A quad's lanes store every other row, which would share their banks.
            output ^= output // 32 % 4 * 8
        return strip + (source * source_words(p) + output) * 4

    def for_outputs(self, strips: int, body: Callable[[Any, Any, Any], None]) -> None:
        """The threads share the calls ``body(turn, i, output)``, for every i below `strips`."""
        outputs = STRIP * self.problem.m

        def one(round: Any, _: list[ir.Value]) -> list[ir.Value]:
            place = self.thread + round * self.threads
            turn = place // (strips * outputs)
            with ptx.when(turn < self.turns):
                body(turn, place // outputs % strips, place % outputs)
            return []

        most = cdiv(self.plan.jobs(self.problem), self.plan.blocks) * strips * outputs
        ptx.loop(cdiv(most, self.threads), one, [])
