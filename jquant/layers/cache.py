"""What one layer remembers of the tokens that it has read."""

from typing import Protocol, Self

import jax

from jquant.layers.rope import Positions
from pallas_kernels import Implementation


class LayerCache(Protocol):
    """A pytree whose arrays start with the axes ``[batch, heads]``, which a mesh may split."""

    @property
    def max_length(self) -> int:
        """The tokens that a row has room for."""

    def grow(self, max_length: int) -> Self:
        """The same tokens, with room for `max_length`."""

    def attend(
        self,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        positions: Positions,
        window: int | None,
        scale: float,
        implementation: Implementation | None,
    ) -> tuple[jax.Array, Self]:
        """Appends the new keys and values, and computes ``softmax(scale * q k) v``, causally.

        Args:
            q: Queries ``[batch, time, heads, head_dim]``, before rope.
            k: Keys ``[batch, time, kv_heads, head_dim]``, before rope.
            v: Values, shaped as the keys.
            positions: Where the new tokens stand. One that there is no room for is not stored.
            window: How many tokens a token sees, itself included; None for all before it.
            scale: Multiplies the scores.
            implementation: ``"xla"`` rules out any kernel, cuDNN's too.

        Returns:
            An array like `q`, and the cache. Scores, the softmax and sums are in float32.
        """
