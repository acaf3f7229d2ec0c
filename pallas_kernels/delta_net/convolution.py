"""A prompt's q, k and v in one pass: `reference.convolve`, SiLU and unit lengths. Below Pallas.

Sixteen lanes take one head through a short run of tokens, which they load all at once, together
with the tokens just before it. The interpreter uses the jnp path.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, math

from pallas_kernels.delta_net.plan import HEAD_DIM
from pallas_kernels.delta_net.reference import UNIT_EPSILON
from pallas_kernels.mosaic import ptx
from pallas_kernels.mosaic.floats import PairMath, sigmoid, widen_all
from pallas_kernels.mosaic.global_memory import Operand
from pallas_kernels.sizes import cdiv

_OWN = 8  # A thread's channels.
_LANES = HEAD_DIM // _OWN
_RUN = 16


@functools.partial(jax.jit, static_argnames="key_heads")
def heads(qkvz: jax.Array, recent: jax.Array, conv: jax.Array, key_heads: int) -> list[jax.Array]:
    """q, k and v ``[batch, time, their heads, HEAD_DIM]``, in the dtype of `qkvz`."""
    (batch, time, width), (channels, taps) = qkvz.shape, conv.shape
    reach, runs, per_token = taps - 1, cdiv(time, _RUN), channels // _OWN
    counts = key_heads, key_heads, channels // HEAD_DIM - 2 * key_heads
    blocks_a_run, keys = cdiv(per_token, ptx.WARPGROUP), key_heads * _LANES

    def body(block: Any, _: ir.Value, *pointers: ir.Value) -> None:
        *outputs, x_gmem, recent_gmem, conv_gmem = pointers
        run, index = block // blocks_a_run, block % blocks_a_run * ptx.WARPGROUP + ptx.thread()
        row, start, own = run // runs, run % runs * _RUN, index.min(per_token - 1)

        def load_token(i: int) -> list[ir.Value]:
            """Outside the prompt, it loads the nearest token."""
            token = ((start + i).max(reach) - reach).min(time - 1)
            at = ptx.advance(x_gmem, row * time + token, 2 * width)
            return ptx.load_global(ptx.advance(at, own, 2 * _OWN), 2 * _OWN)

        loaded = list(map(load_token, range(reach + _RUN)))
        weights = Operand(conv_gmem, conv.dtype).read(own, _OWN * taps)
        before = Operand(recent_gmem, recent.dtype).read(row * per_token + own, _OWN * reach)
        inputs = [widen_all(words, qkvz.dtype) for words in loaded]
        for i in range(reach):
            pairs = zip(before[i::reach], inputs[i], strict=True)
            inputs[i] = [(start == 0).select(*pair) for pair in pairs]

        is_q, is_v = own < keys, own >= 2 * keys
        to = arith.select(ptx.raw(is_v), outputs[2], arith.select(ptx.raw(is_q), *outputs[:2]))
        skipped = (own // keys).min(2) * keys
        stride = ptx.integer(arith.select(*map(ptx.raw, (is_v, counts[2] * _LANES, keys))))
        for i in range(_RUN):
            values = _unit(_activations(inputs[i : i + taps], weights), is_q, is_v)
            words = map(PairMath(qkvz.dtype).pair, values[::2], values[1::2])
            place = (row * time + start + i) * stride + own - skipped
            exists, at = (index < per_token) & (start + i < time), ptx.advance(to, place, 2 * _OWN)
            ptx.effect("@$0 st.global.v4.b32 [$1], {$2, $3, $4, $5};", exists, at, *words)

    shapes = [jax.ShapeDtypeStruct((batch, time, n * HEAD_DIM), qkvz.dtype) for n in counts]
    blocks, smem = batch * runs * blocks_a_run, plgpu.SMEM((4,), jnp.uint32)
    launch = ptx.launch(body, shapes, smem, blocks, ptx.WARPGROUP, "delta_net_convolution")
    return [y.reshape(batch, time, -1, HEAD_DIM) for y in launch(qkvz, recent, conv)]


def _activations(window: list[list[Any]], weights: list[Any]) -> list[Any]:
    """SiLU of the convolution, for each of the thread's channels."""
    taps = len(window)
    sums = [_dot([x[c] for x in window], weights[c * taps :][:taps]) for c in range(_OWN)]
    return [total * sigmoid(total) for total in sums]


def _unit(values: list[Any], is_q: Any, is_v: Any) -> list[Any]:
    """q and k get unit length, and q is then scaled."""
    [squares] = ptx.warp_sums([_dot(values, values)], _LANES)
    factor = ptx.rsqrt(squares + UNIT_EPSILON)
    factor = (~is_v).select(is_q.select(factor * HEAD_DIM**-0.5, factor), 1.0)
    return [x * factor for x in values]


def _dot(xs: list[Any], ys: list[Any]) -> Any:
    total = xs[0] * ys[0]
    for x, y in zip(xs[1:], ys[1:], strict=True):
        total = ptx.floating(math.fma(*map(ptx.raw, (x, y, total))))
    return total
