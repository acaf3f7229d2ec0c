"""The choice between jnp and the kernel, which saves a launch for one row."""

import functools

import jax

from pallas_kernels.dispatch import Implementation, dispatch, why_unsupported_dtype
from pallas_kernels.post_norm.reference import PostNorm, add_normed

_THREADS = 128
_MOST_FEATURES = 8192  # A block holds the row in registers.


def suits_post_norm_kernel(x: jax.Array) -> bool:
    if jax.export.is_symbolic_dim(x.size) or why_unsupported_dtype(x):
        return False
    return 0 < x.size == x.shape[-1] <= _MOST_FEATURES and x.size % _THREADS == 0


@functools.partial(jax.jit, static_argnames="implementation")
def add_normed_row(
    x: jax.Array, y: jax.Array, norm: PostNorm, implementation: Implementation | None = None
) -> jax.Array:
    """`add_normed`, for an x that `suits_post_norm_kernel`."""

    def on_kernel(x: jax.Array, y: jax.Array, norm: PostNorm) -> jax.Array:
        from pallas_kernels.post_norm import kernel

        return kernel.add_normed(x.ravel(), y.ravel(), norm).reshape(x.shape)

    return dispatch("post_norm", implementation, add_normed, on_kernel)(x, y, norm)
