"""Copies of rows into shared memory by `cp.async`, for a block of one warpgroup.

Pallas's own copy will not do: the card decides whether it uses `cp.async`, and it then cannot fill
in zeros past an edge. In the interpreter, a copy is Pallas's, and has ended when it returns.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import target
from pallas_kernels.mosaic import ptx
from pallas_kernels.mosaic.helpers import SLAB, SWIZZLED, Index

_CHUNK, _ROW = 16, 2 * SLAB  # The bytes in one thread's copy, and in a row of a slab.
_PER_ROW = _ROW // _CHUNK


def copy_rows(
    matrix_gmem: Any, first_row: Index, columns: Sequence[int], stages_smem: Any, stage: Index
) -> None:
    """Starts copying slabs of a contiguous 16-bit matrix. Rows past its end arrive as zeros.

    Args:
        matrix_gmem: Its width is a multiple of 8.
        first_row: Where every slab starts.
        columns: Where each slab starts, at a multiple of 8.
        stages_smem: ``[stages, slabs, rows, SLAB]``, swizzled, with a multiple of 16 rows.
        stage: The one to fill.
    """
    (height, width), (_, slabs, rows, _) = matrix_gmem.shape, stages_smem.shape
    if target.interpreting():

        def fallback(done: Any) -> None:
            plgpu.commit_smem()  # TMA needs this fence, and `cp.async` does not.
            for slab, column in enumerate(columns):
                source = matrix_gmem.at[pl.ds(first_row, rows), pl.ds(column, SLAB)]
                plgpu.copy_gmem_to_smem(source, stages_smem.at[stage, slab], done)
            plgpu.barrier_wait(done)

        pl.run_scoped(fallback, plgpu.Barrier(num_arrivals=slabs))
        return

    @plgpu.inline_mgpu(arg_types=(ptx.INPUT, plgpu.RefType(SWIZZLED), ptx.SCALAR, ptx.SCALAR))
    def start(_: Any, matrix: Any, stages: Any, first_row: Any, stage: Any) -> None:
        """Eight threads share a row of a slab, so the warpgroup takes 16 rows at a time."""
        own_row, chunk = ptx.thread() // _PER_ROW, ptx.thread() % _PER_ROW
        swizzled = own_row * _ROW + (chunk ^ (own_row % 8)) * _CHUNK
        to = ptx.shared_address(stages) + ptx.integer(stage) * (slabs * rows * _ROW) + swizzled
        for step in range(0, rows, ptx.WARPGROUP // _PER_ROW):
            row = ptx.integer(first_row) + own_row + step
            source = ptx.advance(ptx.advance(ptx.pointer(matrix), row, 2 * width), chunk, _CHUNK)
            size = (row < height).select(ptx.integer(_CHUNK), ptx.integer(0))
            for slab, column in enumerate(columns):
                places = f"[$0 + {(slab * rows + step) * _ROW}], [$1 + {2 * column}]"
                ptx.effect(f"cp.async.cg.shared.global {places}, {_CHUNK}, $2;", to, source, size)

    start(matrix_gmem, stages_smem, jnp.int32(first_row), jnp.int32(stage))


def commit() -> None:
    """Closes a batch of copies, which may be empty."""
    _run("cp.async.commit_group;")


def wait(pending: int) -> None:
    """Waits for all but the latest `pending` batches of every thread."""
    _run(f"cp.async.wait_group {pending};")
    sync()


def sync() -> None:
    """Waits for the whole block."""
    _run("bar.sync 0;")


def _run(text: str) -> None:
    if not target.interpreting():
        ptx.run(text)
