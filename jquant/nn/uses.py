"""The operations on a parameter that the kernels serve, and the layout that each of them needs."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jquant.array import QuantizedArray
from jquant.nn.layout import Factor, Factors, Layout, in_order, reorder, size_of
from jquant.nn.views import FLOATS, NoKernel, View, clamped, digits, result_type, slice_starts
from jquant.ops.api import matmul, take
from jquant.ops.experts import ragged_dot

PRODUCTS, GROUPED, LOOK_UPS, SINGLE_ROWS = "products", "grouped products", "look-ups", "single rows"


@dataclasses.dataclass(frozen=True)
class Use:
    """One equation's use of a parameter. ``compute(view, *operands)`` gives its result."""

    kind: str
    view: View
    layout: Layout
    compute: Callable[..., jax.Array]
    operands: tuple[Any, ...]


def find_use(eqn: JaxprEqn, operands: Sequence[Any]) -> Use | None:
    """None if the equation is no product and no look-up. One of its operands is a `View`."""
    match eqn.primitive.name:
        case "dot_general":
            return _product(eqn, *operands)
        case "ragged_dot_general":
            return _grouped_product(eqn, *operands)
        case "gather":
            return _gather(eqn, *operands)
        case "slice" | "dynamic_slice":
            return _single_row(eqn, *operands)
    return None


def _layout(view: View, stack: Factors, outputs: Factors, inputs: Factors) -> Layout:
    if not outputs or not inputs:
        raise NoKernel("is used as a vector")
    return Layout.of_factors(view.parameter.dense.shape, view.picked + stack, outputs, inputs)


def _other_axes(ndim: int, *taken: Sequence[int]) -> list[int]:
    return [axis for axis in range(ndim) if not any(axis in axes for axes in taken)]


def _product_dtype(eqn: JaxprEqn) -> Any:
    """The result's type, unless both operands have one narrower type, which the kernels take."""
    lhs, rhs, result = (var.aval.dtype for var in (*eqn.invars[:2], eqn.outvars[0]))  # type: ignore[attr-defined]
    if result.name not in FLOATS:
        raise NoKernel(f"is multiplied in {result}")
    return lhs if lhs == rhs else result


def _only(stack: QuantizedArray) -> QuantizedArray:
    return jax.tree.map(lambda leaf: leaf.squeeze(0), stack)


def _product(eqn: JaxprEqn, lhs: Any, rhs: Any) -> Use:
    on_left = isinstance(lhs, View)
    flip = -1 if on_left else 1
    (x, view), dtype = (lhs, rhs)[::flip], _product_dtype(eqn)
    (x_summed, summed), (x_batch, batch) = (p[::flip] for p in eqn.params["dimension_numbers"])
    x_free, free = (
        _other_axes(jnp.ndim(x), x_summed, x_batch),
        _other_axes(len(view.axes), summed, batch),
    )
    stack, outputs, inputs = view.factors(batch), view.factors(free), view.factors(summed)

    def compute(view: View, x: jax.Array) -> jax.Array:
        weights, rows = view.select()[0], [jnp.shape(x)[axis] for axis in x_free]
        x = jnp.transpose(x, [*x_batch, *x_free, *x_summed]).astype(dtype)
        x = x.reshape(size_of(stack), *rows, size_of(inputs))
        x = reorder(reorder(x, 0, stack, in_order(stack)), -1, inputs, in_order(inputs))
        if stack:
            y = jax.vmap(lambda x, w: matmul(x, w.T))(x, weights)
        else:
            y = matmul(x.squeeze(0), _only(weights).T).reshape(*x.shape[:-1], size_of(outputs))
        y = reorder(reorder(y, 0, in_order(stack), stack), -1, in_order(outputs), outputs)
        y = jnp.moveaxis(y, -1, 1) if on_left else y
        return y.reshape(result_type(eqn).shape).astype(result_type(eqn).dtype)

    return Use(PRODUCTS, view, _layout(view, stack, outputs, inputs), compute, (x,))


def _grouped_product(eqn: JaxprEqn, x: jax.Array, view: View, group_sizes: jax.Array) -> Use:
    numbers, dtype = eqn.params["ragged_dot_dimension_numbers"], _product_dtype(eqn)
    (x_summed, summed), (_, batch) = numbers.dot_dimension_numbers
    groups = numbers.rhs_group_dimensions
    stack, inputs = view.factors(groups), view.factors(summed)
    outputs = view.factors(_other_axes(len(view.axes), groups, summed))
    is_plain = x.ndim == 2 and list(x_summed) == [1] and len(groups) == 1 and not batch
    if not is_plain or stack != in_order(stack) or eqn.params["group_offset"] is not None:
        raise NoKernel("is in a ragged_dot_general that is no plain ragged_dot")

    def compute(view: View, x: jax.Array, group_sizes: jax.Array) -> jax.Array:
        x = reorder(jnp.asarray(x, dtype), -1, inputs, in_order(inputs))
        y = reorder(ragged_dot(x, view.select()[0].mT, group_sizes), -1, in_order(outputs), outputs)
        return y.reshape(result_type(eqn).shape).astype(result_type(eqn).dtype)

    return Use(GROUPED, view, _layout(view, stack, outputs, inputs), compute, (x, group_sizes))


def _row_axes(view: View, lengths: Sequence[int]) -> list[int] | None:
    """The axes that choose a row, if a slice of these lengths is one whole row."""
    long = [axis for axis, length in enumerate(lengths) if length != 1]
    if len(long) != 1 or lengths[long[0]] != view.shape[long[0]]:
        return None
    return [axis for axis, size in enumerate(view.shape) if size > 1 and axis != long[0]] or None


def _row_layout(view: View, axes: Sequence[int]) -> Layout:
    return _layout(view, (), view.factors(axes), view.factors(_other_axes(len(view.axes), axes)))


def _rows(view: View, starts: dict[int, Any], dtype: Any) -> jax.Array:
    """``[..., width]``: the rows at these indices along some of the view's axes."""
    index: dict[Factor, Any] = {}
    for axis, start in starts.items():
        index.update(zip(view.axes[axis], digits(start, view.axes[axis]), strict=True))
    first, *others = in_order(index)
    ids = functools.reduce(lambda ids, f: ids * f.size + index[f], others, index[first])
    width = view.factors(_other_axes(len(view.axes), list(starts)))
    return reorder(take(_only(view.select()[0]), ids, dtype=dtype), -1, in_order(width), width)


def _gather(eqn: JaxprEqn, view: View, indices: jax.Array) -> Use:
    numbers, lengths = eqn.params["dimension_numbers"], eqn.params["slice_sizes"]
    axes, indexed, result = _row_axes(view, lengths), numbers.start_index_map, result_type(eqn)
    if axes is None or numbers.operand_batching_dims or not set(axes) <= set(indexed):
        raise NoKernel("is indexed by an array, and not for whole rows")

    def compute(view: View, indices: jax.Array) -> jax.Array:
        given = dict(zip(indexed, jnp.unstack(jnp.asarray(indices), axis=-1), strict=True))
        starts = {axis: clamped(i, view.shape[axis] - lengths[axis]) for axis, i in given.items()}
        rows = _rows(view, {axis: starts[axis] for axis in axes}, result.dtype)
        if eqn.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
            inside = functools.reduce(jnp.logical_and, (starts[a] == given[a] for a in indexed))
            rows = jnp.where(
                inside[..., None], rows, jnp.asarray(eqn.params["fill_value"], rows.dtype)
            )
        offsets = numbers.offset_dims
        rows = rows.reshape(*rows.shape[:-1], *(result.shape[axis] for axis in offsets))
        return jnp.moveaxis(rows, range(-len(offsets), 0), offsets)

    return Use(LOOK_UPS, view, _row_layout(view, axes), compute, (indices,))


def _single_row(eqn: JaxprEqn, view: View, *starts: Any) -> Use | None:
    result = result_type(eqn)
    if (axes := _row_axes(view, result.shape)) is None:
        return None
    starts = tuple(slice_starts(eqn, view, *starts))

    def compute(view: View, *starts: Any) -> jax.Array:
        return _rows(view, {axis: starts[axis] for axis in axes}, result.dtype).reshape(
            result.shape
        )

    return Use(SINGLE_ROWS, view, _row_layout(view, axes), compute, starts)
