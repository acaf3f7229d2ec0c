"""The delta net's decoding step as one kernel, for every card since Ampere.

A block is one warpgroup. It holds a value head's whole state in registers, so the state is read
once and written once. Its other work is on vectors of 128, with a thread for each channel.

The value heads of a key head all read the recent inputs of its q and k, which are overwritten in
place, so the write must follow every read. On Hopper each value head has a block, those of a key
head form a cluster, and the first writes after a barrier. On other cards, one block takes a key
head's value heads in turn.

Pallas's automatic barriers stay on: they order the passing of vectors through shared memory.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.delta_net.plan import HEAD_DIM
from pallas_kernels.delta_net.reference import (
    UNIT_EPSILON,
    DeltaNetWeights,
    Results,
    Rows,
    count_key_heads,
)
from pallas_kernels.mosaic.helpers import Index, divide, loop, store

# A layout for [key_dim, value_dim], in blocks of 4 by 128. A thread holds four adjacent columns of
# every fourth row. The warps lie side by side, so a sum over the rows stays inside a warp.
STATE = plgpu.Layout.TILED(
    plgpu.Tiling(((4, 128), (4, 32), (4,))), warp_dims=(-4,), lane_dims=(-3, -2), vector_dim=-1
)
KEYS, VALUES = STATE.reduce(1), STATE.reduce(0)
# A layout for a vector with one element in each thread. In memory it may have any stride.
CHANNELS = plgpu.Layout.TILED(
    plgpu.Tiling(((128,), (32,), (1,))), warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1
)
# Every layout is given: Mosaic's inference finds none for these. No sum crosses warps.
_PARAMS = plgpu.CompilerParams(
    lowering_semantics=plgpu.LoweringSemantics.Lane, reduction_scratch_bytes=0
)


@functools.partial(jax.jit, static_argnames=("epsilon", "clustered"))
def step(rows: Rows, weights: DeltaNetWeights, epsilon: float, clustered: bool) -> Results:
    """As `reference.step`. If `clustered`, each value head has a block, which needs Hopper."""
    batch, value_heads, _, _ = rows.state.shape
    key_heads = count_key_heads(len(weights.conv), rows.state.shape)
    out_type = jax.ShapeDtypeStruct((batch, value_heads * HEAD_DIM), rows.qkvz.dtype)
    scratch: dict[str, Any] = {"vectors_smem": plgpu.SMEM((4, HEAD_DIM), jnp.float32)}
    grid: dict[str, Any] = {"grid": (batch * key_heads,), "grid_names": ("key_head",)}
    if clustered:
        scratch["all_have_read"] = plgpu.ClusterBarrier(collective_axes=("rank",))
        grid |= {"cluster": (value_heads // key_heads,), "cluster_names": ("rank",)}

    def kernel(cache_gmem: list[Any], *refs: Any, **scratch: Any) -> None:
        qkvz_gmem, a_gmem, b_gmem, mask_gmem, *weights_gmem, y_gmem = refs
        rows_gmem = Rows(qkvz_gmem, a_gmem, b_gmem, cache_gmem[0], cache_gmem[1], mask_gmem)
        _Block(rows_gmem, DeltaNetWeights(*weights_gmem), y_gmem, epsilon, **scratch).run()

    def launch(refs: Any) -> None:
        refs[2][...] = plgpu.kernel(
            functools.partial(kernel, refs[:2]),
            out_type=out_type,
            scratch_types=scratch,
            compiler_params=_PARAMS,
            kernel_name="delta_net_step",
            **grid,
        )(rows.qkvz, rows.a, rows.b, rows.mask.astype(jnp.int32), *weights)

    unset = jnp.zeros(out_type.shape, out_type.dtype)
    state, recent, y = pl.run_state(launch)([rows.state, rows.recent, unset])
    return y, state, recent


class _Window:
    """The convolution's inputs and weights for the channels of one head's q, k or v."""

    def __init__(self, rows: Rows, conv_gmem: Any, row: Index, head: Index) -> None:
        channels, taps = _features(head), conv_gmem.shape[1]
        self.recent_gmem = [rows.recent.at[row, channels, tap] for tap in range(taps - 1)]
        self.inputs = [_load(gmem) for gmem in (*self.recent_gmem, rows.qkvz.at[row, channels])]
        self.weights = [_load(conv_gmem.at[channels, tap]) for tap in range(taps)]

    def convolve(self) -> jax.Array:
        terms = map(lax.mul, map(_wide, self.inputs), map(_wide, self.weights))
        return jax.nn.silu(functools.reduce(lax.add, terms))

    def advance(self) -> None:
        """Forgets the oldest input, and stores the token's."""
        for gmem, later in zip(self.recent_gmem, self.inputs[1:], strict=True):
            store(gmem, later)


class _Block:
    """One block of the grid. `rows` and `weights` hold references to global memory."""

    def __init__(
        self,
        rows: Rows,
        weights: DeltaNetWeights,
        y_gmem: Any,
        epsilon: float,
        vectors_smem: Any,
        all_have_read: Any = None,
    ) -> None:
        self.rows, self.weights, self.y_gmem, self.epsilon = rows, weights, y_gmem, epsilon
        self.vectors_smem, self.all_have_read = vectors_smem, all_have_read
        self.value_heads = rows.state.shape[1]
        self.key_heads = count_key_heads(weights.conv.shape[0], rows.state.shape)
        self.row, self.key_head = divide(lax.axis_index("key_head"), self.key_heads)
        self.is_token = rows.mask[self.row] != 0
        self.q, self.k = self._window(self.key_head), self._window(self.key_heads + self.key_head)

    def run(self) -> None:
        group, writes = self.value_heads // self.key_heads, self.is_token
        first = self.key_head * group
        if self.all_have_read is None:
            loop(first, first + group, self._step)
        else:
            self._step(first + lax.axis_index("rank"))
            # Every block waits: none may end while another can still arrive at its barrier.
            plgpu.barrier_wait(self.all_have_read)
            writes &= lax.axis_index("rank") == 0

        @pl.when(writes)
        def _() -> None:
            self.q.advance()
            self.k.advance()

    def _step(self, head: Index) -> None:
        """Takes one value head. Every load starts before the first barrier."""
        rows, weights, row = self.rows, self.weights, self.row
        a, b, a_log, dt_bias = map(
            _wide,
            (rows.a[row, head], rows.b[row, head], weights.a_log[head], weights.dt_bias[head]),
        )
        values = self._window(2 * self.key_heads + head)
        z = _load(rows.qkvz.at[row, _features(2 * self.key_heads + self.value_heads + head)])
        norm, state = _load(weights.norm), _load(rows.state.at[row, head], STATE)

        q_smem, k_smem, v_smem, y_smem = (self.vectors_smem.at[i] for i in range(4))
        for smem, window in (q_smem, self.q), (k_smem, self.k), (v_smem, values):
            store(smem, window.convolve())
        if self.all_have_read is not None:  # Every thread has used what it read of q and k.
            plgpu.barrier_arrive(self.all_have_read)

        k, v = _load(k_smem, KEYS), _load(v_smem, VALUES)
        k = _repeat(k * _inverse_length(k), axis=0)
        state *= jnp.exp(-jnp.exp(a_log) * _softplus(a + dt_bias))
        state += k * _repeat(lax.logistic(b) * (v - jnp.sum(k * state, axis=0)), axis=1)
        q = _load(q_smem, KEYS)
        q_scale = _inverse_length(q) * HEAD_DIM**-0.5
        store(y_smem, jnp.sum(_repeat(q, axis=0) * state, axis=0) * q_scale)
        self._write_output(head, y_smem, _wide(norm) * jax.nn.silu(_wide(z)))

        @pl.when(self.is_token)
        def _() -> None:
            store(rows.state.at[row, head], state)
            values.advance()

    def _write_output(self, head: Index, y_smem: Any, gate: jax.Array) -> None:
        whole = _load(y_smem, KEYS)  # In this layout, each warp has all of it.
        y = _load(y_smem) * lax.rsqrt(jnp.sum(whole * whole) / HEAD_DIM + self.epsilon) * gate
        y = lax.select(jnp.broadcast_to(self.is_token, y.shape), y, jnp.zeros_like(y))
        store(self.y_gmem.at[self.row, _features(head)], y.astype(self.y_gmem.dtype))

    def _window(self, head: Index) -> _Window:
        """`head` counts through the heads of q, then those of k, then those of v."""
        return _Window(self.rows, self.weights.conv, self.row, head)


def _features(head: Index) -> Any:
    return pl.ds(head * HEAD_DIM, HEAD_DIM)


def _load(ref: Any, layout: Any = CHANNELS) -> jax.Array:
    return plgpu.load(ref, layout=layout, optimized=False)


def _wide(x: jax.Array) -> jax.Array:
    return x.astype(jnp.float32)


def _repeat(vector: jax.Array, axis: int) -> jax.Array:
    """A matrix like the state, with `vector` along its `axis`."""
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, (HEAD_DIM, HEAD_DIM), (axis,)), STATE)


def _inverse_length(x: jax.Array) -> jax.Array:
    return lax.rsqrt(jnp.sum(x * x) + UNIT_EPSILON)


def _softplus(x: jax.Array) -> jax.Array:
    """Mosaic has no log1p. The second term of this one puts back what rounding takes from 1 + u."""
    u = jnp.exp(-jnp.abs(x))
    rounded = 1 + u
    return jnp.maximum(x, 0) + (jnp.log(rounded) + (u - (rounded - 1)) / rounded)
