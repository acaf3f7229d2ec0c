"""A decoding step's routing: the norm, the router's product and the choice, in one launch."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels import target
from pallas_kernels.dispatch import Implementation, dispatch, why_unsupported_dtype
from pallas_kernels.gemm.fusion import Fusion
from pallas_kernels.router.reference import Routed, top_experts
from pallas_kernels.sizes import cdiv

BLOCKS, WARPS = 8, 16  # In a token's cluster, and in each of its blocks.
CHUNK = 256  # The inputs in a warp's load.
_MOST_TOKENS = 16  # One wave of clusters.
_MOST_LOADS = 16  # A thread holds all its weights in registers.


def has_router_kernel(
    x: jax.Array, weight: jax.Array, chosen: int, implementation: Implementation | None
) -> bool:
    """Whether `route` would take its kernel on a GPU."""
    (experts, k), can_run = weight.shape, target.jax_has_kernels() and not target.interpreting()
    return (
        can_run
        and implementation != "xla"
        and target.compute_capability() == target.HOPPER
        and why_unsupported_dtype(x) is None
        and weight.dtype == x.dtype
        and 0 < len(x) <= _MOST_TOKENS
        and chosen <= 32
        and k % 8 == 0
        and cdiv(experts, BLOCKS * WARPS) * cdiv(k, CHUNK) <= _MOST_LOADS
    )


@functools.partial(jax.jit, static_argnames=("chosen", "normalize", "implementation"))
def route(
    x: jax.Array,
    weight: jax.Array,
    fusion: Fusion,
    chosen: int,
    normalize: bool,
    implementation: Implementation | None = None,
) -> Routed:
    """`top_experts` of ``x @ weight.T``, with the norm and any bias of `fusion`.

    The logits are rounded to the dtype of x. Where there is no kernel, jnp does the same.
    """

    def on_xla(x: jax.Array, weight: jax.Array, fusion: Fusion) -> Routed:
        normed = fusion.before(x)
        logits = fusion.after(jnp.dot(normed, weight.astype(x.dtype).T, precision="highest"))
        return Routed(normed, *top_experts(logits, chosen, normalize))

    def on_kernel(*arrays: Any) -> Routed:
        from pallas_kernels.router import kernel

        return kernel.route(*arrays, chosen=chosen, normalize=normalize)

    has_kernel = has_router_kernel(x, weight, chosen, implementation)
    return dispatch("The router", None, on_xla, on_kernel, worthwhile=has_kernel)(x, weight, fusion)
