"""How a product with up to four rows is cut up. Any JAX can import this file.

A strip is 16 outputs, the height of one `mma`, and a job is a few strips through all of K. Blocks
take jobs in turn, and a block's warps take the tiles along K in turn.
"""

import dataclasses

from pallas_kernels.gemm.config import Problem
from pallas_kernels.layout.tiles import LANES, TILE_K, TILE_N
from pallas_kernels.sizes import cdiv

STRIP = 16
MOST_ROWS = LANES  # Each lane of a quad holds the sums of one row.
# A block holds all of x in registers while loading it, and any norm's weight too.
MOST_VALUES, _MOST_NORMED_VALUES = 32768, 8192
_VALUES_A_LOAD = 4096  # For a full block. A partial load takes as many registers.
_MOST_WARPS = 16  # On a multiprocessor. More loads in flight make an H200 slower.
_SHARED_BYTES = 96 * 1024  # What a block can have on every supported card.


@dataclasses.dataclass(frozen=True)
class Plan:
    strips: int  # In a job. A gated job has two: one in each half of the outputs.
    workers: int  # The warps that share K. A block has up to three more, to make whole warpgroups.
    blocks: int  # The size of the grid.

    @property
    def warps(self) -> int:
        return cdiv(self.workers, 4) * 4

    def wave(self, sms: int) -> int:
        """The blocks that are meant to run at once."""
        return sms * max(_MOST_WARPS // self.warps, 1)

    def strip_bytes(self, p: Problem) -> int:
        """A strip's partial sums: one from each worker, and one for the bias and the residual."""
        return 4 * STRIP * p.m * (self.workers + 1)

    def iterations(self, p: Problem) -> int:
        """The tiles of a job for each worker."""
        return cdiv(p.k_tiles, self.workers)

    def row_bytes(self, p: Problem) -> int:
        """A row of x, with zeros to the end of the last iteration."""
        return 2 * TILE_K * self.workers * self.iterations(p)

    def row_stride(self, p: Problem) -> int:
        """Several rows are read at once, so each starts in other banks."""
        return self.row_bytes(p) + 16 * (p.m > 1)

    def input_bytes(self, p: Problem) -> int:
        """The rows, and for each a sum of squares from each warp."""
        return p.m * (self.row_stride(p) + 4 * self.warps)

    def jobs(self, p: Problem) -> int:
        return p.n_tiles * (TILE_N // STRIP) // self.strips

    def shared_bytes(self, p: Problem) -> int:
        """The input, and the partial sums of all a block's jobs."""
        sums = cdiv(self.jobs(p), self.blocks) * self.strips * self.strip_bytes(p)
        return self.input_bytes(p) + sums


def suits(p: Problem, sms: int) -> bool:
    """Whether this kernel takes the product, rather than the sm90 or sm80 kernel."""
    layout = p.layout
    # Two iterations' words must fit in registers. These have too many scales and zero points.
    is_heavy = layout.scale_block == 16 or (layout.bits, layout.scale_block, layout.scale_bits) == (
        8,
        32,
        32,
    )
    fits = p.m * cdiv(p.k, _VALUES_A_LOAD) * _VALUES_A_LOAD <= MOST_VALUES
    if p.m > MOST_ROWS or is_heavy or not fits:
        return False
    # More rows leave room for fewer jobs' sums. That makes more blocks, and each reads all of x.
    plan = choose(p, sms)
    return p.m == 1 or plan.blocks <= 2 * plan.wave(sms)


def can_norm(p: Problem) -> bool:
    return p.m * p.k <= _MOST_NORMED_VALUES


def choose(p: Problem, sms: int) -> Plan:
    """One wave of blocks with equally many jobs, as far as shared memory allows."""
    strips = p.n_tiles * (TILE_N // STRIP)
    # A light layout's words take few registers, and the lightest leave room for a third strip.
    is_light = p.layout.bits <= 4 and p.layout.scales_per_row * p.layout.scale_bits <= 32
    is_lightest = is_light and p.layout.scales_per_row == 1
    # With one strip to a job, twice as many warps keep as many loads in flight.
    most = _MOST_WARPS * (2 if is_light and not p.gated and strips <= sms else 1)
    plan = Plan(2, workers=cdiv(p.k_tiles, cdiv(p.k_tiles, most)), blocks=1)
    room = plan.wave(sms)
    if not p.gated and strips <= room:
        plan = dataclasses.replace(plan, strips=1)
    elif not p.gated and is_lightest and strips % 3 == 0 and 2 * room < strips <= 3 * room:
        plan = dataclasses.replace(plan, strips=3)
    spare = _SHARED_BYTES - plan.input_bytes(p)
    turns = min(cdiv(plan.jobs(p), room), spare // (plan.strips * plan.strip_bytes(p)))
    return dataclasses.replace(plan, blocks=cdiv(plan.jobs(p), turns))
