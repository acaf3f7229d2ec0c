"""The portable GEMM kernel for GPTQ's stored layout, with any `g_idx`.

A warp takes 32 outputs through a share of K, straight from global memory. Thread ``4 quad + lane``
has outputs ``4 quad`` to ``4 quad + 3``, which are adjacent words of `qweight`. A block's shares
cover K, and their float32 sums are added in shared memory, in a fixed order.

Where a warp's groups are consecutive, `consecutive.py` multiplies. Otherwise the loop here looks up
the scale and zero point of each input, so act-order needs no sorting. The interpreter always does.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import target
from pallas_kernels.gptq import consecutive
from pallas_kernels.gptq.consecutive import OUTPUTS
from pallas_kernels.gptq.plan import WARP_OUTPUTS, Plan, choose
from pallas_kernels.gptq.reference import Weight
from pallas_kernels.layout.encodings import INTEGER
from pallas_kernels.layout.tiles import TILE_K
from pallas_kernels.mosaic import cp_async, per_thread
from pallas_kernels.mosaic.bit_fields import divide, field, field_bias, join, load_bits, u32
from pallas_kernels.mosaic.floats import add_up
from pallas_kernels.mosaic.helpers import PER_THREAD
from pallas_kernels.mosaic.per_thread import THREADS
from pallas_kernels.sizes import cdiv

_INPUTS, _WARP_INPUTS = 8, 32  # In one iteration of the look-ups: of a thread, and of a warp.
_PITCH = THREADS + 1  # Between a warpgroup's sums in shared memory; it avoids bank conflicts.

# Each thread's, by chunk of 8 rows, then output, then which of the rows ``2 lane`` and the next.
Sums = list[jax.Array]


@functools.partial(jax.jit, static_argnames="bits")
def gemm(a: jax.Array, weight: Weight, bits: int) -> jax.Array:
    """As `reference.gemm`, for K a multiple of 32 and N of 4."""
    qweight, qzeros, scales, g_idx = weight
    (m, k), n = a.shape, qweight.shape[1]
    plan = choose(m, k, scales)
    return plgpu.kernel(
        functools.partial(_kernel, bits, plan),
        out_type=jax.ShapeDtypeStruct((m, n), a.dtype),
        scratch_types=[plgpu.SMEM((plan.warps // 4 * plan.rows * _PITCH,), jnp.float32)],
        grid=(cdiv(n, plan.outputs) * cdiv(m, plan.rows),),
        grid_names=("block",),
        num_threads=plan.warps // 4,
        thread_name="warpgroup",
        compiler_params=PER_THREAD,
        kernel_name="gptq_gemm",
    )(a, qweight, qzeros, scales, g_idx[None])


def _kernel(bits: int, plan: Plan, *refs: Any) -> None:
    *inputs, y_gmem, sums_smem = refs
    (m, k), n = inputs[0].shape, y_gmem.shape[1]
    n_block, m_block = divide(lax.axis_index("block").astype(u32), cdiv(m, plan.rows))
    corner = m_block * u32(plan.rows), n_block * u32(plan.outputs)
    warp, lane = divide(_thread(), 32)
    (k_warp, n_warp), quad = divide(warp, plan.n_warps), lane >> u32(2)
    column = corner[1] + n_warp * u32(WARP_OUTPUTS) + quad * u32(OUTPUTS)
    column = jnp.minimum(column, u32(n - OUTPUTS))
    rows = [jnp.minimum(corner[0] + u32(i) + quad, u32(m - 1)) for i in range(0, plan.rows, 8)]

    is_fast = consecutive.suits(k, inputs[3], bits) and not target.interpreting()
    step = TILE_K if is_fast else _WARP_INPUTS
    steps = cdiv(k // step, plan.k_warps)
    first = k_warp * u32(steps)
    look_up = functools.partial(
        _look_up, inputs, bits, rows, column, first * u32(step), steps * step
    )
    if is_fast:
        count = jnp.minimum(first + u32(steps), u32(k // step)) - jnp.minimum(first, u32(k // step))
        unexpected, fast = consecutive.sums(inputs, bits, rows, column, first, count)
        sums = lax.cond(per_thread.warp_any(unexpected), look_up, lambda: fast)
    else:
        sums = look_up()
    _add_and_store(plan, sums, sums_smem, y_gmem, *corner)


def _thread() -> jax.Array:
    return lax.axis_index("warpgroup").astype(u32) * u32(THREADS) + per_thread.lane_ids()


def _look_up(
    inputs: Sequence[Any],
    bits: int,
    rows: Sequence[jax.Array],
    column: jax.Array,
    first: jax.Array,
    count: int,
) -> Sums:
    """The sums over `count` inputs. Past the end of K it rereads the last, and adds nothing."""
    a_gmem, weight = inputs[0], _Reader(bits, len(rows) == 1, column, *inputs[1:])
    k, first = a_gmem.shape[1], first + (per_thread.lane_ids() & u32(3)) * u32(_INPUTS)

    def iterate(i: jax.Array, sums: Sums) -> Sums:
        wanted = first + i.astype(u32) * u32(_WARP_INPUTS)
        at = jnp.minimum(wanted, u32(k - _INPUTS))
        w = weight.read(at)
        updated: Sums = []
        for row in rows:
            x = per_thread.load(a_gmem, row, at, _INPUTS)
            x = [jnp.where(at == wanted, value, jnp.zeros_like(value)) for value in x]
            for low, high in w[:2], w[2:]:
                four = sums[len(updated) : len(updated) + 4]
                for half in slice(0, 4), slice(4, 8):
                    four = per_thread.mma(four, low[half] + high[half], x[half])
                updated += four
        return updated

    zeros = [per_thread.spread(0, jnp.float32)] * (2 * OUTPUTS * len(rows))
    return lax.fori_loop(jnp.int32(0), jnp.int32(count // _WARP_INPUTS), iterate, zeros)


def _add_and_store(
    plan: Plan, sums: Sums, sums_smem: Any, y_gmem: Any, top: jax.Array, left: jax.Array
) -> None:
    """Each thread adds up the shares of one output at a time."""
    (m, n), warpgroup = y_gmem.shape, lax.axis_index("warpgroup")
    for total, (chunk, output, odd) in zip(
        sums, np.ndindex(plan.rows // 8, OUTPUTS, 2), strict=True
    ):
        slot = warpgroup * plan.rows + (2 * chunk + odd) * OUTPUTS + output
        sums_smem.at[pl.ds(slot * _PITCH, THREADS)][...] = total
    cp_async.sync()

    for start in range(0, min(m, plan.rows) * plan.outputs, 32 * plan.warps):
        row, column = divide(_thread() + u32(start), plan.outputs)
        inside = (row < u32(plan.rows)) & (top + row < u32(m)) & (left + column < u32(n))
        chunk, in_chunk = divide(jnp.minimum(row, u32(plan.rows - 1)), 8)
        (lane, odd), (quad, output) = divide(in_chunk, 2), divide(column, OUTPUTS)
        slot = (chunk * u32(2) + odd) * u32(OUTPUTS) + output
        place = (slot * u32(_PITCH) + quad * u32(4) + lane).astype(jnp.int32)
        sources = (divmod(32 * warp, THREADS) for warp in range(0, plan.warps, plan.n_warps))
        shares = [
            per_thread.gather(sums_smem, place + (group * plan.rows * _PITCH + thread))
            for group, thread in sources
        ]
        per_thread.store(y_gmem, top + row, left + column, [add_up(shares)], inside)


@dataclasses.dataclass
class _Reader:
    """A thread's view of the stored weight."""

    bits: int
    keeps_bias: bool  # It saves a subtraction, but on an H200 slows wide products of 16 rows.
    column: jax.Array
    qweight: Any
    qzeros: Any
    scales: Any
    g_idx: Any

    def read(self, k: jax.Array) -> list[list[jax.Array]]:
        """The float32 weights ``[outputs][inputs]`` from input `k` on."""
        bits, by_input = self.bits, []
        per_word = 4 if bits == 8 else _INPUTS
        for first in range(0, _INPUTS, per_word):
            words = self._code_words((k + u32(first)) * u32(bits))
            groups = []
            for i in range(first, first + per_word, 4):
                groups += per_thread.load(self.g_idx, 0, k + u32(i), 4)
            for i, group in enumerate(groups):
                by_input.append(self._dequantize(words, i * bits, group))
        return [list(weights) for weights in zip(*by_input, strict=True)]

    def _code_words(self, first_bit: jax.Array) -> list[jax.Array]:
        def words(row: jax.Array) -> list[jax.Array]:
            loaded = per_thread.load(self.qweight, row, self.column, OUTPUTS)
            return [lax.bitcast_convert_type(word, u32) for word in loaded]

        row, shift = divide(first_bit, 32)
        if self.bits != 3:
            return [word >> shift for word in words(row)]
        after = words(jnp.minimum(row + u32(1), u32(self.qweight.shape[0] - 1)))
        return [join(low, high, shift) for low, high in zip(words(row), after, strict=True)]

    def _dequantize(self, words: list[jax.Array], shift: int, group: jax.Array) -> list[jax.Array]:
        # The bias stays in both the code and its zero point, and so cancels.
        bias = field_bias(shift, self.bits) if self.keeps_bias else 0
        codes = [field(word, shift, self.bits, minus=-bias) for word in words]
        group = jnp.minimum(jnp.maximum(group, np.int32(0)), np.int32(self.scales.shape[0] - 1))
        group = group.astype(u32)
        zeros = load_bits(self.qzeros, group, self.column * u32(self.bits), OUTPUTS * self.bits)
        loaded = per_thread.load(self.scales, group, self.column, OUTPUTS)
        scales = [scale.astype(jnp.float32) for scale in loaded]
        return [
            INTEGER.decode(code, scale, field(zeros, i * self.bits, self.bits, minus=-1 - bias))
            for i, (code, scale) in enumerate(zip(codes, scales, strict=True))
        ]
