"""Picks a configuration by listing, filtering and ranking candidates. Nothing is tuned at run time.

The cost model was fitted on an H200. An H100 has the same multiprocessors and slower memory.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from pallas_kernels import target
from pallas_kernels.gemm.config import FEW_ROWS, Config, Math, Problem, Schedule
from pallas_kernels.gemm.fusion import NO_FUSION, Fusion
from pallas_kernels.gemm.gemv import plan as gemv_plan
from pallas_kernels.layout.tiles import TILE_N
from pallas_kernels.sizes import cdiv

# A kilobyte less than a block can have: every Mosaic kernel declares one static byte, and its
# buffers are whole kilobytes. Lowering does not count that byte: it is the launch that would fail.
_SM90_SHARED_BYTES, _SM80_SHARED_BYTES = 226 * 1024, 98 * 1024
_ALIGNMENT = 1024  # Of each buffer in shared memory.
_BARRIER_BYTES = 24  # For each stage.
_HEIGHTS = (16, 32, 64, 96, 128, 192, 256)
# `Config.n_workers`, `n_tiles` and `k_workers`, and the most rows whose sums then fit in registers.
# If two have the same cost, the earlier is taken.
_WORKER_SHAPES = {
    (1, 1, 1): 256,
    (4, 1, 1): 64,
    (3, 1, 1): 96,
    (2, 1, 1): 256,
    (2, 2, 1): 128,
    (1, 1, 2): 64,
}

# Nanoseconds on one multiprocessor.
_TENSOR_NS_PER_ROW = 1.85  # A tile's wgmmas, for each row of x.
_DEQUANTIZE_NS = 200  # One warpgroup's loads and arithmetic for a tile, when it waits for each.
_CONTENTION_NS = 40  # What each other warpgroup adds to that.
_TILE_NS, _TILE_NS_PER_ROW = 145, 1.35  # All work on a tile, when warpgroups overlap fully.
_TALL_TILE_NS, _TALL_TILE_NS_PER_ROW = 47, 2.3  # The same, once the tensor cores are the limit.
_FP8_ROW = 0.6  # What a row of x costs in FP8, against one in 16 bits.
_TWO_STAGES = 1.05  # How much longer an iteration takes with no third stage.
_BYTES_PER_NS = 105  # From L2 into shared memory.
_STORE_NS_PER_ROW = 6.5  # Storing a tile, or sending a warpgroup's partial sum to its owner.
_DOUBLING_NS = 400  # The extra wait each time that the number of partial sums doubles.
_GATE_NS = 1e-3  # On the whole card: a gate's own kernel, for each of its inputs.


class Selection(NamedTuple):
    """A kernel, its configuration, and the fused ops that are done inside and outside it."""

    kernel: Literal["gemv", "resident", "ordered", "sm90", "sm80"]
    config: Config | gemv_plan.Plan
    inside: Fusion
    outside: Fusion


def select(p: Problem, fusion: Fusion, batch_invariant: bool, fp8: bool = False) -> Selection:
    """How the current target computes a product. With `fp8`, Hopper rounds the activations."""
    sms = target.multiprocessors()
    if fp8 and target.compute_capability() == target.HOPPER:
        inside, outside = fusion.divide_for_fp8(p)
        return Selection("sm90", fp8_config(inside.applied_to(p), sms), inside, outside)
    if not (batch_invariant or target.interpreting()) and gemv_plan.suits(p, sms):
        inside, outside = fusion.divide(p, gemv_plan.can_norm(p))
        return Selection("gemv", gemv_plan.choose(inside.applied_to(p), sms), inside, outside)
    if target.compute_capability() != target.HOPPER:
        return Selection("sm80", sm80_config(p, sms, batch_invariant), NO_FUSION, fusion)
    if batch_invariant:
        plan = gemv_plan.choose_ordered(p, sms, _first_segment(p, sms))
        if plan and not target.interpreting():
            return Selection("ordered", plan, NO_FUSION, fusion)
        return Selection("sm90", invariant_config(p, sms), NO_FUSION, fusion)
    if p.m <= FEW_ROWS and not target.interpreting() and (resident := _resident(p, fusion, sms)):
        return resident
    inside, outside = fusion.divide(p, gates_many=bool(fusion.gated) and _gate_pays(p, sms))
    fused = inside.applied_to(p)
    config = fine_config(fused, sms) or sm90_config(fused, sms)
    return Selection("sm90", config, inside, outside)


def _resident(p: Problem, fusion: Fusion, sms: int) -> Selection | None:
    is_like_x = fusion.norm is None or fusion.norm.dtype == p.dtype
    inside, outside = fusion.divide(p, can_norm=is_like_x and fusion.norm_offset in (0, 1))
    plan = gemv_plan.choose_resident(inside.applied_to(p), sms)
    # Every block reads all of x, which a narrow weight repays only if the norm's launch is saved.
    pays = inside.norm is not None or p.m <= 8 or p.n >= p.k
    return Selection("resident", plan, inside, outside) if plan and pays else None


def _gate_pays(p: Problem, sms: int) -> bool:
    """Whether many rows are gated sooner in the product.

    Its blocks are then at most 128 rows high, which suits only weights that are quick to decode.
    """
    is_quick = (p.layout.encoding, p.layout.bits) == ("int", 4)
    if p.m <= FEW_ROWS or not (is_quick and p.can_scale_weights):
        return False
    problems = dataclasses.replace(p, gated=True), p
    fused, apart = (estimate(each, sm90_config(each, sms), sms) for each in problems)
    return fused < apart + p.m * p.n * _GATE_NS


@functools.cache
def sm90_config(p: Problem, sms: int) -> Config:
    if p.m <= FEW_ROWS:
        return _decode_config(p, sms)
    if not p.can_scale_weights:
        return exact_config(p, sms)
    candidates = list(scaled_configs(p, sms))
    if p.layout.encoding == "fp8":  # It is slow to decode, so its blocks are as tall as can be.
        for config in _tall_configs(p, sms, "wgmma_scaled", {208: 3, 256: 2}):
            candidates += _with_room_for_stages(p, config)
    return min(candidates, key=lambda config: estimate(p, config, sms))


def fine_config(p: Problem, sms: int) -> Config | None:
    """One with `Config.fine`, where registers allow it and it is faster than `sm90_config`."""
    if p.gated or p.m <= 64 or not (p.has_simple_weights and p.can_scale_weights):
        return None
    if p.m <= 128 and p.n_tiles > 2 * sms:
        return _wide_config(p, sms)
    best = sm90_config(p, sms)
    suits = 64 < best.rows <= 128 and best.n_tiles == 1 and best.workers <= 2 and not best.columns
    return dataclasses.replace(best, stages=min(best.stages, 4), fine=True) if suits else None


def _wide_config(p: Problem, sms: int) -> Config | None:
    """A worker for each tile, where one block of rows meets many tiles."""
    rows = _round_rows(p.m)
    config = Config(rows, "wgmma_scaled", 4, stages=4, producer=True, piece=32, fine=True)
    if p.n_tiles > 4 * sms:
        best = sm90_config(p, sms)
        is_alike = best.width == config.width and best.rows == config.rows
        persistent = dataclasses.replace(config, blocks=best.blocks, columns=best.columns)
        return persistent if is_alike else None
    halves = cdiv(2 * p.n_tiles, sms)  # Of tiles, in a block.
    config = dataclasses.replace(config, n_workers=cdiv(halves, 2), shares_tile=halves % 2 == 1)
    return dataclasses.replace(config, rows=cdiv(p.m, 16) * 16) if config.shares_tile else config


@functools.cache
def invariant_config(p: Problem, sms: int) -> Config:
    """The fastest with the bits of `exact_config`, which `mma` and `wgmma` both give.

    Where that splits K in two, a block may also sum the two segments one after the other.
    """
    exact, segment = exact_config(p, sms), _first_segment(p, sms)
    if p.m <= FEW_ROWS:
        if (config := _decode_config(p, sms)).sources == exact.split == 1:
            return config
        config = Config(exact.rows, k_tiles=2, stages=4, split=exact.split, producer=True)
        return _fit_stages(p, config, _SM90_SHARED_BYTES)
    is_light = p.layout.bits < 8 and p.layout.scales_per_row * p.layout.scale_bits <= 64
    most = 128 if is_light else 96
    shapes = {(1, 1, 1): most, (2, 1, 1): most} | ({(2, 2, 1): 64} if exact.math == "wgmma" else {})
    candidates = scaled_configs(p, sms, "wgmma", (32, 64, 96, 128), shapes)
    ordered = (c for c in candidates if c.split in (1, exact.split))
    best = min(ordered, key=lambda config: estimate(p, config, sms))
    if best.split < exact.split:
        best = dataclasses.replace(best, segment=segment)
    can_take_turns = best.workers == 2 and best.rows > 64 and best.split == 1
    if exact.math == "mma" or can_take_turns:
        is_halved = best.rows > 64 and p.layout.scales_per_row > 1  # See `sm90/exact_products.py`.
        rows = 16 * cdiv(best.rows, 16) if is_halved else best.rows
        best = dataclasses.replace(best, rows=rows, columns=None, fine=True)
        best = _with_fewest_blocks(p, best, sms) if best.blocks else best
    # A split must cut K where `exact` does. A lone worker decodes one tile beside the other.
    if best.split > 1 or (best.workers == 1 and not best.fine):
        best = dataclasses.replace(best, k_tiles=2)
    best = _fit_stages(p, best, _SM90_SHARED_BYTES)
    return best if best.stages > 1 else exact


def _first_segment(p: Problem, sms: int) -> int:
    """The tiles along K that the first block of `exact_config` takes."""
    s = Schedule(p, exact_config(p, sms))
    return s.iterations * s.config.depth


@functools.cache
def fp8_config(p: Problem, sms: int) -> Config:
    """Two workers, so that one has the tensor cores while the other scales its sums."""
    candidates = list(scaled_configs(p, sms, "fp8", (128,), {(2, 1, 1): 128}))
    candidates += _tall_configs(p, sms, "fp8", {192: 4, 256: 4})
    best = min(candidates, key=lambda config: estimate(p, config, sms))
    if not best.takes_turns:
        return best
    # Each gained about 1.5% on an H200: fewer blocks, and room for all of a job's outputs, even at
    # the cost of a stage.
    best = _with_fewest_blocks(p, best, sms)
    piece = 8 * cdiv(best.rows, 16) if p.gated else best.rows
    return _fit_stages(p, dataclasses.replace(best, piece=piece), _SM90_SHARED_BYTES)


def _with_fewest_blocks(p: Problem, c: Config, sms: int) -> Config:
    """A persistent grid that is just large enough to need no further wave."""
    jobs = Schedule(p, c).jobs
    return dataclasses.replace(c, blocks=cdiv(jobs, cdiv(jobs, sms)))


def _decode_config(p: Problem, sms: int) -> Config:
    """For a product bound by memory: every multiprocessor has copies in flight from the start."""
    rows = _round_rows(p.m)
    is_wide = rows > 8 and p.n_tiles > 3 * sms and p.layout.scales_per_row == 1
    if p.gated or is_wide:  # Two tiles share the copies of x.
        # Under 4 bits, unpacking is the limit, and splitting K in two balances the load better.
        halves = p.layout.bits < 4 and p.n_tiles > 6 * sms and p.k_tiles >= 4 and not p.gated
        return Config(rows, n_tiles=2, k_tiles=2, split=2 if halves else 1)
    if 7 * sms // 16 < p.n_tiles <= sms // 2 and p.k_tiles > 48:  # One large block on each SM.
        config = Config(rows, k_workers=2, k_tiles=2, stages=3 + (rows > 8), split=2, producer=True)
        return _fit_stages(p, config, _SM90_SHARED_BYTES)
    # Otherwise, about four small blocks on each multiprocessor.
    share = cdiv(p.k_tiles, min(max(4 * sms // p.n_tiles, 1), 8))
    # Taken in pairs, four tiles of MXFP4 need 129 registers, which leaves room for three blocks.
    is_at_once = share in (3, 5) or (share == 4 and p.layout.encoding == "mxfp4")
    k_tiles = 1 if share == 1 or is_at_once or p.layout.bits == 8 else 2
    split = cdiv(p.k_tiles, cdiv(share, k_tiles) * k_tiles)
    return Config(rows, k_tiles=k_tiles, stages=share if is_at_once else 2, split=split)


def exact_config(p: Problem, sms: int) -> Config:
    """No weight is rounded, and M changes neither the instructions nor the order of the sums."""
    by_wgmma = p.layout.scale_block >= 64  # A wgmma takes 64 inputs.
    rows = min(_round_rows(p.m), 64 if by_wgmma else 16)
    math: Math = "wgmma" if by_wgmma else "mma"
    if p.gated:
        return Config(rows, math, n_tiles=2, k_tiles=2)
    split = 2 if 2 * p.n_tiles <= sms and p.k_tiles >= 4 else 1
    return Config(rows, math, k_tiles=2, split=split)


def scaled_configs(
    p: Problem,
    sms: int,
    math: Math = "wgmma_scaled",
    most_rows: Sequence[int] = _HEIGHTS,
    shapes: Mapping[tuple[int, int, int], int] = _WORKER_SHAPES,
) -> Iterator[Config]:
    """The candidates for more than a few rows."""
    heights = {_even_rows(p.m, most) for most in most_rows}
    for rows, (shape, most) in itertools.product(sorted(heights), shapes.items()):
        if rows > most or (p.gated and shape[1] != 2 and math != "fp8"):
            continue
        stages = 4 if rows <= 64 else 5  # With short iterations, a cheap `i % stages` matters.
        config = Config(rows, math, *shape, producer=True, stages=stages)
        s = Schedule(p, config)
        options = [config] if s.jobs <= sms else []
        # Clusters of 2 reach every multiprocessor; larger ones reach about 120 of 132.
        splits = (n for n in (2, 4) if s.jobs * n <= sms * (1 if n == 2 else 0.9))
        # With more tiles, the inbox for partial sums leaves too few stages.
        if config.n_tiles == 1 and not p.gated:
            options += [dataclasses.replace(config, split=n) for n in splits if n <= s.iterations]
        if s.jobs > sms and config.k_workers == 1:
            columns = cdiv(s.jobs, sms) * sms // s.m_blocks  # As many as fill the last wave.
            fills = columns > s.n_blocks and 0 < columns * (config.width - 1) < p.n_tiles
            if fills and s.m_blocks <= 8 and not p.gated:
                options.append(dataclasses.replace(config, blocks=sms, columns=columns))
            options.append(dataclasses.replace(config, blocks=sms))
        for option in options:
            tries = option, dataclasses.replace(option, piece=option.piece_rows // 2)
            fitted = (_fit_stages(p, one, _SM90_SHARED_BYTES) for one in tries)
            yield from itertools.islice((one for one in fitted if one.stages >= 3), 1)


def _tall_configs(p: Problem, sms: int, math: Math, stages: Mapping[int, int]) -> Iterator[Config]:
    """Candidates of over 128 rows. `stages` gives their number for each greatest height."""
    for most, count in stages.items():
        if (rows := _even_rows(p.m, most)) > 128:
            yield Config(rows, math, n_workers=2, stages=count, producer=True, blocks=sms)


def _with_room_for_stages(p: Problem, c: Config) -> list[Config]:
    """With the largest `piece` beside which all its stages fit, if there is one."""
    options = (dataclasses.replace(c, piece=16 * cdiv(c.rows, 16 * n)) for n in (2, 3, 4))
    return [one for one in options if _fit_stages(p, one, _SM90_SHARED_BYTES) == one][:1]


def estimate(p: Problem, c: Config, sms: int) -> float:
    """Nanoseconds on the busiest multiprocessor, without the launch."""
    s = Schedule(p, c)
    tiles, rows = c.width * c.depth, c.rows * _FP8_ROW if c.math == "fp8" else c.rows
    iteration = max(
        _DEQUANTIZE_NS + _CONTENTION_NS * (c.workers - 1) + tiles * _TENSOR_NS_PER_ROW * rows,
        tiles * (_TILE_NS + _TILE_NS_PER_ROW * rows),
        tiles * (_TALL_TILE_NS + _TALL_TILE_NS_PER_ROW * rows),
        c.stage_bytes(p.layout) / _BYTES_PER_NS,
    )
    iteration *= _TWO_STAGES if c.stages == 2 else 1
    moves = c.width * (1 + c.k_workers if c.sources > 1 else 1)
    job = s.iterations * iteration + moves * _STORE_NS_PER_ROW * c.rows
    job += _DOUBLING_NS * math.log2(c.sources)
    waves = cdiv(s.jobs * c.split, sms)
    narrow_waves = waves - cdiv(s.wide_blocks * s.m_blocks * c.split, sms)
    return job * (waves - narrow_waves / c.width)


def sm80_config(p: Problem, sms: int, batch_invariant: bool) -> Config:
    """Small blocks, about four to a multiprocessor. This was not tuned on the cards that use it."""
    rows = min(_round_rows(p.m), 32 if p.layout.bits < 8 else 16)
    jobs = p.n_tiles * cdiv(p.m, rows)
    split = 1 if batch_invariant else min(max(4 * sms // jobs, 1), 8, cdiv(p.k_tiles, 2))
    if p.gated:  # With several scales in a tile's row, more rows would spill registers.
        rows = rows if p.layout.scales_per_row == 1 else min(rows, FEW_ROWS)
        config = Config(rows, n_tiles=2, stages=4)
    elif rows <= FEW_ROWS and split == 1:
        config = Config(rows, k_tiles=2, stages=3)
    else:
        config = Config(rows, n_tiles=2 if jobs > 8 * sms else 1, stages=4, split=split)
    return _fit_stages(p, config, _SM80_SHARED_BYTES)


def _round_rows(m: int) -> int:
    return cdiv(m, 8) * 8


def _even_rows(m: int, most: int) -> int:
    """The height of the fewest blocks, of at most `most` rows, that share `m` rows evenly."""
    return _round_rows(cdiv(m, cdiv(m, most)))


def _fit_stages(p: Problem, c: Config, shared_bytes: int) -> Config:
    """As many of the configuration's stages as shared memory holds."""
    if c.sources > 1:  # The inbox for partial sums.
        store = 4 * TILE_N * c.rows * c.width * c.k_workers + 512 * c.sources
    else:  # A piece of y for each worker.
        store = 2 * TILE_N * c.piece_rows * c.workers
    shared_bytes -= cdiv(store, _ALIGNMENT) * _ALIGNMENT
    # The limit and x's buffer are whole kilobytes, so there is room to pad the weights' buffer.
    most = shared_bytes // (c.stage_bytes(p.layout) + _BARRIER_BYTES)
    return dataclasses.replace(c, stages=min(c.stages, most))
