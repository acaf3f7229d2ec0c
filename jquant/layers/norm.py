"""RMSNorm, alone or fused with the product that follows it."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp

from jquant.layers.linear import Compute, Linear, linear
from jquant.layers.module import Block, Module
from pallas_kernels import rms_norm


@dataclasses.dataclass(frozen=True)
class Norm:
    """``x / rms(x)`` times the weight at `path`, or with `adds_one` times one more than it."""

    path: str
    epsilon: float
    adds_one: bool = False

    def at(self, path: str) -> Self:
        """A norm of the same kind, with another weight."""
        return dataclasses.replace(self, path=path)

    def module(self, size: int) -> Module:
        return Module(self.path, (size,))

    def __call__(self, block: Block, x: jax.Array) -> jax.Array:
        return self.apply(self._weight(block), x)

    def apply(self, weight: jax.Array, x: jax.Array) -> jax.Array:
        return rms_norm(x, self.factor(weight), self.epsilon)

    def then_linear(
        self, block: Block, x: jax.Array, layer: Linear, compute: Compute, **options: Any
    ) -> jax.Array:
        """`linear` of the normed x, in one kernel where that is faster."""
        factor = self.factor(self._weight(block))
        return linear(x, layer, compute, factor, epsilon=self.epsilon, **options)

    def factor(self, weight: jax.Array) -> jax.Array:
        """What multiplies ``x / rms(x)``."""
        return 1 + weight.astype(jnp.float32) if self.adds_one else weight

    def _weight(self, block: Block) -> jax.Array:
        return getattr(block, self.module(0).name)
