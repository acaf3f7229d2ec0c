"""One device's product of groups of rows with a stack, and its rules for `grad` and `vmap`."""

import dataclasses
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
    TILE_N,
    Fusion,
    Implementation,
    Layout,
    RowTiles,
    call_unvarying,
    cdiv,
    dequantize,
    expert_of_each,
    indexed_gemm,
    pad_to_multiple,
    ragged_gemm,
    suits_gemv,
    weight_dtype,
)

Stack = PackedWeight | jax.Array  # ``[experts, out, in]``


class Plan(NamedTuple):
    """How a grouped product is computed: see `pallas_kernels.ragged_gemm`."""

    rows_per_group: int
    batch_invariant: bool
    implementation: Implementation | None


def product(x: jax.Array, w: Stack, sizes: jax.Array, plan: Plan) -> jax.Array:
    """``x[rows of group e] @ w[e].T`` for groups of these `sizes`; 0 for the rows after them."""
    if not isinstance(w, PackedWeight):
        return _product(x, w, sizes, None, plan)
    x = _kernel_inputs(x, w, expert_of_each(len(x), sizes))
    return outputs(_product(x, w.tiles, sizes, w.packing.layout, plan), w)


def fused_product(
    x: jax.Array, w: Stack, sizes: jax.Array, plan: Plan, fusion: Fusion, sources: jax.Array | None
) -> jax.Array:
    """`pallas_kernels.ragged_gemm` for a quantized stack, with no rules for `grad` and `vmap`.

    A gate needs `can_gate`. The result has the kernel's columns: see `outputs`.
    """
    assert isinstance(w, PackedWeight)
    if w.order is not None and sources is not None:
        x, sources = x[sources], None

    def gemm(x: jax.Array, tiles: jax.Array, sizes: jax.Array, *rest: Any) -> jax.Array:
        return ragged_gemm(x, tiles, sizes, w.packing.layout, *rest, **plan._asdict())

    x = _kernel_inputs(x, w, expert_of_each(len(x), sizes))
    return call_unvarying(gemm, x, w.tiles, sizes, _kernel_fusion(fusion, w), sources)


def indexed_product(
    x: jax.Array,
    w: Stack,
    ids: jax.Array,
    implementation: Implementation | None,
    fusion: Fusion,
    weights: jax.Array | None = None,
) -> jax.Array:
    """`pallas_kernels.indexed_gemm` for a quantized stack. A gate needs `can_gate`."""
    assert isinstance(w, PackedWeight)
    if w.order is not None:  # Each expert wants the inputs in an order of its own.
        x = x.repeat(ids.size // len(x), axis=0)

    def gemm(x: jax.Array, tiles: jax.Array, ids: jax.Array, *rest: Any) -> jax.Array:
        return indexed_gemm(x, tiles, ids, w.packing.layout, *rest, implementation=implementation)

    x = _kernel_inputs(x, w, ids.ravel())
    y = call_unvarying(gemm, x, w.tiles, ids, _kernel_fusion(fusion, w), weights)
    return y if fusion.gated else outputs(y, w)


def outputs(y: jax.Array, w: Stack) -> jax.Array:
    """A kernel's product with `w`, without the gaps and the padding."""
    assert isinstance(w, PackedWeight)
    return w.packing.outputs.collect(y)[:, : w.out_in[0]]


def can_gate(w: Stack) -> bool:
    """Whether the gates and the ups of `w` are each whole tiles, with no gaps."""
    if not isinstance(w, PackedWeight):
        return False
    return w.out_in[0] == w.tiles.shape[1] * TILE_N and w.tiles.shape[1] % 2 == 0


def takes_gemv(w: Stack, rows: int, experts: int) -> bool:
    """Whether so many rows, for so many `experts` on all devices, should skip the sort."""
    if not isinstance(w, PackedWeight):
        return False
    return suits_gemv(rows, experts, w.tiles.shape[2], w.packing.layout)


def _kernel_fusion(fusion: Fusion, w: PackedWeight) -> Fusion:
    """`fusion`, with the gaps and the padding of the outputs in its bias."""
    if fusion.bias is None:
        return fusion
    bias = pad_to_multiple(w.packing.outputs.spread(fusion.bias), TILE_N)
    return dataclasses.replace(fusion, bias=bias)


def _kernel_inputs(x: jax.Array, w: PackedWeight, experts: jax.Array) -> jax.Array:
    """`x` with any gaps, or in the packed order of each row's expert."""
    if w.order is None:
        return w.packing.inputs.spread(x)
    orders = w.order if w.order.ndim == 2 else w.order[:, 0].reshape(len(w.order), -1)
    return jnp.take_along_axis(all_inputs(x, w), orders[experts], axis=1, mode="fill", fill_value=0)


@functools.partial(jax.custom_jvp, nondiff_argnums=(3, 4))
def _product(
    x: jax.Array, stack: jax.Array, sizes: jax.Array, layout: Layout | None, plan: Plan
) -> jax.Array:
    gemm = functools.partial(ragged_gemm, layout=layout, **plan._asdict())
    return sequential_vmap(functools.partial(call_unvarying, gemm))(x, stack, sizes)


@functools.partial(_product.defjvp, symbolic_zeros=True)
def _product_jvp(
    layout: Layout | None, plan: Plan, primals: Any, tangents: Any
) -> tuple[jax.Array, jax.Array]:
    """The tangent is made of operations that JAX can transpose, so its loop has a fixed length."""
    (x, stack, sizes), (dx, dstack, _) = primals, tangents
    # Tiles as tall as the mean group: there are then at most twice as many as experts.
    tiles = RowTiles.of(sizes, len(x), cdiv(len(x), len(sizes)))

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
    return _product(x, stack, sizes, layout, plan), tiles.collect(sum(terms[1:], terms[0]))


def _dot(rows: jax.Array, weight: jax.Array) -> jax.Array:
    return jnp.matmul(rows, weight.mT, precision="highest").astype(rows.dtype)
