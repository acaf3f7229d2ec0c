"""Tokens' positions, and the angles of rotary position embeddings (rope)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

# The angle per position, for each pair of a head's features. Zeros rotate nothing.
Frequencies = tuple[float, ...]


class Positions(NamedTuple):
    """Where new tokens stand. Layers with the same frequencies share it.

    Attributes:
        offset: int32 ``[batch, time]``: the number of tokens before each, not counting padding.
            None for a prompt: nothing is before it, and any padding comes last.
        mask: bool ``[batch, time]``: False for padding, which is neither stored nor seen. None
            if there is no padding.
        cos, sin: float32 ``[batch, time, head_dim / 2]``, of the rotary angles.
    """

    offset: jax.Array | None
    mask: jax.Array | None
    cos: jax.Array
    sin: jax.Array

    def as_prompt(self) -> "Positions":
        """No token sees a prompt's padding, so the padding may be stored like any other token."""
        return self._replace(offset=None, mask=None)


def locate(offset: jax.Array, mask: jax.Array | None, frequencies: Frequencies) -> Positions:
    angles = offset.astype(jnp.float32)[..., None] * np.asarray(frequencies, np.float32)
    return Positions(offset, mask, jnp.cos(angles), jnp.sin(angles))
