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
from typing import Any, NamedTuple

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

_MATRIX, _TRANSPOSED = plgpu.Layout.WGMMA, plgpu.Layout.WGMMA_TRANSPOSED
_SQUARE = CHUNK, CHUNK
_STAGES = 3
_SLABS = HEAD_DIM // SLAB


@jax.jit
def by_chunks(state: jax.Array, tokens: Tokens) -> tuple[jax.Array, ...]:
    """As `chunks.by_chunks`, with no restarts."""
    batch, time, heads, _ = tokens.v.shape
    q, k, v, decay, beta = (pad_to_multiple(x, CHUNK, 1) for x in tokens[:5])
    q, k, v = (lax.collapse(x, 2) for x in (q, k, v))
    decay, beta = (x.mT.reshape(batch, heads, -1, CHUNK) for x in (decay, beta))
    total = jnp.cumsum(decay, axis=-1)
    factors = jnp.concatenate([jnp.exp(total), beta * jnp.exp(total[..., -1:] - total)], axis=-1)
    y, *states = _scan(state, tokens.snapshot, q, k, v, *_prepare(q, k, total, beta), factors)
    return y[:, :time].reshape(tokens.v.shape), *states


def _prepare(q: jax.Array, k: jax.Array, total: jax.Array, beta: jax.Array) -> list[jax.Array]:
    """N and P, ``[batch, heads, chunks, CHUNK, CHUNK]``. A block takes one chunk of one head."""
    batch, heads, chunks, _ = total.shape
    group = heads * HEAD_DIM // k.shape[2]

    def kernel(*refs: Any, q_smem: Any, k_smem: Any, squares_smem: Any, full: Any) -> None:
        q_gmem, k_gmem, *vectors_gmem, inverse_gmem, scores_gmem = refs
        rest, head = divide(lax.axis_index("block"), heads)
        row, chunk = divide(rest, chunks)
        for gmem, slabs_smem in (q_gmem, q_smem), (k_gmem, k_smem):
            for i, smem in enumerate(slabs_smem):
                source = _tile(gmem, row, chunk, divide(head, group)[0] * _SLABS + i, SLAB)
                plgpu.copy_gmem_to_smem(source, smem, full)
        at = row, head, chunk
        later, earlier, strength = (
            _repeat(gmem.at[at], axis) for gmem, axis in zip(vectors_gmem, (0, 1, 1), strict=True)
        )
        factors = strength * jnp.exp(jnp.minimum(later - earlier, 0))
        plgpu.barrier_wait(full)

        def times_keys(left_smem: Any) -> jax.Array:
            total = jnp.zeros(_SQUARE, jnp.float32)
            for left, right in zip(left_smem, k_smem, strict=True):
                [total] = _add_products((total, left, right.T))
            return factors * total

        # The results leave through the memory of q, so that four blocks fit a multiprocessor.
        q_smem[1][...] = _where(_iota(1) <= _iota(0), times_keys(q_smem)).astype(q.dtype)
        q_smem[0][...] = _invert(times_keys(k_smem), *squares_smem).astype(q.dtype)
        plgpu.commit_smem()
        for smem, gmem in zip(q_smem, (inverse_gmem, scores_gmem), strict=True):
            plgpu.copy_smem_to_gmem(smem, gmem.at[at])
        plgpu.wait_smem_to_gmem(0)

    return plgpu.kernel(
        kernel,
        out_type=[jax.ShapeDtypeStruct((*total.shape, CHUNK), q.dtype)] * 2,
        scratch_types={
            "q_smem": [_smem(CHUNK, SLAB, dtype=q.dtype)] * _SLABS,
            "k_smem": [_smem(CHUNK, SLAB, dtype=q.dtype)] * _SLABS,
            "squares_smem": [_smem(*_SQUARE, dtype=jnp.float16)] * 2,
            "full": plgpu.Barrier(num_arrivals=2 * _SLABS),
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
        """A strictly lower x in the places of C, and 0 elsewhere."""
        return _where((_iota(0) ^ _iota(1)) & -size == size, x)

    a = _where(_iota(1) < _iota(0), a)
    a_smem[...] = a.astype(jnp.float16)
    inverse = _where(_iota(0) == _iota(1), jnp.ones_like(a)) - corners(1, a)
    for size in 2, 4, 8, 16, 32:
        inverse_smem[...] = inverse.astype(jnp.float16)
        plgpu.commit_smem()
        left = corners(size, _product(inverse_smem, a_smem))
        [inverse] = _add_products((inverse, (-left).astype(jnp.float16), inverse_smem))
    return inverse


def _scan(state: jax.Array, snapshot: jax.Array | None, *inputs: jax.Array) -> list[jax.Array]:
    """O, the last S and any snapshot, for q, k, v, N, P, and ``exp(g)`` beside ``F[-1]``.

    A block takes `SLAB` of a head's value features. One warpgroup computes U and S, transposed:
    what passes from one product to the next is then the left operand, and stays in registers. No
    later chunk needs O, so a second warpgroup computes it meanwhile, and issues the copies.
    """
    _, k, v, _, _, factors = inputs
    batch, heads, chunks, _ = factors.shape
    group = heads * HEAD_DIM // k.shape[2]

    def kernel(*refs: Any, rings_smem: Any, full: Any, written: Any) -> None:
        first_gmem, snapshot_gmem, inputs_gmem, y_gmem, last_gmem, *saved_gmem = refs
        q_gmem, k_gmem, v_gmem, *by_chunk_gmem = inputs_gmem
        row, slab = divide(lax.axis_index("block"), heads * _SLABS)
        head, part = divide(slab, _SLABS)

        def own(state_gmem: Any) -> Any:
            return state_gmem.at[row, head, :, pl.ds(part * SLAB, SLAB)].T

        def save(state: jax.Array, state_gmem: Any) -> None:
            store(own(state_gmem), plgpu.layout_cast(state, _TRANSPOSED))

        def acquire(chunk: Index) -> tuple[Index, _Stage]:
            stage = divide(chunk, _STAGES)[1]
            plgpu.barrier_wait(full.at[stage])
            return stage, _Stage(*(ring_smem.at[stage] for ring_smem in rings_smem))

        def fetch(chunk: Index) -> None:
            stage, key_head = divide(chunk, _STAGES)[1], divide(head, group)[0]
            sources = [_tile(gmem, row, chunk, key_head, HEAD_DIM) for gmem in (q_gmem, k_gmem)]
            sources.append(_tile(v_gmem, row, chunk, slab, SLAB))
            sources += [gmem.at[row, head, chunk] for gmem in by_chunk_gmem]
            for source, ring_smem in zip(sources, rings_smem[:-1], strict=True):
                plgpu.copy_gmem_to_smem(source, ring_smem.at[stage], full.at[stage])

        def write_outputs(chunk: Index) -> None:
            stage, smem = acquire(chunk)
            plgpu.barrier_wait(written.at[stage])
            smem.scores[...] = _outputs(smem).astype(v.dtype)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(smem.scores, _tile(y_gmem, row, chunk, slab, SLAB))
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            pl.when(chunk + _STAGES < chunks)(lambda: fetch(chunk + _STAGES))

        @pl.when(lax.axis_index("role") == 0)
        def _() -> None:
            saved_after = snapshot_gmem[row] if saved_gmem else None

            def advance(chunk: Index, state: jax.Array) -> jax.Array:
                stage, smem = acquire(chunk)
                state = _next_state(state, smem)
                plgpu.commit_smem()
                plgpu.barrier_arrive(written.at[stage])
                if saved_gmem:
                    pl.when(chunk + 1 == saved_after)(lambda: save(state, *saved_gmem))
                return state

            first = plgpu.load(own(first_gmem), layout=_TRANSPOSED, optimized=False)
            first = plgpu.layout_cast(first, _MATRIX)
            save(lax.fori_loop(jnp.int32(0), jnp.int32(chunks), advance, first), last_gmem)

        @pl.when(lax.axis_index("role") == 1)
        def _() -> None:
            loop(0, min(chunks, _STAGES), fetch)
            loop(0, chunks, write_outputs)
            plgpu.wait_smem_to_gmem(0)

    results = (v, state) if snapshot is None else (v, state, state)
    widths = HEAD_DIM, HEAD_DIM, SLAB, CHUNK, CHUNK
    rings = [_smem(_STAGES, CHUNK, width, dtype=v.dtype) for width in widths]
    rings.append(plgpu.SMEM((_STAGES, 2 * CHUNK), jnp.float32))
    return plgpu.kernel(
        kernel,
        out_type=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in results],
        scratch_types={
            "rings_smem": [*rings, _smem(_STAGES, SLAB, HEAD_DIM, dtype=v.dtype)],
            "full": plgpu.Barrier(num_arrivals=len(inputs), num_barriers=_STAGES),
            "written": plgpu.Barrier(num_barriers=_STAGES),
        },
        grid=(batch * heads * _SLABS,),
        grid_names=("block",),
        num_threads=2,
        thread_name="role",
        kernel_name="delta_rule_scan",
    )(state, snapshot, inputs)


class _Stage(NamedTuple):
    """A chunk in shared memory: `_scan`'s inputs, and the rounded state before it."""

    q: Any
    k: Any
    v: Any  # U takes its place.
    inverse: Any
    scores: Any  # O takes its place.
    factors: Any
    state: Any


def _next_state(state: jax.Array, smem: _Stage) -> jax.Array:
    """S ``[SLAB, HEAD_DIM]`` after a chunk. It leaves the one before and U for `_outputs`."""
    dtype = smem.q.dtype
    of_state, of_write = (_repeat(smem.factors.at[pl.ds(i, CHUNK)], 1) for i in (0, CHUNK))
    values = plgpu.load(smem.v.T, layout=_MATRIX).astype(jnp.float32)
    smem.state[...] = rounded = state.astype(dtype)
    known = _product(rounded, smem.k.T)
    writes = _product((values - of_state * known).astype(dtype), smem.inverse.T)
    smem.v[...] = writes.astype(dtype)
    left = smem.factors[CHUNK - 1] * state
    return _add_products((left, (of_write * writes).astype(dtype), smem.k))[0]


def _outputs(smem: _Stage) -> jax.Array:
    """O ``[CHUNK, SLAB]``."""
    zeros = jnp.zeros(_SQUARE, jnp.float32)
    old, new = _add_products((zeros, smem.q, smem.state.T), (zeros, smem.scores, smem.v.T))
    return _repeat(smem.factors.at[pl.ds(0, CHUNK)], 0) * old + new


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
