"""What a row is sampled with, and how its values turn into weights."""

from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.sampling import levels, noise

f32 = np.float32

_LOG2E = f32(np.log2(np.e))
# Temperatures between these have a finite, non-zero inverse. Colder rows are greedy.
_COLDEST, _HOTTEST = f32(1e-30), f32(1e30)
_SMALLEST = np.finfo(f32).smallest_normal

NO_TOKEN = np.int32(-1)


class Settings(NamedTuple):
    """Each field holds one value for all rows, or one per row. Any value is safe to use."""

    temperature: Any  # float32
    top_k: Any  # int32
    top_p: Any  # float32
    min_p: Any  # float32
    step: Any  # int32 or uint32
    stream: Any  # int32; tells apart the rows that share a seed
    seed: Any  # The last axis has the high and the low uint32 word; or one int32 or uint32.

    def key(self) -> noise.RowKey:
        """The noise of a single row."""
        step, stream = self.step.astype(jnp.uint32), self.stream.astype(jnp.uint32)
        words = self.seed if len(self.seed) == 2 else split_seed(self.seed[0])
        return noise.row_key(words[0], words[1], step, stream)

    def uses_top_k(self, vocab: int) -> jax.Array:
        return (self.top_k > 0) & (self.top_k < vocab)

    def uses_top_p(self) -> jax.Array:
        return self.top_p < 1

    def uses_top_p_alone(self, vocab: int) -> jax.Array:
        """Without top_k. min_p only moves the lowest level that may be kept."""
        return self.uses_top_p() & ~self.uses_top_k(vocab)

    def is_greedy(self, top: jax.Array) -> jax.Array:
        """Whether a row whose maximum is at level `top` takes its first largest value."""
        return ~(self.temperature >= _COLDEST) | (top >= levels.INFINITY)


def split_seed(seed: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The high and the low word of integers of 32 bits or more, in two's complement."""
    return (seed >> 16 >> 16).astype(jnp.uint32), seed.astype(jnp.uint32)


class Draw(NamedTuple):
    """The outcome for each row."""

    token: jax.Array
    cut: jax.Array | None = None  # The kept tokens are those at a level above this.
    logprob: jax.Array | None = None


Extra = Literal["cut", "logprob"] | None  # The field of a `Draw` that is wanted beside the token.


class Logits:
    """``weight = exp((x - top) / temperature)``. `value` is the inverse of `log2_weight`."""

    bottom = levels.BOTTOM  # Values at this level or below have no weight.

    def __init__(self, top: jax.Array, temperature: jax.Array):
        temperature = jnp.minimum(temperature, _HOTTEST)
        self._top, self._slope = top, _LOG2E / temperature
        self._inverse_slope = temperature * (1 / _LOG2E)

    def weight(self, x: jax.Array) -> jax.Array:
        return lax.exp2(self.log2_weight(x))

    def log2_weight(self, x: jax.Array) -> jax.Array:
        return (x - self._top) * self._slope

    def value(self, log2_weight: jax.Array) -> jax.Array:
        return self._top + log2_weight * self._inverse_slope


class Probabilities:
    """``weight = x / top``, at temperature 1. Taking logarithms first would merge close values."""

    bottom = np.int32(0)

    def __init__(self, top: jax.Array, temperature: jax.Array):
        self._top, self._inverse = top, f32(1) / top

    def weight(self, x: jax.Array) -> jax.Array:
        return jnp.maximum(x * self._inverse, f32(0))

    def log2_weight(self, x: jax.Array) -> jax.Array:
        return jnp.log2(self.weight(x))

    def value(self, log2_weight: jax.Array) -> jax.Array:
        return self._top * lax.exp2(log2_weight)


Scale = Logits | Probabilities  # How a row's values turn into weights; the largest has weight 1.


def has_token(scale: type[Scale], top: jax.Array) -> jax.Array:
    """False for a row with a NaN, or with no weight at all."""
    return (top > scale.bottom) & (top <= levels.INFINITY)


def min_p_cut(scale: Scale, top: jax.Array, min_p: jax.Array) -> jax.Array:
    """The highest level that min_p rejects."""
    least = jnp.log2(jnp.clip(min_p, _SMALLEST, f32(1)))
    edge = scale.value(least)
    rounded_down = scale.log2_weight(edge) < least * f32(1 + 1e-6)
    cut = levels.level_of(edge) - (~rounded_down).astype(jnp.int32)
    return jnp.where(min_p > 0, jnp.minimum(jnp.maximum(cut, scale.bottom), top - 1), scale.bottom)
