"""Joins the results of the blocks that shared a row's tokens, in a fixed order.

This is a kernel for the sake of compile time. XLA would fuse the same arithmetic anew for each
layer of a model, which takes seconds; Mosaic compiles a kernel once, however often it is called.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.attention.head_ops import apply_gate
from pallas_kernels.mosaic import per_thread
from pallas_kernels.mosaic.bit_fields import divide, u32
from pallas_kernels.mosaic.helpers import SLAB


def join(
    means: jax.Array, log_masses: jax.Array, gate: jax.Array | None, out: jax.ShapeDtypeStruct
) -> jax.Array:
    """The mean of the splits' means, weighted by their masses. A thread computes one element.

    Args:
        means: float32 ``[splits, key heads, slabs * SLAB, padded group]``, from `Sums.finish`.
        log_masses: float32 ``[splits, key heads, padded group]``, to the base 2.
        gate: Like the result, which its sigmoid multiplies.
        out: The result's type, ``[key heads, group, head_dim]``, with the key heads of all rows.
    """
    (splits, _, rows, padded_group), (_, group, head_dim) = means.shape, out.shape
    count, overlap = means.size // splits, rows - head_dim

    def kernel(means_gmem: Any, log_masses_gmem: Any, *refs: Any) -> None:
        (*gate_gmem, out_gmem), index = refs, per_thread.grid_ids()
        key_head_and_row, head = divide(index, padded_group)
        key_head, row = divide(key_head_and_row, rows)
        is_wanted, feature = head < u32(group), row
        if overlap:  # The last slab starts with features of the one before it.
            is_wanted &= (row < u32(rows - SLAB)) | (row >= u32(rows - SLAB + overlap))
            feature = lax.select(row < u32(rows - SLAB), row, row - u32(overlap))
        own_head = key_head * u32(group) + jnp.minimum(head, u32(group - 1))
        place, mass_place = own_head * u32(head_dim) + feature, key_head * u32(padded_group) + head
        logs = [per_thread.load(log_masses_gmem, i, mass_place)[0] for i in range(splits)]
        parts = [per_thread.load(means_gmem, i, index)[0] for i in range(splits)]
        own_gate = per_thread.load(gate_gmem[0], 0, place)[0] if gate_gmem else None
        peak = functools.reduce(lax.max, logs)
        masses = [lax.exp2(log - peak) for log in logs]
        total = functools.reduce(lax.add, map(lax.mul, masses, parts))
        mean = apply_gate(total / functools.reduce(lax.add, masses), own_gate)
        per_thread.store(out_gmem, per_thread.spread(0, u32), place, [mean], is_wanted)

    flat = jax.ShapeDtypeStruct((1, out.size), out.dtype)
    grid = {"block": count // per_thread.THREADS}  # A slab of eight heads fills four blocks.
    arrays = [lax.collapse(means, 1), lax.collapse(log_masses, 1)]
    arrays += [] if gate is None else [gate.reshape(flat.shape)]
    return per_thread.launch(kernel, flat, grid, "join_attention")(*arrays).reshape(out.shape)
