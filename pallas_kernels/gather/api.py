import functools

import jax
from jax.typing import DTypeLike

from pallas_kernels.dispatch import Implementation, dispatch
from pallas_kernels.gather import reference
from pallas_kernels.gemm.layout import Layout


@functools.partial(jax.jit, static_argnames=("layout", "shape", "dtype", "implementation"))
def packed_gather(
    ids: jax.Array,
    tiles: jax.Array,
    layout: Layout,
    shape: tuple[int, int],
    dtype: DTypeLike,
    *,
    implementation: Implementation | None = None,
) -> jax.Array:
    """Rows ``[len(ids), K]`` of a weight of `shape` ``[N, K]`` in the GEMM's packed layout."""
    n, k = shape

    def on_xla(ids: jax.Array, tiles: jax.Array) -> jax.Array:
        return reference.tiled_rows(ids, tiles, layout, n, dtype)[:, :k]

    return dispatch("take", implementation, ids, tiles, xla=on_xla, kernel=on_xla)


@functools.partial(jax.jit, static_argnames=("layout", "shape", "dtype", "implementation"))
def packed_dequantize(
    tiles: jax.Array,
    layout: Layout,
    shape: tuple[int, int],
    dtype: DTypeLike,
    *,
    implementation: Implementation | None = None,
) -> jax.Array:
    """All rows of a weight of `shape` ``[N, K]`` in the GEMM's packed layout."""
    from pallas_kernels.gemm.reference import dequantize

    return dequantize(tiles, layout)[: shape[0], : shape[1]].astype(dtype)
