"""From the sizes of groups of rows to their tiles, on a GPU. Below Pallas, with no fallback.

It gives what `grouped_gemm/row_tiles.py` does in jnp, which would take several launches.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith

from pallas_kernels.mosaic import ptx
from pallas_kernels.sizes import cdiv

_WARPS = ptx.WARPGROUP // 32


class Found(NamedTuple):
    """Scalars, the same in every lane. A tile that no group has gets an expert past the last."""

    expert: Any
    first: Any
    stop: Any
    used: Any  # The tiles of all groups.


def find_tile(sizes: ir.Value, experts: int, m: int, height: int, index: Any) -> Found:
    """The `index`-th tile; past the last, an empty one. A whole warp calls this."""
    count, zero = cdiv(experts, 32), ptx.integer(0)
    groups, rows = [ptx.thread() % 32 * count + i for i in range(count)], _rows(sizes, experts, m)
    heights = [(end - start + (height - 1)) // height for start, end in itertools.pairwise(rows)]
    tiles = _bounds(heights, operator.add)
    is_before = [end <= index for end in tiles[1:]]

    def last_before(ends: list[Any]) -> Any:
        return ptx.warp_reduce(
            "max", [is_.select(end, zero) for is_, end in zip(is_before, ends, strict=True)]
        )

    later = [is_.select(ptx.integer(m), end) for is_, end in zip(is_before, rows[1:], strict=True)]
    expert, used = last_before([e + 1 for e in groups]), ptx.warp_reduce("max", tiles[-1:])
    first = last_before(rows[1:]) + (index.min(used) - last_before(tiles[1:])) * height
    stop = (index < used).select(ptx.warp_reduce("min", later).min(first + height), first)
    return Found(expert, first, stop, used)


def find_expert(sizes: ir.Value, experts: int, m: int, row: Any) -> Any:
    """The group of a `row`; past the last for a row in none. A whole warp calls this."""
    ended = [(end <= row).select(ptx.integer(1), 0) for end in _rows(sizes, experts, m)[1:]]
    return ptx.warp_reduce("add", ended)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def tile_table(sizes: jax.Array, m: int, height: int, tiles: int) -> jax.Array:
    """`Groups.table` for `m` rows in at most so many `tiles`. A warp writes each entry."""
    experts = len(sizes)

    def body(block: Any, _: ir.Value, table: ir.Value, sizes: ir.Value) -> None:
        index = block * _WARPS + ptx.thread() // 32
        found = find_tile(sizes, experts, m, height, index)
        with ptx.when((ptx.thread() % 32 == 0) & (index <= tiles)):
            ptx.store_global(ptx.advance(table, index, 16), *found)

    table, smem = jax.ShapeDtypeStruct((tiles + 1, 4), jnp.int32), plgpu.SMEM((1,), jnp.int32)
    return ptx.launch(body, table, smem, cdiv(tiles + 1, _WARPS), ptx.WARPGROUP, "tile_table")(
        sizes
    )


def _rows(sizes: ir.Value, experts: int, m: int) -> list[Any]:
    """The `_bounds` of this lane's few neighbouring groups. Sizes count as for `group_ends`."""
    count, own = cdiv(experts, 32), []
    step = math.gcd(count, experts)  # So many sizes are read at a time.
    firsts = [ptx.thread() % 32 * count + i for i in range(0, count, step)]
    places = (ptx.advance(sizes, first.min(experts - step), 4) for first in firsts)
    for first, words in zip(firsts, [ptx.load_global(at, 4 * step) for at in places], strict=True):
        most = (first < experts).select(ptx.integer(m), 0)
        own += [ptx.integer(arith.maxsi(word, ptx.raw(0))).min(most) for word in words]
    return _bounds(own, lambda a, b: (a + b).min(m))


def _bounds(own: list[Any], add: Callable[[Any, Any], Any]) -> list[Any]:
    """Running totals over all lanes' values: before this lane's first, and after each of them."""
    lane = ptx.thread() % 32

    def from_below(value: Any, distance: int) -> Any:
        moved = ptx.effect(f"shfl.sync.up.b32 $0, $1, {distance}, 0, -1;", value, outs=["i32"])[0]
        return (lane >= distance).select(ptx.integer(moved), ptx.integer(0))

    total = functools.reduce(add, own)
    for distance in 1, 2, 4, 8, 16:
        total = add(total, from_below(total, distance))
    return list(itertools.accumulate(own, add, initial=from_below(total, 1)))
