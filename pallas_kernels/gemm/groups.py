"""Gives each tile of rows its own weight from a stack, in the sm90 and sm80 kernels.

A tile starts at any row of x and ends where its group does, so no row is moved or padded. A block
still multiplies the full height, and does not store the rows past the tile's end.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import target
from pallas_kernels.gemm.config import Problem, Schedule
from pallas_kernels.gemm.place import BAND, Place
from pallas_kernels.mosaic import ptx
from pallas_kernels.mosaic.helpers import Index, divide

EXPERT, FIRST, STOP, USED = range(4)


class Groups(NamedTuple):
    """Which rows each expert takes.

    Attributes:
        table: int32 ``[tiles + 1, 4]``: each tile's expert, its first row, the row after its last,
            and how many tiles are in use. The others come last, and start and stop where the last
            group ends. The final entry is never in use.
        sources: For each row of y, its row of x; None if they are the same. Only sm90 takes these.
    """

    table: jax.Array
    sources: jax.Array | None = None

    def applied_to(self, p: Problem) -> Problem:
        m = p.m if self.sources is None else len(self.sources)
        return dataclasses.replace(p, m=m, row_tiles=len(self.table) - 1)


@dataclasses.dataclass
class GroupPlace(Place):
    """The `cell` and the table's `entry` are for one job: a persistent block must call `at`."""

    groups: Any
    cell: tuple[Index, Index]
    entry: list[Index]

    def job_count(self) -> Index:
        s = self.schedule
        if not s.persistent:
            return 1
        return divide(self.entry[USED] * s.n_blocks - self.block + s.blocks - 1, s.blocks)[0]

    def at(self, job: Index) -> Self:
        """Jobs are in a `Place`'s order, but the last band is as short as the tiles make it."""
        s, used = self.schedule, self.entry[USED]
        if not s.persistent:
            return self
        band, in_band = divide(self.block + job * s.blocks, BAND * s.n_blocks)
        size = jnp.minimum(used - band * BAND, BAND)
        tile, column = band * BAND + lax.rem(in_band, size), lax.div(in_band, size)
        entry = [self.groups.table[tile, field] for field in (EXPERT, FIRST, STOP)]
        return dataclasses.replace(self, cell=(tile, column), entry=[*entry, used])

    def _cell(self, job: Index) -> tuple[Index, Index]:
        return self.cell

    def corner(self, job: Index) -> tuple[Index, Index]:
        return self.entry[FIRST], super().corner(job)[1]

    def stop(self, job: Index) -> Index:
        return self.entry[STOP]

    def own_weight(self, job: Index, gmem: Any) -> Any:
        return gmem.at[self.entry[EXPERT]]


def in_place(kernel: Callable[..., None], schedule: Schedule) -> Callable[..., None]:
    """``kernel(place, *refs)`` as a kernel whose first operand is the `Groups`, or None.

    A block with no job ends at once. Those of a cluster have the same jobs, so all run or all end.
    """

    def run(groups: Any, *refs: Any, **buffers: Any) -> None:
        here = Place.here(schedule)
        if groups is None:
            kernel(here, *refs, **buffers)
            return
        tile, _ = cell = divide(here.block, schedule.n_blocks)
        entry = [groups.table[tile, field] for field in range(4)]
        _clear_rows(refs[-1], groups.table[schedule.m_blocks, FIRST], here.block, schedule)
        place = GroupPlace(**vars(here), groups=groups, cell=cell, entry=entry)
        pl.when(tile < entry[USED])(lambda: kernel(place, *refs, **buffers))

    return run


def _clear_rows(y_gmem: Any, first: Index, block: Index, schedule: Schedule) -> None:
    """The blocks take turns to write zeros to the rows in no group. Below Pallas.

    The interpreter does not need it: there, jnp pads the tiles and collects their rows.
    """
    if target.interpreting():
        return
    (m, n), blocks = y_gmem.shape, schedule.blocks

    @plgpu.inline_mgpu(arg_types=(ptx.REF, ptx.SCALAR))
    def clear(_: Any, y: Any, own: Any) -> None:
        own = ptx.integer(own)

        def one_row(i: Any, _: Any) -> list[Any]:
            row = ptx.advance(ptx.pointer(y), own + i * blocks, 2 * n)

            def one_chunk(j: Any, _: Any) -> list[Any]:
                ptx.store_global(ptx.advance(row, thread + j * ptx.WARPGROUP, 16), 0, 0, 0, 0)
                return []

            thread = ptx.thread() % ptx.WARPGROUP
            return ptx.loop(_steps(thread, n // 8, ptx.WARPGROUP), one_chunk, [])

        ptx.loop(_steps(own, m, blocks), one_row, [])

    pl.when(first + block < m)(lambda: clear(y_gmem, first + block))


def _steps(start: Any, stop: int, step: int) -> Any:
    """``len(range(start, stop, step))``, for a scalar `start` below ``stop + step``."""
    return (ptx.integer(stop + step - 1) - start) // step
