"""Sorts the tokens' choices by expert, in one launch. Below Pallas, with no fallback.

A block takes one expert. It counts the choices of lower experts, which says where its group starts,
and then hands out the group's rows. Their order varies from call to call. That changes no result,
since a row's product does not depend on its place.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir

from pallas_kernels.grouped_gemm.xla import Sorted
from pallas_kernels.mosaic import ptx
from pallas_kernels.sizes import cdiv

_MOST_THREADS, _LOADS_IN_FLIGHT = 1024, 8


@functools.partial(jax.jit, static_argnums=1)
def sort_choices(ids: jax.Array, experts: int) -> Sorted:
    """As `xla.sort_choices`. One more block takes the ids that are out of range."""
    rows, chosen = ids.size, ids.shape[1]
    threads = min(ptx.WARPGROUP * cdiv(rows, ptx.WARPGROUP * _LOADS_IN_FLIGHT), _MOST_THREADS)
    loads = min(cdiv(rows, threads), _LOADS_IN_FLIGHT)

    def fold(ids: ir.Value, step: Callable[..., list[Any]], totals: list[Any]) -> list[Any]:
        """Calls ``step(index, expert, *totals)`` for this thread's choices."""

        def some(batch: Any, totals: list[Any]) -> list[ir.Value]:
            own = [ptx.thread() + (batch * loads + i) * threads for i in range(loads)]
            given = [ptx.load_global(ptx.advance(ids, i.min(rows - 1), 4), 4)[0] for i in own]
            totals = list(map(ptx.integer, totals))
            for i, one in zip(own, given, strict=True):  # Read as unsigned, -1 is too large.
                totals = step(
                    i, (i < rows).select(ptx.integer(one).min(experts), experts + 1), *totals
                )
            return list(map(ptx.raw, totals))

        return ptx.loop(cdiv(rows, threads * loads), some, list(map(ptx.raw, totals)))

    def body(expert: Any, smem: ir.Value, sizes: Any, tokens: Any, places: Any, ids: Any) -> None:
        def count(_: Any, one: Any, lower: Any, equal: Any) -> list[Any]:
            return [
                (one < expert).select(lower + 1, lower),
                (one == expert).select(equal + 1, equal),
            ]

        def hand_out(i: Any, one: Any, place: Any) -> list[Any]:
            with ptx.when(one == expert):
                ptx.store_global(ptx.advance(tokens, place, 4), i // chosen)
                ptx.store_global(ptx.advance(places, i, 4), place)
            return [(one == expert).select(place + 1, place)]

        start_at, size_at = (ptx.shared_address(smem) + offset for offset in (0, 4))
        with ptx.when(ptx.thread() == 0):
            ptx.effect("st.shared.v2.b32 [$0], {0, 0};", start_at)
        lower, equal = map(ptx.integer, fold(ids, count, [0, 0]))
        ptx.effect("bar.sync 0;")
        _add_shared(start_at, lower)
        before = _add_shared(size_at, equal)
        text = "bar.sync 0; ld.shared.v2.b32 {$0, $1}, [$2];"
        start, size = map(ptx.integer, ptx.effect(text, start_at, outs=["i32"] * 2))
        with ptx.when((ptx.thread() == 0) & (expert < experts)):
            ptx.store_global(ptx.advance(sizes, expert, 4), size)
        with ptx.when(equal > 0):
            fold(ids, hand_out, [start + before])

    outputs = tuple(jax.ShapeDtypeStruct((size,), jnp.int32) for size in (experts, rows, rows))
    smem = plgpu.SMEM((2,), jnp.int32)
    return Sorted(*ptx.launch(body, outputs, smem, experts + 1, threads, "sort_choices")(ids))


def _add_shared(address: Any, value: Any) -> Any:
    """Adds atomically, and returns what was there."""
    return ptx.integer(
        ptx.effect("atom.shared.add.u32 $0, [$1], $2;", address, value, outs=["i32"])[0]
    )
