"""The Hopper kernel for more than a few rows of 4-bit weights in GPTQ's stored layout.

It is the packed GEMM's kernel, with a ring of stages that brings the tiles of `tiles.py`. They hold
the scales and zero points that consecutive groups would have. While the first copies are in flight,
the workers check `g_idx`. If it is not as expected, they look up each input's group instead.

It is below the Pallas level, and has no interpreter fallback: the interpreter takes `kernel.py`.
"""

import functools
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith

from pallas_kernels import target
from pallas_kernels.gemm.config import Problem
from pallas_kernels.gemm.heuristics import sm90_config
from pallas_kernels.gemm.place import Place
from pallas_kernels.gemm.products import Products
from pallas_kernels.gemm.sm90 import kernel
from pallas_kernels.gemm.sm90.stage_ring import W_FULL, Indices, StageRing, tiles_per_copy
from pallas_kernels.gptq.plan import expected_group_size, scale_block
from pallas_kernels.gptq.reference import Weight
from pallas_kernels.gptq.tiles import (
    CODE_BYTES,
    WORD_ROWS,
    ZERO_BYTES,
    ExpectedTile,
    LookedUpTile,
    StoredLayout,
)
from pallas_kernels.layout.tiles import TILE_K, TILE_N
from pallas_kernels.mosaic import ptx
from pallas_kernels.mosaic.helpers import Index
from pallas_kernels.sizes import cdiv

_BULK_COPY = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
_CHECK_BARRIER = 14  # Mosaic numbers its warpgroups' barriers from 1, and the stores have 15.


def gemm(a: jax.Array, weight: Weight) -> jax.Array:
    """As `reference.gemm`, where `plan.suits_sm90`."""
    (m, k), (qweight, qzeros, scales, g_idx) = a.shape, weight
    layout = StoredLayout(4, scale_block(expected_group_size(k, scales)), scales.dtype.name)
    problem = Problem(m, k, scales.shape[1], a.dtype, layout)
    config = sm90_config(problem, target.multiprocessors())
    weight = lax.bitcast_convert_type(qweight, jnp.uint32), qzeros, scales, g_idx
    return kernel.gemm(a, weight, layout, config, ring=_StoredRing)


class _StoredRing(StageRing):
    """Its weight is a `reference.Weight`."""

    @staticmethod
    def outputs(weight: Any) -> int:
        return weight[0].shape[1]

    def run_worker(self, consume: Callable[[], None], place: Place, w_gmem: Any) -> None:
        def consume_as(read_tile: Callable[..., Any]) -> None:
            class StoredProducts(Products):
                def _tile(self, *at: Index) -> Any:
                    return read_tile(self.tile_ref(*at), self.problem)

            self.products = StoredProducts
            consume()

        lax.cond(
            self._has_unexpected_groups(w_gmem, jnp.int32(place.rank)),
            lambda: consume_as(functools.partial(LookedUpTile, weight=w_gmem)),
            lambda: consume_as(ExpectedTile),
        )

    def _has_unexpected_groups(self, weight: Any, rank: jax.Array) -> jax.Array:
        """Whether `g_idx` is other than consecutive in the block's share of K."""
        k, c = self.schedule.problem.k, self.schedule.config
        share, threads = self.schedule.iterations * c.depth * TILE_K, ptx.WARPGROUP * c.workers
        group_size = expected_group_size(k, weight[2])
        result = plgpu.ShapeDtypeStruct((), jnp.dtype("int32"), ptx.SCALAR(()))

        @plgpu.inline_mgpu(arg_types=(ptx.INPUT, ptx.SCALAR), return_type=result)
        def check(_: Any, g_idx: ir.Value, rank: Any) -> Any:
            first, differs = ptx.integer(rank) * share + ptx.thread() * 4, ptx.integer(0)
            for i in range(cdiv(share, 4 * threads)):
                start = (first + 4 * threads * i).min(k - 4)
                for group in ptx.load(g_idx, start * 4, 4, 32):
                    differs |= ptx.integer(group) ^ start // group_size
            text = f"""{{ .reg .pred p; setp.ne.u32 p, $1, 0;
                bar.red.or.pred p, {_CHECK_BARRIER}, {threads}, p; selp.b32 $0, 1, 0, p; }}"""
            [anywhere] = ptx.effect(text, differs, outs=["i32"], convergent=True)
            return mgpu.FragmentedArray.splat(anywhere, (), is_signed=True)

        return check(weight[3], rank) != 0

    def copy_tiles(self, w_gmem: Any, source: Indices, to: Indices, when: Any) -> None:
        p, c, count = self.schedule.problem, self.schedule.config, tiles_per_copy(self.schedule)
        layout, group_size = cast(StoredLayout, p.layout), expected_group_size(p.k, w_gmem[2])

        @plgpu.inline_mgpu(arg_types=(*[ptx.INPUT] * 3, ptx.REF, *[ptx.SCALAR] * 4))
        def copy(
            launch: Any, qweight: Any, qzeros: Any, scales: Any, words: Any, *rest: Any
        ) -> None:
            when, (n_tile, first_k, stage) = rest[0], map(ptx.integer, rest[1:])
            barrier = self._barrier(words, W_FULL, stage)
            lane = mgpu.single_thread_predicate(mgpu.ThreadSubset.WARP)
            go = arith.andi(lane, ptx.raw(when))
            first = (stage * c.width + to[1]) * c.depth + to[2]
            tiles = [(first + i) * layout.words for i in range(count)]
            for i, tile in enumerate(tiles):  # The arrival below shows these to the workers.
                corner = ptx.shared_address(words) + tile * 4 + layout.corner
                ptx.effect("@$3 st.shared.v2.b32 [$0], {$1, $2};", corner, n_tile, first_k + i, go)
            size = when.select(ptx.integer(count * layout.corner), ptx.integer(0))
            ptx.effect(
                "@$1 mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $2;", barrier, lane, size
            )
            slot = ptx.raw(self._slot(W_FULL, stage))
            for i, tile in enumerate(tiles):
                codes = mgpu.memref_slice(words, _span(tile, CODE_BYTES // 4))
                launch.async_copy(
                    src_ref=qweight,
                    dst_ref=mgpu.memref_reshape(codes, (WORD_ROWS, TILE_N)),
                    gmem_slice=(
                        _span((first_k + i) * WORD_ROWS, WORD_ROWS),
                        _span(n_tile * TILE_N, TILE_N),
                    ),
                    barrier=mgpu.BarrierRef(ptx.pointer(words), slot, cast(Any, None), 1),
                    arrive=False,
                    predicate=go,
                )
                for block in range(layout.scales_per_row):
                    group = ((first_k + i) * TILE_K + block * layout.scale_block) // group_size
                    parts = (scales, layout.scale_bytes), (qzeros, ZERO_BYTES)
                    for (matrix, length), offset in zip(parts, layout.starts(block), strict=True):
                        ptx.effect(
                            f"@$3 {_BULK_COPY} [$0], [$1], {length}, [$2];",
                            ptx.shared_address(words) + tile * 4 + offset,
                            ptx.advance(ptx.pointer(matrix), group * p.n_tiles + n_tile, length),
                            barrier,
                            go,
                        )

        copy(*w_gmem[:3], self._words, jnp.asarray(when), *map(jnp.int32, (*source, to[0])))


def _span(start: Any, size: int) -> Any:
    return mgpu.ds(arith.index_cast(ir.IndexType.get(), ptx.raw(start)), size)
