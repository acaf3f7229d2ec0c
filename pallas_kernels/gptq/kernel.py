"""The GEMM kernel for GPTQ's stored layout, with any `g_idx`.

A warp takes 32 outputs through a share of K, 32 inputs at a time, straight from global memory.
Thread ``4 quad + lane`` reads outputs ``4 quad`` to ``4 quad + 3`` (adjacent words of `qweight`) at
inputs ``8 lane`` to ``8 lane + 7``. It looks the scale and zero point up for each input, so
act-order needs no sorting. The shares' float32 sums are added by jnp, in a fixed order.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels import target
from pallas_kernels.gptq.reference import Weight
from pallas_kernels.layout.encodings import INTEGER
from pallas_kernels.mosaic import per_thread
from pallas_kernels.mosaic.bit_fields import divide, field, join, load_bits, u32
from pallas_kernels.sizes import cdiv

_WARP_INPUTS = 32  # In one iteration.
_INPUTS, _OUTPUTS = 8, 4  # Of a thread.


@functools.partial(jax.jit, static_argnames="bits")
def gemm(a: jax.Array, weight: Weight, bits: int) -> jax.Array:
    """As `reference.gemm`, for K a multiple of 32 and N of 4."""
    qweight, qzeros, scales, g_idx = weight
    (m, k), n = a.shape, qweight.shape[1]
    rows = next(rows for rows in (8, 16, 32, 64) if rows >= min(m, 64))
    grid = {"m": cdiv(m, rows), "n": cdiv(n, per_thread.THREADS)}
    # Nothing is prefetched, so it takes many warps to hide latency. But each share writes a full y.
    blocks = target.multiprocessors() * (8 if rows <= 16 else 2)
    iterations = cdiv(k // _WARP_INPUTS, max(1, blocks // (grid["m"] * grid["n"])))
    shares = cdiv(k // _WARP_INPUTS, iterations)
    out_type = jax.ShapeDtypeStruct((shares * m, n), a.dtype if shares == 1 else jnp.float32)
    kernel = functools.partial(_kernel, bits, rows, iterations)
    launch = per_thread.launch(kernel, out_type, {"share": shares} | grid, "gptq_gemm")
    sums = launch(a, qweight, qzeros, scales, g_idx[None])
    return sums.reshape(shares, m, n).sum(0).astype(a.dtype)


@dataclasses.dataclass
class _Reader:
    """A thread's view of the stored weight."""

    bits: int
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
                by_input.append(self._dequantize([field(w, i * bits, bits) for w in words], group))
        return [list(weights) for weights in zip(*by_input, strict=True)]

    def _code_words(self, first_bit: jax.Array) -> list[jax.Array]:
        def words(row: jax.Array) -> list[jax.Array]:
            loaded = per_thread.load(self.qweight, row, self.column, _OUTPUTS)
            return [lax.bitcast_convert_type(word, u32) for word in loaded]

        row, shift = divide(first_bit, 32)
        if self.bits != 3:
            return [word >> shift for word in words(row)]
        after = words(jnp.minimum(row + u32(1), u32(self.qweight.shape[0] - 1)))
        return [join(low, high, shift) for low, high in zip(words(row), after, strict=True)]

    def _dequantize(self, codes: list[jax.Array], group: jax.Array) -> list[jax.Array]:
        group = jnp.minimum(jnp.maximum(group, np.int32(0)), np.int32(self.scales.shape[0] - 1))
        group = group.astype(u32)
        zeros = load_bits(self.qzeros, group, self.column * u32(self.bits), _OUTPUTS * self.bits)
        loaded = per_thread.load(self.scales, group, self.column, _OUTPUTS)
        scales = [scale.astype(jnp.float32) for scale in loaded]
        return [
            INTEGER.decode(code, scale, field(zeros, i * self.bits, self.bits, minus=-1))
            for i, (code, scale) in enumerate(zip(codes, scales, strict=True))
        ]


def _kernel(bits: int, rows: int, iterations: int, a_gmem: Any, *refs: Any) -> None:
    *weight_refs, y_gmem = refs
    (m, k), n = a_gmem.shape, y_gmem.shape[1]
    share, first_row = lax.axis_index("share"), lax.axis_index("m").astype(u32) * u32(rows)
    quads, lane = divide(per_thread.lane_ids(), 4)
    column = lax.axis_index("n").astype(u32) * u32(per_thread.THREADS) + quads * u32(_OUTPUTS)
    weight = _Reader(bits, jnp.minimum(column, u32(n - _OUTPUTS)), *weight_refs)

    def iterate(i: jax.Array, sums: list[Any]) -> list[Any]:
        at = i.astype(u32) * u32(_WARP_INPUTS) + lane * u32(_INPUTS)
        w, updated = weight.read(at), []
        for chunk, pairs in enumerate(sums):
            row = jnp.minimum(first_row + u32(8 * chunk) + (quads & u32(7)), u32(m - 1))
            x = per_thread.load(a_gmem, row, at, _INPUTS)
            for half in slice(0, 4), slice(4, 8):
                pairs = [
                    per_thread.mma(total, w[2 * pair][half] + w[2 * pair + 1][half], x[half])
                    for pair, total in enumerate(pairs)
                ]
            updated.append(pairs)
        return updated

    # Indexed by: chunk of 8 rows of `a`; pair of outputs; the four sums of `per_thread.mma`.
    zeros = [[[per_thread.spread(0, jnp.float32)] * 4] * 2] * (rows // 8)
    stop = jnp.minimum((share + 1) * iterations, k // _WARP_INPUTS)
    for chunk, (low, high) in enumerate(lax.fori_loop(share * iterations, stop, iterate, zeros)):
        for odd in range(2):
            row = first_row + u32(8 * chunk + odd) + lane * u32(2)
            inside = (row < u32(m)) & (column < u32(n))
            values = low[odd::2] + high[odd::2]
            per_thread.store(y_gmem, share.astype(u32) * u32(m) + row, column, values, inside)
