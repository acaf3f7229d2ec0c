"""A decoding step's routing: the norm, the router's product and the choice, in one launch."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels import target
from pallas_kernels.dispatch import dispatch, why_unsupported_dtype
from pallas_kernels.gemm.fusion import Fusion
from pallas_kernels.router.plan import fits
from pallas_kernels.router.reference import Routed, route_by


def has_router_kernel(x: jax.Array, weight: jax.Array, chosen: int) -> bool:
    """Whether `route` would take its kernel on a GPU."""
    return (
        target.jax_has_kernels()
        and not target.interpreting()
        and target.compute_capability() == target.HOPPER
        and why_unsupported_dtype(x) is None
        and weight.dtype == x.dtype
        and not jax.export.is_symbolic_dim(x.shape[0])
        and fits(len(x), len(weight), x.shape[1], chosen)
    )


@functools.partial(jax.jit, static_argnames=("chosen", "normalize"))
def route(
    x: jax.Array,
    weight: jax.Array,
    fusion: Fusion,
    chosen: int,
    normalize: bool,
) -> Routed:
    """`route_by` with the logits ``normed @ weight.T``.

    The logits are rounded to the dtype of x. Where there is no kernel, jnp does the same.
    """

    def on_xla(x: jax.Array, weight: jax.Array, fusion: Fusion) -> Routed:
        def logits_of(normed: jax.Array) -> jax.Array:
            return jnp.dot(normed, weight.astype(x.dtype).T, precision="highest")

        return route_by(logits_of, x, fusion, chosen, normalize)

    def on_kernel(*arrays: Any) -> Routed:
        from pallas_kernels.router import kernel

        return kernel.route(*arrays, chosen=chosen, normalize=normalize)

    has_kernel = has_router_kernel(x, weight, chosen)
    return dispatch("The router", None, on_xla, on_kernel, worthwhile=has_kernel)(x, weight, fusion)
