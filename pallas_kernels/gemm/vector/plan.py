"""How a product with one row is cut up over a GPU. No kernel code: this imports under any JAX.

A strip is 16 outputs, the height of one `mma`, and a job is a few strips through all of K. Blocks
take jobs in turn, and a block's warps take the tiles along K in turn.
"""

import dataclasses

from pallas_kernels.gemm.config import Problem
from pallas_kernels.gemm.layout import TILE_K, TILE_N
from pallas_kernels.integers import cdiv

STRIP = 16
# A block holds the row in registers on its way in, and for the norm its gain too.
LONGEST_ROW, LONGEST_NORMED_ROW = 32768, 8192
_MOST_WARPS = 16  # On a multiprocessor. More loads in flight make an H200 slower.
_SHARED_BYTES = 96 * 1024  # What a block can have on every supported card.


@dataclasses.dataclass(frozen=True)
class Plan:
    """Attributes:
    strips: In a job. A gated job has two: one in each half of the outputs.
    workers: The warps that share K. A block has up to three more, to make whole warpgroups.
    blocks: The size of the grid.
    """

    strips: int
    workers: int
    blocks: int

    @property
    def warps(self) -> int:
        return cdiv(self.workers, 4) * 4

    @property
    def strip_bytes(self) -> int:
        """A strip's partial sums: one from each worker, and one for the bias and the residual."""
        return 4 * STRIP * (self.workers + 1)

    def steps(self, p: Problem) -> int:
        """The tiles of a job for each worker."""
        return cdiv(p.k_tiles, self.workers)

    def row_bytes(self, p: Problem) -> int:
        """The row of x, with zeros to the end of the last step."""
        return 2 * TILE_K * self.workers * self.steps(p)

    def jobs(self, p: Problem) -> int:
        return p.n_tiles * (TILE_N // STRIP) // self.strips

    def shared_bytes(self, p: Problem) -> int:
        """The row, a sum of squares from each warp, and the partial sums of all a block's jobs."""
        sums = cdiv(self.jobs(p), self.blocks) * self.strips * self.strip_bytes
        return self.row_bytes(p) + 4 * self.warps + sums


def suits(p: Problem) -> bool:
    """Two steps' words must fit in registers. Runs of 16 have too many constants for that."""
    layout = p.layout
    is_heavy = layout.run == 16 or (layout.bits, layout.run, layout.scale_bits) == (8, 32, 32)
    return p.m == 1 and p.k <= LONGEST_ROW and not is_heavy


def choose(p: Problem, sms: int) -> Plan:
    """One wave of blocks with equally many jobs, as far as shared memory allows."""
    strips = p.n_tiles * (TILE_N // STRIP)
    # A light row's words take few registers, and the lightest leave room for a third strip.
    is_light = p.layout.bits <= 4 and p.layout.runs * p.layout.scale_bits <= 32
    is_lightest = is_light and p.layout.runs == 1
    # With one strip to a job, twice as many warps keep as many loads in flight.
    most = _MOST_WARPS * (2 if is_light and not p.gated and strips <= sms else 1)
    plan = Plan(2, workers=cdiv(p.k_tiles, cdiv(p.k_tiles, most)), blocks=1)
    room = sms * max(_MOST_WARPS // plan.warps, 1)
    if not p.gated and strips <= room:
        plan = dataclasses.replace(plan, strips=1)
    elif not p.gated and is_lightest and strips % 3 == 0 and 2 * room < strips <= 3 * room:
        plan = dataclasses.replace(plan, strips=3)
    spare = _SHARED_BYTES - plan.row_bytes(p) - 4 * plan.warps
    turns = min(cdiv(plan.jobs(p), room), spare // (plan.strips * plan.strip_bytes))
    return dataclasses.replace(plan, blocks=cdiv(plan.jobs(p), turns))
