"""A softmax-weighted sum, taken a tile at a time in one block.

Scores are multiplied by log2(e), since the hardware's exponential has base 2.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention.plan import TILE
from pallas_kernels.mosaic.helpers import SLAB

LOG2_E = math.log2(math.e)
MATRIX = plgpu.Layout.WGMMA
_HEADS = MATRIX.reduce(0)


class Sums(NamedTuple):
    """Sums over the tokens so far, in float32, with weights ``2 ** (score - peak)``.

    Attributes:
        peak: ``[heads]``: the largest score.
        weights: ``[TILE, heads]``: their sum, for each place in a tile. Summing over the places
            would cross warps, so that is left to `finish`.
        values: ``[SLAB, heads]`` for each slab of features.
    """

    peak: jax.Array
    weights: jax.Array
    values: list[jax.Array]

    @classmethod
    def empty(cls, heads: int, slabs: int) -> "Sums":
        peak = plgpu.layout_cast(jnp.full(heads, -jnp.inf, jnp.float32), _HEADS)
        return cls(peak, zeros(TILE, heads), [zeros(SLAB, heads) for _ in range(slabs)])

    def with_sinks(self, sinks_gmem: Any, is_counted: jax.Array) -> "Sums":
        """Makes empty sums those of each head's sink: a token of weight 1, with no value.

        Where the sinks are not counted, the peak stays -inf, so the first tile erases that weight.
        """
        sinks = plgpu.load(sinks_gmem, layout=_HEADS, optimized=False).astype(jnp.float32)
        peak = jnp.minimum(sinks * LOG2_E, jnp.where(is_counted, jnp.inf, jnp.float32(-jnp.inf)))
        return self._replace(peak=peak, weights=self.weights + 1 / TILE)

    def weigh(self, scores: jax.Array) -> tuple["Sums", jax.Array]:
        """Adds a tile's weights to the sums, and returns them. Some token must be visible."""
        peak = jnp.maximum(self.peak, scores.max(axis=0))
        shrink, weights = lax.exp2(self.peak - peak), lax.exp2(scores - _to_rows(peak, TILE))
        values = [total * _to_rows(shrink, SLAB) for total in self.values]
        return Sums(peak, self.weights * _to_rows(shrink, TILE) + weights, values), weights

    def add(self, values: list[jax.Array]) -> "Sums":
        """Adds the values of the tile that was weighed last, times its weights."""
        return self._replace(values=[a + b for a, b in zip(self.values, values, strict=True)])

    def finish(self) -> tuple[jax.Array, jax.Array]:
        """The mean value, slab after slab, and log2 of the mass; 0 and -inf for no tokens."""
        mass = jnp.maximum(self.weights.sum(axis=0), 1.0)  # The peak's own weight is 1.
        values = jnp.concatenate(self.values)
        return values * _to_rows(1 / mass, len(values)), self.peak + jnp.log2(mass)


def zeros(rows: int, heads: int) -> jax.Array:
    return plgpu.layout_cast(jnp.zeros((rows, heads), jnp.float32), MATRIX)


def _to_rows(per_head: jax.Array, rows: int) -> jax.Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(per_head, (rows, len(per_head)), (1,)), MATRIX)
