"""The bias and the residual, which the kernel uses as its sums' initial values. Below Pallas.

They are read while the first weights are in flight, when a block would otherwise idle.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import vector

from pallas_kernels import target
from pallas_kernels.gemm.fusion import Fusion
from pallas_kernels.gemm.place import Place
from pallas_kernels.layout.tiles import LANES, TILE_N
from pallas_kernels.mosaic import ptx
from pallas_kernels.mosaic.floats import widen
from pallas_kernels.mosaic.helpers import Index
from pallas_kernels.mosaic.operands import fragments


def initial_sums(place: Place, fusion: Fusion, zeros: jax.Array, count: int) -> list[jax.Array]:
    """Bias plus residual, for `count` tiles. Where K is split, only the first part has them."""
    addends = [gmem for gmem in (fusion.residual, fusion.bias) if gmem is not None]
    if not addends:
        return [zeros] * count

    def totals() -> list[jax.Array]:
        firsts = (place.weight_tile(0, i) * TILE_N for i in range(count))
        parts = ([_read(gmem, first, zeros.shape[1]) for gmem in addends] for first in firsts)
        return [sum(others, one) for one, *others in parts]

    if place.schedule.config.sources == 1:
        return totals()
    return lax.cond((place.rank == 0) & (place.k_worker == 0), totals, lambda: [zeros] * count)


def _read(gmem: Any, first: Index, rows: int) -> jax.Array:
    """One tile's part of ``[N]`` or ``[M, N]``, as an accumulator. Extra rows repeat the last."""
    if target.interpreting():
        values = jnp.atleast_2d(gmem[..., pl.ds(first, TILE_N)]).astype(jnp.float32)
        return jnp.pad(values, ((0, rows - len(values)), (0, 0)), mode="edge").T
    *height, n = gmem.shape
    last, size = height[0] - 1 if height else 0, gmem.dtype.itemsize
    result = plgpu.ShapeDtypeStruct((TILE_N, rows), jnp.dtype("float32"), plgpu.Layout.WGMMA)

    @plgpu.inline_mgpu(arg_types=(ptx.INPUT, ptx.SCALAR), return_type=result)
    def read(_: Any, matrix: ir.Value, first: Any) -> Any:
        thread = ptx.thread() % ptx.WARPGROUP
        output = ptx.integer(first) + thread // 32 * 16 + thread % 32 // LANES

        def register(j: int, hi: int) -> ir.Value:
            its_rows = ((thread % LANES * 2 + 8 * j + odd).min(last) for odd in range(2))
            places = (row * n + output + 8 * hi for row in its_rows)
            starts = (ptx.advance(ptx.pointer(matrix), place, size) for place in places)
            words = (ptx.load_global(start, size) for start in starts)
            pair = [widen(word, gmem.dtype.name) for (word,) in words]
            return vector.from_elements(ir.VectorType.get((2,), ir.F32Type.get()), pair)

        return fragments(result, register)

    return read(gmem, jnp.int32(first))
