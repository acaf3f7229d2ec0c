"""A worker's way through K for one job, whose first iteration of the pipeline is `first`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import target
from pallas_kernels.gemm.products import Products, Sums
from pallas_kernels.gemm.sm90 import exact_products, fine_products, fp8_products
from pallas_kernels.gemm.sm90.pipeline import TmaPipeline
from pallas_kernels.mosaic.helpers import Index, loop


def sum_exact(pipeline: TmaPipeline, products: Products, first: Index, initial: Sums) -> Sums:
    """A job's sums, added to `initial`, for the kinds of math that take unscaled weights."""
    adders: dict[str, Callable[[Index, Sums], Sums]] = {
        "mma": products.add_by_mma,
        "wgmma": products.add_by_wgmma,
        "fp8": functools.partial(fp8_products.add, products),
    }
    if products.config.fine:
        adders["wgmma"] = functools.partial(exact_products.add, products)
    add = adders[products.config.math]

    def iterate(i: Index, sums: Sums) -> Sums:
        stage = pipeline.acquire(i)
        if sums:
            sums = add(stage, sums)
        pipeline.release(i)
        pipeline.top_up(i)
        return sums

    c, stop = products.config, jnp.int32(first + pipeline.schedule.iterations)
    if c.segment is None:
        return lax.fori_loop(jnp.int32(first), stop, iterate, initial)
    middle = jnp.int32(first + c.segment // c.depth)
    before = lax.fori_loop(jnp.int32(first), middle, iterate, initial)
    after = lax.fori_loop(middle, stop, iterate, [products.zeros()] * len(initial))
    return list(map(jnp.add, before, after))


def sum_scaled(pipeline: TmaPipeline, products: Products, first: Index, count: int) -> Sums:
    """Sums from scaled weights. A stage is in use until the next iteration's first wgmma."""
    stop, c = first + pipeline.schedule.iterations, products.config
    if c.fine and count and not target.interpreting():
        return [_sum_finely(pipeline, products, first)]
    # Of two stages, one must be refilled at once, so each iteration waits for its last wgmma. Row
    # scales are read from the last stage after the loop, which rules that out.
    drains = c.producer and c.stages == 2 and not products.problem.layout.has_row_scales

    def drain(sum_refs: Sequence[Any], i: Index) -> None:
        products.add_scaled(pipeline.acquire(i), sum_refs, lambda: None)
        plgpu.wgmma_wait(0)
        pipeline.release(i)

    def iterate(sum_refs: Sequence[Any], i: Index) -> None:
        release_previous = functools.partial(pipeline.release, i - 1, when=i > first)
        products.add_scaled(pipeline.acquire(i), sum_refs, release_previous)
        pipeline.top_up(i)

    def total(*sum_refs: Any) -> Sums:
        loop(first, stop, functools.partial(drain if drains else iterate, sum_refs))
        sums = products.finish_scaled(pipeline.stage(stop - 1), [ref[...] for ref in sum_refs])
        if pipeline.schedule.persistent and not drains:
            pipeline.release(stop - 1)
        return sums

    return products.with_accumulators(total, count)


def _sum_finely(pipeline: TmaPipeline, products: Products, first: Index) -> jax.Array:
    stop = first + pipeline.schedule.iterations

    def iterate(i: Index, total: jax.Array) -> jax.Array:
        release_previous = functools.partial(pipeline.release, i - 1, when=i > first)
        return fine_products.add(products, pipeline.acquire(i), total, release_previous)

    total = lax.fori_loop(jnp.int32(first), jnp.int32(stop), iterate, products.zeros())
    total = fine_products.finish(total)
    if pipeline.schedule.persistent:
        pipeline.release(stop - 1)
    return total
