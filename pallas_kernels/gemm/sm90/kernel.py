"""The dequant-GEMM kernel for Hopper.

    global memory --TMA--> shared memory --> registers --> tensor cores --> y
           pipeline.py      mosaic/operands.py   products.py     stores.py

Each block takes `config.rows` rows of x and `config.width` tiles of outputs through all of K, or
through its share of K where a cluster splits it. `main_loop.py` has that loop.
"""

import dataclasses
import functools
import itertools
from typing import Any

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import target
from pallas_kernels.gemm import epilogue
from pallas_kernels.gemm.config import FEW_ROWS, Config, Problem, Schedule
from pallas_kernels.gemm.fusion import NO_FUSION, Fusion
from pallas_kernels.gemm.groups import Groups, in_place
from pallas_kernels.gemm.place import HalfPlace, Place
from pallas_kernels.gemm.products import Products
from pallas_kernels.gemm.register_store import RegisterStore
from pallas_kernels.gemm.sm90 import fp8_gate, fp8_products, fp8_rows, turns
from pallas_kernels.gemm.sm90.addends import initial_sums
from pallas_kernels.gemm.sm90.group_copies import (
    GatheringPipeline,
    GatheringRing,
    GroupPipeline,
    GroupStore,
)
from pallas_kernels.gemm.sm90.main_loop import sum_exact, sum_scaled
from pallas_kernels.gemm.sm90.pipeline import TmaPipeline
from pallas_kernels.gemm.sm90.stage_ring import InterpretedStageRing, StageRing
from pallas_kernels.gemm.stores import PartialStore, Store, TmaStore
from pallas_kernels.layout.tiles import Layout
from pallas_kernels.mosaic import overlap
from pallas_kernels.mosaic.helpers import Index, loop
from pallas_kernels.sizes import pad_to_multiple


@functools.partial(jax.jit, static_argnames=("layout", "config", "ring"))
def gemm(
    x: jax.Array,
    tiles: jax.Array,
    layout: Layout,
    config: Config,
    fusion: Fusion = NO_FUSION,
    groups: Groups | None = None,
    ring: type[StageRing] = StageRing,
) -> jax.Array:
    """``x @ w.T`` for x ``[M, K]``; the result keeps the padding of N.

    `fusion` holds only ops that `Fusion.divide` gives to the kernel; a norm only with FP8. With
    `groups`, `tiles` and any bias are stacks. With another `ring`, `tiles` is what that one copies.
    """
    x = pad_to_multiple(x, 8)  # Rows must start at multiples of 16 bytes.
    problem = fusion.applied_to(Problem(len(x), x.shape[1], ring.outputs(tiles), x.dtype, layout))
    schedule = Schedule(problem if groups is None else groups.applied_to(problem), config)
    x_scales, biases = None, None
    if groups is not None:  # An expert's bias is added last, which suits every kind of math.
        biases, fusion = fusion.bias, dataclasses.replace(fusion, bias=None)
    if config.math == "fp8":
        x, x_scales = fp8_rows.round_rows(x, fusion, layout.bits, schedule.m_blocks * config.rows)
        fusion = dataclasses.replace(fusion, norm=None)
    store = _choose_store(schedule.after_gate())
    if config.math == "fp8" and fusion.gated:
        store = fp8_gate.GatingStore(schedule.after_gate(), fusion.activation)
    ring = InterpretedStageRing if target.interpreting() else ring
    if groups is not None and groups.sources is not None:
        ring = GatheringRing
    scratch = ring.scratch(schedule) | {"y_smem": store.scratch()}
    out = plgpu.kernel(
        in_place(functools.partial(_kernel, store, ring), schedule),
        out_type=store.out_type(),
        scratch_types=scratch,
        grid=(schedule.blocks,),
        grid_names=("block",),
        cluster=(config.split,) if config.split > 1 else (),
        cluster_names=("rank",) if config.split > 1 else (),
        num_threads=config.workers + config.producer,
        thread_name="worker",
        compiler_params=plgpu.CompilerParams(unsafe_no_auto_barriers=True),
        kernel_name="dequant_gemm_sm90",
    )(groups, x, x_scales, tiles, biases, fusion)
    return store.result(out)


def _choose_store(schedule: Schedule) -> Store:
    if schedule.config.sources == 1 and schedule.config.rows > 32:
        is_ragged = schedule.problem.row_tiles and not target.interpreting()
        return GroupStore(schedule) if is_ragged else TmaStore(schedule)
    return PartialStore(schedule) if target.interpreting() else RegisterStore(schedule)


def _kernel(
    store: Store, ring: type[StageRing], place: Place, *refs: Any, y_smem: Any, **buffers: Any
) -> None:
    x_gmem, x_scales_gmem, w_gmem, bias_gmem, fusion, y_gmem = refs
    schedule, c = place.schedule, place.schedule.config
    kind = GroupPipeline if schedule.problem.row_tiles else TmaPipeline
    kind = GatheringPipeline if ring is GatheringRing else kind
    # Only a short kernel gains by it. With a stack, a block has read its table by now.
    overlaps = schedule.problem.m <= FEW_ROWS and kind is TmaPipeline and ring is StageRing
    pipeline = kind(place, x_gmem, w_gmem, ring(schedule, **buffers))

    def run_tiles(place: Place, job: Index, count: int, rows: int = c.rows) -> None:
        products = pipeline.ring.products(place, pipeline.ring.x_slab, pipeline.ring.w_smem, rows)
        first, biases = job * schedule.iterations, epilogue.load_bias(place, job, bias_gmem)
        if c.math == "wgmma_scaled":
            sums = sum_scaled(pipeline, products, first, count)
        elif c.math == "fp8":
            sums = sum_exact(pipeline, products, first, [products.zeros()] * count)
            scales = fp8_products.row_scales(x_scales_gmem, place.corner(job)[0], c.rows)
            sums = [total * scales for total in sums]
        else:
            sums = initial_sums(place, fusion, products.zeros(), count)
            sums = sum_exact(pipeline, products, first, sums)
        if overlaps:
            overlap.start_next()
        sums = epilogue.finish(sums, biases, fusion)
        store.write(dataclasses.replace(place, schedule=store.schedule), job, sums, y_gmem, y_smem)

    def run_half(job: Index) -> None:
        rows = c.rows // 2
        half = HalfPlace(**vars(place), skipped=pl.multiple_of(place.shared_half(job) * rows, 8))

        def x_slab(*at: Index) -> Any:
            return pipeline.ring.x_slab(*at).at[pl.ds(half.skipped, rows)]

        halves = Products(place, x_slab, pipeline.ring.w_smem, rows)
        sums = sum_scaled(pipeline, halves, job * schedule.iterations, 1)
        store.write(half, job, sums, y_gmem, y_smem)

    def run_job(job: Index) -> None:
        run = functools.partial(run_tiles, own := place.at(job), job)
        if c.columns:
            has_all = place.is_wide(job) | (place.worker < c.workers - 1)
            pl.when(has_all)(lambda: run(c.n_tiles))
            pl.when(~has_all)(lambda: run(c.n_tiles - 1))
        elif c.shares_tile:
            has_half = place.worker == (1 - place.shared_half(job)) * (c.workers - 1)
            pl.when(has_half)(lambda: run_half(job))
            pl.when(~has_half)(lambda: run(1))
        elif c.heights:
            size = own.stop(job) - own.corner(job)[0]
            for lower, rows in itertools.pairwise((0, *c.heights, c.rows)):
                pl.when((size > lower) & (size <= rows))(functools.partial(run, c.n_tiles, rows))
        else:
            run(c.n_tiles)

    def consume() -> None:
        with turns.taking_turns(c):
            if schedule.persistent:
                loop(0, place.job_count(), run_job)
            else:
                run_job(0)
        store.finish()

    pipeline.ring.open()
    store.start(place, y_smem)
    if overlaps:
        overlap.wait()
    if not c.producer:
        pl.when(place.worker == 0)(pipeline.fill)
        consume()
        return

    @pl.when(place.worker == c.workers)
    def _() -> None:
        if c.registers:
            plgpu.set_max_registers(c.registers[0], action="decrease")
        pipeline.produce()

    @pl.when(place.worker < c.workers)
    def _() -> None:
        if c.registers:
            plgpu.set_max_registers(c.registers[1], action="increase")
        pipeline.ring.run_worker(consume, place, w_gmem)
