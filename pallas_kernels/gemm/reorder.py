"""Gathers the activations into an act-order weight's packed order. Below the Pallas level.

XLA reads each value from global memory by itself, and the cache serves one such read a cycle. Here
a block copies its row to shared memory, which serves about ten. The interpreter uses `jnp.take`.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir

from pallas_kernels import target
from pallas_kernels.mosaic import ptx
from pallas_kernels.sizes import cdiv

_PIECE, _THREADS = 4, 256  # A thread writes a few pieces, of this many values.
_MOST_PIECES = 4  # Per thread. Their indices wait in registers while the row arrives.
_MOST_PARTS = 32  # Blocks for one row, each of which copies all of it.
_COPIED = 8  # Values in one copy, of 16 bytes.


@jax.jit
def reorder(x: jax.Array, order: jax.Array) -> jax.Array:
    """``x[:, order]``, with 0 for an index past the end. Both widths are multiples of 8."""
    (m, k), pieces = x.shape, len(order) // _PIECE
    share = _share(m, pieces)
    parts = cdiv(pieces, share)

    def body(block: Any, smem: ir.Value, *pointers: ir.Value) -> None:
        y_gmem, x_gmem, order_gmem = pointers
        row, part = block // parts, block % parts
        row_at, stop = ptx.shared_address(smem), (part * share + share).min(pieces)
        own = [part * share + ptx.thread() + i for i in range(0, share, _THREADS)]
        starts = (ptx.advance(order_gmem, piece.min(stop - 1), 4 * _PIECE) for piece in own)
        indices = [ptx.load_global(start, 4 * _PIECE) for start in starts]
        _copy_row(ptx.advance(x_gmem, row, 2 * k), row_at, k)
        y_row = ptx.advance(y_gmem, row, 2 * len(order))
        for piece, its_indices in zip(own, indices, strict=True):
            with ptx.when(piece < stop):
                places = [row_at + ptx.integer(index).min(k) * 2 for index in its_indices]
                _move(places, ptx.advance(y_row, piece, 2 * _PIECE))

    y, smem = jax.ShapeDtypeStruct((m, len(order)), x.dtype), plgpu.SMEM((k + _COPIED,), x.dtype)
    kernel = ptx.launch(body, y, smem, m * parts, _THREADS, "reorder_inputs")
    return kernel(x, order.astype(jnp.int32))


def _share(m: int, pieces: int) -> int:
    """A block's pieces, in whole warps. A few rows are spread over the whole card."""
    parts = min(max(target.multiprocessors() // m, 1), _MOST_PARTS)
    return min(cdiv(pieces, 32 * parts) * 32, _MOST_PIECES * _THREADS)


def _copy_row(source: ir.Value, row_at: Any, k: int) -> None:
    """The whole block copies `k` values, and puts a zero after them."""
    for first in range(0, k // _COPIED, _THREADS):
        i = ptx.thread() + first
        with ptx.when(i < k // _COPIED):
            to, start = row_at + i * 16, ptx.advance(source, i, 16)
            ptx.effect("cp.async.cg.shared.global [$0], [$1], 16;", to, start)
    with ptx.when(ptx.thread() == 0):
        ptx.effect("st.shared.b32 [$0], 0;", row_at + 2 * k)
    ptx.effect("cp.async.wait_all; bar.sync 0;")


def _move(places: list[Any], to: ir.Value) -> None:
    """Writes a piece, from the values at these addresses in shared memory."""
    values = [ptx.effect("ld.shared.u16 $0, [$1];", at, outs=["i32"])[0] for at in places]
    words = [ptx.pure("prmt.b32 $0, $1, $2, 0x5410;", *values[i : i + 2]) for i in (0, 2)]
    ptx.effect("st.global.v2.b32 [$2], {$0, $1};", *words, to)
