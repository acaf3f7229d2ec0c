"""Adds a block's partial sums and writes y straight from registers. Below the Pallas level.

The unit is one warp's 16 outputs by 8 rows: four floats a thread. Where K is split, every unit has
one owner, whose block has an inbox in shared memory with a place for each partial sum. The owner
adds them in a fixed order, so the result is the same in every call. Of just two, the owner's
stays in its registers.

    inbox: | mbarrier, 16 bytes | unit 0: source 0, source 1, ... | unit 1: ... |
"""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, vector

from pallas_kernels.gemm.config import Config, Schedule
from pallas_kernels.gemm.place import Place
from pallas_kernels.gemm.products import Sums
from pallas_kernels.gemm.stores import Store
from pallas_kernels.layout.tiles import TILE_N
from pallas_kernels.mosaic import inbox, ptx
from pallas_kernels.mosaic.helpers import Index, divide
from pallas_kernels.sizes import cdiv

_UNIT_BYTES = 32 * 16


class RegisterStore(Store):
    """Its interpreter fallback is `PartialStore`."""

    def scratch(self) -> Any:
        c = self.schedule.config
        places = cdiv(_units(c), c.split) * c.sources if c.sources > 1 else 0
        return plgpu.SMEM(((inbox.HEADER_BYTES + places * _UNIT_BYTES) // 4,), jnp.float32)

    def start(self, place: Place, smem: Any) -> None:
        """Opens the inbox to the cluster. Every thread of the block calls this."""
        c = self.schedule.config
        if c.split == 1:
            return

        @plgpu.inline_mgpu(arg_types=(ptx.REF, ptx.SCALAR))
        def open_inbox(_: Any, smem: ir.Value, expected_bytes: Any) -> None:
            inbox.open_to_cluster(ptx.shared_address(smem), expected_bytes)

        owned = divide(_units(c) - place.rank + c.split - 1, c.split)[0]
        open_inbox(smem, owned * (1 if c.sources == 2 else c.sources) * _UNIT_BYTES)

    def write(self, place: Place, job: Index, sums: Sums, y_gmem: Any, smem: Any) -> None:
        if not sums:
            return
        accumulators = [plgpu.Layout.WGMMA] * len(sums)

        @plgpu.inline_mgpu(arg_types=(accumulators, ptx.REF, ptx.REF, *[ptx.SCALAR] * 4))
        def write(_: Any, sums: list[Any], y: ir.Value, smem: ir.Value, *where: Any) -> None:
            _Warp(self.schedule, y, smem, *map(ptx.integer, where)).write(sums)

        where = *place.own_corner(job), place.stop(job), place.rank
        write(sums, y_gmem, smem, *map(jnp.int32, where))


def _units(config: Config) -> int:
    return config.width * 4 * config.rows // 8


class _Warp:
    """One warp's part in `RegisterStore.write`."""

    def __init__(self, schedule: Schedule, y: ir.Value, smem: ir.Value, *where: Any) -> None:
        self.problem, self.config, self.y = schedule.problem, schedule.config, y
        self.row, self.tile, self.stop, self.rank = where
        self.inbox = ptx.shared_address(smem)
        self.warp, self.lane = ptx.integer(mgpu.warp_idx()), ptx.thread() % 32
        self.k_worker = self.warp // (4 * self.config.n_workers)

    def write(self, sums: list[Any]) -> None:
        c = self.config
        units = {
            (n_tile, j): [vector.extract(pair, [], [i]) for pair in pairs for i in range(2)]
            for n_tile, total in enumerate(sums)
            for j, pairs in enumerate(total.registers.reshape(-1, 2))
        }
        if c.sources == 1:
            for place, values in units.items():
                self._store(*place, values)
            return
        first = self.warp % (4 * c.n_workers) * len(units)
        if c.sources == c.split == 2:
            self._add_halves(first, list(units.items()))
            return
        self._exchange([(first + i, values) for i, values in enumerate(units.values())])
        for i, place in enumerate(units):
            with ptx.when((first + i) % c.sources == self.k_worker * c.split + self.rank):
                self._store(*place, self._collect(first + i))

    def _add_halves(self, first: Any, units: list[tuple[tuple[int, int], list[ir.Value]]]) -> None:
        """Of this warp's units, every other one goes to the other block, which sends the rest."""
        inbox.wait_until_all_are_open()
        numbered, other = list(enumerate(units)), self.rank ^ 1
        for start in range(2):
            with ptx.when((first + start) % 2 == self.rank):
                for i, (_, values) in numbered[1 - start :: 2]:
                    inbox.send(self.inbox, other, self._address(first + i, 0), values)
                inbox.wait_until_full(self.inbox)
                received = [self._read(first + i, 0) for i, _ in numbered[start::2]]
                for (place, own), theirs in zip(units[start::2], received, strict=True):
                    self._store(*place, list(map(arith.addf, own, theirs)))

    def _address(self, unit: Any, source: Any) -> Any:
        place = unit // self.config.split * self.config.sources + source
        return self.inbox + inbox.HEADER_BYTES + place * _UNIT_BYTES + self.lane * 16

    def _exchange(self, units: list[tuple[Any, list[ir.Value]]]) -> None:
        """Sends each unit to its owner's inbox, and waits until this block's is full."""
        c = self.config
        source = self.rank * c.k_workers + self.k_worker
        if c.split == 1:
            for unit, values in units:
                text = "st.shared.v4.f32 [$4], {$0, $1, $2, $3};"
                ptx.effect(text, *values, self._address(unit, source))
            ptx.effect(f"bar.sync 15, {ptx.WARPGROUP * c.workers};")
            return
        inbox.wait_until_all_are_open()
        for unit, values in units:
            inbox.send(self.inbox, unit % c.split, self._address(unit, source), values)
        inbox.wait_until_full(self.inbox)

    def _collect(self, unit: Any) -> list[ir.Value]:
        parts = [self._read(unit, source) for source in range(self.config.sources)]
        return [functools.reduce(arith.addf, column) for column in zip(*parts, strict=True)]

    def _read(self, unit: Any, source: int) -> list[ir.Value]:
        text = "ld.shared.v4.f32 {$0, $1, $2, $3}, [$4];"
        return ptx.effect(text, self._address(unit, source), outs=["f32"] * 4)

    def _store(self, n_tile: int, j: int, values: list[ir.Value]) -> None:
        """movmatrix transposes the unit, so that a thread holds two pairs of one row's outputs.

        Neighbouring lanes then swap a pair, so that one store fills a row's whole sector.
        """
        p = self.problem
        pair = "f16x2" if p.dtype == np.float16 else "bf16x2"
        row = self.row + 8 * j + self.lane // 4
        in_unit = self.lane % 2 * 8 + self.lane % 4 // 2 * 4
        column = (self.tile + n_tile) * TILE_N + self.warp % 4 * 16 + in_unit
        is_odd = self.lane % 2 == 1
        ptx.effect(
            f"""{{ .reg .pred inside; .reg .b32 a, b, c; .reg .b64 at;
            cvt.rn.{pair}.f32 a, $1, $0; movmatrix.sync.aligned.m8n8.trans.b16 a, a;
            cvt.rn.{pair}.f32 b, $3, $2; movmatrix.sync.aligned.m8n8.trans.b16 b, b;
            selp.b32 c, a, b, $8; shfl.sync.bfly.b32 c, c, 1, 31, -1;
            selp.b32 a, c, a, $8; selp.b32 b, b, c, $8;
            setp.lt.u32 inside, $5, $7; setp.lt.and.u32 inside, $6, {p.n_tiles * TILE_N}, inside;
            mad.wide.u32 at, $5, {2 * p.n_tiles * TILE_N}, $4; mad.wide.u32 at, $6, 2, at;
            @inside st.global.v2.b32 [at], {{a, b}}; }}""",
            *values,
            ptx.pointer(self.y),
            row,
            column,
            self.stop,
            is_odd,
        )
