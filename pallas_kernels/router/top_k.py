"""One warp picks a token's likeliest experts from 16-bit logits. Below Pallas, with no fallback."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir

from pallas_kernels.mosaic import ptx
from pallas_kernels.mosaic.floats import add_up, widen
from pallas_kernels.sizes import cdiv

_SIGN, HALF = 0x8000, 0xFFFF  # Of a 16-bit float.
_WARPS = ptx.WARPGROUP // 32


@functools.partial(jax.jit, static_argnames=("chosen", "normalize"))
def top_experts(logits: jax.Array, chosen: int, normalize: bool) -> tuple[jax.Array, jax.Array]:
    """As `reference.top_experts`, with a warp for each token."""
    (tokens, experts), dtype = logits.shape, logits.dtype.name

    def body(block: Any, _: ir.Value, ids: ir.Value, weights: ir.Value, logits: ir.Value) -> None:
        token = block * _WARPS + ptx.thread() // 32

        def key_of(expert: Any) -> Any:
            at = ptx.advance(ptx.advance(logits, token, 2 * experts), expert, 2)
            return key(ptx.integer(ptx.load_global(at, 2)[0]), expert)

        with ptx.when(token < tokens):
            store(choose(key_of, experts, dtype, chosen, normalize), (ids, weights), token, chosen)

    outputs, smem = out_types(tokens, chosen), plgpu.SMEM((1,), jnp.int32)
    return ptx.launch(body, outputs, smem, cdiv(tokens, _WARPS), ptx.WARPGROUP, "top_k")(logits)


def out_types(tokens: int, chosen: int) -> tuple[jax.ShapeDtypeStruct, ...]:
    """Of the ids and the weights."""
    return tuple(jax.ShapeDtypeStruct((tokens, chosen), kind) for kind in (jnp.int32, jnp.float32))


def key(logit: Any, expert: Any) -> Any:
    """An unsigned number that orders experts by logit, and then by lower id. It is never 0."""
    return (logit ^ (logit < _SIGN).select(ptx.integer(_SIGN), HALF)) << 16 | (expert ^ HALF)


def _logit(key: Any, dtype: str) -> Any:
    ordered = key >> 16
    pattern = ordered ^ (ordered < _SIGN).select(ptx.integer(HALF), _SIGN)
    return ptx.floating(widen(ptx.raw(pattern), dtype))


def choose(
    key_of: Callable[[Any], Any], experts: int, dtype: str, chosen: int, normalize: bool
) -> tuple[Any, Any]:
    """In lane i, the id and the weight of the i-th likeliest expert. `key_of` loads a `key`."""
    lane, zero = ptx.thread() % 32, ptx.integer(0)
    places = (lane + first for first in range(0, experts, 32))
    keys = [(e < experts).select(key_of(e.min(experts - 1)), zero) for e in places]
    winners, left = [], keys
    for _ in range(chosen):
        winners.append(ptx.warp_reduce("max", left))
        left = [(one == winners[-1]).select(zero, one) for one in left]
    own = add_up([(lane == i).select(one, zero) for i, one in enumerate(winners)])

    def mass(one: Any) -> Any:
        return (one != 0).select((_logit(one, dtype) - _logit(winners[0], dtype)).exp(), 0.0)

    [total] = ptx.warp_sums([mass(own) if normalize else add_up(list(map(mass, keys)))])
    return (own & HALF) ^ HALF, mass(own) / total


def store(results: Sequence[Any], outputs: Sequence[ir.Value], token: Any, chosen: int) -> None:
    """Writes what `choose` gave to the token's row of the ids and of the weights."""
    lane = ptx.thread() % 32
    with ptx.when(lane < chosen):
        for to, value in zip(outputs, results, strict=True):
            ptx.store_global(ptx.advance(to, token * chosen + lane, 4), value)
