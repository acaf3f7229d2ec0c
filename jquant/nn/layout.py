"""How a parameter of any shape lies in a packed weight ``[..., out, in]``.

A reshape or a transpose only changes the order in which a parameter's elements are visited. So each
axis of the result is a list of factors, as in NumPy's strides: for a parameter ``[8, 6]``,

    w.T                     has the axes  [6 by 1], [8 by 6]
    w.reshape(8, 2, 3)                    [8 by 6], [2 by 3], [3 by 1]
    w.T.reshape(48)                       [6 by 1, 8 by 6]

A packed weight keeps the factors of each of its axes in the parameter's own order.
"""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from jquant.packed.meshes import Axes


class Factor(NamedTuple):
    """`size` elements of the flattened parameter, `stride` apart: an axis, or a part of one."""

    size: int
    stride: int

    @property
    def span(self) -> int:
        return self.size * self.stride


Factors = tuple[Factor, ...]  # The slowest comes first.


def factors_of(shape: Sequence[int]) -> Factors:
    return tuple(Factor(size, math.prod(shape[i + 1 :])) for i, size in enumerate(shape))


def size_of(factors: Iterable[Factor]) -> int:
    return math.prod(factor.size for factor in factors)


def in_order(factors: Iterable[Factor]) -> Factors:
    """As the parameter has them."""
    return tuple(sorted(factors, key=lambda factor: -factor.stride))


def merged(factors: Iterable[Factor]) -> Factors:
    """The fewest factors that visit the same elements in the same order."""
    result: list[Factor] = []
    for factor in factors:
        if result and result[-1].stride == factor.span:
            result[-1] = Factor(result[-1].size * factor.size, factor.stride)
        elif factor.size > 1:
            result.append(factor)
    return tuple(result)


def regroup(factors: Iterable[Factor], shape: Iterable[int]) -> tuple[Factors, ...] | None:
    """The axes after a reshape; None if one of them has no regular strides."""
    left, axes = list(merged(factors)), []
    for size in map(int, shape):
        axis = []
        while size > 1:
            factor = left.pop(0)
            if factor.size > size and factor.size % size == 0:
                left.insert(0, Factor(factor.size // size, factor.stride))
                factor = Factor(size, left[0].span)
            if size % factor.size:
                return None
            axis.append(factor)
            size //= factor.size
        axes.append(tuple(axis))
    return tuple(axes)


def without(factors: Factors, part: Factor) -> Factors | None:
    """What is left of `factors` once `part` is indexed away; None if it is not among them."""
    for i, factor in enumerate(factors := merged(factors)):
        if factor.span % part.span == 0 and part.stride % factor.stride == 0:
            above = Factor(factor.span // part.span, part.span)
            below = Factor(part.stride // factor.stride, factor.stride)
            return merged([*factors[:i], above, below, *factors[i + 1 :]])
    return None


def reorder(x: jax.Array, axis: int, old: Factors, new: Factors) -> jax.Array:
    """`x`, whose `axis` runs through the factors `old`, with it running through them as `new`."""
    if merged(old) == merged(new):
        return x
    axis, old, new = axis % x.ndim, *(tuple(f for f in fs if f.size > 1) for fs in (old, new))
    cut = x.reshape(*x.shape[:axis], *(f.size for f in old), *x.shape[axis + 1 :])
    sources = [axis + old.index(factor) for factor in new]
    return jnp.moveaxis(cut, sources, range(axis, axis + len(new))).reshape(x.shape)


@dataclasses.dataclass(frozen=True)
class Layout:
    """The factors of a parameter that make up each axis of its packed weight.

    Attributes:
        shape: The parameter's.
        stack: One factor for each leading axis.
    """

    shape: tuple[int, ...]
    stack: Factors
    outputs: Factors
    inputs: Factors

    @classmethod
    def of_axes(cls, shape: Sequence[int], outputs: Iterable[int], inputs: Iterable[int]) -> Self:
        """From the numbers of the parameter's axes. The others make up the stack."""
        factors = factors_of(shape)
        sides = [sorted(axis % len(shape) for axis in axes) for axes in (outputs, inputs)]
        stack = [axis for axis in range(len(shape)) if axis not in sides[0] + sides[1]]
        return cls(tuple(shape), *(tuple(factors[a] for a in axes) for axes in (stack, *sides)))

    @classmethod
    def of_factors(cls, shape: Sequence[int], *parts: Iterable[Factor]) -> Self:
        """From the stack's, the outputs' and the inputs' factors. Equal uses give equal layouts."""
        stack, outputs, inputs = (merged(in_order(part)) for part in parts)
        axes = tuple(
            axis for axis in factors_of(shape) if axis.size > 1 and without(stack, axis) is not None
        )
        return cls(tuple(shape), axes if merged(axes) == stack else stack, outputs, inputs)

    def simplified(self) -> Self:
        """As `of_factors` gives it, for comparing."""
        return self.of_factors(self.shape, self.stack, self.outputs, self.inputs)

    @property
    def packed_shape(self) -> tuple[int, ...]:
        return *(f.size for f in self.stack), size_of(self.outputs), size_of(self.inputs)

    @property
    def inputs_come_first(self) -> bool:
        """Whether the parameter is a reshape of ``[..., in, out]``."""
        factors = self.stack + self.inputs + self.outputs
        return factors == in_order(factors)

    def arrange(self, dense: jax.Array) -> jax.Array:
        """The parameter as ``[..., out, in]``."""
        factors = self.stack + self.outputs + self.inputs
        return reorder(dense.ravel(), 0, in_order(factors), factors).reshape(self.packed_shape)

    def restore(self, matrices: jax.Array) -> jax.Array:
        """Undoes `arrange`."""
        factors = self.stack + self.outputs + self.inputs
        return reorder(matrices.ravel(), 0, factors, in_order(factors)).reshape(self.shape)

    def packed_axes(self, dimensions: Sequence[Axes]) -> list[Axes]:
        """The mesh axes of each axis of the packed weight, from those of the parameter's."""
        parts = [*((factor,) for factor in self.stack), self.outputs, self.inputs]
        result: list[Any] = [()] * len(parts)
        for axis, names in zip(factors_of(self.shape), dimensions, strict=True):
            for i, part in enumerate(parts):
                if axis in part or any(f.stride < axis.span <= f.span for f in part):
                    result[i] += names
                    break
        return result
