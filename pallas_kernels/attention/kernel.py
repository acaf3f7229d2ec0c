"""Launches the decode-attention kernel: a grid of blocks (block.py), and then any join."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention.block import Block
from pallas_kernels.attention.cluster_join import ClusterJoin
from pallas_kernels.attention.join import join
from pallas_kernels.attention.new_token import padded
from pallas_kernels.attention.pipeline import Pipeline
from pallas_kernels.attention.plan import TILE, Plan
from pallas_kernels.attention.reference import Inputs, Options, Results, count_heads
from pallas_kernels.attention.share import Share
from pallas_kernels.attention.slabs import slab_starts
from pallas_kernels.attention.sm80 import Sm80Pipeline
from pallas_kernels.attention.sm90 import Sm90Pipeline
from pallas_kernels.mosaic import overlap
from pallas_kernels.mosaic.helpers import SLAB, SWIZZLED, store
from pallas_kernels.sizes import pad_to_multiple

_PIPELINES: dict[str, type[Pipeline]] = {"sm90": Sm90Pipeline, "sm80": Sm80Pipeline}


@functools.partial(jax.jit, static_argnames=("plan", "options"))
def decode_attention(inputs: Inputs, plan: Plan, options: Options) -> Results:
    """As `reference.decode_attention`."""
    qkv, keys, values = inputs[:3]
    batch, kv_heads, _, head_dim = inputs.rows_shape
    group = count_heads(qkv, keys, options.append) // kv_heads
    if inputs.sinks is not None:
        sinks = pad_to_multiple(inputs.sinks.reshape(kv_heads, group), padded(group))
        inputs = inputs._replace(sinks=sinks)
    blocks, slab_count = (plan.splits, batch, kv_heads), len(slab_starts(head_dim))
    out_type, gate = [jax.ShapeDtypeStruct((*blocks, group, head_dim), qkv.dtype)], inputs.gate
    cluster = ClusterJoin(plan.splits, group, head_dim) if plan.clustered else None
    if cluster:
        out_type = [jax.ShapeDtypeStruct((batch, kv_heads * group, head_dim), qkv.dtype)]
    elif plan.splits > 1:  # A block stores its sums as it holds them, and the join does the rest.
        shapes = (*blocks, slab_count * SLAB, padded(group)), (*blocks, padded(group))
        out_type = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
        inputs = inputs._replace(gate=None)
    kind = _PIPELINES[plan.pipeline]
    queries_shape = slab_count, padded(group), SLAB
    scratch = {
        **kind.scratch(keys, plan.stages, padded(group)),
        "queries_smem": plgpu.SMEM(queries_shape, qkv.dtype, transforms=SWIZZLED),
        "inbox_smem": cluster and cluster.scratch(),
    }
    ring_bytes = 2 * plan.stages * slab_count * SLAB * TILE * keys.dtype.itemsize
    if (spare := overlap.least_shared_bytes(math.prod(blocks)) - ring_bytes) > 0:
        scratch["spare_smem"] = plgpu.SMEM((spare,), jnp.uint8)
    arrays, tree = jax.tree.flatten(inputs)
    # A cache that is only read is an input like the others: else jax 0.11 would copy it.
    updated = [arrays.pop(1), arrays.pop(1)] if options.append else []

    def kernel(
        cache_gmem: list[Any], *refs: Any, queries_smem: Any, inbox_smem: Any, **buffers: Any
    ) -> None:
        if cluster:
            cluster.start(inbox_smem)
        overlap.wait()
        gmem = jax.tree.unflatten(tree, [refs[0], *cache_gmem, *refs[1 : len(arrays)]])
        means_gmem, *log_masses_gmem = refs[len(arrays) :]
        share = Share(gmem.lengths, gmem.pages, inputs.rows_shape, plan, options)
        pipeline = kind(share, (gmem.keys, gmem.values), buffers)
        block = Block(share, pipeline, gmem, options, group, queries_smem)
        means, log_masses = block.attend().finish()
        at = share.split, share.row, share.kv_head
        if cluster:
            cluster.finish(share, (means, log_masses), inbox_smem, gmem.gate, means_gmem)
        elif log_masses_gmem:
            store(means_gmem.at[at], means)
            store(log_masses_gmem[0].at[at], log_masses)
        else:
            block.store_means(means_gmem.at[at], means)

    def launch(refs: Any) -> None:
        results = plgpu.kernel(
            functools.partial(kernel, refs[: len(updated)]),
            out_type=out_type,
            scratch_types=scratch,
            grid=(batch * kv_heads if cluster else math.prod(blocks),),
            grid_names=("block",),
            cluster=(plan.splits,) if cluster else (),
            cluster_names=("rank",) if cluster else (),
            kernel_name=kind.name,
        )(*arrays)
        for ref, result in zip(refs[len(updated) :], results, strict=True):
            ref[...] = result

    # This updates the cache in place. So would `jax.new_ref`, which fails inside `custom_jvp`.
    unset = [jnp.zeros(t.shape, t.dtype) for t in out_type]
    results = pl.run_state(launch)([*updated, *unset])
    keys, values, means, *log_masses = results if updated else (keys, values, *results)
    if log_masses:
        out = jax.ShapeDtypeStruct((batch * kv_heads, group, head_dim), qkv.dtype)
        means = join(lax.collapse(means, 1, 3), lax.collapse(log_masses[0], 1, 3), gate, out)
    return means.reshape(batch, -1, head_dim), keys, values
