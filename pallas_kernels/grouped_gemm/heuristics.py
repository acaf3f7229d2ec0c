"""Picks a grouped product's configuration, by the GEMM's rules. These were not timed on a card."""

import dataclasses
import math

from pallas_kernels import target
from pallas_kernels.gemm import heuristics
from pallas_kernels.gemm.config import FEW_ROWS, Config, Problem
from pallas_kernels.gemm.gemv.plan import fits_in_registers
from pallas_kernels.layout.tiles import TILE_K, TILE_N, Layout
from pallas_kernels.sizes import cdiv

_HEIGHTS = (8, 16, 32, 64, 96, 128)
_TALLEST = 256  # For groups so large that half a tile of padding matters little.
# The GEMM's one shape in which each worker has two tiles, as a gate needs.
_PAIRS = {(2, 2, 1): 128}


def suits_gemv(rows: int, experts: int, k_tiles: int, layout: Layout) -> bool:
    """Whether each row should read its expert by itself, in the GEMV, with no sort.

    Up to half as many rows as experts, a uniform routing repeats under a quarter of those reads.
    """
    return 2 * rows <= experts and fits_in_registers(1, k_tiles * TILE_K, layout)


def choose(p: Problem, experts: int, rows_per_group: int, batch_invariant: bool) -> Config:
    """For `p.m` rows in all, and weights ``[p.n, p.k]``. A tile has the configuration's `rows`."""
    sms, height = target.multiprocessors(), _height(rows_per_group)
    busy = max(min(p.m, experts), cdiv(p.m, height))  # About so many tiles are in use.
    # The tiles in use fill the card as one tile would, times all their weights side by side.
    side_by_side = 1 if batch_invariant else busy
    wide = dataclasses.replace(p, m=height, n=side_by_side * p.n_tiles * TILE_N)
    if target.compute_capability() != target.HOPPER:
        return heuristics.sm80_config(wide, sms, batch_invariant=True)  # That does not split K.
    if batch_invariant or height <= FEW_ROWS or not p.can_scale_weights:
        return heuristics.sm90_config(wide, sms, batch_invariant)
    tall = dataclasses.replace(p, m=busy * height)
    if p.gated:  # With the largest layouts, only tiles of 64 rows fit in shared memory.
        tries = ([min(height, most)] for most in (_HEIGHTS[-1], 64))
        configs = (heuristics.scaled_configs(tall, sms, most_rows=h, shapes=_PAIRS) for h in tries)
        options = next(filter(None, map(list, configs)))
    else:  # The tallest tile may not fit in shared memory.
        heights = height, min(height, _HEIGHTS[-1])
        options = list(heuristics.scaled_configs(tall, sms, most_rows=heights))
    candidates = (c for c in options if c.columns is None)
    return min(candidates, key=lambda config: heuristics.estimate(tall, config, sms))


def _height(rows_per_group: int) -> int:
    """Room for two standard deviations of a uniform routing, so that most groups take one tile."""
    if rows_per_group >= 2 * _TALLEST:
        return _TALLEST
    wanted = rows_per_group + 2 * math.sqrt(rows_per_group)
    return next((height for height in _HEIGHTS if height >= wanted), _HEIGHTS[-1])
