"""Each token's likeliest experts, in plain jnp."""

from typing import NamedTuple

import jax
import jax.numpy as jnp


class Routed(NamedTuple):
    """The normed tokens; int32 ids and float32 weights ``[tokens, chosen]``, likeliest first."""

    normed: jax.Array
    ids: jax.Array
    weights: jax.Array


def top_experts(logits: jax.Array, chosen: int, normalize: bool) -> tuple[jax.Array, jax.Array]:
    """Ids and probabilities, which `normalize` divides by their sum. A tie goes to the lower id."""
    weights, ids = jax.lax.top_k(jax.nn.softmax(logits.astype(jnp.float32)), chosen)
    return ids, weights / weights.sum(axis=-1, keepdims=True) if normalize else weights
