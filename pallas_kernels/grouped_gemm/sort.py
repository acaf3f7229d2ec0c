"""Sorts the tokens' choices by expert, in one launch. Below Pallas, with no fallback.

A block takes one expert. It counts the choices of lower experts, which says where its group starts,
and then hands out the group's rows. Their order varies from call to call. That changes no result,
since a row's product does not depend on its place.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir

from pallas_kernels.grouped_gemm.xla import Sorted
from pallas_kernels.mosaic import ptx
from pallas_kernels.sizes import cdiv

_MOST_THREADS, _LOADS_IN_FLIGHT = 1024, 8  # A thread then has a word's bits for 32 ids.


@functools.partial(jax.jit, static_argnums=1)
def sort_choices(ids: jax.Array, experts: int) -> Sorted:
    """As `xla.sort_choices`. One more block takes the ids that are out of range."""
    rows, chosen = ids.size, ids.shape[1]
    step = math.gcd(rows, 4)  # The ids in one load.
    pieces = rows // step
    threads = min(ptx.WARPGROUP * cdiv(pieces, 2 * ptx.WARPGROUP), _MOST_THREADS)
    loads = min(cdiv(pieces, threads), _LOADS_IN_FLIGHT)
    batches = cdiv(pieces, threads * loads)

    def piece_of(batch: Any, load: Any) -> Any:
        return ptx.thread() + (batch * loads + load) * threads

    def compare(ids: ir.Value, batch: Any, expert: Any) -> tuple[Any, Any]:
        """Of this thread's ids in a batch: how many are lower, and a bit for each that is equal."""
        own, lower, equal = [piece_of(batch, i) for i in range(loads)], *[ptx.integer(0)] * 2
        starts = (ptx.advance(ids, piece.min(pieces - 1), 4 * step) for piece in own)
        for i, words in enumerate([ptx.load_global(start, 4 * step) for start in starts]):
            for j, word in enumerate(words):  # Read as unsigned, -1 is too large.
                one = (own[i] < pieces).select(ptx.integer(word).min(experts), experts + 1)
                lower = (one < expert).select(lower + 1, lower)
                equal = (one == expert).select(equal | 1 << i * step + j, equal)
        return lower, equal

    def body(expert: Any, smem: ir.Value, sizes: Any, tokens: Any, places: Any, ids: Any) -> None:
        def count(batch: Any, totals: list[ir.Value]) -> list[ir.Value]:
            lower, bits = compare(ids, batch, expert)
            sums = lower + ptx.integer(totals[0]), _ones(bits) + ptx.integer(totals[1])
            return [*map(ptx.raw, sums), ptx.raw(bits)]

        def hand_out(batch: Any, place: list[ir.Value]) -> list[ir.Value]:
            def one(_: Any, carry: list[ir.Value]) -> list[ir.Value]:
                place, bits = map(ptx.integer, carry)
                bit = ptx.integer(ptx.pure("bfind.u32 $0, $1;", bits))
                choice = piece_of(batch, bit // step) * step + bit % step
                ptx.store_global(ptx.advance(tokens, place, 4), choice // chosen)
                ptx.store_global(ptx.advance(places, choice, 4), place)
                return [ptx.raw(place + 1), ptx.raw(bits ^ ptx.integer(1) << bit)]

            bits = last_bits if batches == 1 else compare(ids, batch, expert)[1]
            return ptx.loop(_ones(bits), one, [*place, ptx.raw(bits)])[:1]

        start_at, size_at = (ptx.shared_address(smem) + offset for offset in (0, 4))
        with ptx.when(ptx.thread() == 0):
            ptx.effect("st.shared.v2.b32 [$0], {0, 0};", start_at)
        lower, equal, last_bits = map(ptx.integer, ptx.loop(batches, count, [ptx.raw(0)] * 3))
        lower = ptx.warp_reduce("add", [lower])
        ptx.effect("bar.sync 0;")
        _add_shared(start_at, lower, ptx.thread() % 32 == 0)
        before = _add_shared(size_at, equal, equal > 0)
        text = "bar.sync 0; ld.shared.v2.b32 {$0, $1}, [$2];"
        start, size = map(ptx.integer, ptx.effect(text, start_at, outs=["i32"] * 2))
        with ptx.when((ptx.thread() == 0) & (expert < experts)):
            ptx.store_global(ptx.advance(sizes, expert, 4), size)
        with ptx.when(equal > 0):
            ptx.loop(batches, hand_out, [ptx.raw(start + before)])

    outputs = tuple(jax.ShapeDtypeStruct((size,), jnp.int32) for size in (experts, rows, rows))
    smem = plgpu.SMEM((2,), jnp.int32)
    return Sorted(*ptx.launch(body, outputs, smem, experts + 1, threads, "sort_choices")(ids))


def _ones(bits: Any) -> Any:
    return ptx.integer(ptx.pure("popc.b32 $0, $1;", bits))


def _add_shared(address: Any, value: Any, when: Any) -> Any:
    """Where `when` holds, it adds atomically, and returns what was there."""
    text = "@$3 atom.shared.add.u32 $0, [$1], $2;"
    return ptx.integer(ptx.effect(text, address, value, when, outs=["i32"])[0])
