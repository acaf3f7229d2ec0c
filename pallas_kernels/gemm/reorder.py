"""Gathers the activations into an act-order weight's packed order. Below the Pallas level.

XLA reads each value from global memory by itself, and the cache serves one such read a cycle. Here
a block copies its row to shared memory, which serves about ten. `jnp.take` is its twin.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir

from pallas_kernels import ptx
from pallas_kernels.integers import cdiv

_PIECE, _THREADS = 8, 512  # A thread writes one piece, of 16 bytes.


@jax.jit
def reorder(x: jax.Array, order: jax.Array) -> jax.Array:
    """``x[:, order]``, with 0 for an index past the end. Both widths are multiples of 8."""
    (m, k), pieces = x.shape, len(order) // _PIECE
    parts = cdiv(pieces, _THREADS)

    def body(_: Any, block: Any, *memory: ir.Value) -> None:
        x_gmem, order_gmem, y_gmem = map(ptx.pointer, memory[:3])
        row_at, thread = ptx.shared_address(memory[3]), ptx.thread()
        row, piece = ptx.integer(block) // parts, ptx.integer(block) % parts * _THREADS + thread
        indices = ptx.load_global(ptx.advance(order_gmem, piece.min(pieces - 1), 32), 32)
        _copy_row(ptx.advance(x_gmem, row, 2 * k), row_at, k)
        places = (ptx.raw(row_at + ptx.integer(index).min(k) * 2) for index in indices)
        values = [ptx.effect("ld.shared.u16 $0, [$1];", at, outs=["i32"])[0] for at in places]
        pair = "prmt.b32 $0, $1, $2, 0x5410;"
        words = [ptx.pure(pair, *values[i : i + 2]) for i in range(0, _PIECE, 2)]
        with mgpu.when(ptx.raw(piece < pieces)):
            to = ptx.advance(ptx.advance(y_gmem, row, 16 * pieces), piece, 16)
            ptx.effect("st.global.v4.b32 [$4], {$0, $1, $2, $3};", *words, to)

    def kernel(*refs: Any) -> None:
        kinds = ptx.SCALAR, ptx.INPUT, ptx.INPUT, ptx.REF, ptx.REF
        plgpu.inline_mgpu(arg_types=kinds)(body)(lax.axis_index("block"), *refs)

    return plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((m, len(order)), x.dtype),
        scratch_types=[plgpu.SMEM((k + _PIECE,), x.dtype)],
        grid=(m * parts,),
        grid_names=("block",),
        num_threads=_THREADS // ptx.WARPGROUP,
        thread_name="warpgroup",
        compiler_params=ptx.BY_HAND,
        kernel_name="reorder_inputs",
    )(x, order.astype(jnp.int32))


def _copy_row(source: ir.Value, row_at: Any, k: int) -> None:
    """The whole block copies `k` values, and puts a zero after them."""
    for first in range(0, k // _PIECE, _THREADS):
        piece = ptx.thread() + first
        with mgpu.when(ptx.raw(piece < k // _PIECE)):
            to, start = ptx.raw(row_at + piece * 16), ptx.advance(source, piece, 16)
            ptx.effect("cp.async.cg.shared.global [$0], [$1], 16;", to, start)
    with mgpu.when(ptx.raw(ptx.thread() == 0)):
        ptx.effect("st.shared.b32 [$0], 0;", ptx.raw(row_at + 2 * k))
    ptx.effect("cp.async.wait_all; bar.sync 0;")
