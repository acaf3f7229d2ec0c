"""The kernel's tile, and the shapes that it takes. Any JAX can import this file."""

import jax

from pallas_kernels import target
from pallas_kernels.dispatch import why_unsupported_dtype

TILE = 64  # Queries in a block, and keys in an iteration.


def why_no_kernel(q: jax.Array) -> str | None:
    time, _, head_dim = q.shape
    if target.compute_capability() != target.HOPPER:
        return "the kernel needs Hopper"
    if time % TILE or head_dim not in (64, 128):
        return f"the kernel takes tiles of {TILE} tokens and heads of 64 or 128, not {q.shape}"
    return why_unsupported_dtype(q)
