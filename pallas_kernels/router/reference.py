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
    x: jax.Array,
    fusion: Fusion,
    chosen: int,
    normalize: bool,
) -> Routed:
    """Norms x as `fusion` says, and chooses by ``logits_of(normed)`` plus any bias.

    `normalize` divides the chosen probabilities by their sum. A tie goes to the lower id.
    """
    normed = fusion.before(x)
    logits = fusion.after(logits_of(normed)).astype(jnp.float32)
    weights, ids = jax.lax.top_k(jax.nn.softmax(logits), chosen)
    return Routed(normed, ids, weights / weights.sum(-1, keepdims=True) if normalize else weights)
