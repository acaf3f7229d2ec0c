"""How a product with up to four rows is cut up. Any JAX can import this file.

A strip is 16 outputs, the height of one `mma`, and a job is a few strips through all of K. Blocks
take jobs in turn, and a block's warps take the tiles along K in turn.

With a stack of weights, each row of y has blocks of its own. Where it is a sum over several
experts, a block has a team of warps for each of them.
"""

import dataclasses
import math

import jax.numpy as jnp

from pallas_kernels.gemm.config import FEW_ROWS, Problem
from pallas_kernels.layout.tiles import LANES, TILE_K, TILE_N, Layout
from pallas_kernels.sizes import cdiv

STRIP = 16
MOST_ROWS = LANES  # Each lane of a quad holds the sums of one row.
# A block holds all of x in registers while loading it, and any norm's weight too.
MOST_VALUES, _MOST_NORMED_VALUES = 32768, 8192
_VALUES_A_LOAD = 4096  # For a full block. A partial load takes as many registers.
_MOST_WARPS = 16  # On a multiprocessor. More loads in flight make an H200 slower.
_SHARED_BYTES = 96 * 1024  # What a block can have on every supported card.
_RESIDENT_SHARED_BYTES = 226 * 1024  # And on Hopper.
_FEWEST_BUSY_WARPS = 10
INPUTS_A_WARP = 256  # In one load of a row.


@dataclasses.dataclass(frozen=True)
class Plan:
    strips: int  # In a job. A gated job has two: one in each half of the outputs.
    workers: int  # The warps that share K. A block has up to three more, to make whole warpgroups.
    blocks: int  # The size of the grid; with a stack, for each row of y.
    teams: int = 1  # In a block. The fields above, and `warps`, are for each team.
    segment: int | None = None  # For `ordered.py`: as `Config.segment`.

    @property
    def warps(self) -> int:
        return cdiv(self.workers, _warp_step(self.teams)) * _warp_step(self.teams)

    @property
    def square_sums(self) -> int:
        """The sums of a row's squares that are left for the epilogue."""
        return self.warps

    def wave(self, sms: int) -> int:
        """The blocks that are meant to run at once."""
        return sms * max(_MOST_WARPS // (self.teams * self.warps), 1)

    def strip_bytes(self, p: Problem) -> int:
        """A strip's partial sums: one from each worker, and one for the bias and the residual."""
        if self.segment:  # Or else a product and a scale from each scale block.
            return 8 * source_words(p) * self.workers * self.iterations(p) * p.layout.scales_per_row
        return 4 * source_words(p) * (self.workers + 1)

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

    def team_bytes(self, p: Problem) -> int:
        """The input, and the partial sums of all a block's jobs, in whole loads of 16 bytes."""
        sums = cdiv(self.jobs(p), self.blocks) * self.strips * self.strip_bytes(p)
        return cdiv(self.input_bytes(p) + sums, 16) * 16

    def shared_bytes(self, p: Problem) -> int:
        return self.teams * self.team_bytes(p)

    def most_turns(self, p: Problem) -> int:
        """The jobs whose partial sums a block has room for."""
        spare = _SHARED_BYTES // self.teams // 16 * 16 - self.input_bytes(p)
        return spare // (self.strips * self.strip_bytes(p))


@dataclasses.dataclass(frozen=True)
class ResidentPlan(Plan):
    """For `resident.py`, in which each of a block's jobs has `workers` warps of its own."""

    @property
    def warps(self) -> int:
        return _MOST_WARPS

    @property
    def square_sums(self) -> int:
        return 1


def source_words(p: Problem) -> int:
    """The room for one worker's sums of a strip. See `Block.sum_at`."""
    return STRIP * (p.m if p.m <= MOST_ROWS else p.m + p.m % 2)


def _warp_step(teams: int) -> int:
    """A team's warps are a multiple of this, so that a block has whole warpgroups."""
    return 4 // math.gcd(teams, 4)


def suits(p: Problem, sms: int) -> bool:
    """Whether this kernel takes the product, rather than the sm90 or sm80 kernel."""
    if p.m > MOST_ROWS or not fits_in_registers(p.m, p.k, p.layout):
        return False
    # More rows leave room for fewer jobs' sums. That makes more blocks, and each reads all of x.
    plan = choose(p, sms)
    return p.m == 1 or plan.blocks <= 2 * plan.wave(sms)


def fits_in_registers(m: int, k: int, layout: Layout) -> bool:
    """Whether a thread has room for its part of x, and for two iterations' words."""
    # These have too many scales and zero points.
    kind = layout.bits, layout.scale_block, layout.scale_bits
    is_heavy = layout.scale_block == 16 or kind == (8, 32, 32)
    return not is_heavy and m * cdiv(k, _VALUES_A_LOAD) * _VALUES_A_LOAD <= MOST_VALUES


def can_norm(p: Problem) -> bool:
    return p.m * p.k <= _MOST_NORMED_VALUES


def can_sum(p: Problem, teams: int) -> bool:
    """Whether a block has room for so many teams, each with one row of x."""
    return teams * _warp_step(teams) <= _MOST_WARPS and teams * p.k_tiles * TILE_K <= MOST_VALUES


def choose(p: Problem, sms: int) -> Plan:
    """One wave of blocks with equally many jobs, as far as shared memory allows."""
    plan = _block_shape(p, sms)
    turns = min(cdiv(plan.jobs(p), plan.wave(sms)), plan.most_turns(p))
    return dataclasses.replace(plan, blocks=cdiv(plan.jobs(p), turns))


def choose_ordered(p: Problem, sms: int, segment: int) -> Plan | None:
    """For `ordered.py`, if the kernel suits the product and one wave of blocks has room for it."""
    if (plan := choose(p, sms) if suits(p, sms) else choose_resident(p, sms)) is None:
        return None
    plan = dataclasses.replace(plan, segment=segment)
    room = _RESIDENT_SHARED_BYTES if isinstance(plan, ResidentPlan) else _SHARED_BYTES
    return plan if plan.shared_bytes(p) <= room else None


def choose_resident(p: Problem, sms: int) -> ResidentPlan | None:
    """One block on each multiprocessor, if that kernel suits. A job's workers divide K evenly."""
    fits = p.k % INPUTS_A_WARP == 0 and p.k <= _VALUES_A_LOAD and MOST_ROWS < p.m <= FEW_ROWS
    # float16 lacks the range for x times the norm's weight.
    if not (p.has_simple_weights and fits and p.dtype == jnp.bfloat16):
        return None
    in_row, plans = p.n_tiles * (TILE_N // STRIP), []
    for strips in (2,) if p.gated else (3, 2, 1):
        turns = cdiv(in_row // strips, sms)
        if in_row % strips == 0 and turns <= _MOST_WARPS:
            workers = max(n for n in range(1, _MOST_WARPS // turns + 1) if p.k_tiles % n == 0)
            plan = ResidentPlan(strips, workers, blocks=cdiv(in_row // strips, turns))
            # A loop needs enough loads in flight, and leaves no registers for a third strip.
            if plan.iterations(p) <= 2 or (turns * workers >= _FEWEST_BUSY_WARPS and strips < 3):
                plans.append(plan)
    # Reading a tile of x takes about half as long as decoding a strip.
    return min(plans, key=lambda plan: plan.iterations(p) * (plan.strips + 0.5), default=None)


def choose_for_stack(p: Problem, sms: int, rows: int, teams: int) -> Plan:
    """For `rows` rows of y, each from `teams` products `p`."""
    plan, is_plain = _block_shape(p, sms, rows, teams), teams == 1 and not p.gated
    wave, layout = plan.wave(sms), p.layout
    has_few_extras = layout.scales_per_row == 1 and (layout.bits <= 4 or layout.encoding == "fp8")
    if is_plain and _is_light(layout) and _MOST_WARPS < p.k_tiles <= 24:
        plan, wave = Plan(1, p.k_tiles, blocks=1), sms  # With two tiles each, 12 warps would work.
    elif is_plain and plan.strips == 2 and has_few_extras:
        plan, wave = dataclasses.replace(plan, strips=1), 2 * wave  # Within 64 registers.
    jobs = plan.jobs(p)

    def duration(turns: int) -> int:
        """In jobs. A block is taken to spend as long as one job on starting and ending."""
        return cdiv(rows * cdiv(jobs, turns), wave) * (turns + 1)

    turns = min(range(1, min(jobs, plan.most_turns(p)) + 1), key=duration)
    return dataclasses.replace(plan, blocks=cdiv(jobs, turns))


def _is_light(layout: Layout) -> bool:
    """Whether its words take few registers."""
    return layout.bits <= 4 and layout.scales_per_row * layout.scale_bits <= 32


def _block_shape(p: Problem, sms: int, rows: int = 1, teams: int = 1) -> Plan:
    """All of a plan but its `blocks`."""
    in_row = p.n_tiles * (TILE_N // STRIP)
    strips = rows * in_row
    is_light = _is_light(p.layout)
    is_lightest = is_light and p.layout.scales_per_row == 1  # It leaves room for a third strip.
    # With one strip to a job, twice as many warps keep as many loads in flight.
    most = _MOST_WARPS * (2 if is_light and not p.gated and strips <= sms else 1) // teams
    most -= most % _warp_step(teams)
    plan = Plan(2, workers=cdiv(p.k_tiles, cdiv(p.k_tiles, most)), blocks=1, teams=teams)
    room = plan.wave(sms)
    if not p.gated and strips <= room:
        return dataclasses.replace(plan, strips=1)
    if not p.gated and is_lightest and in_row % 3 == 0 and 2 * room < strips <= 3 * room:
        return dataclasses.replace(plan, strips=3)
    return plan
