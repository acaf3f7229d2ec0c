"""What the two gathers compute, in plain jnp. An id out of range gives a row of NaN."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from pallas_kernels.gather.ids import resolve_ids
from pallas_kernels.layout.bits import unpack_fields
from pallas_kernels.layout.encodings import ENCODINGS, INTEGER
from pallas_kernels.layout.tiles import LANES, TILE_N, Layout, Section
from pallas_kernels.sizes import cdiv


@functools.partial(jax.jit, static_argnames=("hidden", "bits"))
def stored_rows(
    ids: jax.Array, packed: jax.Array, scales: jax.Array, hidden: int, bits: int
) -> jax.Array:
    """Rows ``[len(ids), hidden]`` of a compressed-tensors table, in the scales' dtype."""
    row, valid = resolve_ids(ids, len(packed))
    codes = unpack_fields(packed.at[row].get(mode="promise_in_bounds"), bits)[:, :hidden]
    scale = jnp.where(valid[:, None], scales.at[row].get(mode="promise_in_bounds"), jnp.nan)
    return INTEGER.decode_blocks(codes, scale, jnp.int32(2 ** (bits - 1))).astype(scales.dtype)


@functools.partial(jax.jit, static_argnames=("layout", "n", "dtype"))
def tiled_rows(
    ids: jax.Array, tiles: jax.Array, layout: Layout, n: int, dtype: DTypeLike
) -> jax.Array:
    """Rows of a weight ``[n, K]`` in the GEMM's layout; the result keeps the padding of K."""

    def one_row(row: jax.Array, valid: jax.Array) -> jax.Array:
        tile, row = row // TILE_N, row % TILE_N

        def words(at: jax.Array, count: int) -> jax.Array:
            return lax.dynamic_slice(tiles, (tile, jnp.int32(0), at), (1, tiles.shape[1], count))[0]

        def items(section: Section) -> jax.Array:
            length = section.count * section.bits
            first_bit = row // section.rows * length
            held = words(section.start + first_bit // 32, cdiv(length, 32))
            held >>= (first_bit % 32).astype(jnp.uint32)
            return unpack_fields(held, section.bits)[:, : section.count]

        codes = layout.row_codes(words(row * LANES * layout.bits, LANES * layout.bits))
        patterns, *extras = map(items, layout.sections)
        scales = jnp.where(valid, layout.as_scales(patterns), jnp.nan)
        return ENCODINGS[layout.encoding].decode_blocks(codes, scales, *extras).reshape(-1)

    return jax.vmap(one_row)(*resolve_ids(ids, n)).astype(dtype)
