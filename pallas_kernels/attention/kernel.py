"""The decode-attention kernel for Hopper.

A block is one warpgroup. It takes one row, one key head with its group of query heads, and a share
of the row's tokens (share.py). The few heads are the narrow right operand of both products:

    scores[token, head]  = keys[token, :] @ queries[head, :].T      stream.py, new_token.py
    weights              = 2 ** (scores - peak)                     softmax.py
    sums[feature, head] += values[:, feature].T @ weights[:, head]

Pallas's automatic barriers stay on. They delay a copy into a stage, or a store of the next weights,
until all four warps have finished the wgmmas that read the old contents.
"""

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
from pallas_kernels.attention.reference import Inputs, Results
from pallas_kernels.attention.share import Share
from pallas_kernels.attention.softmax import MATRIX, Sums
from pallas_kernels.attention.stream import Stream
from pallas_kernels.mosaic.helpers import SLAB, SWIZZLED, Index, loop, store


@functools.partial(jax.jit, static_argnames=("window", "plan", "scale"))
def decode_attention(
    inputs: Inputs, plan: Plan, window: int | None, scale: float | None
) -> Results:
    """As `reference.decode_attention`."""
    qkv, keys, values, lengths, cos, sin, pages = inputs
    batch, kv_heads, _, head_dim = inputs.rows_shape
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

    def kernel(cache_gmem: list[Any], *refs: Any, **scratch: Any) -> None:
        qkv_gmem, lengths_gmem, cos_gmem, sin_gmem, *others = refs
        pages_gmem = None if pages is None else others.pop(0)
        means_gmem, *log_masses_gmem = others
        share = Share(lengths_gmem, pages_gmem, inputs.rows_shape, plan.splits, window)
        block = _Block(share, scale or head_dim**-0.5, cache_gmem, scratch)
        means, log_masses = block.attend(group, qkv_gmem, cos_gmem, sin_gmem).finish()
        at = share.split, share.row, share.kv_head
        _store_columns(means_gmem.at[at], means)
        if log_masses_gmem:
            store(log_masses_gmem[0].at[at], log_masses)

    def launch(refs: Any) -> None:
        results = plgpu.kernel(
            functools.partial(kernel, refs[:2]),
            out_type=out_type,
            scratch_types=scratch,
            grid=(math.prod(blocks),),
            grid_names=("block",),
            kernel_name="decode_attention",
        )(*jax.tree.leaves((qkv, lengths, cos, sin, pages)))
        for ref, result in zip(refs[2:], results, strict=True):
            ref[...] = result

    # This updates the cache in place. So would `jax.new_ref`, which fails inside `custom_jvp`.
    unset = [jnp.zeros(t.shape, t.dtype) for t in out_type]
    keys, values, means, *log_masses = pl.run_state(launch)([keys, values, *unset])
    if log_masses:
        means = join(means, log_masses[0], qkv.dtype)
    return means.reshape(batch, -1, head_dim), keys, values


class _Block:
    """One block of the grid."""

    def __init__(self, share: Share, scale: float, cache_gmem: list[Any], scratch: Any) -> None:
        self.share, self.scale = share, scale
        self.keys = Stream(share, cache_gmem[0], *scratch["keys_ring"])
        self.values = Stream(share, cache_gmem[1], *scratch["values_ring"])
        self.queries_smem, self.weights_smem = scratch["queries_smem"], scratch["weights_smem"]

    def attend(self, group: int, *token_gmem: Any) -> Sums:
        """Goes through the block's tokens. `token_gmem` is qkv, cos and sin."""
        share = self.share
        self._fetch(0)
        token = NewToken(share, group, *token_gmem)
        # Rope comes after the first copies have started, and runs while they are in flight.
        loop(1, jnp.minimum(share.iterations, self.keys.stages), self._fetch)
        for slab, queries in enumerate(slabs(token.rotated_queries())):
            self.queries_smem[slab] = queries
        plgpu.commit_smem()
        add_tile = functools.partial(self._add_tile, token.rotated_key(), token.value)
        empty = Sums.empty(padded(group), len(token.key))
        sums = lax.fori_loop(jnp.int32(0), share.iterations, add_tile, empty)

        if share.splits > 1:  # A block with no tokens must still wait for its first copies.

            @pl.when(share.iterations == 0)
            def _() -> None:
                self.keys.wait(0)
                self.values.wait(0)

        return sums

    def _fetch(self, i: Index) -> None:
        self.keys.fetch(i)
        self.values.fetch(i)

    def _add_tile(self, new_key: jax.Array, new_value: jax.Array, i: Index, sums: Sums) -> Sums:
        scores = self._scores(self.keys.acquire(i, new_key))
        self.keys.release(i)
        sums, weights = sums.weigh(self._mask(i, scores))
        sums = sums.add(self._mix(self.values.acquire(i, new_value), weights))
        self.values.release(i)
        return sums

    def _scores(self, keys_smem: list[Any]) -> jax.Array:
        def multiply(scores_ref: Any) -> jax.Array:
            for slab, slab_smem in enumerate(keys_smem):
                plgpu.wgmma(scores_ref, slab_smem, self.queries_smem.at[slab].T)
            return scores_ref[...]

        heads = self.queries_smem.shape[1]
        scores = pl.run_scoped(multiply, plgpu.ACC((TILE, heads), jnp.float32))
        return scores * (math.log2(math.e) * self.scale)

    def _mask(self, i: Index, scores: jax.Array) -> jax.Array:
        offset = plgpu.broadcasted_iota(jnp.int32, scores.shape, 0, layout=MATRIX)
        slot = offset + self.share.first_slot(i)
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
    """Stores the first columns as rows. Pallas cannot slice one column, so a masked sum gets it."""
    column = plgpu.broadcasted_iota(jnp.int32, matrix.shape, 1, layout=MATRIX)
    for i in range(rows_gmem.shape[0]):
        picked = lax.select(column == i, matrix, jnp.zeros_like(matrix)).sum(axis=1)
        store(rows_gmem.at[i], picked.astype(rows_gmem.dtype))
