"""The Mosaic GPU kernel: one launch, in which a block or a cluster of blocks takes each row.

`plan` spreads the row, `tiles` reads it, `passes` reduces it, and `search` says which pass is next.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import target
from pallas_kernels.mosaic import overlap, per_thread
from pallas_kernels.mosaic.helpers import PER_THREAD
from pallas_kernels.sampling import search
from pallas_kernels.sampling.all_reduce import AllReduce, InterpretedAllReduce
from pallas_kernels.sampling.bins import BINS
from pallas_kernels.sampling.census import sample_tokens
from pallas_kernels.sampling.histogram import Histogram, InterpretedHistogram
from pallas_kernels.sampling.histogram_passes import HistogramPasses
from pallas_kernels.sampling.noise import LANES, TILE
from pallas_kernels.sampling.passes import Passes
from pallas_kernels.sampling.plan import Plan, choose
from pallas_kernels.sampling.settings import Draw, Extra, Scale, Settings
from pallas_kernels.sampling.tiles import GlobalTiles, SharedTiles
from pallas_kernels.shard_mapping import vary_alike

# The default lowering cannot bitcast a scalar. Automatic barriers around stores would deadlock, as
# warps branch on their own. None is needed: before the first all-reduce, a thread reads only what
# it stored itself. Approximate math makes exp2 and log2 one instruction each.
_COMPILER_PARAMS = dataclasses.replace(PER_THREAD, approx_math=True)
_EXTRA_DTYPES = {"cut": jnp.int32, "logprob": jnp.float32}


class _Scratch(NamedTuple):
    copy: tuple[Any, ...]  # The resident tiles and a barrier for each.
    words: Any  # Group maxima, histograms and the all-reduce. Buffers would each pad to 1 KiB.
    barriers: list[Any]
    bins: list[Any]  # For the interpreter's histogram.


def sample_rows(
    values: jax.Array,
    settings: Settings,
    *,
    scale: type[Scale],
    extra: Extra,
    off: tuple[str, ...] = (),
    plan: Plan | None = None,
) -> Draw:
    """Samples from ``values[rows, vocab]``. Each setting has a first axis of 1 or `rows`.

    The settings named in `off` are 0, so the kernel leaves out their filters.
    """
    rows, vocab = values.shape
    plan = plan or choose(rows, vocab, values.dtype.itemsize, extra is not None)
    all_reduce: Any = (InterpretedAllReduce if target.interpreting() else AllReduce)(plan)
    dtypes = {"token": jnp.int32} | ({extra: _EXTRA_DTYPES[extra]} if extra else {})
    block_tiles = plan.warpgroups * plan.tiles_per_worker(vocab)
    maxima_words = block_tiles * LANES if plan.cache_maxima else 0
    histogram_words = Histogram.WORDS if extra else 0
    histogram_start = 0 if plan.resident else maxima_words  # See `HistogramPasses`.
    shared_words = max(maxima_words, histogram_start + histogram_words)

    def sample(values_gmem: Any, *refs: Any, scratch: _Scratch) -> None:
        split = len(Settings._fields)
        results_gmem, *boards = refs[split:]
        row, worker, warpgroup = _position(plan)
        overlap.wait()
        # These loads would else wait behind the row's. Their first use must not delay its copies.
        own = _read_settings(Settings(*refs[:split]), row, off)
        if extra:
            tokens = sample_tokens(per_thread.lane_ids(jnp.int32), vocab)
            samples = per_thread.gather(values_gmem.at[row], tokens)
        share = plan, values_gmem.at[row], worker, warpgroup
        tiles = SharedTiles(*share, *scratch.copy) if plan.resident else GlobalTiles(*share)
        reduce_smem = scratch.words.at[pl.ds(shared_words, all_reduce.scratch_words)]
        all_reduce.start(row, worker, reduce_smem, *boards, *scratch.barriers)
        early = {name: getattr(own, name) for name in ("temperature", "step", "stream", "seed")}
        own = own._replace(**all_reduce.after_start(early))
        key = lax.optimization_barrier(own.key())  # Computed while the row loads.
        all_reduce.await_start()
        common = tiles, scratch.words if plan.cache_maxima else None, all_reduce, key
        if extra:
            histogram_smem = scratch.words.at[pl.ds(histogram_start, histogram_words)]
            histogram: Any = (
                InterpretedHistogram(all_reduce.exchange, scratch.bins[0].at[warpgroup])
                if target.interpreting()
                else Histogram(plan, vocab, histogram_smem)
            )
            passes: Passes = HistogramPasses(
                *common, histogram=histogram, samples=samples, settings=own
            )
        else:
            passes = Passes(*common)
        draw = search.sample_row(passes, own, scale, extra)

        @pl.when(worker == 0)
        def _store() -> None:
            for name, result_gmem in results_gmem.items():
                result_gmem[row] = getattr(draw, name)

        if extra:
            histogram.finish()

    copy = plgpu.SMEM((block_tiles * TILE,), values.dtype), plgpu.Barrier(num_barriers=block_tiles)
    scratch = _Scratch(
        copy=copy if plan.resident else (),
        words=plgpu.SMEM((shared_words + all_reduce.scratch_words,), jnp.float32),
        barriers=all_reduce.barrier_types(),
        bins=[plgpu.SMEM((plan.warpgroups, BINS), jnp.int32)] if target.interpreting() else [],
    )
    per_row = {name: jax.ShapeDtypeStruct((rows,), dtype) for name, dtype in dtypes.items()}
    with jax.enable_x64(False):
        results, *_ = plgpu.kernel(
            sample,
            out_type=[per_row, *all_reduce.output_types(rows)],
            scratch_types={"scratch": scratch},
            compiler_params=_COMPILER_PARAMS,
            **_launch_shape(plan, rows),
        )(values, *settings)
    _, draw = vary_alike((values, Draw(**results)))
    return draw


def _launch_shape(plan: Plan, rows: int) -> dict[str, Any]:
    shape: dict[str, Any] = {"grid": (rows,), "grid_names": ("row",)}
    if plan.blocks > 1:
        shape |= {"cluster": (plan.blocks,), "cluster_names": ("block",)}
    if plan.warpgroups > 1:
        shape |= {"num_threads": plan.warpgroups, "thread_name": "warpgroup"}
    return shape


def _position(plan: Plan) -> tuple[jax.Array, jax.Array, jax.Array]:
    """This warpgroup's row, its number among the row's workers, and its number in its block."""
    block = per_thread.cluster_rank("block") if plan.blocks > 1 else jnp.int32(0)
    warpgroup = lax.axis_index("warpgroup") if plan.warpgroups > 1 else jnp.int32(0)
    return lax.axis_index("row"), warpgroup * plan.blocks + block, warpgroup


def _read_settings(refs: Settings, row: jax.Array, off: tuple[str, ...]) -> Settings:
    def read(ref: Any, *rest: int) -> jax.Array:
        return ref[(row if ref.shape[0] > 1 else 0, *rest)]

    words = range(refs.seed.shape[1])
    own = Settings._make([*map(read, refs[:-1]), tuple(read(refs.seed, i) for i in words)])
    return own._replace(**{name: jnp.zeros_like(getattr(own, name)) for name in off})
