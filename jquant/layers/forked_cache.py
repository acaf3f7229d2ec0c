"""Gives a cache that cannot be wound back both as it is after a prompt, and a few tokens before."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jquant.layers.cache import Scores
from jquant.layers.rope import Positions
from pallas_kernels import Implementation

# A chat template may end a prompt with tokens that it leaves out of the next turn, such as <think>.
UNSURE_TOKENS = 16


class ForkedCache(NamedTuple):
    """For one row of over `UNSURE_TOKENS` new tokens, with any padding last.

    A layer is given its cache as both fields. It returns `earlier` without the unsure tokens.
    """

    latest: Any
    earlier: Any

    @property
    def max_length(self) -> int:
        return self.latest.max_length

    def attend(
        self,
        q: jax.Array,
        k: jax.Array | None,
        v: jax.Array | None,
        positions: Positions,
        scores: Scores,
        implementation: Implementation | None,
    ) -> tuple[jax.Array, "ForkedCache"]:
        """Attention runs once: jit drops the second, whose output is not used."""
        assert positions.mask is not None
        sure = positions._replace(mask=sure_tokens(positions.mask))
        mixed, latest = self.latest.attend(q, k, v, positions, scores, implementation)
        _, earlier = self.latest.attend(q, k, v, sure, scores, implementation)
        return mixed, ForkedCache(latest, earlier)


def sure_tokens(mask: jax.Array) -> jax.Array:
    """`mask` ``[1, time]`` without the unsure tokens."""
    return jnp.arange(mask.shape[1]) < mask.sum(axis=1, keepdims=True) - UNSURE_TOKENS
