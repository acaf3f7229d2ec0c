"""The decode-attention kernel for Hopper.

A block is one warpgroup. It takes one row, one key head with its group of query heads, and a share
of the row's tokens (share.py). The few heads are the narrow right operand of both products:

    scores[token, head]  = keys[token, :] @ queries[head, :].T      stream.py, new_token.py
    weights              = 2 ** (scores - peak)                     softmax.py
    sums[feature, head] += values[:, feature].T @ weights[:, head]

Pallas's automatic barriers stay on. They are what holds a copy into a stage, or a store of the
next weights, until all four warps have finished the wgmmas that read the old contents.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention.join import join
from pallas_kernels.attention.new_token import NewToken, padded, slabs
from pallas_kernels.attention.plan import TILE, Plan
from pallas_kernels.attention.share import Share
from pallas_kernels.attention.softmax import MATRIX, Sums
from pallas_kernels.attention.stream import Stream
from pallas_kernels.mosaic.helpers import SLAB, SWIZZLED, Index, loop, store


@functools.partial(jax.jit, static_argnames=("window", "plan", "scale"))
def decode_attention(
    qkv: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    lengths: jax.Array,
    cos: jax.Array,
    sin: jax.Array,
    window: int | None,
    plan: Plan,
    scale: float | None = None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """As `reference.decode_attention`."""
    batch, kv_heads, _, head_dim = keys.shape
    group = qkv.shape[1] // kv_heads - 2
    blocks = plan.splits, batch, kv_heads
    out_type = [jax.ShapeDtypeStruct((*blocks, group, head_dim), qkv.dtype)]
    if plan.splits > 1:
        shapes = out_type[0].shape, (*blocks, padded(group))
        out_type = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    operand = functools.partial(plgpu.SMEM, dtype=qkv.dtype, transforms=SWIZZLED)
    scratch: dict[str, Any] = {
        "keys_ring": Stream.scratch(keys, plan.stages),
        "values_ring": Stream.scratch(values, plan.stages),
        "queries_smem": operand((head_dim // SLAB, padded(group), SLAB)),
        "weights_smem": operand((padded(group), TILE)),
    }

    def launch(refs: Any) -> None:
        keys_ref, values_ref, *result_refs = refs
        results = plgpu.kernel(
            functools.partial(_kernel, plan, window, scale or head_dim**-0.5, keys_ref, values_ref),
            out_type=out_type,
            scratch_types=scratch,
            grid=(math.prod(blocks),),
            grid_names=("block",),
            kernel_name="decode_attention",
        )(qkv, lengths, cos, sin)
        for ref, result in zip(result_refs, results, strict=True):
            ref[...] = result

    # This updates the cache in place. So would `jax.new_ref`, which fails inside `custom_jvp`.
    unset = [jnp.zeros(t.shape, t.dtype) for t in out_type]
    keys, values, means, *log_masses = pl.run_state(launch)([keys, values, *unset])
    if log_masses:
        means = join(means, log_masses[0], qkv.dtype)
    return means.reshape(batch, -1, head_dim), keys, values


def _kernel(
    plan: Plan,
    window: int | None,
    scale: float,
    keys_gmem: Any,
    values_gmem: Any,
    qkv_gmem: Any,
    lengths_gmem: Any,
    cos_gmem: Any,
    sin_gmem: Any,
    means_gmem: Any,
    log_masses_gmem: Any = None,
    *,
    keys_ring: Any,
    values_ring: Any,
    queries_smem: Any,
    weights_smem: Any,
) -> None:
    group, head_dim = means_gmem.shape[-2:]
    share = Share.here(lengths_gmem, keys_gmem.shape, plan.splits, window)
    keys, values = Stream(share, keys_gmem, *keys_ring), Stream(share, values_gmem, *values_ring)
    _fetch(keys, values, 0)
    token = NewToken.load(share, group, qkv_gmem, cos_gmem, sin_gmem)
    # Rope comes after the first copies have started, and runs while they are on their way.
    loop(1, jnp.minimum(share.steps, plan.stages), functools.partial(_fetch, keys, values))
    for slab, queries in enumerate(slabs(token.rotated_queries())):
        queries_smem[slab] = queries
    plgpu.commit_smem()

    block = _Block(
        share, keys, values, token.rotated_key(), token.value, queries_smem, weights_smem, scale
    )
    sums = lax.fori_loop(jnp.int32(0), share.steps, block.step, Sums.empty(padded(group), head_dim))

    if plan.splits > 1:  # A block with no tokens must still outlast its first copies.

        @pl.when(share.steps == 0)
        def _() -> None:
            keys.wait(0)
            values.wait(0)

    means, log_masses = sums.finish()
    at = share.split, share.row, share.kv_head
    _store_columns(means_gmem.at[at], means)
    if log_masses_gmem is not None:
        store(log_masses_gmem.at[at], log_masses)


def _fetch(keys: Stream, values: Stream, step: Index) -> None:
    keys.fetch(step)
    values.fetch(step)


@dataclasses.dataclass
class _Block:
    """What the steps of a block work on."""

    share: Share
    keys: Stream
    values: Stream
    new_key: jax.Array
    new_value: jax.Array
    queries_smem: Any
    weights_smem: Any
    scale: float

    def step(self, step: Index, sums: Sums) -> Sums:
        scores = self._scores(self.keys.acquire(step, self.new_key))
        self.keys.release(step)
        sums, weights = sums.weigh(self._mask(step, scores))
        sums = sums.add(self._mix(self.values.acquire(step, self.new_value), weights))
        self.values.release(step)
        return sums

    def _scores(self, keys_smem: list[Any]) -> jax.Array:
        def multiply(scores_ref: Any) -> jax.Array:
            for slab, slab_smem in enumerate(keys_smem):
                plgpu.wgmma(scores_ref, slab_smem, self.queries_smem.at[slab].T)
            return scores_ref[...]

        heads = self.queries_smem.shape[1]
        scores = pl.run_scoped(multiply, plgpu.ACC((TILE, heads), jnp.float32))
        return scores * (math.log2(math.e) * self.scale)

    def _mask(self, step: Index, scores: jax.Array) -> jax.Array:
        offset = plgpu.broadcasted_iota(jnp.int32, scores.shape, 0, layout=MATRIX)
        slot = offset + self.share.first_slot(step)
        seen = (slot >= self.share.oldest) & (slot <= self.share.newest)
        return lax.select(seen, scores, jnp.full_like(scores, -jnp.inf))

    def _mix(self, values_smem: list[Any], weights: jax.Array) -> list[jax.Array]:
        def multiply(*sum_refs: Any) -> list[jax.Array]:
            for sum_ref, slab_smem in zip(sum_refs, values_smem, strict=True):
                plgpu.wgmma(sum_ref, slab_smem.T, self.weights_smem.T)
            return [sum_ref[...] for sum_ref in sum_refs]

        rounded = plgpu.layout_cast(weights.astype(self.weights_smem.dtype), MATRIX)
        self.weights_smem.T[...] = rounded
        plgpu.commit_smem()
        accumulator = plgpu.ACC((SLAB, weights.shape[1]), jnp.float32)
        return pl.run_scoped(multiply, *[accumulator] * len(values_smem))


def _store_columns(rows_gmem: Any, matrix: jax.Array) -> None:
    """Stores the first columns of `matrix` as rows. A sum picks each out: no slice is so narrow."""
    column = plgpu.broadcasted_iota(jnp.int32, matrix.shape, 1, layout=MATRIX)
    for i in range(rows_gmem.shape[0]):
        picked = lax.select(column == i, matrix, jnp.zeros_like(matrix)).sum(axis=1)
        store(rows_gmem.at[i], picked.astype(rows_gmem.dtype))
