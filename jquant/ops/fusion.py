"""A product with a norm, bias, gate or residual: inside the kernel where it can, else in jnp."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.custom_batching import custom_vmap

from jquant.ops import per_device, transforms
from jquant.packed.weight import PackedWeight
from pallas_kernels import Fusion, with_derivative_of


@functools.partial(jax.jit, static_argnums=3)
def fused_matmul(
    x: jax.Array, w: PackedWeight, fusion: Fusion, options: per_device.Options
) -> jax.Array:
    def composed(x: jax.Array, w: PackedWeight, fusion: Fusion) -> jax.Array:
        x = fusion.before(x, options.batch_invariant)
        return fusion.after(transforms.matmul(x, w, options))

    if options.batch_invariant or options.implementation == "xla" or not per_device.can_fuse(x, w):
        return composed(x, w, fusion)
    fused = functools.partial(per_device.fused_product, options=options)
    return with_rules_of(composed, fused, x, w, fusion)


def with_rules_of(plain: Callable[..., Any], fast: Callable[..., Any], *args: Any) -> Any:
    """``fast(*args)``; but under `vmap` or a derivative `plain`, which computes the same."""
    leaves, tree = jax.tree.flatten(args)

    def on_leaves(f: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *leaves: f(*jax.tree.unflatten(tree, leaves))

    batchable = custom_vmap(on_leaves(fast))

    @batchable.def_vmap
    def _(size: int, is_mapped: list[bool], *leaves: jax.Array) -> tuple[Any, Any]:
        axes = [0 if mapped else None for mapped in is_mapped]
        results = jax.vmap(on_leaves(plain), axes, axis_size=size)(*leaves)
        return results, jax.tree.map(lambda _: True, results)

    return with_derivative_of(on_leaves(plain), batchable)(*leaves)
