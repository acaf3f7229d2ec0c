"""Applies a function to large arrays a block at a time, so that its temporaries stay small."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.sizes import cdiv


def map_blocks(
    f: Callable[..., jax.Array], *arrays: jax.Array, most: int, out_axis: int = 0
) -> jax.Array:
    """Computes ``f(*arrays)`` from blocks of at most `most` entries of the arrays' first axis.

    `f` must treat those entries separately, and give one result for each along `out_axis`. The
    last block overlaps the one before it, so that `f` is compiled for one shape.
    """
    length = len(arrays[0])
    count = cdiv(length, max(most, 1))
    if count <= 1:
        return f(*arrays)
    size = cdiv(length, count)

    def block(start: jax.Array | int) -> jax.Array:
        return f(*(lax.dynamic_slice_in_dim(a, start, size) for a in arrays))

    def add_block(i: jax.Array, out: jax.Array) -> jax.Array:
        start = jnp.minimum(i * size, length - size)
        return lax.dynamic_update_slice_in_dim(out, block(start), start, out_axis)

    first = jax.eval_shape(lambda: block(0))
    shape = (*first.shape[:out_axis], length, *first.shape[out_axis + 1 :])
    return lax.fori_loop(0, count, add_block, jnp.zeros(shape, first.dtype))
