"""Flash attention over packed prompts, on Hopper.

A block is one warpgroup, with a tile of one head's queries. It goes backwards through the tiles
of keys, from its own to the one where its first query's prompt begins. So short prompts cost few
tiles, however long the row is; cuDNN with a mask would compute every tile below the diagonal.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import target
from pallas_kernels.mosaic.helpers import SLAB, Index, divide, tma_buffer, views
from pallas_kernels.packed_prompts.plan import TILE

_MATRIX = plgpu.Layout.WGMMA
_ROWS = _MATRIX.reduce(1)


class _Sums(NamedTuple):
    """For each query: the largest score, and sums with weights ``2 ** (score - peak)``."""

    peak: jax.Array
    mass: jax.Array
    values: list[jax.Array]  # ``[TILE, SLAB]`` for each slab of features.


class _Buffer:
    """A tile in shared memory, as slabs of features. Other blocks hide the wait for it."""

    def __init__(self, smem: Any, full: Any) -> None:
        (self._smem, self._target), self._full = views(smem), full
        self.slabs = [self._smem.at[i] for i in range(self._smem.shape[0])]

    def fetch(self, gmem: Any, tile: Index, feature: Index = 0) -> None:
        for i in range(len(self.slabs)):
            source = gmem.at[pl.ds(tile * TILE, TILE), pl.ds(feature + i * SLAB, SLAB)]
            plgpu.copy_gmem_to_smem(source, self._target.at[i], self._full)

    def wait(self) -> None:
        plgpu.barrier_wait(self._full)

    def store(self, slabs: list[jax.Array], gmem: Any, tile: Index, feature: Index) -> None:
        for smem, slab in zip(self.slabs, slabs, strict=True):
            smem[...] = slab.astype(smem.dtype)
        plgpu.commit_smem()
        for i in range(len(slabs)):
            place = gmem.at[pl.ds(tile * TILE, TILE), pl.ds(feature + i * SLAB, SLAB)]
            plgpu.copy_smem_to_gmem(self._target.at[i], place)
        plgpu.wait_smem_to_gmem(0)


@functools.partial(jax.jit, static_argnames="scale")
def attend(
    q: jax.Array, keys: jax.Array, values: jax.Array, first: jax.Array, scale: float
) -> jax.Array:
    """As `packed_attention`."""
    (time, heads, head_dim), tiles = q.shape, len(q) // TILE

    def kernel(q_gmem: Any, k_gmem: Any, v_gmem: Any, first_gmem: Any, *refs: Any) -> None:
        out_gmem, *buffers = refs
        queries, k, v = (_Buffer(*pair) for pair in buffers)
        from_end, head = divide(lax.axis_index("block"), heads)
        tile = tiles - 1 - from_end  # The longest walks start first.
        k_gmem, v_gmem = (x.at[divide(head, heads // len(keys))[0]] for x in (k_gmem, v_gmem))
        queries.fetch(q_gmem, tile, head * head_dim)
        k.fetch(k_gmem, tile)
        v.fetch(v_gmem, tile)
        last = divide(jnp.minimum(jnp.maximum(first_gmem[tile * TILE], 0), tile * TILE), TILE)[0]
        own = plgpu.load(first_gmem.at[pl.ds(tile * TILE, TILE)], layout=_ROWS, optimized=False)
        queries.wait()

        def add_tile(i: Index, sums: _Sums) -> _Sums:
            at = tile - i
            k.wait()
            scores = _scores(queries, k) * (scale * math.log2(math.e))
            pl.when(at > last)(lambda: k.fetch(k_gmem, at - 1))
            query, key = _places(tile, 0), _places(at, 1)
            is_seen = (key <= query) & (key >= _to_columns(own))
            sums = _add(sums, lax.select(is_seen, scores, jnp.full_like(scores, -jnp.inf)), v)
            pl.when(at > last)(lambda: v.fetch(v_gmem, at - 1))
            return sums

        zeros = [_full((TILE, SLAB), 0, _MATRIX) for _ in v.slabs]
        empty = _Sums(_full(TILE, -jnp.inf, _ROWS), _full(TILE, 0, _ROWS), zeros)
        sums = lax.fori_loop(jnp.int32(0), tile - last + 1, add_tile, empty)
        means = [total * _to_columns(1 / sums.mass) for total in sums.values]
        queries.store(means, out_gmem, tile, head * head_dim)

    slabs = head_dim // SLAB
    buffer = tma_buffer((slabs, TILE, SLAB), q.dtype), plgpu.Barrier(num_arrivals=slabs)
    return plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((time, heads * head_dim), q.dtype),
        scratch_types=[buffer] * 3,
        grid=(tiles * heads,),
        grid_names=("block",),
        kernel_name="packed_attention",
    )(q.reshape(time, -1), keys, values, first).reshape(q.shape)


def _scores(queries: _Buffer, keys: _Buffer) -> jax.Array:
    def multiply(scores_ref: Any) -> jax.Array:
        for q_smem, k_smem in zip(queries.slabs, keys.slabs, strict=True):
            plgpu.wgmma(scores_ref, q_smem, k_smem.T)
        return scores_ref[...]

    return pl.run_scoped(multiply, plgpu.ACC((TILE, TILE), jnp.float32))


def _add(sums: _Sums, scores: jax.Array, values: _Buffer) -> _Sums:
    """Each query sees itself in the first tile, so its peak is finite from then on."""
    peak = jnp.maximum(sums.peak, scores.max(axis=1))
    shrink, weights = lax.exp2(sums.peak - peak), lax.exp2(scores - _to_columns(peak))
    mass, rounded = sums.mass * shrink + weights.sum(axis=1), weights.astype(values.slabs[0].dtype)
    values.wait()
    totals = [
        total * _to_columns(shrink) + _mix(rounded, slab)
        for total, slab in zip(sums.values, values.slabs, strict=True)
    ]
    return _Sums(peak, mass, totals)


def _mix(weights: jax.Array, v_smem: Any) -> jax.Array:
    if target.interpreting():  # Its wgmma takes no operand from registers.
        values = v_smem[...]
        plgpu.commit_smem()  # Orders that read before the next copy.
        return jnp.dot(weights, values, preferred_element_type=jnp.float32)

    def multiply(sum_ref: Any) -> jax.Array:
        plgpu.wgmma(sum_ref, weights, v_smem)
        return sum_ref[...]

    return pl.run_scoped(multiply, plgpu.ACC((TILE, SLAB), jnp.float32))


def _places(tile: Index, axis: int) -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, (TILE, TILE), axis, layout=_MATRIX) + tile * TILE


def _to_columns(per_row: jax.Array) -> jax.Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(per_row, (TILE, SLAB), (0,)), _MATRIX)


def _full(shape: Any, value: float, layout: Any) -> jax.Array:
    return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout)
