"""What one layer remembers of the tokens that it has read."""

import dataclasses
from typing import NamedTuple, Protocol, Self

import jax

from jquant.layers.rope import Positions
from pallas_kernels import NO_NORMS, HeadNorms, Implementation


class LayerCache(Protocol):
    """A pytree whose arrays start with the axes ``[batch, heads]``, which a mesh may split.

    A `PagedCache` has pages in place of the batch.
    """

    @property
    def max_length(self) -> int:
        """The tokens that a row may read."""

    def grow(self, max_length: int) -> Self:
        """The same tokens, with room for `max_length`."""


class Scores(NamedTuple):
    """How attention weighs the keys, and what it does to each head before and after.

    Attributes:
        scale: Multiplies the scores.
        window: How many tokens a token sees, itself included; None for all before it.
        sinks: ``[heads]``: one more score in each softmax, which is not scaled and has no value.
        norms: On the new queries, keys and values, before rope.
        gate: Shaped as the queries. Its sigmoid multiplies the output.
        ring: For one new token: whether the cache wraps around, so that the token sees all of it.
    """

    scale: float
    window: int | None = None
    sinks: jax.Array | None = None
    norms: HeadNorms = NO_NORMS
    gate: jax.Array | None = None
    ring: bool = False


class AttentionCache(LayerCache, Protocol):
    """The keys and values of an attention layer."""

    def attend(
        self,
        q: jax.Array,
        k: jax.Array | None,
        v: jax.Array | None,
        positions: Positions,
        scores: Scores,
        implementation: Implementation | None,
    ) -> tuple[jax.Array, Self]:
        """Appends the new keys and values, and computes ``softmax(scale * q k) v``, causally.

        Args:
            q: Queries ``[batch, time, heads, head_dim]``, before their norm and rope.
            k: Keys ``[batch, time, kv_heads, head_dim]``, likewise. None if another layer has just
                appended them.
            v: Values, as the keys.
            positions: Where the new tokens stand. One that there is no room for spoils no other.
            scores: The scale, window, sinks, norms and gate.
            implementation: ``"xla"`` rules out any kernel, cuDNN's too.

        Returns:
            An array like `q`, and the cache. Scores, the softmax and sums are in float32.
        """


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class NoCache:
    """The `LayerCache` of a layer that reads another's."""

    max_length: int = dataclasses.field(metadata={"static": True})

    def grow(self, max_length: int) -> "NoCache":
        return NoCache(max_length)
