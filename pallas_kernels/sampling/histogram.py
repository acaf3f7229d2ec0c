"""A histogram over all threads that share a row, in inline PTX, and its interpreter fallback.

Each block adds to bins in its own shared memory, with integer atomics, so their order does not
matter. It then sums each run of 16 bins, from the top. After an all-reduce, the first warp of every
block reads all blocks' 32 runs, picks one, and reads the sums within that run.

The cluster's barrier keeps a block from clearing its bins, or exiting, while others read them. It
also stands before those reads: the all-reduce orders them already, but compute-sanitizer does not
see that.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.mosaic import per_thread
from pallas_kernels.mosaic.per_thread import spread
from pallas_kernels.sampling.bins import BINS, Choice, bin_sums, find_bin
from pallas_kernels.sampling.census import find_share
from pallas_kernels.sampling.mass import OFFSET, nearest
from pallas_kernels.sampling.plan import Plan

_CLUSTER_BARRIER = "barrier.cluster.arrive.relaxed.aligned;", "barrier.cluster.wait.aligned;"
_RUNS = 32
_RUN = BINS // _RUNS
_OWN = BINS // per_thread.THREADS  # The adjacent bins that one thread clears and sums.
# Byte offsets in the scratch. It starts with the runs' sums, which until then are spare bins.
_FIRST, _ANSWER = 4 * _RUNS, 4 * (_RUNS + BINS)
_FROM_PLACE = (_FIRST - 4 * int(OFFSET.view("i4"))) % 2**32  # Add four times a place's bits.
_CLEAR = f"""
    .reg .b32 t, a; .reg .pred p;
    mov.u32 t, %tid.x; setp.lt.u32 p, t, {BINS // _OWN}; mad.lo.u32 a, t, 16, $0;
    @p st.shared.v4.b32 [a + {_FIRST}], {{0, 0, 0, 0}}; bar.sync 0;"""


class Histogram:
    """Making this object clears it. Fill it, close it, all-reduce, and then find a bin."""

    WORDS = _ANSWER // 4 + 4

    def __init__(self, plan: Plan, vocab: int, scratch_smem: Any):
        self._blocks, self._scratch = plan.blocks, scratch_smem
        self._weight_bits = 31 - vocab.bit_length()  # A row's count, times 2 to this, fits.
        self._arrive, self._wait = _CLUSTER_BARRIER if plan.blocks > 1 else ("", "")
        self._run(_CLEAR + self._arrive)

    def finish(self) -> None:
        """Every thread calls this last."""
        self._run(self._wait)

    def release(self) -> None:
        """Waits until the scratch is free for other uses."""
        self._run(f"{self._wait} bar.sync 0; {self._arrive}")

    def clear(self) -> None:
        self._run(self._wait + _CLEAR + self._arrive)

    def count(self, fraction: jax.Array) -> None:
        """Adds 1 at a fraction of the way from the first bin to the last, which it clamps."""
        place = f"fma.rn.f32 a, a, {BINS - 1}.0, {OFFSET:.1f};"
        text = f"""
            .reg .b32 a, b; cvt.sat.f32.f32 a, $0; {place} add.u32 b, $1, {_FROM_PLACE};
            mad.lo.u32 a, a, 4, b; red.shared.add.u32 [a], 1;"""
        self._run(text, fraction)

    def add(self, place: jax.Array, amount: jax.Array) -> None:
        """`place` is from `Bins.place` with `OFFSET`, or -inf.

        ptxas would branch around an atomic, so a place that is too low goes to a spare bin.
        """
        lane = per_thread.lane_ids(jnp.int32) & (_RUNS - 1)
        text = f"""
            .reg .b32 a, b; max.f32 a, $0, $2; add.u32 b, $3, {_FROM_PLACE};
            mad.lo.u32 a, a, 4, b; red.shared.add.s32 [a], $1;"""
        self._run(text, place, amount, lane.astype(jnp.float32) + (OFFSET - _RUNS))

    def factors(self, step: jax.Array) -> list[jax.Array]:
        """For `close`: the weights of a thread's bins in a census, against their run's last."""
        places = [per_thread.lane_ids(jnp.int32) * _OWN + i for i in range(_OWN)]
        to_ends = [(~place & (_RUN - 1)).astype(jnp.float32) for place in places]
        factors = [nearest(lax.exp2(self._weight_bits - n * step)) for n in to_ends]
        return [jnp.where(places[0] > 0, factors[0], 0), *factors[1:]]

    def close(self, factors: Sequence[jax.Array] = ()) -> None:
        """Sums the runs, and replaces each bin by the sum from it to the end of its run."""
        text = f"""
            .reg .b32 t, a, run, next, far, v<4>; .reg .pred p;
            mov.u32 t, %tid.x; bar.sync 0; setp.ge.u32 p, t, {BINS // _OWN}; @p bra.uni CLOSED;
            mad.lo.u32 a, t, 16, $4; ld.shared.v4.b32 {{v0, v1, v2, v3}}, [a + {_FIRST}];
            mul.lo.s32 v3, v3, $3; mad.lo.s32 v2, v2, $2, v3;
            mad.lo.s32 v1, v1, $1, v2; mad.lo.s32 v0, v0, $0, v1;
            shfl.sync.bfly.b32 next, v0, 1, 31, -1; add.s32 run, v0, next;
            shfl.sync.bfly.b32 far, run, 2, 31, -1; add.s32 run, run, far;
            and.b32 t, t, 1; setp.ne.u32 p, t, 0; @p mov.b32 next, 0; mov.u32 t, %tid.x;
            and.b32 t, t, 2; setp.eq.u32 p, t, 0; @p add.s32 next, next, far;
            {" ".join(f"add.s32 v{i}, v{i}, next;" for i in range(_OWN))}
            st.shared.v4.b32 [a + {_FIRST}], {{v0, v1, v2, v3}};
            mov.u32 t, %tid.x; and.b32 a, t, 3; setp.eq.u32 p, a, 0;
            add.u32 a, $4, t; @p st.shared.b32 [a], run;
            CLOSED: {self._wait} {self._arrive}"""
        self._run(text, *factors or [spread(np.int32(1))] * _OWN)

    def find(self, wanted: jax.Array, slack: jax.Array) -> Choice:
        """As `bins.find_bin`. If a whole run overshoots by less than `slack`, that is the bin."""
        stop = "sub.f32 a, sum, wanted; setp.lt.f32 p, a, $5; @p bra.uni PICKED;"
        return self._find("mov.b32 wanted, $4;", stop, wanted, slack, jnp.float32(1))

    def find_share(self, share: jax.Array, last: jax.Array, step: jax.Array) -> Choice:
        """As `census.find_share`."""
        runs_above = (~per_thread.lane_ids(jnp.int32) & (_RUNS - 1)).astype(jnp.float32)
        exponent = (last - self._weight_bits) - runs_above * (step * _RUN)
        aim = "mul.f32 wanted, total, $4; max.f32 wanted, wanted, 0.5;"
        return self._find(aim, "", share, jnp.float32(0), lax.exp2(jnp.minimum(exponent, 64)))

    def _find(
        self, aim: str, stop: str, goal: jax.Array, slack: jax.Array, weights: jax.Array
    ) -> Choice:
        """`aim` sets `wanted` from the `goal`, which is $4. Lane r has the weight of run r."""
        scan = (
            f"shfl.sync.down.b32 t|p, sum, {1 << i}, 31, -1; @p add.f32 sum, sum, t;"
            for i in range(_RUNS.bit_length() - 1)
        )
        pick = "setp.ge.f32 p, sum, wanted; selp.b32 t, lane, 0, p; redux.sync.max.s32 t, t, -1;"
        text = f"""
            .reg .b32 t, a, lane, place, own, sum, above, total, wanted, weight;
            .reg .b32 v<{self._blocks}>; .reg .pred p;
            {self._wait} mov.u32 lane, %tid.x; setp.ge.u32 p, lane, 32; @p bra.uni FOUND;
            mad.lo.u32 a, lane, 4, $7; {self._add_up_blocks()}
            mul.rn.f32 own, own, $6; mov.b32 sum, own; {" ".join(scan)}
            shfl.sync.idx.b32 total, sum, 0, 31, -1; {aim} {pick}
            mul.lo.u32 place, t, {_RUN}; sub.f32 above, sum, own;
            shfl.sync.idx.b32 sum, sum, t, 31, -1; shfl.sync.idx.b32 above, above, t, 31, -1;
            shfl.sync.idx.b32 weight, $6, t, 31, -1; mov.b32 t, 0;
            {stop}

            and.b32 a, lane, {_RUN - 1}; add.u32 a, a, place; mad.lo.u32 a, a, 4, $7;
            add.u32 a, a, {_FIRST}; {self._add_up_blocks()}
            setp.lt.u32 p, lane, {_RUN}; selp.b32 own, own, 0, p;
            fma.rn.f32 sum, own, weight, above; mov.b32 above, sum; {pick}
            min.s32 t, t, {_RUN - 1};

            PICKED: add.u32 place, place, t; cvt.rn.f32.s32 place, place;
            setp.eq.u32 p, lane, t; @p st.shared.v2.b32 [$7 + {_ANSWER}], {{place, sum}};
            add.u32 t, t, 1; setp.eq.u32 p, lane, t;
            @p st.shared.v2.b32 [$7 + {_ANSWER + 8}], {{above, total}};
            FOUND: bar.sync 0; ld.shared.v4.b32 {{$0, $1, $2, $3}}, [$7 + {_ANSWER}];
            {self._arrive}"""
        words = self._run(text, *map(spread, (goal, slack, weights)), results=4)
        return Choice._make(lax.bitcast_convert_type(word, jnp.float32) for word in words)

    def _add_up_blocks(self) -> str:
        """Sets `own` to the sum of all blocks' words at `a`, as a float32."""
        blocks = range(self._blocks)
        loads = [
            f"mapa.shared::cluster.u32 t, a, {b}; ld.shared::cluster.b32 v{b}, [t];" for b in blocks
        ]
        return "\n".join(
            [
                *(loads if self._blocks > 1 else ["ld.shared.b32 v0, [a];"]),
                *(f"add.s32 v0, v0, v{b};" for b in blocks[1:]),
                "cvt.rn.f32.s32 own, v0;",
            ]
        )

    def _run(self, text: str, *values: jax.Array, results: int = 0) -> list[jax.Array]:
        return per_thread.run_ptx(text, values, results=results, scratch=self._scratch)


class InterpretedHistogram:
    """The interpreter fallback. Each worker has bins of its own, and they exchange all of them."""

    def __init__(self, exchange: Any, bins_smem: Any):
        self._exchange, self._bins_smem = exchange, bins_smem
        self.clear()

    def finish(self) -> None:
        pass

    def release(self) -> None:
        pass

    def clear(self) -> None:
        self._bins_smem[...] = jnp.zeros(BINS, jnp.int32)

    def count(self, fraction: jax.Array) -> None:
        self.add(jnp.clip(fraction, 0, 1) * (BINS - 1) + OFFSET, jnp.int32(1))

    def add(self, place: jax.Array, amount: jax.Array) -> None:
        self._bins_smem[...] += bin_sums(place, amount)

    def factors(self, step: jax.Array) -> list[jax.Array]:
        return []

    def close(self, factors: Sequence[jax.Array] = ()) -> None:
        pass

    def find(self, wanted: jax.Array, slack: jax.Array) -> Choice:
        return find_bin(self._exchange(self._bins_smem[...]).sum(0), wanted)

    def find_share(self, share: jax.Array, last: jax.Array, step: jax.Array) -> Choice:
        return find_share(self._exchange(self._bins_smem[...]).sum(0), share, last, step)
