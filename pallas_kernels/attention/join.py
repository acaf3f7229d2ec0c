"""Joins the results of the blocks that shared a row's tokens, in a fixed order.

This is a kernel for the sake of compile time. XLA would fuse the same arithmetic anew for each
layer of a model, which takes seconds; Mosaic compiles a kernel once, however often it is called.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from pallas_kernels.mosaic import per_thread
from pallas_kernels.mosaic.bit_fields import divide, u32
from pallas_kernels.sizes import cdiv


def join(means: jax.Array, log_masses: jax.Array, dtype: DTypeLike) -> jax.Array:
    """The mean of the splits' means, weighted by their masses. A thread computes one element.

    Args:
        means: float32 ``[splits, ..., group, head_dim]``, from `Sums.finish`.
        log_masses: float32 ``[splits, ..., padded group]``, to the base 2.
        dtype: Of the result, ``[..., group, head_dim]``.
    """
    splits, *_, group, head_dim = means.shape
    count, padded_group = means.size // splits, log_masses.shape[-1]

    def kernel(means_gmem: Any, log_masses_gmem: Any, out_gmem: Any) -> None:
        index = per_thread.grid_ids()
        element = jnp.minimum(index, u32(count - 1))
        key_head, head = divide(divide(element, head_dim)[0], group)
        own_head = key_head * u32(padded_group) + head
        logs = [per_thread.load(log_masses_gmem, i, own_head)[0] for i in range(splits)]
        parts = [per_thread.load(means_gmem, i, element)[0] for i in range(splits)]
        peak = functools.reduce(lax.max, logs)
        masses = [lax.exp2(log - peak) for log in logs]
        total = functools.reduce(lax.add, map(lax.mul, masses, parts))
        mean = total / functools.reduce(lax.add, masses)
        per_thread.store(out_gmem, per_thread.spread(0, u32), element, [mean], index < u32(count))

    out_type = jax.ShapeDtypeStruct((1, count), dtype)
    grid = {"block": cdiv(count, per_thread.THREADS)}
    launch = per_thread.launch(kernel, out_type, grid, "join_attention")
    return launch(lax.collapse(means, 1), lax.collapse(log_masses, 1)).reshape(means.shape[1:])
