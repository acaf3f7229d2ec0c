"""An adapter's change to one row's product, as a bias for that product."""

import functools

import jax
import jax.numpy as jnp

from pallas_kernels import target
from pallas_kernels.dispatch import dispatch, why_unsupported_dtype
from pallas_kernels.norm import rms_norm

# A thread holds its share of `a` in registers, and of x and the norm, each like 8 more rows.
_MOST_RANKS, _MOST_ENTRIES = 64, 700_000


def reference_lora_bias(
    x: jax.Array,
    a: jax.Array,
    b: jax.Array,
    norm: jax.Array | None,
    bias: jax.Array | None,
    epsilon: float,
) -> jax.Array:
    """``b @ a @ rms_norm(x, norm) + bias``, summed and returned in float32 at least.

    Args:
        x: ``[K]``.
        a: ``[rank, K]``, in the dtype of `x`.
        b: ``[N, rank]``, likewise.
        norm: ``[K]``, or None for no norm.
        bias: ``[N]`` or None.
        epsilon: The norm's.
    """
    wide = jnp.promote_types(x.dtype, jnp.float32)
    dot = functools.partial(jnp.dot, precision="highest", preferred_element_type=wide)
    y = dot(b.astype(wide), dot(a, x if norm is None else rms_norm(x, norm, epsilon)))
    return y if bias is None else y + bias


@functools.partial(jax.jit, static_argnames=("epsilon", "parts"))
def lora_bias(
    x: jax.Array,
    a: jax.Array,
    b: jax.Array,
    norm: jax.Array | None,
    bias: jax.Array | None,
    epsilon: float,
    parts: tuple[int, ...],
) -> jax.Array:
    """As `reference_lora_bias`; in one launch on Hopper, where the shapes suit the kernel.

    `b` is block-diagonal: `parts` has each block's outputs, and the blocks have equal ranks.
    """

    def on_kernel(*arrays: jax.Array) -> jax.Array:
        from pallas_kernels.lora import kernel

        return kernel.lora_bias(*arrays, epsilon=epsilon, parts=parts)

    on_xla = functools.partial(reference_lora_bias, epsilon=epsilon)
    rank, k = len(a) // len(parts), len(x)
    entries = (rank + (8 if norm is None else 16)) * k
    fits = k % 8 == rank % 8 == 0 and 0 < rank <= _MOST_RANKS and entries <= _MOST_ENTRIES
    has_dtypes = why_unsupported_dtype(x) is None and a.dtype == b.dtype == x.dtype
    is_hopper = target.compute_capability() == target.HOPPER and not target.interpreting()
    run = dispatch("matmul", None, on_xla, on_kernel, worthwhile=fits and has_dtypes and is_hopper)
    return run(x, a, b, norm, bias)
