"""Rounding sizes up, and arrays with them."""

import jax
import jax.numpy as jnp


def cdiv(a: int, b: int) -> int:
    """``a / b``, rounded up."""
    return -(-a // b)


def pad_to_multiple(x: jax.Array, multiple: int, axis: int = -1) -> jax.Array:
    """Appends zeros along `axis` until its length is a multiple of `multiple`."""
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, -x.shape[axis] % multiple)
    return jnp.pad(x, widths) if widths[axis][1] else x
