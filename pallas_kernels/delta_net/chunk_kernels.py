"""The gated delta rule for many tokens, as two kernels for Hopper. `chunks.py` is its jnp path.

Within a chunk, let g be the running sum of the decays, and ``F[i, j] = beta[j] exp(g[i] - g[j])``
for j <= i. With S the state before the chunk, and * for products by element or by row:

    N = inverse(I + strictly_lower(F * K K'))       `_prepare`: every chunk at once
    P = F * Q K'
    U = N (V - exp(g) * K S)                        `_scan`: one chunk after another
    O = exp(g) * Q S + P U
    S = exp(g[-1]) S + K' (F[-1] * U)

The state and all sums are in float32. The operands of products are rounded to 16 bits.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import target
from pallas_kernels.delta_net.chunks import CHUNK, Tokens
from pallas_kernels.delta_net.plan import HEAD_DIM
from pallas_kernels.mosaic.helpers import SLAB, SWIZZLED, Index, divide, loop, store
from pallas_kernels.sizes import pad_to_multiple

_MATRIX = plgpu.Layout.WGMMA
_SQUARE = CHUNK, CHUNK
_STAGES = 3


@jax.jit
def by_chunks(state: jax.Array, tokens: Tokens) -> tuple[jax.Array, jax.Array]:
    """As `chunks.by_chunks`, with no restarts."""
    batch, time, heads, _ = tokens.v.shape
    q, k, v, decay, beta = (pad_to_multiple(x, CHUNK, 1) for x in tokens[:5])
    q, k, v = (lax.collapse(x, 2) for x in (q, k, v))
    decay, beta = (x.mT.reshape(batch, heads, -1, CHUNK) for x in (decay, beta))
    # Unlike `jnp.cumsum`, XLA fuses this sum with what comes before it.
    total = jnp.where(jnp.tri(CHUNK, dtype=bool), decay[..., None, :], 0).sum(-1)
    factors = jnp.concatenate([jnp.exp(total), beta * jnp.exp(total[..., -1:] - total)], axis=-1)
    y, state = _scan(state.mT, q, k, v, *_prepare(q, k, total, beta), factors)
    return y[:, :time].reshape(tokens.v.shape), state.mT


def _prepare(q: jax.Array, k: jax.Array, total: jax.Array, beta: jax.Array) -> list[jax.Array]:
    """N and P, ``[batch, heads, chunks, CHUNK, CHUNK]``. A block takes one chunk of one head."""
    batch, heads, chunks, _ = total.shape
    group = heads * HEAD_DIM // k.shape[2]

    def kernel(*refs: Any, qk_smem: Any, squares_smem: Any, out_smem: Any, full: Any) -> None:
        q_gmem, k_gmem, *vectors_gmem, inverse_gmem, scores_gmem = refs
        rest, head = divide(lax.axis_index("block"), heads)
        row, chunk = divide(rest, chunks)
        for i, gmem in enumerate((q_gmem, k_gmem)):
            source = _tile(gmem, row, chunk, divide(head, group)[0], HEAD_DIM)
            plgpu.copy_gmem_to_smem(source, qk_smem[i], full)
        at = row, head, chunk
        later, earlier, strength = (
            _repeat(gmem.at[at], axis) for gmem, axis in zip(vectors_gmem, (0, 1, 1), strict=True)
        )
        factors = strength * jnp.exp(jnp.minimum(later - earlier, 0))
        plgpu.barrier_wait(full)
        scores = factors * _product(qk_smem[0], qk_smem[1].T)
        out_smem[1] = _where(_iota(1) <= _iota(0), scores).astype(q.dtype)
        overlaps = factors * _product(qk_smem[1], qk_smem[1].T)
        out_smem[0] = _invert(overlaps, *squares_smem).astype(q.dtype)
        plgpu.commit_smem()
        for i, gmem in enumerate((inverse_gmem, scores_gmem)):
            plgpu.copy_smem_to_gmem(out_smem.at[i], gmem.at[at])
        plgpu.wait_smem_to_gmem(0)

    return plgpu.kernel(
        kernel,
        out_type=[jax.ShapeDtypeStruct((*total.shape, CHUNK), q.dtype)] * 2,
        scratch_types={
            "qk_smem": [_smem(CHUNK, HEAD_DIM, dtype=q.dtype)] * 2,
            "squares_smem": [_smem(*_SQUARE, dtype=jnp.float16)] * 2,
            "out_smem": _smem(2, *_SQUARE, dtype=q.dtype),
            "full": plgpu.Barrier(num_arrivals=2),
        },
        grid=(batch * chunks * heads,),
        grid_names=("block",),
        kernel_name="delta_rule_prepare",
    )(q, k, total, total, beta)  # Mosaic would merge two loads of one array, in one layout.


def _invert(a: jax.Array, a_smem: Any, inverse_smem: Any) -> jax.Array:
    """``inverse(I + strictly_lower(a))``, by doubling the diagonal blocks that are inverted.

        inverse [X 0] = [ X'        0 ]     where X' and Y' are the inverses of X and Y
                [C Y]   [-Y' C X'   Y']

    Unit keys keep every entry within 1. That suits float16, which is more exact than bfloat16.
    """

    def corners(size: int, x: jax.Array) -> jax.Array:
        """x in the places of C, and 0 elsewhere."""
        i, j = _iota(0), _iota(1)
        return _where((j < i) & ((i ^ j) >= size) & ((i ^ j) < 2 * size), x)

    a_smem[...] = a.astype(jnp.float16)
    inverse = _where(_iota(0) == _iota(1), jnp.ones_like(a)) - corners(1, a)
    for size in 2, 4, 8, 16, 32:
        inverse_smem[...] = inverse.astype(jnp.float16)
        plgpu.commit_smem()
        left = corners(size, _product(inverse_smem, a_smem))
        [inverse] = _add_products((inverse, (-left).astype(jnp.float16), inverse_smem))
    return inverse


def _scan(state: jax.Array, *inputs: jax.Array) -> list[jax.Array]:
    """O and the last S, for q, k, v, N, P and the factors ``exp(g)`` and ``F[-1]`` side by side.

    A block takes `SLAB` of a head's value features. It computes the formulas transposed, as `state`
    is: what passes from one product to the next is then the left operand, and stays in registers.
    """
    _, k, v, _, _, factors = inputs
    batch, heads, chunks, _ = factors.shape
    group, slabs = heads * HEAD_DIM // k.shape[2], HEAD_DIM // SLAB

    def kernel(first_gmem: Any, *refs: Any, rings_smem: Any, y_smem: Any, full: Any) -> None:
        q_gmem, k_gmem, v_gmem, *by_chunk_gmem, y_gmem, last_gmem = refs
        row, slab = divide(lax.axis_index("block"), heads * slabs)
        head, part = divide(slab, slabs)

        def fetch(chunk: Index) -> None:
            stage, key_head = divide(chunk, _STAGES)[1], divide(head, group)[0]
            sources = [_tile(gmem, row, chunk, key_head, HEAD_DIM) for gmem in (q_gmem, k_gmem)]
            sources.append(_tile(v_gmem, row, chunk, slab, SLAB))
            sources += [gmem.at[row, head, chunk] for gmem in by_chunk_gmem]
            for source, ring_smem in zip(sources, rings_smem, strict=True):
                plgpu.copy_gmem_to_smem(source, ring_smem.at[stage], full.at[stage])

        def read(chunk: Index, state: jax.Array) -> jax.Array:
            stage = divide(chunk, _STAGES)[1]
            plgpu.barrier_wait(full.at[stage])
            y, state = _read_chunk(state, *(ring_smem.at[stage] for ring_smem in rings_smem))
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            y_smem.T[...] = y.astype(v.dtype)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(y_smem, _tile(y_gmem, row, chunk, slab, SLAB))
            pl.when(chunk + _STAGES < chunks)(lambda: fetch(chunk + _STAGES))
            return state

        loop(0, min(chunks, _STAGES), fetch)
        own = row, head, pl.ds(part * SLAB, SLAB)
        first = plgpu.load(first_gmem.at[own], layout=_MATRIX, optimized=False)
        store(last_gmem.at[own], lax.fori_loop(jnp.int32(0), jnp.int32(chunks), read, first))
        plgpu.wait_smem_to_gmem(0)

    widths = HEAD_DIM, HEAD_DIM, SLAB, CHUNK, CHUNK
    rings = [_smem(_STAGES, CHUNK, width, dtype=v.dtype) for width in widths]
    return plgpu.kernel(
        kernel,
        out_type=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (v, state)],
        scratch_types={
            "rings_smem": [*rings, plgpu.SMEM((_STAGES, 2 * CHUNK), jnp.float32)],
            "y_smem": _smem(CHUNK, SLAB, dtype=v.dtype),
            "full": plgpu.Barrier(num_arrivals=len(inputs), num_barriers=_STAGES),
        },
        grid=(batch * heads * slabs,),
        grid_names=("block",),
        kernel_name="delta_rule_scan",
    )(state, *inputs)


def _read_chunk(state: jax.Array, *chunk_smem: Any) -> list[jax.Array]:
    """O ``[SLAB, CHUNK]`` and the next S ``[SLAB, HEAD_DIM]``."""
    q_smem, k_smem, v_smem, inverse_smem, scores_smem, factors_smem = chunk_smem
    dtype = q_smem.dtype
    of_state, of_write = (_repeat(factors_smem.at[pl.ds(i, CHUNK)], 1) for i in (0, CHUNK))
    values = plgpu.load(v_smem.T, layout=_MATRIX).astype(jnp.float32)
    rounded = state.astype(dtype)
    zeros = jnp.zeros_like(values)
    known, y = _add_products((zeros, rounded, k_smem.T), (zeros, rounded, q_smem.T))
    writes = _product((values - of_state * known).astype(dtype), inverse_smem.T)
    return _add_products(
        (of_state * y, writes.astype(dtype), scores_smem.T),
        (factors_smem[CHUNK - 1] * state, (of_write * writes).astype(dtype), k_smem),
    )


def _add_products(*terms: tuple[jax.Array, Any, Any]) -> list[jax.Array]:
    """``total + left @ right`` for each triple, in float32. All start before any is awaited."""
    if target.interpreting():  # Before jax 0.12.1, its wgmma takes no operand from registers.
        return [c + jnp.dot(a[...], b[...], preferred_element_type=c.dtype) for c, a, b in terms]

    def multiply(total_refs: list[Any]) -> None:
        for total_ref, (_, left, right_smem) in zip(total_refs, terms, strict=True):
            plgpu.wgmma(total_ref, left, right_smem)

    return pl.run_state(multiply)([plgpu.ACC.init(total) for total, _, _ in terms])


def _product(left: Any, right_smem: Any) -> jax.Array:
    return _add_products((jnp.zeros(_SQUARE, jnp.float32), left, right_smem))[0]


def _tile(gmem: Any, row: Index, chunk: Index, column: Index, width: int) -> Any:
    return gmem.at[row, pl.ds(chunk * CHUNK, CHUNK), pl.ds(column * width, width)]


def _smem(*shape: int, dtype: Any) -> Any:
    return plgpu.SMEM(shape, dtype, transforms=SWIZZLED)


def _repeat(vector_ref: Any, axis: int) -> jax.Array:
    """A square with the vector along its `axis`."""
    vector = plgpu.load(vector_ref, layout=_MATRIX.reduce(1 - axis), optimized=False)
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, _SQUARE, (axis,)), _MATRIX)


_iota = functools.partial(plgpu.broadcasted_iota, jnp.int32, _SQUARE, layout=_MATRIX)


def _where(keep: jax.Array, x: jax.Array) -> jax.Array:
    return lax.select(keep, x, jnp.zeros_like(x))
