"""Each token's likeliest experts, in plain jnp."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.gemm.fusion import Fusion


class Routed(NamedTuple):
    """The normed tokens; int32 ids and float32 weights ``[tokens, chosen]``, likeliest first."""

    normed: jax.Array
    ids: jax.Array
    weights: jax.Array


def route_by(
    logits_of: Callable[[jax.Array], jax.Array],
    choose: Callable[[jax.Array], tuple[jax.Array, jax.Array]],
    x: jax.Array,
    fusion: Fusion,
) -> Routed:
    """Norms x as `fusion` says, and gives ``logits_of(normed)`` plus any bias to `choose`."""
    normed = fusion.before(x)
    return Routed(normed, *choose(fusion.after(logits_of(normed))))


def top_experts(logits: jax.Array, chosen: int, normalize: bool) -> tuple[jax.Array, jax.Array]:
    """Ids and probabilities, which `normalize` divides by their sum. A tie goes to the lower id."""
    weights, ids = jax.lax.top_k(jax.nn.softmax(logits.astype(jnp.float32)), chosen)
    return ids, weights / weights.sum(axis=-1, keepdims=True) if normalize else weights
