"""The copies of a tile of rows that TMA cannot make: see `groups.py`. Below Pallas.

TMA neither gathers rows nor stops at a row that is known only at run time. So threads copy these,
eight to a slab's row. In the interpreter, jnp gathers and pads the rows, and TMA's copies serve.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir

from pallas_kernels.gemm.config import Schedule
from pallas_kernels.gemm.groups import GroupPlace
from pallas_kernels.gemm.sm90.pipeline import TmaPipeline
from pallas_kernels.gemm.sm90.stage_ring import EMPTY, X_FULL, StageRing
from pallas_kernels.gemm.stores import TmaStore
from pallas_kernels.layout.tiles import TILE_K
from pallas_kernels.mosaic import ptx
from pallas_kernels.mosaic.helpers import SLAB, SWIZZLED, Index, loop
from pallas_kernels.sizes import cdiv

_CHUNK, _ROW = 16, 2 * SLAB  # The bytes in one thread's copy, and in a row of a slab.
_PER_ROW = _ROW // _CHUNK
_WARPS, _ROWS_A_STEP = 3, 32 // _PER_ROW  # All but the warp that copies weights gather.
_UNTILED = plgpu.RefType(SWIZZLED[1:])


class GatheringRing(StageRing):
    """A ring whose activations come by `cp.async`. Each thread that copies arrives."""

    @staticmethod
    def arrivals(schedule: Schedule) -> tuple[int, int, int]:
        return 32 * _WARPS, *StageRing.arrivals(schedule)[1:]

    def wait(self, kind: int, i: Index) -> None:
        super().wait(kind, i)
        if kind == X_FULL and self.schedule.config.math != "mma":  # wgmma reads by another proxy.
            ptx.run("fence.proxy.async.shared::cta;")

    def gather_rows(self, x_gmem: Any, sources_gmem: Any, *at: Index) -> None:
        """`at` is the first of the sources, the one after the last, the column and the stage.

        Columns past K arrive as zeros. Rows past the last keep what they held.
        """
        s, c = self.schedule, self.schedule.config
        k, slabs = s.problem.k, c.depth * TILE_K // SLAB
        steps, is_whole = cdiv(c.rows, _WARPS * _ROWS_A_STEP), not s.overhangs_k and k % TILE_K == 0

        @plgpu.inline_mgpu(arg_types=(ptx.INPUT, ptx.INPUT, _UNTILED, ptx.REF, *[ptx.SCALAR] * 4))
        def gather(_: Any, x: Any, sources: Any, to: ir.Value, words: ir.Value, *at: Any) -> None:
            first, stop, column, stage = map(ptx.integer, at)
            warp, lane = ptx.thread() % ptx.WARPGROUP // 32 - 1, ptx.thread() % 32
            own, chunk = lane // _PER_ROW, lane % _PER_ROW
            column += chunk * (_CHUNK // 2)
            start = ptx.advance(ptx.pointer(x), column, 2)
            to = ptx.shared_address(to) + stage * (slabs * c.rows * _ROW)
            inside = (column + slab * SLAB < k for slab in range(slabs))
            sizes = [_CHUNK if is_whole else is_.select(ptx.integer(_CHUNK), 0) for is_ in inside]

            def row_of(i: Any) -> Any:
                """The tile's row that is this warp's i-th. The warps take steps in turn."""
                return (i // _ROWS_A_STEP * _WARPS + warp) * _ROWS_A_STEP + i % _ROWS_A_STEP

            # Each lane reads one source in 32, and hands it to the lanes that copy that row.
            rows = (first + row_of(lane + i) for i in range(0, steps * _ROWS_A_STEP, 32))
            places = (ptx.advance(ptx.pointer(sources), row.min(stop - 1), 4) for row in rows)
            held = [ptx.load_global(place, 4)[0] for place in places]
            # The swizzle repeats after two steps. Constants in the text keep the rest out of
            # registers, of which a producer has only 40.
            targets = [to + _swizzled(row_of(own + i), chunk) for i in (0, _ROWS_A_STEP)]
            for step in range(steps):
                i, ahead = step * _ROWS_A_STEP, (step - step % 2) * _WARPS * _ROWS_A_STEP
                copies = "".join(
                    f"@go cp.async.cg.shared.global [$0 + {(slab * c.rows + ahead) * _ROW}], "
                    f"[from + {slab * _ROW}], {_CHUNK}, ${5 + slab};"
                    for slab in range(slabs)
                )
                text = f"""{{ .reg .pred go; .reg .b32 source; .reg .b64 from;
                    add.u32 source, $3, {i % 32}; shfl.sync.idx.b32 source, $2, source, 31, -1;
                    mad.wide.u32 from, source, {2 * k}, $1; setp.gt.s32 go, $4, {i * _WARPS};
                    {copies} }}"""
                left = stop - first - row_of(own)
                ptx.effect(text, targets[step % 2], start, held[i // 32], own, left, *sizes)
            barrier = self._barrier(words, X_FULL, stage)
            ptx.effect("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];", barrier)

        gather(x_gmem, sources_gmem, self._x_target, self._words, *map(jnp.int32, at))


class GroupPipeline(TmaPipeline):
    """A persistent block's producer looks its tile up once for each job."""

    place: GroupPlace

    def produce(self) -> None:
        s = self.schedule
        if not s.persistent:
            super().produce()
            return

        def stream(job: Index, fetch: Callable[[Index], None]) -> None:
            def refill(i: Index) -> None:
                pl.when(i >= s.stages)(lambda: self.ring.wait(EMPTY, i - s.stages))
                fetch(i)

            loop(job * s.iterations, (job + 1) * s.iterations, refill)

        def run_job(job: Index) -> None:
            own = dataclasses.replace(self, place=self.place.at(job))
            own._in_copy_warps(lambda fetch: stream(job, fetch))

        loop(0, self.place.job_count(), run_job)


class GatheringPipeline(GroupPipeline):
    ring: GatheringRing

    def _copies_activations(self, warp: Index) -> Index:
        return warp > 0

    def produce(self) -> None:
        super().produce()
        ptx.run("cp.async.wait_all;")  # No thread ends before its copies do.

    def _fetch_activations(self, i: Index) -> None:
        (row, _, k_tile), stop = self.place.locate(i), self.place.stop(self.place.job_of(i)[0])
        at = row, stop, k_tile * TILE_K, self.stage(i)
        self.ring.gather_rows(self.x_gmem, self.place.groups.sources, *at)


class GroupStore(TmaStore):
    """The warpgroup itself copies each piece from shared memory, as far as the tile goes."""

    def send(self, piece_smem: Any, y_gmem: Any, row: Index, stop: Index, column: Index) -> None:
        rows, n, rows_at_once = piece_smem.shape[0], y_gmem.shape[1], ptx.WARPGROUP // _PER_ROW

        @plgpu.inline_mgpu(arg_types=(_UNTILED, ptx.REF, *[ptx.SCALAR] * 3))
        def copy(_: Any, piece: ir.Value, y: ir.Value, *at: Any) -> None:
            first, stop, column = map(ptx.integer, at)
            own, chunk = ptx.thread() % ptx.WARPGROUP // _PER_ROW, ptx.thread() % _PER_ROW
            start = ptx.advance(
                ptx.advance(ptx.pointer(y), first + own, 2 * n), column + 8 * chunk, 2
            )
            source, steps = ptx.shared_address(piece), range(0, rows, rows_at_once)
            places = (source + _swizzled((own + i).min(rows - 1), chunk) for i in steps)
            text = "ld.shared.v4.b32 {$0, $1, $2, $3}, [$4];"
            held = [ptx.effect(text, at, outs=["i32"] * 4) for at in places]
            for i, words in zip(steps, held, strict=True):
                is_inside = (first + own + i < stop.min(first + rows)) & (column < n)
                text = f"@$5 st.global.v4.b32 [$4 + {2 * n * i}], {{$0, $1, $2, $3}};"
                ptx.effect(text, *words, start, is_inside)

        copy(piece_smem, y_gmem, *map(jnp.int32, (row, stop, column)))


def _swizzled(row: Any, chunk: Any) -> Any:
    """Where a row's chunk lies in a slab, in bytes."""
    return row * _ROW + (chunk ^ (row % 8)) * _CHUNK
