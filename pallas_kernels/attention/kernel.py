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
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention.head_ops import apply_gate
from pallas_kernels.attention.join import join
from pallas_kernels.attention.new_token import NewToken, Vector, padded
from pallas_kernels.attention.plan import TILE, Plan
from pallas_kernels.attention.reference import Inputs, Options, Results, count_heads
from pallas_kernels.attention.share import Share
from pallas_kernels.attention.slabs import slab_starts, slabs
from pallas_kernels.attention.softmax import LOG2_E, MATRIX, Sums
from pallas_kernels.attention.stream import Stream
from pallas_kernels.mosaic.helpers import SLAB, SWIZZLED, Index, loop, store
from pallas_kernels.sizes import pad_to_multiple


@functools.partial(jax.jit, static_argnames=("plan", "options"))
def decode_attention(inputs: Inputs, plan: Plan, options: Options) -> Results:
    """As `reference.decode_attention`."""
    qkv, keys, values = inputs[:3]
    batch, kv_heads, _, head_dim = inputs.rows_shape
    group = count_heads(qkv, keys, options.append) // kv_heads
    if inputs.sinks is not None:
        sinks = pad_to_multiple(inputs.sinks.reshape(kv_heads, group), padded(group))
        inputs = inputs._replace(sinks=sinks)
    blocks = plan.splits, batch, kv_heads
    out_type = [jax.ShapeDtypeStruct((*blocks, group, head_dim), qkv.dtype)]
    if plan.splits > 1:
        shapes = out_type[0].shape, (*blocks, padded(group))
        out_type = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    operand = functools.partial(plgpu.SMEM, dtype=qkv.dtype, transforms=SWIZZLED)
    scratch: dict[str, Any] = {
        "keys_ring": Stream.scratch(keys, plan.stages),
        "values_ring": Stream.scratch(values, plan.stages),
        "queries_smem": operand((len(slab_starts(head_dim)), padded(group), SLAB)),
        "weights_smem": operand((padded(group), TILE)),
    }
    arrays, tree = jax.tree.flatten(inputs)
    del arrays[1:3]  # The kernel reaches the cache through `launch`.

    def kernel(cache_gmem: list[Any], *refs: Any, **scratch: Any) -> None:
        gmem = jax.tree.unflatten(tree, [refs[0], *cache_gmem, *refs[1 : len(arrays)]])
        means_gmem, *log_masses_gmem = refs[len(arrays) :]
        share = Share(gmem.lengths, gmem.pages, inputs.rows_shape, plan.splits, options.window)
        means, log_masses = _Block(share, gmem, options, scratch).attend(group).finish()
        at = share.split, share.row, share.kv_head
        for i, mean in enumerate(_columns(means, group)):
            # The join is linear, so each split can apply the gate to its own part.
            head = None if gmem.gate is None else gmem.gate.at[share.row, share.kv_head * group + i]
            _store_head(means_gmem.at[at].at[i], mean, head)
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
        )(*arrays)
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

    def __init__(self, share: Share, gmem: Inputs, options: Options, scratch: Any) -> None:
        self.share, self.gmem, self.append = share, gmem, options.append
        self.scale = options.scale or gmem.keys.shape[-1] ** -0.5
        self.keys = Stream(share, gmem.keys, *scratch["keys_ring"])
        self.values = Stream(share, gmem.values, *scratch["values_ring"])
        self.queries_smem, self.weights_smem = scratch["queries_smem"], scratch["weights_smem"]

    def attend(self, group: int) -> Sums:
        """Goes through the block's tokens."""
        share = self.share
        self._fetch(0)
        token = NewToken(share, group, self.gmem, self.append)
        # Rope comes after the first copies have started, and runs while they are in flight.
        loop(1, jnp.minimum(share.iterations, self.keys.stages), self._fetch)
        for slab, queries in enumerate(token.query_slabs()):
            self.queries_smem[slab] = queries
        plgpu.commit_smem()
        add_tile = functools.partial(self._add_tile, token.key(), token.value())
        sums = Sums.empty(padded(group), self.queries_smem.shape[0])
        if self.gmem.sinks is not None:
            sums = sums.with_sinks(self.gmem.sinks.at[share.kv_head], share.split == 0)
        sums = lax.fori_loop(jnp.int32(0), share.iterations, add_tile, sums)

        if share.splits > 1:  # A block with no tokens must still wait for its first copies.

            @pl.when(share.iterations == 0)
            def _() -> None:
                self.keys.wait(0)
                self.values.wait(0)

        return sums

    def _fetch(self, i: Index) -> None:
        self.keys.fetch(i)
        self.values.fetch(i)

    def _add_tile(self, key: Vector | None, value: Vector | None, i: Index, sums: Sums) -> Sums:
        scores = self._scores(self.keys.acquire(i, key))
        self.keys.release(i)
        sums, weights = sums.weigh(self._mask(i, scores))
        sums = sums.add(self._mix(self.values.acquire(i, value), weights))
        self.values.release(i)
        return sums

    def _scores(self, keys_smem: list[Any]) -> jax.Array:
        def multiply(scores_ref: Any) -> jax.Array:
            for slab, slab_smem in enumerate(keys_smem):
                plgpu.wgmma(scores_ref, slab_smem, self.queries_smem.at[slab].T)
            return scores_ref[...]

        heads = self.queries_smem.shape[1]
        scores = pl.run_scoped(multiply, plgpu.ACC((TILE, heads), jnp.float32))
        return scores * (LOG2_E * self.scale)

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


def _columns(matrix: jax.Array, count: int) -> Iterator[jax.Array]:
    """The first columns. Pallas cannot slice one column, so a masked sum gets it."""
    column = plgpu.broadcasted_iota(jnp.int32, matrix.shape, 1, layout=MATRIX)
    for i in range(count):
        yield lax.select(column == i, matrix, jnp.zeros_like(matrix)).sum(axis=1)


def _store_head(head_gmem: Any, mean: jax.Array, gate_gmem: Any | None) -> None:
    """Applies any gate to a head's mean, which comes slab after slab, and stores it."""
    pieces: Any = [(slice(None), mean)]
    if len(mean) > (head_dim := head_gmem.shape[0]):
        places = (pl.ds(start, SLAB) for start in slab_starts(head_dim))
        pieces = zip(places, slabs(mean), strict=True)
    for place, piece in pieces:
        if gate_gmem is not None:
            gate = plgpu.load(gate_gmem.at[place], layout=MATRIX.reduce(1), optimized=False)
            piece = apply_gate(piece, gate)
        store(head_gmem.at[place], piece.astype(head_gmem.dtype))
