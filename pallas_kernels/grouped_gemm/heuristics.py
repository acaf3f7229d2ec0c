"""Picks a grouped product's kernel and configuration. The rules were fitted on an H200."""

import dataclasses
import math
from collections.abc import Iterator

from pallas_kernels import target
from pallas_kernels.gemm import heuristics
from pallas_kernels.gemm.config import FEW_ROWS, Config, Problem
from pallas_kernels.gemm.gemv.plan import fits_in_registers
from pallas_kernels.layout.tiles import TILE_K, TILE_N, Layout
from pallas_kernels.sizes import cdiv

# The shapes of workers, and the most rows for each, as in the GEMM's heuristics.
_WORKER_SHAPES = {(4, 1, 1): 64, (2, 2, 1): 144, (2, 1, 1): 216, (1, 1, 1): 64}
_TALLEST = 64, 96, 128, 144, 216


def suits_gemv(rows: int, experts: int, k_tiles: int, layout: Layout) -> bool:
    """Whether each row should read its expert by itself, in the GEMV, with no sort.

    Up to a quarter as many rows as experts, a uniform routing repeats an eighth of those reads.
    """
    return 4 * rows <= experts and fits_in_registers(1, k_tiles * TILE_K, layout)


def choose(p: Problem, experts: int, rows_per_group: int, batch_invariant: bool) -> Config:
    """For `p.m` rows in all, and weights ``[p.n, p.k]``. A tile has the configuration's `rows`."""
    sms, groups = target.multiprocessors(), min(p.m, experts)
    # Nine groups in ten are no larger, if the routing is uniform.
    size = math.ceil(rows_per_group + 1.4 * math.sqrt(rows_per_group))
    # The groups fill the card as one would, times all their weights side by side.
    side_by_side = 1 if batch_invariant else groups
    wide = dataclasses.replace(p, m=size, n=side_by_side * p.n_tiles * TILE_N)
    if target.compute_capability() != target.HOPPER:
        return heuristics.sm80_config(wide, sms, batch_invariant=True)  # That does not split K.
    if batch_invariant or (size > FEW_ROWS and not p.can_scale_weights):
        return heuristics.sm90_config(wide, sms, batch_invariant)
    if size > FEW_ROWS:
        return min(_tall_configs(p, groups, size, sms), key=lambda pair: pair[0])[1]
    if wide.n_tiles < 3 * sms:
        return heuristics.sm90_config(wide, sms, batch_invariant)
    # Two tiles share the copies of x. With 8 bits, shorter iterations leave room for more blocks.
    k_tiles, stages = (1, 3) if p.layout.bits == 8 else (2, 2)
    return Config(8 * cdiv(size, 8), n_tiles=2, k_tiles=k_tiles, stages=stages)


def _tall_configs(p: Problem, groups: int, size: int, sms: int) -> Iterator[tuple[float, Config]]:
    """Each candidate after its cost. A group is cut into tiles that are as even as can be."""
    shapes = {shape: most for shape, most in _WORKER_SHAPES.items() if shape[1] == 2 or not p.gated}
    for tiles in sorted({cdiv(size, tallest) for tallest in _TALLEST}):
        height = 8 * cdiv(size, 8 * tiles)
        padded = dataclasses.replace(p, m=groups * tiles * height)
        for config in heuristics.scaled_configs(padded, sms, most_rows=[height], shapes=shapes):
            if config.columns is None:
                yield heuristics.estimate(padded, config, sms), config
