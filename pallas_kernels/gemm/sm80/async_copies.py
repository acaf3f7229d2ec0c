"""Copies into shared memory by `cp.async`, which every card since Ampere has. Below Pallas.

All threads of a block share each copy, in chunks of 16 bytes. Pallas's own copy will not do: the
card decides whether it uses `cp.async`, and it cannot fill in zeros past an edge.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir

from pallas_kernels.gemm.place import Place
from pallas_kernels.layout.tiles import TILE_K
from pallas_kernels.mosaic import cp_async, ptx
from pallas_kernels.mosaic.helpers import SLAB, SWIZZLED, Index

_CHUNK = 16


@dataclasses.dataclass
class AsyncCopies:
    place: Place
    x_gmem: Any
    w_gmem: Any
    x_smem: Any
    w_smem: Any
    barrier: Any = None  # Only for the interpreter.

    def start(self, i: Index, stage: Index) -> None:
        """Starts an iteration's copies. Rows past M, and all that is past K, arrive as zeros."""
        refs = ptx.INPUT, ptx.INPUT, plgpu.RefType(SWIZZLED), ptx.REF

        @plgpu.inline_mgpu(arg_types=(*refs, *[ptx.SCALAR] * 4))
        def start(_: Any, x: Any, w: Any, x_to: Any, w_to: Any, *at: Any) -> None:
            stage, row, n_tile, k_tile = map(ptx.integer, at)
            self._copy_tiles(w, w_to, stage, n_tile, k_tile)
            self._copy_rows(x, x_to, stage, row, k_tile)

        at = map(jnp.int32, (stage, *self.place.locate(i)))
        start(self.x_gmem, self.w_gmem, self.x_smem, self.w_smem, *at)

    def wait(self, pending: int) -> None:
        """Waits for the whole block, and for all but its latest `pending` batches."""
        cp_async.wait(pending)

    def _copy_tiles(self, w: ir.Value, to: ir.Value, stage: Any, n_tile: Any, k_tile: Any) -> None:
        c, p = self.place.schedule.config, self.place.schedule.problem
        per_tile = 4 * p.layout.words // _CHUNK
        count = c.depth * per_tile
        for i in range(c.width):
            for chunk, mine in self._share(count):
                column = k_tile * per_tile + chunk
                target = ptx.shared_address(to) + ((stage * c.width + i) * count + chunk) * _CHUNK
                tile = n_tile + i
                if p.gated:  # As `Place.weight_tile`.
                    tile = tile // 2 + tile % 2 * (p.n_tiles // 2)
                _copy(target, w, (tile, column), (p.n_tiles, p.k_tiles * per_tile), mine)

    def _copy_rows(self, x: ir.Value, to: ir.Value, stage: Any, row: Any, k_tile: Any) -> None:
        c, p = self.place.schedule.config, self.place.schedule.problem
        per_slab, per_tile = 2 * SLAB // _CHUNK, 2 * TILE_K // _CHUNK
        per_row = c.depth * per_tile
        for chunk, mine in self._share(c.rows * per_row):
            i, j = chunk // per_row, chunk % per_row
            slab = stage * (per_row // per_slab) + j // per_slab
            place = (slab * c.rows + i) * per_slab + ((j % per_slab) ^ (i % 8))  # The swizzle.
            at, bounds = (row + i, k_tile * per_tile + j), (p.m, 2 * p.k // _CHUNK)
            _copy(ptx.shared_address(to) + place * _CHUNK, x, at, bounds, mine)

    def _share(self, count: int) -> Iterator[tuple[Any, Any]]:
        """This thread's chunks out of `count`, each with whether it exists."""
        threads = ptx.WARPGROUP * self.place.schedule.config.workers
        for first in range(0, count, threads):
            chunk = ptx.thread() % threads + first
            yield chunk, chunk < count


def _copy(
    to: Any, matrix: ir.Value, at: tuple[Any, Any], shape: tuple[int, int], when: Any
) -> None:
    """Copies one chunk of a matrix of chunks; one outside the matrix is not read, but zeroed."""
    ptx.effect(
        f"""{{ .reg .pred mine, inside; .reg .b32 size; .reg .b64 from;
        setp.lt.u32 inside, $2, {shape[0]}; setp.lt.and.u32 inside, $3, {shape[1]}, inside;
        mad.wide.u32 from, $2, {shape[1] * _CHUNK}, $1; mad.wide.u32 from, $3, {_CHUNK}, from;
        selp.b32 size, {_CHUNK}, 0, inside; setp.ne.u32 mine, $4, 0;
        @mine cp.async.cg.shared.global [$0], [from], {_CHUNK}, size; }}""",
        to,
        ptx.pointer(matrix),
        *at,
        when.astype(ptx.i32(), is_signed=False),
    )


class InterpretedCopies(AsyncCopies):
    """The interpreter fallback: the first warpgroup copies at once, from padded arrays."""

    def start(self, i: Index, stage: Index) -> None:
        c = self.place.schedule.config
        row, _, k_tile = self.place.locate(i)

        @pl.when(self.place.worker == 0)
        def copy() -> None:
            x = self.x_gmem[pl.ds(row, c.rows), pl.ds(k_tile * TILE_K, c.depth * TILE_K)]
            self.x_smem[stage] = x.reshape(c.rows, -1, SLAB).swapaxes(0, 1)
            for j in range(c.width):
                tile = self.place.weight_tile(0, j)
                self.w_smem[stage, j] = self.w_gmem[tile, pl.ds(k_tile, c.depth)]

    def wait(self, pending: int) -> None:
        plgpu.barrier_arrive(self.barrier)
        plgpu.barrier_wait(self.barrier)
