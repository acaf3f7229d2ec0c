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

_SHORT = 64  # Up to this many rows, unpacking the weights takes longer than multiplying them.
_TALLEST = _SHORT, 96, 128, 144, 216
# The shapes of workers, and the most rows for each, as in the GEMM's heuristics.
_PAIRS, _TRIPLES = {(2, 2, 1): 144}, {(3, 2, 1): 24}
_GATED_SHAPES, _SHORT_SHAPES = _TRIPLES | _PAIRS, _TRIPLES | {(4, 1, 1): _SHORT}
_TALL_SHAPES = _PAIRS | {(2, 1, 1): 216}


def suits_gemv(rows: int, experts: int, k_tiles: int, layout: Layout) -> bool:
    """Whether each row should read its expert by itself, in the GEMV, with no sort.

    Up to a quarter as many rows as experts, a uniform routing repeats an eighth of those reads.
    """
    return 4 * rows <= experts and fits_in_registers(1, k_tiles * TILE_K, layout)


def choose(p: Problem, experts: int, rows_per_group: int, batch_invariant: bool) -> Config:
    """For `p.m` rows in all, and weights ``[p.n, p.k]``. A tile has the configuration's `rows`."""
    sms, groups = target.multiprocessors(), min(p.m, experts)
    # With a uniform routing, nine groups in ten are no larger than this. If the tiles take one wave
    # of blocks, a single larger group would start a second, so there 99 in 100 must fit.
    is_one_wave = FEW_ROWS < rows_per_group <= _SHORT and groups * p.n_tiles <= 4 * sms
    size = math.ceil(rows_per_group + (2.4 if is_one_wave else 1.4) * math.sqrt(rows_per_group))
    # The groups fill the card as one would, times all their weights side by side.
    side_by_side = 1 if batch_invariant else groups
    wide = dataclasses.replace(p, m=size, n=side_by_side * p.n_tiles * TILE_N)
    if target.compute_capability() != target.HOPPER:
        return heuristics.sm80_config(wide, sms, batch_invariant=True)  # That does not split K.
    if batch_invariant or (size > FEW_ROWS and not p.can_scale_weights):
        return heuristics.exact_config(wide, sms)
    if size > FEW_ROWS:
        config = min(_tall_configs(p, groups, size, sms), key=lambda pair: pair[0])[1]
        fills_one_wave = is_one_wave and groups * p.n_tiles > 3 * sms and config.rows <= _SHORT
        return _with_headroom(p, config, groups, sms) if fills_one_wave else config
    if wide.n_tiles < 3 * sms:
        return heuristics.sm90_config(wide, sms)
    # Two tiles share the copies of x. With 8 bits, smaller stages leave room for more blocks.
    rows = 8 * cdiv(size, 8)
    if p.layout.bits < 8:
        if rows > 8:  # About half the groups need only 8.
            return Config(rows, n_tiles=2, k_tiles=2, heights=(8,))
        return Config(rows, n_tiles=2 - p.n_tiles % 2, k_tiles=2)  # No pair is half empty.
    return Config(rows, n_tiles=2, stages=3) if p.gated or rows > 8 else Config(rows, k_tiles=2)


def _tall_configs(p: Problem, groups: int, size: int, sms: int) -> Iterator[tuple[float, Config]]:
    """Each candidate after its cost. A group is cut into tiles that are as even as can be."""
    for tiles in sorted({cdiv(size, tallest) for tallest in _TALLEST}):
        height = 8 * cdiv(size, 8 * tiles)
        shapes = _GATED_SHAPES if p.gated else _SHORT_SHAPES if height <= _SHORT else _TALL_SHAPES
        padded = dataclasses.replace(p, m=groups * tiles * height)
        for config in heuristics.scaled_configs(padded, sms, most_rows=[height], shapes=shapes):
            if config.columns is None:
                yield heuristics.estimate(padded, config, sms), config


def _with_headroom(p: Problem, config: Config, groups: int, sms: int) -> Config:
    """Tiles twice as tall, so that a popular expert starts no second wave. See `Config.heights`."""
    rows, padded = config.rows, dataclasses.replace(p, m=groups * 2 * config.rows)
    heights = rows - 8, rows, 8 * cdiv(rows, 6)
    for taller in heuristics.scaled_configs(padded, sms, most_rows=[2 * rows], shapes=_PAIRS):
        return dataclasses.replace(
            taller, heights=heights, stages=min(taller.stages, 4), blocks=sms
        )
    return config  # Shared memory is too small.
