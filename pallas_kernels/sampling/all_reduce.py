"""Reductions over all threads that share a row, in inline PTX, and their interpreter fallback.

    warp      redux.sync; lane 0 puts the result on the block's stage, in shared memory
    block     after a barrier, lane w reads warp w's entry; redux.sync again
    cluster   warp 0 sends the block's result to every block's mailbox with st.async, which also
              counts towards that block's mbarrier; lane b reads block b's entry; redux.sync again

No thread can be more than one reduction ahead of another, so two mailboxes take turns. With no
cluster, two stages do. It needs Ampere or later, for redux.sync.
"""

import functools
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.mosaic import per_thread
from pallas_kernels.sampling.bins import BINS
from pallas_kernels.sampling.plan import Plan

# "tiebreak" is the least value among the threads that won the reduction before it.
Operation = Literal["add", "max", "min", "tiebreak"]
Reductions = Sequence[tuple[Operation, jax.Array]]

# With two more, one block fewer would fit on an SM.
MAX_WORDS = 10
_INT_MAX = 2**31 - 1
_NEUTRAL = {"add": 0, "max": -(2**31), "min": _INT_MAX, "tiebreak": _INT_MAX}


class _Vector(NamedTuple):
    """Some of the words. A stage or mailbox holds all entries' first vectors, then their second."""

    first: int
    width: int

    @property
    def type(self) -> str:
        return f"v{self.width}.b32"

    @property
    def registers(self) -> str:
        return "{" + ", ".join(f"v{self.first + j}" for j in range(self.width)) + "}"

    def address(self, base: str, entry: str, entries: int, offset: int) -> str:
        """Sets the register a to the place of one entry's vector."""
        start = offset + 4 * self.first * entries
        return f"mad.lo.u32 a, {entry}, {4 * self.width}, {base}; add.u32 a, a, {start};"


class AllReduce:
    """Call it with (operation, int32[128]) pairs; every thread gets the same scalars back."""

    def __init__(self, plan: Plan):
        self._plan, self._blocks, self._warps = plan, plan.blocks, 4 * plan.warpgroups
        # Byte offsets in the scratch. It starts with two mbarriers.
        self._turns = 16  # How many reductions each warp has made.
        self._stage = self._turns + 4 * self._warps
        self._stage_bytes = 4 * MAX_WORDS * self._warps
        self._mail = self._stage + self._stage_bytes
        self._mail_bytes = (4 * MAX_WORDS * self._blocks + 15) // 16 * 16
        rest = 2 * self._mail_bytes if self._blocks > 1 else self._stage_bytes
        self.scratch_words = (self._mail + rest) // 4

    def output_types(self, rows: int) -> list[Any]:
        return []

    def barrier_types(self) -> list[Any]:
        return []

    def start(self, row: jax.Array, worker: jax.Array, scratch_smem: Any, *refs: Any) -> None:
        """Prepares the scratch. Other work can overlap the wait in `await_start`."""
        self._scratch = scratch_smem
        text = f"""
            .reg .b32 t, a; .reg .pred p;
            mov.u32 t, %tid.x; and.b32 a, t, 31; setp.eq.u32 p, a, 0;
            shr.u32 a, t, 5; mad.lo.u32 a, a, 4, $0; @p st.shared.b32 [a + {self._turns}], 0;
            bar.warp.sync -1;"""
        if self._blocks > 1:
            text += """
                setp.eq.u32 p, t, 0;
                @p mbarrier.init.shared::cta.b64 [$0], 1;
                @p mbarrier.init.shared::cta.b64 [$0 + 8], 1;
                fence.mbarrier_init.release.cluster;
                barrier.cluster.arrive.relaxed.aligned;"""
        per_thread.run_ptx(text, scratch=self._scratch)

    def after_start(self, words: Any) -> Any:
        """The same 32-bit scalars, whose uses ptxas cannot move to before `start`.

        They are combined with the warp's count of reductions, which must still be 0.
        """
        text = f"""
            .reg .b32 a; mov.u32 a, %tid.x; shr.u32 a, a, 5; mad.lo.u32 a, a, 4, $1;
            ld.volatile.shared.b32 $0, [a + {self._turns}];"""
        [zero] = per_thread.run_ptx(text, results=1, scratch=self._scratch)

        def tie(word: jax.Array) -> jax.Array:
            bits = lax.bitcast_convert_type(word, jnp.int32)
            return lax.bitcast_convert_type(bits ^ zero, word.dtype)

        return jax.tree.map(tie, words)

    def await_start(self) -> None:
        if self._blocks > 1:
            per_thread.run_ptx("barrier.cluster.wait.aligned;", scratch=self._scratch)

    def __call__(self, reductions: Reductions) -> list[jax.Array]:
        operations, values = zip(*reductions, strict=True)
        count, padded = len(values), sum(vector.width for vector in _vectors(operations))
        assert count <= MAX_WORDS
        lines = [
            f".reg .b32 v<{padded}>, t, a, base, lane, warp, turn, side, bar, mail, rank;",
            ".reg .pred p, q;",
            f"mov.b32 base, ${2 * count}; mov.u32 t, %tid.x;",
            "and.b32 lane, t, 31; shr.u32 warp, t, 5;",
            *(f"mov.b32 v{j}, {f'${count + j}' if j < count else 0};" for j in range(padded)),
            f"mad.lo.u32 a, warp, 4, base; ld.shared.b32 turn, [a + {self._turns}];",
            *_across_lanes(operations),
            "bar.warp.sync -1; setp.eq.u32 p, lane, 0; add.u32 t, turn, 1;",
            f"@p st.shared.b32 [a + {self._turns}], t; and.b32 side, turn, 1;",
            *(self._in_cluster if self._blocks > 1 else self._in_block)(operations),
            *(f"mov.b32 ${j}, v{j};" for j in range(count)),
        ]
        return per_thread.run_ptx("\n".join(lines), values, results=count, scratch=self._scratch)

    def _in_block(self, operations: Sequence[Operation]) -> list[str]:
        return [
            f"mad.lo.u32 base, side, {self._stage_bytes}, base;",
            *self._stage_warp_results(operations),
            *_collect(operations, self._warps, self._stage),
        ]

    def _in_cluster(self, operations: Sequence[Operation]) -> list[str]:
        vectors = _vectors(operations)
        expected_bytes = 4 * sum(vector.width for vector in vectors) * self._blocks
        send = "@p st.async.weak.shared::cluster.mbarrier::complete_tx::bytes"
        sends = [
            f"{v.address('mail', 'rank', self._blocks, self._mail)} "
            f"{send}.{v.type} [a], {v.registers}, [t];"
            for v in vectors
        ]
        return [
            *self._stage_warp_results(operations),
            "mad.lo.u32 bar, side, 8, base; setp.ne.u32 q, warp, 0; @q bra.uni SENT;",
            *_collect(operations, self._warps, self._stage),
            f"setp.lt.u32 p, lane, {self._blocks}; mov.u32 rank, %cluster_ctarank;",
            f"mad.lo.u32 mail, side, {self._mail_bytes}, base;",
            "@p mapa.shared::cluster.u32 mail, mail, lane;",
            "@p mapa.shared::cluster.u32 t, bar, lane;",
            *sends,
            "setp.eq.u32 p, lane, 0;",
            f"@p mbarrier.arrive.expect_tx.shared::cta.b64 _, [bar], {expected_bytes};",
            # This barrier frees the stage for the next reduction, while the results are in flight.
            "SENT: bar.sync 0; bfe.u32 t, turn, 1, 1; WAIT:",
            "mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [bar], t; @!p bra WAIT;",
            f"mad.lo.u32 base, side, {self._mail_bytes}, base;",
            *_collect(operations, self._blocks, self._mail),
        ]

    def _stage_warp_results(self, operations: Sequence[Operation]) -> list[str]:
        """Expects the predicate p to hold in lane 0."""
        stores = [
            f"{v.address('base', 'warp', self._warps, self._stage)} "
            f"@p st.shared.{v.type} [a], {v.registers};"
            for v in _vectors(operations)
        ]
        return [*stores, "bar.sync 0;"]


def _vectors(operations: Sequence[Operation]) -> list[_Vector]:
    count = len(operations)
    return [_Vector(first, 4 if count - first > 2 else 2) for first in range(0, count, 4)]


def _across_lanes(operations: Sequence[Operation]) -> list[str]:
    lines = []
    for j, operation in enumerate(operations):
        if operation == "tiebreak":  # t still holds this thread's entry for the one before.
            lines.append(f"setp.eq.s32 q, t, v{j - 1}; selp.s32 v{j}, v{j}, {_INT_MAX}, q;")
        kind = "min" if operation == "tiebreak" else operation
        lines.append(f"mov.b32 t, v{j}; redux.sync.{kind}.s32 v{j}, t, -1;")
    return lines


def _collect(operations: Sequence[Operation], entries: int, offset: int) -> list[str]:
    """Reduces the entries of the stage or mailbox at ``base + offset``."""
    return [
        f"setp.lt.u32 p, lane, {entries};",
        *(f"mov.b32 v{j}, {_NEUTRAL[operation]};" for j, operation in enumerate(operations)),
        *(
            f"{v.address('base', 'lane', entries, offset)} "
            f"@p ld.shared.{v.type} {v.registers}, [a];"
            for v in _vectors(operations)
        ),
        *_across_lanes(operations),
    ]


class InterpretedAllReduce(AllReduce):
    """The interpreter fallback. Workers exchange results in global memory: unsafe on a GPU."""

    def output_types(self, rows: int) -> list[Any]:
        return [jax.ShapeDtypeStruct((rows, self._plan.workers, BINS), jnp.int32)]

    def barrier_types(self) -> list[Any]:
        barrier: Any = plgpu.Barrier
        if self._plan.blocks > 1:
            barrier = functools.partial(plgpu.ClusterBarrier, collective_axes=("block",))
        return [barrier(num_arrivals=self._plan.warpgroups)] * 2

    def start(self, row: jax.Array, worker: jax.Array, scratch_smem: Any, *refs: Any) -> None:
        self._row, self._worker = row, worker
        self._board, self._written, self._read = refs

    def after_start(self, words: Any) -> Any:
        return words

    def await_start(self) -> None:
        pass

    def __call__(self, reductions: Reductions) -> list[jax.Array]:
        board = self.exchange(jnp.stack(_reduce_in_jnp(reductions)))
        return _reduce_in_jnp([(kind, board[:, j]) for j, (kind, _) in enumerate(reductions)])

    def exchange(self, words: jax.Array) -> jax.Array:
        """All workers' int32 words, a row for each."""
        if self._plan.workers == 1:
            return words[None]
        self._board[self._row, self._worker] = jnp.pad(words, (0, BINS - words.size))
        plgpu.barrier_arrive(self._written)
        plgpu.barrier_wait(self._written)
        board = self._board[self._row]
        plgpu.barrier_arrive(self._read)
        plgpu.barrier_wait(self._read)
        return board


def _reduce_in_jnp(reductions: Reductions) -> list[jax.Array]:
    reducers = {"add": lax.reduce_sum, "max": lax.reduce_max}
    results: list[jax.Array] = []
    entries = reductions[0][1]
    for operation, values in reductions:
        if operation == "tiebreak":
            values = jnp.where(entries == results[-1], values, _INT_MAX)
        entries = values
        results.append(reducers.get(operation, lax.reduce_min)(entries, (0,)))
    return results
