"""From the sizes of groups of rows to their tiles, on a GPU. Below Pallas, with no fallback.

It gives what `grouped_gemm/row_tiles.py` does in jnp, which would take several launches.
"""

import functools
import itertools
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
    """The rows of the `index`-th tile; past the last, those in no group. A whole warp calls this.

    Each lane takes a few neighbouring groups. Sizes count as they do for `group_ends`.
    """
    lane, count, zero = ptx.thread() % 32, cdiv(experts, 32), ptx.integer(0)
    groups = [lane * count + i for i in range(count)]
    given = [ptx.load_global(ptx.advance(sizes, e.min(experts - 1), 4), 4)[0] for e in groups]
    counts = (ptx.integer(arith.maxsi(size, ptx.raw(0))).min(m) for size in given)
    own = [(e < experts).select(size, zero) for e, size in zip(groups, counts, strict=True)]
    rows = _bounds(own, lambda a, b: (a + b).min(m))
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
