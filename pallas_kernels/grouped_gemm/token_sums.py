"""Each token's weighted sum of its sorted rows, in one launch. Below Pallas, with no fallback.

A thread takes eight columns of one token, and has all their terms in flight at once.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir

from pallas_kernels.mosaic import ptx
from pallas_kernels.mosaic.floats import PairMath, widen_all
from pallas_kernels.sizes import cdiv

_PIECE, _THREADS = 8, 256
_F32 = np.dtype(np.float32)


@functools.partial(jax.jit, static_argnames=("experts", "dtype"))
def sum_choices(
    y: jax.Array,
    places: jax.Array,
    weights: jax.Array,
    ids: jax.Array,
    experts: int,
    dtype: np.dtype,
) -> jax.Array:
    """As `api.sum_choices`."""
    (tokens, chosen), pieces = ids.shape, y.shape[1] // _PIECE

    def body(block: Any, _: ir.Value, sums: ir.Value, rows: ir.Value, *tables: ir.Value) -> None:
        index = block * _THREADS + ptx.thread()
        token, piece = index // pieces, index % pieces
        with ptx.when(token < tokens):
            starts = (ptx.advance(table, token, 4 * chosen) for table in tables)
            own, factors, given = [ptx.load_global(start, 4 * chosen) for start in starts]
            column = ptx.advance(rows, piece, 16)
            held = [ptx.load_global(ptx.advance(column, i, 16 * pieces), 16, False) for i in own]
            totals: list[Any] = [0.0] * _PIECE
            for words, factor, one in zip(held, widen_all(factors, _F32), given, strict=True):
                # Read as unsigned, a negative id is too large. Its weight may be NaN.
                weight = (ptx.integer(one) < experts).select(factor, 0.0)
                terms = zip(widen_all(words, y.dtype), totals, strict=True)
                totals = [value * weight + total for value, total in terms]
            _store(ptx.advance(sums, index, _PIECE * dtype.itemsize), totals, dtype)

    result, smem = jax.ShapeDtypeStruct((tokens, y.shape[1]), dtype), plgpu.SMEM((1,), jnp.int32)
    launch = ptx.launch(body, result, smem, cdiv(tokens * pieces, _THREADS), _THREADS, "token_sums")
    return launch(y, places, weights.astype(_F32), ids)


def _store(to: ir.Value, values: list[Any], dtype: np.dtype) -> None:
    words = values if dtype == _F32 else list(map(PairMath(dtype).pair, values[::2], values[1::2]))
    for i in range(0, len(words), 4):
        ptx.store_global(ptx.advance(to, i, 4), *words[i : i + 4])
