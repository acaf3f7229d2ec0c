"""The choice of kernel, how the portable one's work is cut up, and what both expect of `g_idx`."""

import dataclasses
import math
from typing import Any

import jax

from pallas_kernels import target
from pallas_kernels.layout.tiles import TILE_K, TILE_N
from pallas_kernels.sizes import cdiv

WARP_OUTPUTS = 32


@dataclasses.dataclass(frozen=True)
class Plan:
    """A block has `n_warps` side by side along N, times `k_warps`, which share all of K."""

    rows: int
    n_warps: int
    k_warps: int

    @property
    def warps(self) -> int:
        return self.n_warps * self.k_warps

    @property
    def outputs(self) -> int:
        return self.n_warps * WARP_OUTPUTS


def choose(m: int, k: int, scales: jax.Array) -> Plan:
    """As many warps as a multiprocessor's registers hold, in one block or in several."""
    rows = next(rows for rows in (8, 16, 32) if rows >= min(m, 32))
    if target.interpreting():  # It has no barrier for a whole block.
        return Plan(rows, 2, 2)
    # With more rows, or with four scales in a tile's row, a thread needs over 128 registers.
    is_light = rows == 8 or (rows == 16 and scale_block(expected_group_size(k, scales)) > 32)
    strips = cdiv(scales.shape[1], WARP_OUTPUTS) * cdiv(m, rows) / target.multiprocessors()
    if strips <= 1:
        return Plan(rows, 1, 16 if is_light else 8)
    return Plan(rows, 1, 8) if strips <= 2 else Plan(rows, 1, 4)


def expected_group_size(k: int, scales: Any) -> int:
    """The size that the groups have if they are consecutive. The last may be shorter."""
    groups = scales.shape[0]
    is_even = k % groups == 0 and k // groups % 32 == 0
    return k // groups if is_even else 2 ** math.ceil(math.log2(cdiv(k, groups)))


def scale_block(group_size: int) -> int:
    """How many consecutive inputs of a tile are sure to be in one such group."""
    return math.gcd(group_size, TILE_K)


def suits_sm90(m: int, k: int, scales: jax.Array, bits: int) -> bool:
    """Whether `sm90.py` can take a product, and is the faster kernel for it."""
    is_hopper = target.compute_capability() == target.HOPPER and not target.interpreting()
    has_tiles = k % TILE_K == 0 and scales.shape[1] % TILE_N == 0
    has_blocks = scale_block(expected_group_size(k, scales)) >= 32
    return is_hopper and has_tiles and has_blocks and bits == 4 and m > 16
