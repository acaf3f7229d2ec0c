"""Counting sizes and rounding them up, and arrays with them."""

from typing import Any

import jax
import jax.numpy as jnp


def cdiv(a: int, b: int) -> int:
    """``a / b``, rounded up."""
    return -(-a // b)


def next_power_of_2(least: int) -> int:
    return 1 << (least - 1).bit_length()


def nbytes(tree: Any) -> int:
    """Of a pytree of arrays, or of their shapes."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def pad_to_multiple(x: jax.Array, multiple: int, axis: int = -1) -> jax.Array:
    """Appends zeros along `axis` until its length is a multiple of `multiple`."""
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, -x.shape[axis] % multiple)
    return jnp.pad(x, widths) if widths[axis][1] else x
