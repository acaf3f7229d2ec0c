"""A histogram over all threads that share a row, in inline PTX, and its interpreter fallback.

Each block adds to bins in its own shared memory, with integer atomics, so their order does not
matter. It then sums each run of 16 bins. After an all-reduce, the first warp of every block reads
all blocks' 32 runs, picks one, and reads that run's bins.

A block may still be reading one histogram while another fills the next, so two take turns. The
cluster's barrier keeps a block from exiting while others read its bins. It also stands before those
reads: the all-reduce orders them already, but compute-sanitizer does not see that.
"""

import copy
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp

from pallas_kernels.mosaic import per_thread
from pallas_kernels.mosaic.per_thread import spread
from pallas_kernels.sampling.plan import Plan
from pallas_kernels.sampling.row import BINS, OFFSET, bin_sums, find_bin

_CLUSTER_BARRIER = "barrier.cluster.arrive.relaxed.aligned;", "barrier.cluster.wait.aligned;"
_RUNS = 32
_RUN = BINS // _RUNS
# Byte offsets within a side. It starts with the runs' sums, which until then are spare bins.
_FIRST, _ANSWER = 4 * _RUNS, 4 * (_RUNS + BINS)
_SIDE_BYTES = _ANSWER + 16


class Histogram:
    """Making this object clears the first side. An all-reduce must come before `open`."""

    _side: jax.Array  # In bytes, once it is open.
    WORDS = 2 * _SIDE_BYTES // 4

    def __init__(self, plan: Plan, scratch_smem: Any):
        self._blocks, self._scratch = plan.blocks, scratch_smem
        self._arrive, self._wait = _CLUSTER_BARRIER if plan.blocks > 1 else ("", "")
        text = f".reg .b32 t, a; .reg .pred p; {_clear('$0')} {self._arrive}"
        per_thread.run_ptx(text, scratch=scratch_smem)

    def finish(self) -> None:
        """Every thread calls this last."""
        per_thread.run_ptx(self._wait, scratch=self._scratch)

    def open(self, turn: jax.Array) -> Self:
        """The empty histogram for a row's `turn`-th use."""
        opened = copy.copy(self)
        opened._side = spread((turn & 1) * _SIDE_BYTES)
        return opened

    def add(self, place: jax.Array, amount: jax.Array) -> None:
        """`place` is from a `Bins.placer`, or -inf.

        ptxas would branch around an atomic, so a place that is too low goes to a spare bin.
        """
        lane = per_thread.lane_ids(jnp.int32) & (_RUNS - 1)
        spare = lane.astype(jnp.float32) + (OFFSET - _RUNS)
        text = f"""
            .reg .b32 a, b; max.f32 a, $0, $2;
            add.u32 b, $3, $4; add.u32 b, b, {(_FIRST - 4 * int(OFFSET.view("i4"))) % 2**32};
            mad.lo.u32 a, a, 4, b; red.shared.add.s32 [a], $1;"""
        per_thread.run_ptx(text, [place, amount, spare, self._side], scratch=self._scratch)

    def close(self) -> None:
        """Sums the runs. An all-reduce must come between this and `find`."""
        text = f"""
            .reg .b32 t, a, base, v<4>; .reg .pred p;
            add.u32 base, $0, $1; mov.u32 t, %tid.x; and.b32 t, t, 127; bar.sync 0;
            mad.lo.u32 a, t, 16, base; ld.shared.v4.b32 {{v0, v1, v2, v3}}, [a + {_FIRST}];
            add.s32 v0, v0, v1; add.s32 v2, v2, v3; add.s32 v0, v0, v2;
            shfl.sync.bfly.b32 v1, v0, 1, 31, -1; add.s32 v0, v0, v1;
            shfl.sync.bfly.b32 v1, v0, 2, 31, -1; add.s32 v0, v0, v1;
            mov.u32 a, %tid.x; and.b32 a, a, 0xF83; setp.eq.u32 p, a, 0;
            add.u32 a, base, t; @p st.shared.b32 [a], v0;
            {self._wait} {self._arrive}"""
        per_thread.run_ptx(text, [self._side], scratch=self._scratch)

    def find(self, wanted: jax.Array) -> Sequence[jax.Array]:
        """A `row.Finder`. It also clears the other side, which no block is reading any more."""
        text = f"""
            .reg .b32 t, a, base, lane, place, own, sum, above, v<{self._blocks}>; .reg .pred p, q;
            add.u32 base, $4, $5; sub.u32 a, $5, $4; add.u32 a, a, {_SIDE_BYTES}; {_clear("a")}
            {self._wait} mov.u32 lane, %tid.x; setp.ge.u32 q, lane, 32; @q bra.uni FOUND;
            mov.b32 above, 0; mad.lo.u32 a, lane, 4, base;
            {self._pick(_RUNS)}
            mul.lo.u32 place, t, {_RUN}; sub.s32 above, sum, own;
            and.b32 lane, lane, {_RUN - 1}; add.u32 a, place, lane;
            mad.lo.u32 a, a, 4, base; add.u32 a, a, {_FIRST};
            {self._pick(_RUN)}
            add.u32 place, place, t; mov.u32 t, %tid.x; setp.eq.u32 p, t, 0;
            @p st.shared.v4.b32 [base + {_ANSWER}], {{place, sum, own, t}};
            FOUND: bar.sync 0; ld.shared.v4.b32 {{$0, $1, $2, t}}, [base + {_ANSWER}];
            {self._arrive}"""
        operands = spread(wanted), self._side
        return per_thread.run_ptx(text, operands, results=3, scratch=self._scratch)

    def _pick(self, lanes: int) -> str:
        """Adds up all blocks' words at `a`; sets t, sum and own to those of the lane it picks."""
        blocks = range(self._blocks)
        loads = [
            f"mapa.shared::cluster.u32 t, a, {b}; ld.shared::cluster.b32 v{b}, [t];" for b in blocks
        ]
        down = f"{(32 - lanes) << 8 | 31}, -1"  # Shuffles stay among `lanes` neighbours.
        return "\n".join(
            [
                *(loads if self._blocks > 1 else ["ld.shared.b32 v0, [a];"]),
                *(f"add.s32 v0, v0, v{b};" for b in blocks[1:]),
                "mov.b32 sum, v0;",
                *(
                    f"shfl.sync.down.b32 t|p, sum, {1 << i}, {down}; @p add.s32 sum, sum, t;"
                    for i in range(lanes.bit_length() - 1)
                ),
                "add.s32 sum, sum, above; setp.ge.s32 p, sum, $3; selp.b32 t, lane, 0, p;",
                "redux.sync.max.s32 t, t, -1;",
                "shfl.sync.idx.b32 sum, sum, t, 31, -1; shfl.sync.idx.b32 own, v0, t, 31, -1;",
            ]
        )


def _clear(side: str) -> str:
    return f"""
        mov.u32 t, %tid.x; setp.lt.u32 p, t, {BINS // 4}; mad.lo.u32 a, t, 16, {side};
        @p st.shared.v4.b32 [a + {_FIRST}], {{0, 0, 0, 0}};"""


class InterpretedHistogram:
    """The interpreter fallback. Each worker has bins of its own, and they exchange all of them."""

    def __init__(self, exchange: Any, bins_smem: Any):
        self._exchange, self._bins_smem = exchange, bins_smem

    def open(self, turn: jax.Array) -> Self:
        self._bins_smem[...] = jnp.zeros(BINS, jnp.int32)
        return self

    def finish(self) -> None:
        pass

    def add(self, place: jax.Array, amount: jax.Array) -> None:
        self._bins_smem[...] += bin_sums(place, amount)

    def close(self) -> None:
        pass

    def find(self, wanted: jax.Array) -> Sequence[jax.Array]:
        return find_bin(self._exchange(self._bins_smem[...]).sum(0), wanted)
