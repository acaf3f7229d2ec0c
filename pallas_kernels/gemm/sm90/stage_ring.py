"""The stages of Hopper's pipeline, their mbarriers and the copies into them. Below Pallas.

Each stage has three barriers: activations arrived, weights arrived, and stage free. A barrier's
phase ``i // stages`` belongs to iteration ``i``.

Pallas has all of this too, and the interpreter uses Pallas's. But its wait carries a hint to sleep,
which under jax 0.12 ends up in the main loop and costs up to 12% of a product's time.
"""

from collections.abc import Callable
from typing import Any, cast

import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith

from pallas_kernels.gemm.config import Schedule
from pallas_kernels.gemm.place import Place, stage_shapes
from pallas_kernels.gemm.products import Products
from pallas_kernels.layout.tiles import TILE_N
from pallas_kernels.mosaic import ptx
from pallas_kernels.mosaic.helpers import SLAB, SWIZZLED, Index, RefUnion, divide, tma_buffer

X_FULL, W_FULL, EMPTY = range(3)
# With so few rows to an expert, its weights are read about once, and should leave L2 first.
_SHORT_ROWS = 96
_EVICT_FIRST = (
    ".reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;",
    ".L2::cache_hint",
    ", policy",
)
Indices = tuple[Index, ...]  # A tile's place along N and K; in the ring, its stage comes first.


class StageRing:
    """One thread's view of the ring. Copies are made by one lane of the warp that calls."""

    products = Products  # The class that reads its tiles.

    def __init__(self, schedule: Schedule, x_buffer: Any, w_buffer: Any) -> None:
        self.schedule, self.x_smem, self.w_smem = schedule, x_buffer[0], w_buffer[0]
        self._x_target, self._words = x_buffer[-1], w_buffer[-1]

    @classmethod
    def scratch(cls, schedule: Schedule) -> dict[str, Any]:
        """The barriers share the weights' buffer, since one of their own would take 1 KiB."""
        weights = plgpu.SMEM(stage_shapes(schedule, schedule.stages)[1], jnp.uint32)
        words = plgpu.SMEM((int(np.prod(weights.shape)) + 6 * schedule.stages,), jnp.uint32)
        return {"x_buffer": _x_buffer(schedule), "w_buffer": RefUnion(weights, words)}

    @staticmethod
    def outputs(weight: Any) -> int:
        """N, with its padding."""
        return weight.shape[-3] * TILE_N

    def run_worker(self, consume: Callable[[], None], place: Place, w_gmem: Any) -> None:
        """All that a worker does beside a producer. A subclass may first choose its `products`."""
        consume()

    @staticmethod
    def arrivals(schedule: Schedule) -> tuple[int, int, int]:
        """What completes a phase of each barrier: copies of x, copies of tiles, and warpgroups."""
        c = schedule.config
        x_copies = 1 if _x_in_one_copy(schedule) else c.depth * c.x_columns // SLAB
        return x_copies, c.width * c.depth // tiles_per_copy(schedule), c.workers

    def open(self) -> None:
        """Every thread of the block calls this first."""
        *copies, workers = self.arrivals(self.schedule)
        counts = np.repeat([*copies, ptx.WARPGROUP * workers], self.schedule.stages)

        @plgpu.inline_mgpu(arg_types=(ptx.REF,))
        def initialize(_: Any, words: ir.Value) -> None:
            first = self._barrier(words, X_FULL, 0)
            leader = mgpu.single_thread_predicate(mgpu.ThreadSubset.BLOCK)
            text = "@$1 mbarrier.init.shared::cta.b64 [$0 + {}], {};"
            ptx.effect("".join(text.format(8 * i, n) for i, n in enumerate(counts)), first, leader)
            ptx.effect("fence.mbarrier_init.release.cluster; bar.sync 0;")

        initialize(self._words)

    def wait(self, kind: int, i: Index) -> None:
        """Waits until an iteration's copies have arrived, or its consumers have released it."""

        @plgpu.inline_mgpu(arg_types=(ptx.REF, ptx.SCALAR, ptx.SCALAR))
        def wait(_: Any, words: ir.Value, phase: Any, stage: Any) -> None:
            ptx.effect(
                """{ .reg .pred done;
                AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1;
                @done bra.uni DONE; bra.uni AGAIN; DONE: }""",
                self._barrier(words, kind, ptx.integer(stage)),
                ptx.integer(phase) % 2,
            )

        wait(self._words, *map(jnp.int32, divide(i, self.schedule.stages)))

    def release(self, stage: Index, when: Any) -> None:
        """The fence orders this thread's loads from the stage before the copy that refills it.

        A branch between wgmmas in flight makes ptxas serialize them. So the arrival has a
        predicate; the fence has none, since ptxas would make a branch of that.
        """

        @plgpu.inline_mgpu(arg_types=(ptx.REF, ptx.SCALAR, ptx.SCALAR))
        def arrive(_: Any, words: ir.Value, stage: Any, when: Any) -> None:
            barrier = self._barrier(words, EMPTY, ptx.integer(stage))
            ptx.effect("fence.proxy.async.shared::cta;")
            ptx.effect("@$1 mbarrier.arrive.shared::cta.b64 _, [$0];", barrier, when)

        arrive(self._words, jnp.int32(stage), jnp.asarray(when))

    def copy_tiles(self, w_gmem: Any, source: Indices, to: Indices, when: Any) -> None:
        """Copies `tiles_per_copy` tiles along K; if not `when`, it only signals the barrier."""
        s, c = self.schedule, self.schedule.config
        tile_bytes = 4 * s.problem.layout.words
        size = tiles_per_copy(s) * tile_bytes
        is_read_once = s.problem.row_tiles and c.rows <= _SHORT_ROWS
        create, hint, policy = _EVICT_FIRST if is_read_once else ("", "", "")

        @plgpu.inline_mgpu(arg_types=(ptx.INPUT, ptx.REF, *[ptx.SCALAR] * 4))
        def copy(_: Any, w: ir.Value, words: ir.Value, when: Any, *at: Any) -> None:
            n_tile, k_tile, stage = map(ptx.integer, at)
            place = (stage * c.width + to[1]) * c.depth + to[2]
            ptx.effect(
                f"""{{ .reg .pred go; .reg .b32 size; {create}
                selp.b32 size, {size}, 0, $4; and.pred go, $3, $4;
                @$3 mbarrier.arrive.expect_tx.shared::cta.b64 _, [$2], size;
                @go cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes{hint}
                    [$0], [$1], {size}, [$2]{policy}; }}""",
                ptx.shared_address(words) + place * tile_bytes,
                ptx.advance(ptx.pointer(w), n_tile * s.problem.k_tiles + k_tile, tile_bytes),
                self._barrier(words, W_FULL, stage),
                _one_lane(),
                when,
            )

        copy(w_gmem, self._words, jnp.asarray(when), *map(jnp.int32, (*source, to[0])))

    def copy_rows(self, x_gmem: Any, row: Index, column: Index, stage: Index) -> None:
        """Copies an iteration's activations. Rows past M and columns past K arrive as zeros."""
        s, c = self.schedule, self.schedule.config
        whole, width = _x_in_one_copy(s), c.depth * c.x_columns // self.arrivals(s)[X_FULL]
        target = plgpu.RefType(SWIZZLED if whole else SWIZZLED[1:])

        @plgpu.inline_mgpu(arg_types=(ptx.INPUT, target, ptx.REF, *[ptx.SCALAR] * 3))
        def copy(launch: Any, x: ir.Value, to: ir.Value, words: ir.Value, *at: Any) -> None:
            row, column, stage = map(ptx.integer, at)
            barrier, lane = self._barrier(words, X_FULL, stage), _one_lane()
            slot, no_phases = ptx.raw(self._slot(X_FULL, stage)), cast(Any, None)
            barrier_ref = mgpu.BarrierRef(ptx.pointer(words), slot, no_phases, 1)
            text = f"@$1 mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {2 * c.rows * width};"
            for i, start in enumerate(range(0, c.depth * c.x_columns, width)):
                ptx.effect(text, barrier, lane)
                part = mgpu.memref_slice(to, _index(stage) if whole else (_index(stage), i))
                source = mgpu.ds(_index(row), c.rows), mgpu.ds(_index(column + start), width)
                launch.async_copy(
                    src_ref=x,
                    dst_ref=part,
                    gmem_slice=source,
                    gmem_transform=mgpu.TileTransform((8, SLAB)) if whole else (),
                    swizzle=128,
                    barrier=barrier_ref,
                    arrive=False,
                    predicate=lane,
                )

        copy(x_gmem, self._x_target, self._words, *map(jnp.int32, (row, column, stage)))

    def x_slab(self, stage: Index, slab: Index) -> Any:
        """One slab ``[rows, SLAB]`` of a stage's activations."""
        if _x_in_one_copy(self.schedule):
            return self.x_smem.at[stage, :, pl.ds(slab * SLAB, SLAB)]
        return self.x_smem.at[stage, slab]

    def _slot(self, kind: int, stage: Any) -> Any:
        """A barrier's place in the weights' buffer, in units of its own 8 bytes."""
        return stage + (self.w_smem.size // 2 + kind * self.schedule.stages)

    def _barrier(self, words: ir.Value, kind: int, stage: Any) -> Any:
        return ptx.shared_address(words) + self._slot(kind, stage) * 8


class InterpretedStageRing(StageRing):
    """The interpreter fallback, with Pallas's barriers and copies, in which it can find races."""

    def __init__(self, schedule: Schedule, barriers: Any, **buffers: Any) -> None:
        super().__init__(schedule, **buffers)
        self._barriers = barriers

    @classmethod
    def scratch(cls, schedule: Schedule) -> dict[str, Any]:
        return {
            "x_buffer": _x_buffer(schedule),
            "w_buffer": [plgpu.SMEM(stage_shapes(schedule, schedule.stages)[1], jnp.uint32)],
            "barriers": [
                plgpu.Barrier(num_arrivals=count, num_barriers=schedule.stages)
                for count in cls.arrivals(schedule)
            ],
        }

    def open(self) -> None:
        pass

    def wait(self, kind: int, i: Index) -> None:
        plgpu.barrier_wait(self._barriers[kind].at[divide(i, self.schedule.stages)[1]])

    def release(self, stage: Index, when: Any) -> None:
        plgpu.commit_smem()  # Tells the interpreter that the stage's loads are complete.
        plgpu.barrier_arrive(self._barriers[EMPTY].at[stage], predicate=when)

    def copy_tiles(self, w_gmem: Any, source: Indices, to: Indices, when: Any) -> None:
        """Ignores `when`, as jax's versions disagree on whether a skipped copy arrives."""
        count = tiles_per_copy(self.schedule)
        plgpu.copy_gmem_to_smem(
            w_gmem.at[source[0], pl.ds(source[1], count)],
            self.w_smem.at[*to[:2], pl.ds(to[2], count)],
            self._barriers[W_FULL].at[to[0]],
        )

    def copy_rows(self, x_gmem: Any, row: Index, column: Index, stage: Index) -> None:
        parts = [self.x_smem.at[stage]]
        if not _x_in_one_copy(self.schedule):
            parts = [self.x_smem.at[stage, slab] for slab in range(self.x_smem.shape[1])]
        for i, part in enumerate(parts):
            rows, width = part.shape
            source = x_gmem.at[pl.ds(row, rows), pl.ds(column + i * SLAB, width)]
            plgpu.copy_gmem_to_smem(source, part, self._barriers[X_FULL].at[stage])


def _x_in_one_copy(schedule: Schedule) -> bool:
    """Whether an iteration's activations come as one tiled copy, rather than as one for each slab.

    With few rows, iterations are short and many copies delay them. But a tiled copy takes whole
    slabs, and either at most 8 rows or a multiple of 8, which a stack's groups are not.
    """
    p = schedule.problem
    has_whole_tiles = p.row_tiles is None and p.k % SLAB == 0 and (p.m <= 8 or p.m % 8 == 0)
    return schedule.config.math == "mma" and has_whole_tiles


def tiles_per_copy(schedule: Schedule) -> int:
    """All of an iteration's tiles along K, unless some may lie past the end of K."""
    return 1 if schedule.overhangs_k else schedule.config.depth


def _x_buffer(schedule: Schedule) -> Any:
    c = schedule.config
    dtype = jnp.uint16 if c.math == "fp8" else schedule.problem.dtype
    if _x_in_one_copy(schedule):
        return [
            plgpu.SMEM((schedule.stages, c.rows, c.depth * c.x_columns), dtype, transforms=SWIZZLED)
        ]
    return tma_buffer(stage_shapes(schedule, schedule.stages)[0], dtype)


def _one_lane() -> ir.Value:
    return mgpu.single_thread_predicate(mgpu.ThreadSubset.WARP)


def _index(scalar: Any) -> ir.Value:
    return arith.index_cast(ir.IndexType.get(), ptx.raw(scalar))
