"""The ways in which a warpgroup's float32 sums leave the kernel."""

import abc
import dataclasses
import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gemm.config import Schedule
from pallas_kernels.gemm.place import Place
from pallas_kernels.gemm.products import Sums
from pallas_kernels.layout.tiles import TILE_N
from pallas_kernels.mosaic.helpers import Index, store, tma_buffer, views


@dataclasses.dataclass
class Store(abc.ABC):
    schedule: Schedule

    def out_type(self) -> jax.ShapeDtypeStruct:
        """The kernel's output."""
        p = self.schedule.problem
        return jax.ShapeDtypeStruct((p.m, p.n_tiles * TILE_N), p.dtype)

    def result(self, out: jax.Array) -> jax.Array:
        """y, from the kernel's output."""
        return out

    def scratch(self) -> Any:
        """The shared memory that `start` and `write` are given."""
        return None

    def start(self, place: Place, smem: Any) -> None:  # noqa: B027
        """Every thread of the block calls this first."""

    @abc.abstractmethod
    def write(self, place: Place, job: Index, sums: Sums, y_gmem: Any, smem: Any) -> None:
        """Stores a warpgroup's sums for one job: ``[64 outputs, rows]`` for each of its tiles."""

    def finish(self) -> None:  # noqa: B027
        """Every warpgroup that wrote calls this last."""


class TmaStore(Store):
    """For many rows and a whole K: y leaves through shared memory, in pieces of 64 outputs."""

    def scratch(self) -> Any:
        c = self.schedule.config
        return tma_buffer((c.n_workers, c.piece_rows, TILE_N), self.schedule.problem.dtype)

    def write(self, place: Place, job: Index, sums: Sums, y_gmem: Any, smem: Any) -> None:
        (row, tile), stop, c = place.own_corner(job), place.stop(job), self.schedule.config
        rows = sums[0].shape[1] if sums else 0
        for (i, total), start in itertools.product(enumerate(sums), range(0, rows, c.piece_rows)):
            size = min(c.piece_rows, rows - start)
            piece_smem, source_smem = (view.at[place.worker, :size] for view in views(smem))
            piece = total[:, start : start + size].astype(y_gmem.dtype)
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            piece_smem.T[...] = plgpu.layout_cast(piece, plgpu.Layout.WGMMA)  # stmatrix.trans
            plgpu.commit_smem()
            self.send(source_smem, y_gmem, row + start, stop, (tile + i) * TILE_N)

    def send(self, piece_smem: Any, y_gmem: Any, row: Index, stop: Index, column: Index) -> None:
        """Starts a piece's copy. TMA itself leaves out what is past the edges of y."""
        to = pl.ds(row, piece_smem.shape[0]), pl.ds(column, TILE_N)
        plgpu.copy_smem_to_gmem(piece_smem, y_gmem.at[to])

    def finish(self) -> None:
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)


class PartialStore(Store):
    """For a split K with no cluster: the kernel writes every partial sum, and jnp adds them."""

    def out_type(self) -> jax.ShapeDtypeStruct:
        s, c = self.schedule, self.schedule.config
        shape = c.sources, s.n_blocks * c.width * TILE_N, s.m_blocks * c.rows
        return jax.ShapeDtypeStruct(shape, jnp.float32)

    def result(self, out: jax.Array) -> jax.Array:
        p = self.schedule.problem
        total = sum(out[1:], out[0])  # In this order, whatever the shape.
        return total.T[: p.m, : p.n_tiles * TILE_N].astype(p.dtype)

    def write(self, place: Place, job: Index, sums: Sums, y_gmem: Any, smem: Any) -> None:
        c, (row, tile) = self.schedule.config, place.own_corner(job)
        source = place.rank * c.k_workers + place.k_worker
        for i, total in enumerate(sums):
            store(y_gmem.at[source, pl.ds((tile + i) * TILE_N, TILE_N), pl.ds(row, c.rows)], total)
