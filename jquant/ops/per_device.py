"""Products and lookups on one device: with a whole weight, or with its share inside `shard_map`."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jquant.packed import meshes, packing
from jquant.packed.weight import PackedWeight
from pallas_kernels import (
    TILE_K,
    Activations,
    Fusion,
    Implementation,
    KernelUnavailableError,
    call_unvarying,
    packed_gather,
    packed_gemm,
    reference_gather,
    reorder_inputs,
    resolve_ids,
    weight_dtype,
)


class Options(NamedTuple):
    """How a product is computed: see `jquant.matmul`."""

    batch_invariant: bool
    activations: Activations
    implementation: Implementation | None


def product(x: jax.Array, w: PackedWeight, options: Options) -> jax.Array:
    """``x @ w.T``, straight from the tiles."""
    implementation = options.implementation
    if _is_symbolic(count := math.prod(x.shape[:-1]), "matmul", implementation):
        dtype = weight_dtype(x.dtype, w.dtype)
        return dense_product(x, unpacked(w, dtype, implementation), w)
    gemm = functools.partial(
        packed_gemm, layout=w.packing.layout, n=_span(w)[0], **options._asdict()
    )
    rows = _kernel_inputs(x.reshape(count, x.shape[-1]), w, implementation)
    y = w.packing.outputs.collect(call_unvarying(gemm, rows, w.tiles))
    return y.reshape(*x.shape[:-1], y.shape[-1])


def can_fuse(x: jax.Array, w: PackedWeight) -> bool:
    """Whether `fused_product` applies: to a weight with no gaps, away from any mesh."""
    n, k = w.out_in
    return (
        meshes.is_off_mesh(x, w.tiles)
        and not (w.packing.outputs.have_gaps(n) or w.packing.inputs.have_gaps(k))
        and not jax.export.is_symbolic_dim(x.size)
    )


def fused_product(x: jax.Array, w: PackedWeight, fusion: Fusion, options: Options) -> jax.Array:
    """`product` with the operations of `fusion`, of which the kernel does those that it can."""
    if w.order is not None:  # The norm's weight is in the inputs' order, so the norm comes first.
        x, fusion = fusion.before(x), dataclasses.replace(fusion, norm=None)
    count, layout = math.prod(x.shape[:-1]), w.packing.layout
    if (residual := fusion.residual) is not None:
        fusion = dataclasses.replace(fusion, residual=residual.reshape(count, residual.shape[-1]))
    rows = _kernel_inputs(x.reshape(count, x.shape[-1]), w, options.implementation)
    y = packed_gemm(rows, w.tiles, layout, _span(w)[0], fusion, **options._asdict())
    return y.reshape(*x.shape[:-1], y.shape[-1])


def unpacked(w: PackedWeight, dtype: DTypeLike, implementation: Implementation | None) -> jax.Array:
    """The dense matrix that the kernels see: with any gaps, and in the packed order."""
    # The gather kernel is only a matter of speed here: it does not take every size and dtype.
    options = _gather_options(w, dtype, "xla" if implementation == "xla" else None)
    return call_unvarying(functools.partial(packed_gather, None, **options), w.tiles)


def dense_product(x: jax.Array, matrix: jax.Array, w: PackedWeight) -> jax.Array:
    """``x @ w.T`` from `unpacked`, in operations that JAX can transpose."""
    rows = _arrange_inputs(x, w).astype(matrix.dtype)
    y = jnp.einsum("...k,nk->...n", rows, matrix, precision="highest")
    return w.packing.outputs.collect(y.astype(x.dtype))


def lookup(
    ids: jax.Array, w: PackedWeight, dtype: DTypeLike, implementation: Implementation | None
) -> jax.Array:
    """The rows `ids` of `w`."""
    outputs, (height, width), flat = w.packing.outputs, _span(w), ids.ravel()
    if outputs.have_gaps(n := w.out_in[0]):
        row, valid = resolve_ids(flat, n)
        flat = jnp.where(valid, outputs.slot_of(row), height)
    if _is_symbolic(ids.size, "take", implementation):
        rows = reference_gather(flat, w.tiles, w.packing.layout, height, dtype)[:, :width]
    else:
        gather = functools.partial(packed_gather, **_gather_options(w, dtype, implementation))
        rows = call_unvarying(gather, flat, w.tiles)
    rows = _restore_inputs(rows, w)
    return rows.reshape(*ids.shape, rows.shape[-1])


def dense(w: PackedWeight, dtype: DTypeLike) -> jax.Array:
    """All rows of `w`."""
    return _restore_inputs(w.packing.outputs.collect(unpacked(w, dtype, None).T).T, w)


def widened(x: jax.Array) -> jax.Array:
    """`x` in float32 at least, for a sum across devices."""
    return x if x.dtype.itemsize >= 4 else x.astype(jnp.float32)


def all_inputs(x: jax.Array, w: PackedWeight) -> jax.Array:
    """`x` with every device's inputs, if `w` is a share that may need any of them."""
    if not w.holds_some_inputs:
        return x
    return lax.all_gather(x, _input_axes(w), axis=x.ndim - 1, tiled=True)


def _span(w: PackedWeight) -> tuple[int, int]:
    """The shape of the matrix that the kernels see: with gaps, and in the packed order."""
    w.check_intact()
    n, k = w.out_in
    positions = w.packing.inputs.span(k) if w.order is None else w.tiles.shape[1] * TILE_K
    return w.packing.outputs.span(n), positions


def _order(w: PackedWeight) -> jax.Array:
    assert w.order is not None
    return w.order if w.order.ndim == 1 else w.order[0].ravel()


def _kernel_inputs(
    rows: jax.Array, w: PackedWeight, implementation: Implementation | None
) -> jax.Array:
    """As `_arrange_inputs`, but perhaps by a kernel, which has no derivative."""
    reorder = functools.partial(reorder_inputs, implementation=implementation)
    return _arrange_inputs(rows, w, functools.partial(call_unvarying, reorder))


def _arrange_inputs(
    x: jax.Array, w: PackedWeight, sort: Callable[..., jax.Array] = packing.sort_inputs
) -> jax.Array:
    if w.order is None:
        return w.packing.inputs.spread(x)
    return sort(all_inputs(x, w), _order(w))


def _restore_inputs(rows: jax.Array, w: PackedWeight) -> jax.Array:
    if w.order is None:
        return w.packing.inputs.collect(rows)
    rows = packing.restore_inputs(rows, _order(w), w.spread.in_features)
    if not w.holds_some_inputs:
        return rows
    last = rows.ndim - 1
    share = lax.psum_scatter(widened(rows), _input_axes(w), scatter_dimension=last, tiled=True)
    return share.astype(rows.dtype)


def _input_axes(w: PackedWeight) -> meshes.Axes:
    """The axes over which the other shares of an ordered weight lie."""
    split, mesh = w.spread, jax.sharding.get_abstract_mesh()
    axes = tuple(axis for axis in split.inputs if axis in mesh.manual_axes)
    if meshes.count_devices(mesh, axes) * w.out_in[1] != split.in_features:
        raise ValueError(
            f"This reordered weight was sharded with its inputs over {split.inputs}, but "
            "shard_map splits them otherwise. Give w.shard and shard_map the same mesh and spec."
        )
    return axes


def _gather_options(
    w: PackedWeight, dtype: DTypeLike, implementation: Implementation | None
) -> dict[str, Any]:
    layout = w.packing.layout
    return {"layout": layout, "shape": _span(w), "dtype": dtype, "implementation": implementation}


def _is_symbolic(rows: Any, operation: str, implementation: Implementation | None) -> bool:
    """Whether `jax.export` has left the number of rows open, so that no kernel can be chosen."""
    symbolic = jax.export.is_symbolic_dim(rows)
    if symbolic and implementation == "mosaic_gpu":
        raise KernelUnavailableError(
            f"{operation} cannot use implementation='mosaic_gpu': the batch size is symbolic."
        )
    return symbolic
