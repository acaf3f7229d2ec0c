"""One device's product of groups of rows with a stack, and its rules for `grad` and `vmap`."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import sequential_vmap
from jax.custom_derivatives import SymbolicZero

from jquant.ops.per_device import all_inputs
from jquant.packed.weight import PackedWeight
from pallas_kernels import (
    Implementation,
    Layout,
    RowTiles,
    call_unvarying,
    cdiv,
    dequantize,
    group_of,
    ragged_gemm,
    weight_dtype,
)

Stack = PackedWeight | jax.Array  # ``[experts, out, in]``


class Plan(NamedTuple):
    """How a grouped product is computed: see `pallas_kernels.ragged_gemm`."""

    rows_per_group: int
    batch_invariant: bool
    implementation: Implementation | None


def product(x: jax.Array, w: Stack, ends: jax.Array, plan: Plan) -> jax.Array:
    """``x[rows of group e] @ w[e].T`` for groups that end at `ends`; 0 for the rows after them."""
    if not isinstance(w, PackedWeight):
        return _product(x, w, ends, None, plan)
    if w.order is None:
        x = w.packing.inputs.spread(x)
    else:
        orders = w.order if w.order.ndim == 2 else w.order[:, 0].reshape(len(w.order), -1)
        order = orders[group_of(jnp.arange(len(x)), ends)]
        x = jnp.take_along_axis(all_inputs(x, w), order, axis=1, mode="fill", fill_value=0)
    y = _product(x, w.tiles, ends, w.packing.layout, plan)
    return w.packing.outputs.collect(y)[:, : w.out_in[0]]


@functools.partial(jax.custom_jvp, nondiff_argnums=(3, 4))
def _product(
    x: jax.Array, stack: jax.Array, ends: jax.Array, layout: Layout | None, plan: Plan
) -> jax.Array:
    gemm = functools.partial(ragged_gemm, layout=layout, **plan._asdict())
    return sequential_vmap(functools.partial(call_unvarying, gemm))(x, stack, ends)


@functools.partial(_product.defjvp, symbolic_zeros=True)
def _product_jvp(
    layout: Layout | None, plan: Plan, primals: Any, tangents: Any
) -> tuple[jax.Array, jax.Array]:
    """The tangent is made of operations that JAX can transpose, so its loop has a fixed length."""
    (x, stack, ends), (dx, dstack, _) = primals, tangents
    # Tiles as tall as the mean group: there are then at most twice as many as experts.
    tiles = RowTiles.of(ends, len(x), cdiv(len(x), len(ends)))

    # The backward pass dequantizes each expert again, so no dense weight is saved for it.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def times_expert(tile: tuple[jax.Array, jax.Array]) -> jax.Array:
        rows, expert = tile
        if layout is None:
            return _dot(rows, stack[expert])
        weight = dequantize(stack[expert], layout)[:, : x.shape[1]]
        return _dot(rows, weight.astype(weight_dtype(x.dtype, layout.dtype)))

    terms = []
    if not isinstance(dx, SymbolicZero):
        terms.append(lax.map(times_expert, (tiles.spread(dx), tiles.experts)))
    if not isinstance(dstack, SymbolicZero):
        terms.append(_dot(tiles.spread(x), dstack[tiles.experts]))
    return _product(x, stack, ends, layout, plan), tiles.collect(sum(terms[1:], terms[0]))


def _dot(rows: jax.Array, weight: jax.Array) -> jax.Array:
    return jnp.matmul(rows, weight.mT, precision="highest").astype(rows.dtype)
