"""A worker's share of a row, read from shared or from global memory.

Worker w holds tiles w, w + workers, w + 2 * workers and so on, which it numbers 0, 1, 2. Lane l of
a tile holds one group (see `noise`). Positions past the end of the row read as -inf.
"""

import abc
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.mosaic import per_thread
from pallas_kernels.mosaic.per_thread import spread
from pallas_kernels.sampling.noise import LANES, SLOTS, TILE
from pallas_kernels.sampling.plan import Plan

Carry = TypeVar("Carry")


class Tiles(abc.ABC):
    def __init__(self, plan: Plan, row_gmem: Any, worker: jax.Array, warpgroup: jax.Array):
        [self.vocab] = row_gmem.shape
        self._plan, self._row_gmem, self._worker = plan, row_gmem, worker
        self._most = plan.tiles_per_worker(self.vocab)
        self._warpgroup = warpgroup

    def first_token(self, tile: Any) -> jax.Array:
        return (tile * self._plan.workers + self._worker) * TILE

    def place(self, tile: Any) -> jax.Array:
        """The tile's number within its block."""
        return self._warpgroup * self._most + tile

    def fold(self, visit: Callable[[Any, Carry], Carry], carry: Carry) -> Carry:
        """``carry = visit(tile, carry)`` for each of this worker's tiles."""
        has_last = self.first_token(self._most - 1) < self.vocab
        if self._most == 1:
            return lax.cond(has_last, lambda: visit(0, carry), lambda: carry)
        return lax.fori_loop(0, has_last.astype(jnp.int32) + (self._most - 1), visit, carry)

    @abc.abstractmethod
    def await_tile(self, tile: Any) -> None:
        """Must come once before the tile's first read."""

    @abc.abstractmethod
    def read(self, tile: Any) -> list[jax.Array]:
        """The 16 values of each lane's group."""

    @abc.abstractmethod
    def gather(self, tile: Any, tokens: jax.Array) -> jax.Array:
        """The values of some tokens of this tile."""


class GlobalTiles(Tiles):
    """Every pass reads global memory, which after the first is mostly the L2 cache."""

    def await_tile(self, tile: Any) -> None:
        pass

    def read(self, tile: Any) -> list[jax.Array]:
        starts = [self.first_token(tile) + slot * LANES for slot in range(SLOTS)]

        def whole() -> list[jax.Array]:
            return [
                per_thread.load_consecutive(self._row_gmem.at[pl.ds(start, LANES)])
                for start in starts
            ]

        def ragged() -> list[jax.Array]:
            return [self.gather(tile, per_thread.lane_ids(jnp.int32) + start) for start in starts]

        if self.vocab < TILE:
            return ragged()
        return lax.cond(starts[0] + TILE <= self.vocab, whole, ragged)

    def gather(self, tile: Any, tokens: jax.Array) -> jax.Array:
        values = per_thread.gather(self._row_gmem, jnp.minimum(tokens, self.vocab - 1))
        return jnp.where(tokens < self.vocab, values, -jnp.inf)


class SharedTiles(Tiles):
    """The row is read once, by one bulk copy per tile. Making this object starts the copies."""

    def __init__(
        self, plan: Plan, row_gmem: Any, worker: jax.Array, warpgroup: jax.Array, *refs: Any
    ):
        super().__init__(plan, row_gmem, worker, warpgroup)
        self._values_smem, self._arrived = refs
        for tile in range(self._most - 1):
            self._copy(tile, TILE)
        last, rest = self._most - 1, self.vocab % TILE
        left = self.vocab - self.first_token(last)
        if self.vocab >= TILE:
            pl.when(left >= TILE)(functools.partial(self._copy, last, TILE))
        if rest:
            pl.when(left == rest)(functools.partial(self._copy, last, rest))

    def _copy(self, tile: int, size: int) -> None:
        plgpu.copy_gmem_to_smem(
            self._row_gmem.at[pl.ds(self.first_token(tile), size)],
            self._values_smem.at[pl.ds(self.place(tile) * TILE, size)],
            self._arrived.at[self.place(tile)],
            oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS,  # A plain copy, with no tensor map.
        )

    def _slot(self, tile: Any, slot: int) -> Any:
        return self._values_smem.at[pl.ds(self.place(tile) * TILE + slot * LANES, LANES)]

    def await_tile(self, tile: Any) -> None:
        plgpu.barrier_wait(self._arrived.at[self.place(tile)])
        if rest := self.vocab % TILE:
            is_last = self.first_token(tile) == self.vocab - rest
            pl.when(is_last)(functools.partial(self._blank_from, tile, rest))

    def _blank_from(self, tile: Any, start: int) -> None:
        """A lane writes its own group, which no other reads before the first all-reduce."""
        for slot in range(start // LANES, SLOTS):
            ref, valid = self._slot(tile, slot), start - slot * LANES
            blank = spread(jnp.float32(-jnp.inf))
            values = (
                jnp.where(
                    per_thread.lane_ids(jnp.int32) < valid, per_thread.load_consecutive(ref), blank
                )
                if valid > 0
                else blank
            )
            ref[...] = values.astype(ref.dtype)

    def read(self, tile: Any) -> list[jax.Array]:
        return [per_thread.load_consecutive(self._slot(tile, slot)) for slot in range(SLOTS)]

    def gather(self, tile: Any, tokens: jax.Array) -> jax.Array:
        tile_smem = self._values_smem.at[pl.ds(self.place(tile) * TILE, TILE)]
        return per_thread.gather(tile_smem, tokens - self.first_token(tile))
