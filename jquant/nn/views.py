"""A parameter seen through reshapes, transposes, casts and slices, none of which is carried out."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jquant.array import QuantizedArray
from jquant.nn.layout import (
    Factors,
    Layout,
    factors_of,
    in_order,
    regroup,
    reorder,
    size_of,
    without,
)

FLOATS = ("float16", "bfloat16", "float32", "float64")


class NoKernel(Exception):
    """A use that needs the dense parameter. The message completes "The parameter ..."."""


@dataclasses.dataclass(frozen=True, eq=False)
class Parameter:
    """A leaf of the user's parameters, as their function sees it. `layout` is set once packed."""

    name: str
    dense: jax.ShapeDtypeStruct
    layout: Layout | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class View:
    """What a traced function has made of a parameter so far.

    Attributes:
        weight: ``[..., out, in]``; None while the parameter's uses are only being found.
        indices: For each of `picked`, an integer, which may be traced.
        axes: The factors of each axis that is left.
        picked: The factors that slices have indexed away.
    """

    weight: QuantizedArray | None
    indices: tuple[Any, ...]
    parameter: Parameter = dataclasses.field(metadata={"static": True})
    axes: tuple[Factors, ...] = dataclasses.field(metadata={"static": True})
    picked: Factors = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, parameter: Parameter, weight: QuantizedArray | None = None) -> Self:
        shape = parameter.dense.shape
        return cls(weight, (), parameter, (factors_of(shape),), ()).reshape(shape)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(size_of, self.axes))

    def factors(self, axes: Iterable[int] | None = None) -> Factors:
        """Those of some axes, or of all, end to end."""
        return sum(self.axes if axes is None else (self.axes[axis] for axis in axes), ())

    def reshape(self, shape: Sequence[int]) -> Self:
        if (axes := regroup(self.factors(), shape)) is None:
            raise NoKernel(f"is reshaped to {list(shape)}, which mixes its rows and columns")
        return dataclasses.replace(self, axes=axes)

    def transpose(self, permutation: Iterable[int]) -> Self:
        return dataclasses.replace(self, axes=tuple(self.axes[axis] for axis in permutation))

    def pick(self, axis: int, index: Any, length: int = 1) -> Self:
        """Cuts `axis` into pieces of this `length`, and keeps one of them."""
        if (pieces := regroup(self.axes[axis], (self.shape[axis] // length, length))) is None:
            raise NoKernel("is sliced across its rows and columns")
        picked, kept = pieces
        return dataclasses.replace(
            self,
            indices=(*self.indices, *digits(index, picked)),
            picked=self.picked + picked,
            axes=(*self.axes[:axis], kept, *self.axes[axis + 1 :]),
        )

    def layer(self, axis: int, index: Any) -> Self:
        """``view[index]`` along `axis`."""
        return self.pick(axis, index).reshape(self.shape[:axis] + self.shape[axis + 1 :])

    def select(self) -> tuple[QuantizedArray, Factors]:
        """The matrices that are in view, as one stack ``[n, out, in]``, and the factors of n."""
        layout, weight = self.parameter.layout, self.weight
        assert layout is not None and weight is not None
        depth, stack = weight.ndim - 2, layout.stack
        weight = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[depth:]), weight)
        for factor, index in zip(self.picked, self.indices, strict=True):
            if (rest := without(stack, factor)) is None:
                raise ValueError(f"{self.parameter.name} is packed, and cannot be sliced that way.")
            stack, after = rest, size_of(f for f in rest if f.stride < factor.stride)

            def pick(leaf: jax.Array, shape: Any = (factor.size, after), i: Any = index) -> Any:
                cut = leaf.reshape(-1, *shape, *leaf.shape[1:])
                return lax.collapse(lax.dynamic_index_in_dim(cut, i, 1), 0, 3)

            weight = jax.tree.map(pick, weight)
        return weight, stack

    def dequantize(self, dtype: Any) -> jax.Array:
        layout, (weight, stack) = self.parameter.layout, self.select()
        assert layout is not None
        stored, seen = stack + layout.outputs + layout.inputs, self.factors()
        flat = reorder(weight.dequantize(dtype).ravel(), 0, stored, in_order(stored))
        return reorder(flat, 0, in_order(seen), seen).reshape(self.shape)


def digits(index: Any, factors: Factors) -> list[Any]:
    """The index along each factor of an axis, from an index along the whole axis."""
    if len(factors) == 1:
        return [index]
    return [index // size_of(factors[i + 1 :]) % f.size for i, f in enumerate(factors)]


def _same(eqn: JaxprEqn, view: View) -> list[View]:
    return [view]


def _cast(eqn: JaxprEqn, view: View) -> list[View]:
    if (dtype := jnp.dtype(eqn.params["new_dtype"])).name not in FLOATS:
        raise NoKernel(f"is cast to {dtype}")
    return [view]


def _reshape(eqn: JaxprEqn, view: View) -> list[View]:
    if (permutation := eqn.params["dimensions"]) is not None:
        view = view.transpose(permutation)
    return _squeeze(eqn, view)


def _squeeze(eqn: JaxprEqn, view: View) -> list[View]:
    return [view.reshape(result_type(eqn).shape)]


def _broadcast(eqn: JaxprEqn, view: View) -> list[View]:
    if result_type(eqn).size != size_of(view.factors()):
        raise NoKernel("is broadcast")
    places = eqn.params["broadcast_dimensions"]
    return _squeeze(eqn, view.transpose(sorted(range(len(places)), key=places.__getitem__)))


def _piece(view: View, axis: int, start: Any, length: int) -> View:
    """A slice, as one of several equal pieces: those then make up a stack."""
    size = view.shape[axis]
    if length == size:
        return view
    if length == 1:
        return view.pick(axis, start)
    if not isinstance(start, int) or not length or size % length or start % length:
        raise NoKernel("is sliced, and not into equal pieces at fixed places")
    return view.pick(axis, start // length, length)


def slice_starts(eqn: JaxprEqn, view: View, *starts: Any) -> list[Any]:
    """Where a `slice` or a `dynamic_slice` begins along each axis."""
    if eqn.primitive.name == "dynamic_slice":
        room = zip(starts, view.shape, result_type(eqn).shape, strict=True)
        return [clamped(start, size - length) for start, size, length in room]
    if any(stride != 1 for stride in eqn.params["strides"] or ()):
        raise NoKernel("is sliced with a step")
    return [int(start) for start in eqn.params["start_indices"]]


def clamped(index: Any, last: int) -> jax.Array:
    """As XLA treats an index that is out of range. A narrow index's type may not hold `last`."""
    index = jnp.asarray(index)
    return jnp.clip(index, 0, min(last, jnp.iinfo(index.dtype).max)).astype(jnp.int32)


def _slice(eqn: JaxprEqn, view: View, *starts: Any) -> list[View]:
    for axis, start in enumerate(slice_starts(eqn, view, *starts)):
        view = _piece(view, axis, start, result_type(eqn).shape[axis])
    return [view]


def _split(eqn: JaxprEqn, view: View) -> list[View]:
    sizes = [int(size) for size in eqn.params["sizes"]]
    starts = itertools.accumulate(sizes[:-1], initial=0)
    return [_piece(view, eqn.params["axis"], *piece) for piece in zip(starts, sizes, strict=True)]


def _unstack(eqn: JaxprEqn, view: View) -> list[View]:
    axis = eqn.params["axis"]
    return [view.layer(axis, index) for index in range(view.shape[axis])]


def result_type(eqn: JaxprEqn) -> Any:
    return eqn.outvars[0].aval


# By primitive: takes the equation and its operands, and gives a view for each result.
VIEW_RULES: dict[str, Callable[..., list[View]]] = {
    "broadcast_in_dim": _broadcast,
    "convert_element_type": _cast,
    "dynamic_slice": _slice,
    "reshape": _reshape,
    "slice": _slice,
    "split": _split,
    "squeeze": _squeeze,
    "transpose": lambda eqn, view: [view.transpose(eqn.params["permutation"])],
    "unstack": _unstack,
    # A packed weight has no gradient, and stays on the devices where it was put.
    **dict.fromkeys(
        ["copy", "name", "pvary", "reshard", "sharding_constraint", "stop_gradient"], _same
    ),
}
