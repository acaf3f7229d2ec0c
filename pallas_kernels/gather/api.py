"""The gathers' public functions: checks, and the choice of implementation."""

import functools
import operator

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from pallas_kernels import checks
from pallas_kernels.blockwise import map_blocks
from pallas_kernels.dispatch import Implementation, dispatch
from pallas_kernels.gather import reference
from pallas_kernels.gather.ids import as_ids
from pallas_kernels.layout.encodings import SCALE_DTYPES
from pallas_kernels.layout.tiles import TILE_N, Layout, dequantize
from pallas_kernels.shard_mapping import call_unvarying
from pallas_kernels.sizes import cdiv

# With fewer ids than this, a launch is all that either path costs, and jnp can fuse with others.
_KERNEL_FROM_IDS = 4
_BLOCK_WEIGHTS = 1 << 22  # Dequantized at a time on the jnp path, which bounds its temporaries.


def dequant_gather(
    ids: ArrayLike,
    weight_packed: ArrayLike,
    weight_scale: ArrayLike,
    hidden: int,
    num_bits: int,
    *,
    implementation: Implementation | None = None,
) -> jax.Array:
    """Looks rows up in an embedding table packed as compressed-tensors packs it.

    ``row[k] = (field k - 2**(num_bits - 1)) * scale of k's group``, computed in float32.

    Args:
        ids: Integers of any shape. A negative id counts from the end, and one out of range gives
            a row of NaN.
        weight_packed: int32 ``[vocab, ceil(hidden * num_bits / 32)]``, fields from the low bits up.
        weight_scale: ``[vocab, groups]`` for equal groups, or ``[vocab]``.
        hidden: The width of a row. Static under `jax.jit`, like `num_bits`.
        num_bits: 2, 3, 4 or 8.
        implementation: None, ``"xla"`` or ``"mosaic_gpu"``.

    Returns:
        ``[*ids.shape, hidden]`` in the dtype of `weight_scale`.
    """
    packed, scales = jnp.asarray(weight_packed), jnp.asarray(weight_scale)
    hidden, bits = operator.index(hidden), checks.check_bits(operator.index(num_bits), "num_bits")
    checks.check_dtype("weight_packed", packed)
    checks.check_dtype("weight_scale", scales, SCALE_DTYPES)
    words = cdiv(hidden * bits, 32)
    if packed.shape[1:] != (words,) or packed.size == 0:
        raise ValueError(
            f"weight_packed must be [vocab, {words}] for hidden={hidden} and num_bits={bits}, "
            f"and not empty; got {list(packed.shape)}."
        )
    groups = scales.size // len(packed)
    if scales.ndim > 2 or scales.shape[:1] != packed.shape[:1] or not groups or hidden % groups:
        raise ValueError(
            f"weight_scale must be [{len(packed)}, groups], where groups divides hidden={hidden}; "
            f"got {list(scales.shape)}."
        )
    return _dequant_gather(as_ids(ids), packed, scales, hidden, bits, implementation)


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _dequant_gather(
    ids: jax.Array,
    packed: jax.Array,
    scales: jax.Array,
    hidden: int,
    bits: int,
    implementation: Implementation | None,
) -> jax.Array:
    if ids.size == 0:
        return jnp.zeros((*ids.shape, hidden), scales.dtype)

    def on_kernel(*arrays: jax.Array) -> jax.Array:
        from pallas_kernels.gather import kernel

        gather = functools.partial(kernel.stored_rows, hidden=hidden, bits=bits)
        return call_unvarying(gather, *arrays)

    on_xla = functools.partial(reference.stored_rows, hidden=hidden, bits=bits)
    unsupported, worthwhile = _suitability(ids.size, hidden, scales.dtype)
    rows = dispatch("dequant_gather", implementation, on_xla, on_kernel, unsupported, worthwhile)
    return rows(ids.ravel(), packed, scales.reshape(len(scales), -1)).reshape(*ids.shape, hidden)


@functools.partial(jax.jit, static_argnames=("layout", "shape", "dtype", "implementation"))
def packed_gather(
    ids: jax.Array | None,
    tiles: jax.Array,
    layout: Layout,
    shape: tuple[int, int],
    dtype: DTypeLike,
    *,
    implementation: Implementation | None = None,
) -> jax.Array:
    """Rows ``[len(ids), K]`` of a weight ``[N, K]`` in the GEMM's layout; all rows for None."""
    n, k = shape
    count = n if ids is None else len(ids)
    if count == 0:
        return jnp.zeros((0, k), dtype)

    def dense(block: jax.Array) -> jax.Array:
        return dequantize(block, layout)[:, :k].astype(dtype).reshape(len(block), TILE_N, k)

    def on_xla(ids: jax.Array | None, tiles: jax.Array) -> jax.Array:
        if ids is not None:
            return reference.tiled_rows(ids, tiles, layout, n, dtype)[:, :k]
        return map_blocks(dense, tiles, most=_BLOCK_WEIGHTS // (TILE_N * k)).reshape(-1, k)[:n]

    def on_kernel(ids: jax.Array | None, tiles: jax.Array) -> jax.Array:
        from pallas_kernels.gather import kernel

        ids = jnp.arange(n, dtype=jnp.int32) if ids is None else ids
        return kernel.tiled_rows(ids, tiles, layout, shape, dtype)

    unsupported, worthwhile = _suitability(count, k, dtype)
    return dispatch("take", implementation, on_xla, on_kernel, unsupported, worthwhile)(ids, tiles)


def _suitability(ids: int, width: int, dtype: DTypeLike) -> tuple[str | None, bool]:
    """Why the kernel cannot write this result, if it cannot, and whether it is worthwhile."""
    reason = None
    if jnp.dtype(dtype).name not in SCALE_DTYPES:
        reason = f"the kernel writes one of {SCALE_DTYPES}, not {jnp.dtype(dtype)}"
    elif ids * width >= 2**32 - 2**16:  # It counts pieces of the output in uint32.
        reason = f"the result has {ids * width} elements, and the kernel writes fewer than 2**32"
    return reason, ids >= _KERNEL_FROM_IDS
