"""Gives a cache that cannot be wound back both as it is after a prompt, and a few tokens before."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jquant.layers.cache import Scores
from jquant.layers.rope import Positions
from pallas_kernels import DELTA_RULE_CHUNK, Implementation

# A chat template may end a prompt with tokens that it leaves out of the next turn, such as <think>.
_UNSURE_TOKENS = 16


class ForkedCache(NamedTuple):
    """For new tokens with any padding last, whose `sure_count` is above 0.

    A layer is given its cache as both fields. It returns `earlier` with only that many added.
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
        count = sure_count(positions.mask.sum(axis=1, keepdims=True))
        sure = positions._replace(mask=jnp.arange(q.shape[1]) < count)
        mixed, latest = self.latest.attend(q, k, v, positions, scores, implementation)
        _, earlier = self.latest.attend(q, k, v, sure, scores, implementation)
        return mixed, ForkedCache(latest, earlier)


def sure_count(count: Any) -> Any:
    """How many of `count` new tokens the earlier cache holds: whole chunks of the delta rule."""
    return (count - _UNSURE_TOKENS) // DELTA_RULE_CHUNK * DELTA_RULE_CHUNK
