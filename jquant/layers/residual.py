"""One addition to the residual stream."""

import dataclasses
import functools
import operator
from typing import TypeGuard

import jax

from jquant.layers.cache import LayerCache
from jquant.layers.experts import Experts
from jquant.layers.linear import Compute, linear
from jquant.layers.mlp import GatedMLP
from jquant.layers.module import Block
from jquant.layers.norm import Norm
from jquant.layers.rope import Positions
from jquant.layers.sublayer import Sublayer

Branch = Sublayer | Experts


@dataclasses.dataclass(frozen=True)
class Residual:
    """``x + scale * norm(the sum of the branches' outputs for x)``."""

    branches: tuple[Branch, ...]
    scale: float = 1.0
    norm: Norm | None = None

    @property
    def norms(self) -> list[Norm]:
        """Those that lie between the branches' last products and the stream."""
        return list(filter(None, [*(part.post_norm for part in self.branches), self.norm]))

    @property
    def only_sublayer(self) -> Sublayer | None:
        """The branch whose last product goes straight into the stream, if there is just that."""
        part, *others = self.branches
        if others or self.norms or isinstance(part, Experts) or _is_gated(part):
            return None
        return part

    def __call__(
        self,
        block: Block,
        x: jax.Array,
        cache: LayerCache,
        positions: Positions,
        compute: Compute,
        factor: jax.Array | None = None,
    ) -> tuple[jax.Array, LayerCache]:
        """Any `factor` multiplies the new stream."""
        outputs = []
        for part in self.branches:
            if isinstance(part, Experts):
                y = part(block, x, positions.mask, compute)
            else:
                y, cache = part.writer_input(block, x, cache, positions, compute)
                writer = getattr(block, part.writer)
                if self.only_sublayer is not None and self.scale == 1 and factor is None:
                    return linear(y, writer, compute, residual=x), cache  # The kernel adds it.
                y = linear(y, writer, compute)
                y = part.gate_output(block, x, y, compute) if _is_gated(part) else y
            if len(self.branches) == 1 and part.post_norm and not self.norm and self.scale == 1:
                return part.post_norm.then_add(block, y, x, factor, compute), cache
            outputs.append(y if part.post_norm is None else part.post_norm(block, y))
        y = functools.reduce(operator.add, outputs)
        x += (y if self.norm is None else self.norm(block, y)) * self.scale
        return x if factor is None else x * factor, cache


def _is_gated(part: Branch) -> TypeGuard[GatedMLP]:
    return isinstance(part, GatedMLP) and part.output_gate is not None
