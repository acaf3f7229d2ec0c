"""RMSNorm, alone or fused with the product that follows it."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax

from jquant.layers.linear import Compute, Linear, linear, linears
from jquant.layers.module import Block, Module
from pallas_kernels import rms_norm, with_offset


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
        return linear(x, layer, compute, **self._options(block), **options)

    def then_linears(
        self, block: Block, x: jax.Array, layers: Sequence[Linear], compute: Compute
    ) -> list[jax.Array]:
        return linears(x, layers, compute, **self._options(block))

    @property
    def offset(self) -> float:
        return float(self.adds_one)

    def factor(self, weight: jax.Array) -> jax.Array:
        """What multiplies ``x / rms(x)``."""
        return with_offset(weight, self.offset)

    def _options(self, block: Block) -> dict[str, Any]:
        return {"norm": self._weight(block), "epsilon": self.epsilon, "norm_offset": self.offset}

    def _weight(self, block: Block) -> jax.Array:
        return getattr(block, self.module(0).name)
