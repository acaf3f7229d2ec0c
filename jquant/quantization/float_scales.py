"""The groups' scales for FP8, NVFP4, MXFP4 and NF4.

FP8 and NF4 map a group's largest weight to their largest value. NVFP4 and MXFP4 cannot, since their
scales are coarse, so each group takes the best of a few scales. Those include the one that
llmcompressor and ModelOpt would take, and any on whose levels the group already lies.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jquant.quantization.float_codes import E2M1, E4M3, exponent_of, power_of_two
from jquant.quantization.grids import cast_scale
from pallas_kernels import ENCODINGS, pad_to_multiple

# Steps from the E4M3 code that takes the largest weight to 6. Five steps up take it to 4, below
# which E2M1's levels are more evenly spaced.
_NVFP4_STEPS = (0, 1, -1, 2, -2, 3, 4, 5, 6)
# Steps from the exponent that takes the largest weight to between 4 and 8.
_MXFP4_STEPS = (0, 1, -1)
_E4M3_LARGEST_CODE = 0x7E
_E8M0_LARGEST_CODE = 252  # Six times the next would overflow float32.
_TINY, _HUGE = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)


class Scales(NamedTuple):
    """``[groups, out]`` twice: as `from_codes` takes them, and as float32 factors on the values."""

    stored: jax.Array
    factors: jax.Array


def fit_scales(
    groups: jax.Array,
    cost: jax.Array | None,
    encoding: str,
    block_rows: int,
    scale_dtype: DTypeLike,
    global_scale: jax.Array | None,
) -> Scales:
    """The scales of one matrix.

    Args:
        groups: Its float32 weights, ``[groups, size, out]``.
        cost: Of a squared error in each input, ``[groups, size]``; None if all cost the same.
        encoding: Any but ``"int"``.
        block_rows: The outputs that share a scale, for FP8.
        scale_dtype: For NF4.
        global_scale: For NVFP4.
    """
    largest = jnp.abs(groups).max(axis=1)
    if encoding == "fp8":
        scales = _block_scales(largest, block_rows)
        return Scales(scales, scales)
    if encoding == "nf4":
        scales = largest if scale_dtype == jnp.float32 else cast_scale(largest, scale_dtype)
        return Scales(scales, scales.astype(jnp.float32))
    if encoding == "mxfp4":
        start = exponent_of(largest) - 2 + 127
        return _search(groups, cost, start, _MXFP4_STEPS, _E8M0_LARGEST_CODE, _e8m0)
    assert global_scale is not None
    start = E4M3.codes(largest, E2M1.largest * global_scale)
    widen = functools.partial(ENCODINGS["fp8"].decode, scales=global_scale)
    return _search(groups, cost, start, _NVFP4_STEPS, _E4M3_LARGEST_CODE, widen)


def _e8m0(codes: jax.Array) -> jax.Array:
    return power_of_two(codes - 127)


def _block_scales(largest: jax.Array, rows: int) -> jax.Array:
    n = largest.shape[1]
    rows = min(rows, n)
    by_block = pad_to_multiple(largest, rows).reshape(len(largest), -1, rows).max(axis=-1)
    # The barrier keeps XLA from multiplying by a rounded 1 / 448, with which weights that are
    # rounded again would get another scale.
    scales = by_block / lax.optimization_barrier(jnp.full_like(by_block, E4M3.largest))
    return scales.clip(_TINY, _HUGE / (E4M3.largest + 1e-3)).repeat(rows, axis=1)[:, :n]


def _search(
    groups: jax.Array,
    cost: jax.Array | None,
    start: jax.Array,
    steps: Sequence[int],
    largest_code: int,
    widen: Callable[[jax.Array], jax.Array],
) -> Scales:
    """The one-byte scales, some of `steps` from `start`, with the least error in E2M1.

    Code 0 is never taken: it is zero in E4M3, and in E8M0 a number that a CPU reads as zero.
    """

    def candidate(step: jax.Array | int) -> jax.Array:
        return jnp.clip(start + step, 1, largest_code)

    def loss(step: jax.Array) -> jax.Array:
        factors = widen(candidate(step))
        magnitudes = jnp.abs(groups) * (1 / factors)[:, None]
        squares = (magnitudes - E2M1.nearest(magnitudes)) ** 2
        total = jnp.sum(squares if cost is None else cost[..., None] * squares, axis=1)
        # In units of the first candidate, so that no square overflows or vanishes.
        return total * (factors / widen(candidate(0))) ** 2

    options = jnp.asarray(steps, jnp.int32)
    codes = candidate(options[jnp.argmin(lax.map(loss, options), axis=0)])
    return Scales(codes.astype(jnp.uint8), widen(codes))
