"""The dequant-GEMM kernel for every card since Ampere: `mma` and `cp.async` alone.

It shares the sm90 kernel's products and stores, but has no TMA, no cluster and no producer: the
whole block copies, then computes, with one barrier in each iteration.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import target
from pallas_kernels.gemm import epilogue
from pallas_kernels.gemm.config import Config, Problem, Schedule
from pallas_kernels.gemm.fusion import NO_FUSION, Fusion
from pallas_kernels.gemm.groups import Groups, in_place
from pallas_kernels.gemm.place import Place, stage_shapes
from pallas_kernels.gemm.products import Products
from pallas_kernels.gemm.register_store import RegisterStore
from pallas_kernels.gemm.sm80.async_copies import AsyncCopies, InterpretedCopies
from pallas_kernels.gemm.stores import PartialStore, Store
from pallas_kernels.layout.tiles import TILE_K, TILE_N, Layout
from pallas_kernels.mosaic import cp_async
from pallas_kernels.mosaic.helpers import SWIZZLED, Index, divide
from pallas_kernels.sizes import pad_to_multiple


@functools.partial(jax.jit, static_argnames=("layout", "config"))
def gemm(
    x: jax.Array,
    tiles: jax.Array,
    layout: Layout,
    config: Config,
    fusion: Fusion = NO_FUSION,
    groups: Groups | None = None,
) -> jax.Array:
    """``x @ w.T`` for x ``[M, K]``; the result keeps the padding of N.

    `fusion` holds at most a bias and a gate. With `groups`, `tiles` and the bias are stacks.
    """
    x = pad_to_multiple(x, 8)  # Rows must start at multiples of 16 bytes.
    problem = Problem(len(x), x.shape[1], tiles.shape[-3] * TILE_N, x.dtype, layout)
    problem = problem if groups is None else groups.applied_to(problem)
    schedule = Schedule(fusion.applied_to(problem), config)
    partial = config.split > 1 or target.interpreting()
    store = (PartialStore if partial else RegisterStore)(schedule.after_gate())
    # One stage is refilled while the others are in flight or in use.
    stages = min(config.stages, schedule.iterations + 1)
    x_shape, w_shape = stage_shapes(schedule, min(stages, schedule.iterations))
    scratch = {
        "x_smem": plgpu.SMEM(x_shape, x.dtype, transforms=SWIZZLED),
        "w_smem": plgpu.SMEM(w_shape, jnp.uint32),
        "y_smem": store.scratch(),
    }
    if target.interpreting():
        k_tiles = schedule.iterations * config.depth * config.split
        x = pad_to_multiple(pad_to_multiple(x, config.rows, axis=0), k_tiles * TILE_K)
        tiles = pad_to_multiple(pad_to_multiple(tiles, config.width, axis=-3), k_tiles, axis=-2)
        scratch["barrier"] = plgpu.Barrier(num_arrivals=config.workers)
    kernel = functools.partial(_kernel, store, stages, fusion.only(["gated"]))
    out = plgpu.kernel(
        in_place(kernel, schedule),
        out_type=store.out_type(),
        scratch_types=scratch,
        grid=(config.split, schedule.blocks),  # Only the last axis may pass 65535.
        grid_names=("rank", "block"),
        num_threads=config.workers,
        thread_name="worker",
        compiler_params=plgpu.CompilerParams(unsafe_no_auto_barriers=True),
        kernel_name="dequant_gemm_sm80",
    )(groups, x, tiles, fusion.bias)
    return store.result(out)


def _kernel(
    store: Store, stages: int, gate: Fusion, place: Place, *refs: Any, **buffers: Any
) -> None:
    (x_gmem, w_gmem, bias_gmem, y_gmem), y_smem = refs, buffers.pop("y_smem")
    schedule = place.schedule
    kind = InterpretedCopies if target.interpreting() else AsyncCopies
    copies = kind(place, x_gmem, place.own_weight(0, w_gmem), **buffers)
    products = Products(
        place, lambda *at: copies.x_smem.at[at], copies.w_smem, schedule.config.rows
    )
    ahead = stages - 1
    for first in range(ahead):
        copies.start(first, first)
        cp_async.commit()

    def iterate(i: Index, sums: list[jax.Array]) -> list[jax.Array]:
        copies.wait(pending=ahead - 1)  # Now i's data is here, and all have finished with i - 1.
        if ahead < schedule.iterations:
            stage = divide(i + ahead, stages)[1]
            pl.when(i + ahead < schedule.iterations)(lambda: copies.start(i + ahead, stage))
        cp_async.commit()
        return products.add_by_mma(divide(i, stages)[1], sums)

    zeros = [products.zeros()] * schedule.config.n_tiles
    biases = epilogue.load_bias(place, 0, bias_gmem)
    sums = lax.fori_loop(jnp.int32(0), jnp.int32(schedule.iterations), iterate, zeros)
    sums = epilogue.finish(sums, biases, gate)
    store.write(dataclasses.replace(place, schedule=store.schedule), 0, sums, y_gmem, y_smem)
