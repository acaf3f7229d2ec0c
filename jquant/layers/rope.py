"""Tokens' positions, and the angles of rotary position embeddings (rope)."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

# The angle per position, for each pair of a head's features. Zeros rotate nothing.
Frequencies = tuple[float, ...]


@dataclasses.dataclass(frozen=True)
class Rope:
    """Rotates a head's first ``2 * len(frequencies)`` features, i with ``i + len(frequencies)``.

    Attributes:
        scale: Multiplies the rotated features.
        limit: A sequence longer than this takes other frequencies, at all its positions.
        long: Those frequencies (longrope). If None, they fall as the length grows (dynamic rope).
        factor: How fast they fall.
    """

    frequencies: Frequencies
    scale: float = 1.0
    limit: int | None = None
    long: Frequencies | None = None
    factor: float = 1.0

    def frequencies_for(self, lengths: jax.Array | None) -> jax.Array | np.ndarray:
        """``[pairs]``; or with a `limit`, ``[batch, 1 or time, pairs]`` for these lengths."""
        usual = np.asarray(self.frequencies, np.float32)
        if self.limit is None:
            return usual
        assert lengths is not None
        excess = (lengths.reshape(len(lengths), -1, 1) - self.limit).clip(0).astype(jnp.float32)
        if self.long is not None:
            return jnp.where(excess > 0, np.asarray(self.long, np.float32), usual)
        stretch = 1 + self.factor * excess / self.limit
        return usual * stretch ** -np.linspace(0, 1, len(usual), dtype=np.float32)


class Positions(NamedTuple):
    """Where new tokens stand, and what else a layer needs to know of them.

    Attributes:
        offset: int32 ``[batch, time]``: the number of tokens before each, not counting padding.
            None for a prompt: nothing is before it, and any padding comes last.
        mask: bool ``[batch, time]``: False for padding, which no token sees. None if there is none.
        cos, sin: float32 ``[batch, time, pairs]``, of the rotary angles.
        first: Where a row packs several sequences, the offset at which each token's own begins.
            Each of them follows the tokens that the row held before.
        embedding: ``[batch, time, size]``, if the model has an embedding for each layer.
        pages: The page table ``[batch, count]``, which only a `PagedCache` reads.
    """

    offset: jax.Array | None
    mask: jax.Array | None
    cos: jax.Array
    sin: jax.Array
    first: jax.Array | None = None
    embedding: jax.Array | None = None
    pages: jax.Array | None = None

    def as_prompt(self) -> "Positions":
        return self._replace(offset=None)

    def fitting(self, max_length: int) -> "Positions":
        """Makes padding of the tokens that a cache of `max_length` has no room for."""
        if self.offset is None:
            return self
        fits = self.offset < max_length
        return self._replace(mask=fits if self.mask is None else self.mask & fits)


def locate(
    offset: jax.Array,
    mask: jax.Array | None,
    rope: Rope,
    lengths: jax.Array | None = None,
    first: jax.Array | None = None,
) -> Positions:
    """`lengths` are those that the sequences will reach: one for each row, or for each token."""
    place = offset if first is None else offset - first + offset[:, :1]
    angles = place.astype(jnp.float32)[..., None] * rope.frequencies_for(lengths)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    if rope.scale != 1:
        cos, sin = cos * rope.scale, sin * rope.scale
    return Positions(offset, mask, cos, sin, first)
