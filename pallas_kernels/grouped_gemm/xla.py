"""The jnp path of the grouped GEMM. It reads one expert for each tile of rows, and no other."""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.blockwise import map_blocks
from pallas_kernels.dense_product import UNROLLED_ROWS, times_weight
from pallas_kernels.gemm import xla
from pallas_kernels.gemm.fusion import Fusion
from pallas_kernels.grouped_gemm.row_tiles import RowTiles
from pallas_kernels.layout.tiles import TILE_K, TILE_N, Layout, dequantize
from pallas_kernels.sizes import cdiv, pad_to_multiple

_TALLEST_TILE = 256
_ACCELERATOR_BLOCK_WEIGHTS = 1 << 26  # Weights dequantized at a time: this bounds the temporaries.


class Sorted(NamedTuple):
    """The tokens' choices as rows, sorted by expert. Those with an id out of range come last."""

    sizes: jax.Array  # ``[experts]``: the rows of each.
    tokens: jax.Array  # ``[rows]``: the token of each.
    places: jax.Array  # ``[rows]``: the row of each choice.


def sort_choices(ids: jax.Array, experts: int) -> Sorted:
    """For int32 ids ``[tokens, chosen]``."""
    flat, index = (
        jnp.where(_exists(ids, experts), ids, experts).ravel(),
        jnp.arange(ids.size, dtype="i4"),
    )
    sizes = jnp.sum(flat == jnp.arange(experts)[:, None], axis=1, dtype=jnp.int32)
    order = lax.sort_key_val(flat, index)[1]
    return Sorted(sizes, order // ids.shape[1], jnp.zeros_like(order).at[order].set(index))


def tile_height(m: int, rows_per_group: int, layout: Layout | None) -> int:
    """Taller tiles fetch a weight less often, but compute more rows of padding.

    With half a tile of padding for each group, the two costs add up to the least at
    ``sqrt(2 * fetch * rows_per_group)``, where `fetch` is in rows. It was measured on a CPU.
    """
    most_single_rows, fetch = (4, 20) if layout is None else (UNROLLED_ROWS, 50)
    if rows_per_group <= most_single_rows:
        return 1
    return 16 * cdiv(min(math.isqrt(2 * fetch * rows_per_group), m, _TALLEST_TILE), 16)


@functools.partial(jax.jit, static_argnames=("layout", "height", "batch_invariant"))
def grouped_gemm(
    x: jax.Array,
    stack: jax.Array,
    sizes: jax.Array,
    layout: Layout | None,
    height: int,
    batch_invariant: bool,
) -> jax.Array:
    """``x[rows of group e] @ stack[e].T`` for each group; the result keeps the padding of N."""
    return lax.platform_dependent(
        x if layout is None else pad_to_multiple(x, TILE_K),
        stack,
        RowTiles.of(sizes, len(x), height),
        cpu=functools.partial(_on_cpu, layout=layout),
        default=functools.partial(on_accelerator, layout=layout, singly=batch_invariant),
    )


def _on_cpu(x: jax.Array, stack: jax.Array, tiles: RowTiles, layout: Layout | None) -> jax.Array:
    """A loop over the tiles in use."""
    rows = tiles.spread(x.astype(jnp.float32))

    def add_tile(i: jax.Array, y: jax.Array) -> jax.Array:
        expert = tiles.experts[i]
        if layout is not None:
            return y.at[i].set(xla.on_cpu(rows[i], stack[expert], layout))
        weight = _widened_expert(stack, expert)
        # jax 0.12 takes four times as long over one row if the weight is the right operand.
        a, b = (weight, rows[i]) if rows.shape[1] == 1 else (rows[i], weight)
        return y.at[i].set(jnp.dot(a, b.T, precision="highest").reshape(y.shape[1:]))

    n = stack.shape[1] * (1 if layout is None else TILE_N)
    y = lax.fori_loop(0, tiles.used, add_tile, jnp.zeros((*tiles.rows.shape, n), jnp.float32))
    return tiles.collect(y).astype(x.dtype)


def _widened_expert(stack: jax.Array, expert: jax.Array) -> jax.Array:
    """``stack[expert]`` in float32.

    To slice bfloat16, jax 0.10 first converts the whole stack, so its bits are sliced instead. The
    conditional, whose branches are the same, keeps XLA from copying them all before the loop.
    """
    if stack.dtype != jnp.bfloat16:
        return stack[expert].astype(jnp.float32)

    def widen() -> jax.Array:
        bits = lax.bitcast_convert_type(stack, jnp.uint16)[expert].astype(jnp.uint32)
        return lax.bitcast_convert_type(bits << 16, jnp.float32)

    return lax.cond(expert > 0, widen, widen)


def on_accelerator(
    x: jax.Array, stack: jax.Array, tiles: RowTiles, layout: Layout | None, singly: bool
) -> jax.Array:
    """Several tiles at a time, used or not: a loop of unknown length would wait on the host."""

    def product(rows: jax.Array, expert: jax.Array) -> jax.Array:
        if layout is None:
            return times_weight(rows, stack[expert], stack.dtype).astype(x.dtype)
        return times_weight(rows, dequantize(stack[expert], layout), layout.dtype).astype(x.dtype)

    if singly:  # Every tile then goes through the same program, whatever their number.
        return tiles.collect(lax.map(lambda tile: product(*tile), (tiles.spread(x), tiles.experts)))
    weights = x.shape[1] * stack.shape[1] * (1 if layout is None else TILE_N)
    most = _ACCELERATOR_BLOCK_WEIGHTS // weights
    return tiles.collect(map_blocks(jax.vmap(product), tiles.spread(x), tiles.experts, most=most))


def indexed_gemm(
    x: jax.Array,
    stack: jax.Array,
    ids: jax.Array,
    fusion: Fusion,
    weights: jax.Array | None,
    layout: Layout,
) -> jax.Array:
    """`api.indexed_gemm`, one row at a time."""

    def product(row: jax.Array, expert: jax.Array) -> jax.Array:
        return xla.gemm(row[None], stack[expert], layout, False)[0]

    rows, flat = x.repeat(ids.size // len(x), axis=0), ids.ravel()
    y = epilogue(lax.map(lambda pair: product(*pair), (rows, flat)), flat, fusion)
    if weights is None:
        return jnp.where(_exists(flat, len(stack))[:, None], y, 0)
    return weighted_sum(y, weights, ids, len(stack)).astype(x.dtype)


def epilogue(y: jax.Array, ids: jax.Array, fusion: Fusion) -> jax.Array:
    """`Fusion.after`, where each row has the bias of its expert."""
    bias = None if fusion.bias is None else bias_of_each(fusion.bias, ids)
    return dataclasses.replace(fusion, bias=bias).after(y)


def bias_of_each(bias: jax.Array, ids: jax.Array) -> jax.Array:
    """``bias[ids]`` in float32, with zeros for an id out of range."""
    rows = bias.astype(jnp.float32).at[ids]
    return rows.get(mode="fill", fill_value=0, wrap_negative_indices=False)


def weighted_sum(y: jax.Array, weights: jax.Array, ids: jax.Array, experts: int) -> jax.Array:
    """Each token's rows of `y`, weighted and added in order, in float32.

    `weights` and `ids` are ``[tokens, chosen]``. An id out of range adds nothing.
    """
    terms = y.astype(jnp.float32).reshape(*ids.shape, -1) * weights.astype(jnp.float32)[..., None]
    terms = jnp.where(_exists(ids, experts)[..., None], terms, 0)
    return sum((terms[:, i] for i in range(1, ids.shape[1])), terms[:, 0])


def _exists(ids: jax.Array, experts: int) -> jax.Array:
    return (ids >= 0) & (ids < experts)
