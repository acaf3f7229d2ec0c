"""RMSNorm, alone or fused with the product that follows it."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax

from jquant.layers.linear import Compute, Linear, linear, linears
from jquant.layers.module import Block, Module
from jquant.ops.fusion import with_rules_of
from pallas_kernels import (
    PostNorm,
    add_normed,
    add_normed_row,
    rms_norm,
    suits_post_norm_kernel,
    with_offset,
)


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
        return self.apply(self.weight(block), x)

    def apply(self, weight: jax.Array, x: jax.Array) -> jax.Array:
        return rms_norm(x, with_offset(weight, self.offset), self.epsilon)

    def then_linear(
        self, block: Block, x: jax.Array, layer: Linear, compute: Compute, **options: Any
    ) -> jax.Array:
        """`linear` of the normed x, in one kernel where that is faster."""
        return linear(x, layer, compute, **self.options(self.weight(block)), **options)

    def then_linears(
        self, block: Block, x: jax.Array, layers: Sequence[Linear], compute: Compute
    ) -> list[jax.Array]:
        return linears(x, layers, compute, **self.options(self.weight(block)))

    def then_add(
        self, block: Block, y: jax.Array, x: jax.Array, factor: jax.Array | None, compute: Compute
    ) -> jax.Array:
        """x plus the normed y, times any `factor`."""
        norm = PostNorm(self.weight(block), factor, self.epsilon, self.offset)
        if compute.may_fuse(x, y) and suits_post_norm_kernel(x):
            return with_rules_of(add_normed, add_normed_row, x, y, norm)
        return add_normed(x, y, norm)

    @property
    def offset(self) -> float:
        return float(self.adds_one)

    def options(self, weight: jax.Array) -> dict[str, Any]:
        """With these, `linear` norms its input."""
        return {"norm": weight, "epsilon": self.epsilon, "norm_offset": self.offset}

    def weight(self, block: Block) -> jax.Array:
        return getattr(block, self.module(0).name)
