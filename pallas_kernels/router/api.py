"""The choice of experts. For a decoding step, one launch also does the norm and the product."""

import functools
from typing import Any

import jax

from pallas_kernels import target
from pallas_kernels.dense_product import times_dense
from pallas_kernels.dispatch import dispatch, why_unsupported_dtype
from pallas_kernels.gemm.fusion import Fusion
from pallas_kernels.router.plan import fits, fits_top_k
from pallas_kernels.router.reference import Routed, route_by, top_experts


def has_top_k_kernel(x: jax.Array, experts: int, chosen: int) -> bool:
    """Whether `choose_experts` would take its kernel on a GPU, for the logits of the tokens x."""
    return (
        target.jax_has_kernels()
        and not target.interpreting()
        and why_unsupported_dtype(x) is None
        and not jax.export.is_symbolic_dim(x.shape[0])
        and fits_top_k(len(x), experts, chosen)
    )


def has_router_kernel(x: jax.Array, weight: jax.Array, chosen: int) -> bool:
    """Whether `route` would take its kernel on a GPU."""
    return (
        has_top_k_kernel(x, len(weight), chosen)
        and target.compute_capability() == target.HOPPER
        and weight.dtype == x.dtype
        and fits(len(x), *weight.shape)
    )


@functools.partial(jax.jit, static_argnames=("chosen", "normalize"))
def choose_experts(logits: jax.Array, chosen: int, normalize: bool) -> tuple[jax.Array, jax.Array]:
    """`top_experts`, for ``[tokens, experts]``. The kernel has no rules for `grad` and `vmap`."""

    def on_kernel(logits: jax.Array) -> tuple[jax.Array, jax.Array]:
        from pallas_kernels.router import top_k

        return top_k.top_experts(logits, chosen, normalize)

    on_xla = functools.partial(top_experts, chosen=chosen, normalize=normalize)
    has_kernel = has_top_k_kernel(logits, logits.shape[1], chosen)
    return dispatch("The router", None, on_xla, on_kernel, worthwhile=has_kernel)(logits)


@functools.partial(jax.jit, static_argnames=("chosen", "normalize"))
def route(
    x: jax.Array,
    weight: jax.Array,
    fusion: Fusion,
    chosen: int,
    normalize: bool,
) -> Routed:
    """`top_experts` of ``x @ weight.T``, with the norm and any bias of `fusion`.

    The logits are rounded to the dtype of x. Where there is no kernel, jnp does the same.
    """

    def on_xla(x: jax.Array, weight: jax.Array, fusion: Fusion) -> Routed:
        logits_of = functools.partial(times_dense, weight=weight.astype(x.dtype))
        choose = functools.partial(top_experts, chosen=chosen, normalize=normalize)
        return route_by(logits_of, choose, x, fusion)

    def on_kernel(*arrays: Any) -> Routed:
        from pallas_kernels.router import kernel

        return kernel.route(*arrays, chosen=chosen, normalize=normalize)

    has_kernel = has_router_kernel(x, weight, chosen)
    return dispatch("The router", None, on_xla, on_kernel, worthwhile=has_kernel)(x, weight, fusion)
