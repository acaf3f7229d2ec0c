"""Picks a configuration for a problem by rule: nothing is tuned at run time."""

import dataclasses
from math import gcd

from pallas_kernels.gemm.config import Config, Math, Problem, cdiv


def hopper_config(p: Problem, sms: int, batch_invariant: bool) -> Config:
    m, tiles, groups = p.m, p.n_tiles, p.k_tiles
    if batch_invariant:
        math = "wgmma" if p.layout.run >= 64 else "mma"
        rows = next(r for r in (8, 16, 32, 64) if r >= min(m, 64 if math == "wgmma" else 32))
        split = 2 if 2 * tiles <= sms and groups >= 4 else 1
        return Config(rows, math, k_tiles=2, stages=3, split=split, producer=True)
    if m <= 16:
        rows = 8 if m <= 8 else 16
        if tiles <= 64 and tiles * groups <= 2048:
            split = min(8, groups)
            each = cdiv(groups, split)
            return Config(rows, split=cdiv(groups, each), k_tiles=2 if each == 2 else 1)
        if sms < tiles <= 4 * sms:
            math: Math = "mma" if m <= 8 or p.layout.run < 128 else "wgmma"
            return Config(rows, math, k_tiles=gcd(groups, 2))
        split = min(groups, 4 if 4 * tiles <= sms else 2 if 2 * tiles <= sms else 1)
        depth = min(cdiv(groups, split), 2 if p.layout.bits == 8 else 4)
        blocks = cdiv(tiles, cdiv(tiles, sms))
        return Config(rows, split=split, k_tiles=depth, stages=3, producer=True, blocks=blocks)
    rows = 32 if m <= 32 else 64 if m <= 64 else 128
    math = "wgmma" if m <= 64 and p.layout.run == 128 else "wgmma_scaled"
    if not p.can_scale_weights:
        rows, math = (min(rows, 64), "wgmma") if p.layout.run >= 64 else (32, "mma")
    work = tiles * cdiv(m, rows)
    base = Config(rows, math, stages=4, producer=True)
    if work > sms:
        each = 2 if work > 2 * sms else 1
        config = dataclasses.replace(base, n_workers=2, n_tiles=each, blocks=sms)
        return dataclasses.replace(config, stages=min(4, 208_000 // config.stage_bytes(p.layout)))
    split = min(groups, 2 if 2 * work <= sms else 1)
    if rows <= 64:
        return dataclasses.replace(
            base,
            k_workers=min(2, cdiv(groups, split)),
            split=split,
            stages=4 if p.layout.bits < 8 else 3,
        )
    stages = 5 if p.layout.words < 1400 else 4
    return dataclasses.replace(
        base, rows=64 if 4 * work <= sms else 128, stages=stages, split=split
    )


def portable_config(p: Problem, sms: int, batch_invariant: bool) -> Config:
    rows = 8 if p.m <= 8 else 16 if p.m <= 16 else 32
    if p.m <= 16 and not batch_invariant:
        split = 2 if 2 * p.n_tiles <= sms and p.k_tiles > 32 else 1
        config = Config(rows, k_workers=min(p.k_tiles, 4 if p.n_tiles <= sms else 1), split=split)
    else:
        config = Config(rows, n_tiles=2 if p.n_tiles * cdiv(p.m, rows) > 2 * sms else 1)
    if (stages := min(4, 90_000 // config.stage_bytes(p.layout))) < 2:
        config, stages = dataclasses.replace(config, k_workers=2), 2
    return dataclasses.replace(config, stages=stages)
