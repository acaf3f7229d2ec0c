"""The gate in a product with FP8 activations. Below Pallas, with no interpreter fallback.

A block has a tile of gates and a tile of ups, and each of its two warpgroups has registers for the
sums of one tile. So each takes half of both. A thread has two rows of the left operand, and it
reads one from each tile: output ``32 warpgroup + 8 warp + quad``. It can then apply the gate alone.
"""

import dataclasses
from typing import Any

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir

from pallas_kernels.gemm import register_gate
from pallas_kernels.gemm.gating import Activation
from pallas_kernels.gemm.place import Place
from pallas_kernels.gemm.products import Sums
from pallas_kernels.gemm.stores import TmaStore
from pallas_kernels.layout.tiles import LANES, TILE_N, Layout
from pallas_kernels.mosaic import ptx
from pallas_kernels.mosaic.floats import PairMath
from pallas_kernels.mosaic.helpers import Index
from pallas_kernels.mosaic.operands import load_row

_OUTPUTS = TILE_N // 2  # Of a warpgroup.
_ROW_BYTES = 2 * _OUTPUTS
_SWIZZLE = (plgpu.SwizzleTransform(_ROW_BYTES),)  # type: ignore[abstract]


def load_words(gates: ir.Value, ups: ir.Value, layout: Layout) -> list[ir.Value]:
    """As `operands.load_words`. The workers are the block's first two warpgroups."""
    output = ptx.thread() // LANES
    return [*load_row(gates, output, layout), *load_row(ups, output, layout)]


@dataclasses.dataclass
class GatingStore(TmaStore):
    """Applies the gate on the way into shared memory. A piece has twice the rows, half as long."""

    activation: Activation

    @property
    def _piece_rows(self) -> int:
        return min(2 * self.schedule.config.piece_rows, self.schedule.config.rows)

    def scratch(self) -> Any:
        shape = 2, 2 * self.schedule.config.piece_rows, _OUTPUTS
        return plgpu.SMEM(shape, self.schedule.problem.dtype, transforms=_SWIZZLE)

    def write(self, place: Place, job: Index, sums: Sums, y_gmem: Any, smem: Any) -> None:
        (row, tile), rows, [total] = place.corner(job), self.schedule.config.rows, sums
        columns = pl.ds(tile * TILE_N + place.worker * _OUTPUTS, _OUTPUTS)
        for start in range(0, rows, self._piece_rows):
            size = min(self._piece_rows, rows - start)
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            self._put(total[:, start : start + size], smem.at[place.worker])
            plgpu.commit_smem()
            to = y_gmem.at[pl.ds(row + start, size), columns]
            plgpu.copy_smem_to_gmem(smem.at[place.worker, :size], to)

    def _put(self, piece: jax.Array, piece_smem: Any) -> None:
        """A warp's outputs for 8 rows of x are an 8 by 8 matrix, which `stmatrix` transposes."""

        @plgpu.inline_mgpu(arg_types=(plgpu.Layout.WGMMA, plgpu.RefType(_SWIZZLE)))
        def put(_: Any, sums: Any, smem: ir.Value) -> None:
            math, thread = PairMath(self.schedule.problem.dtype), ptx.thread()
            pairs = sums.registers.reshape(-1, 2)
            words = [math.pair(*register_gate.of_pairs(self.activation, *pair)) for pair in pairs]
            # Lane i gives the address of row i. The swizzle moves a warp's 16 bytes within it.
            row, warp = thread % 32, thread // 32 % 4
            at = ptx.shared_address(smem) + row * _ROW_BYTES + (warp ^ row // 2 % 4) * 16
            while words:
                count = max(count for count in (1, 2, 4) if count <= len(words))
                names = ", ".join(f"${i + 1}" for i in range(count))
                text = f"stmatrix.sync.aligned.m8n8.x{count}.trans.shared.b16 [$0], {{{names}}};"
                ptx.effect(text, at, *words[:count])
                at, words = at + 8 * count * _ROW_BYTES, words[count:]

        put(piece, piece_smem)
