"""NVFP4's scale for a whole matrix, or for several that an engine joins.

As in other tools, it takes the largest weight to 6 × 448, the largest code times the largest scale.
It is always the float32 nearest to ``1 / g`` for a float32 g, which compressed-tensors stores.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jquant.quantization.float_codes import E2M1, E4M3
from pallas_kernels import pad_to_multiple

_GROUP_SIZE = 16
_SAMPLE = 1024  # Weights of each matrix that are tested for lying on a grid.
_TOLERANCE = 2**-7  # A level that was rounded to bfloat16 is within this share of itself.
# Within these, g and the least level, 2**-10 / g, are normal numbers, and 6 × 448 / g is finite.
_LEAST, _MOST = 2.0**-103, 3.4e38
# On a grid, the largest weight is the code 6 or 4 times an E4M3 scale, up to a power of two.
_PRODUCTS = np.outer([6, 4], [448, 416, 384, 352, 320, 288, 256, 240]).astype(np.float32).ravel()
_LAST_PLACES = np.array([0, 1, -1, 2, -2], np.int32)  # By which g may differ from its estimate.


@jax.jit
def fit_global_scale(weights: Sequence[jax.Array]) -> jax.Array:
    """One float32 scale for these matrices ``[out, in]``. If they lie on a grid, it fits that."""
    magnitudes = [jnp.abs(w.astype(jnp.float32)) for w in weights]
    by_group = [pad_to_multiple(m, _GROUP_SIZE).reshape(-1, _GROUP_SIZE) for m in magnitudes]
    maxima = jnp.concatenate([groups.max(axis=1) for groups in by_group])
    largest = jnp.where(maxima.any(), maxima.max().clip(_LEAST, _MOST), 1)
    estimates = _bits(_reciprocal(largest / _PRODUCTS))[:, None] + _LAST_PLACES
    scales = _reciprocal(_float(estimates.ravel()))

    # An odd stride meets every input, also where their number is a power of two.
    sample = jnp.concatenate([m.ravel()[:: m.size // _SAMPLE | 1] for m in magnitudes])
    errors = _distance_from_levels(sample, scales[:, None])
    totals = jnp.where(errors.max(axis=1) <= _TOLERANCE, errors.sum(axis=1), jnp.inf)
    scale = scales[jnp.argmin(totals)]  # The first, which is the usual one, if none fits.

    # A group that ends at the code 4 may need a larger scale than the largest weight's group.
    # Doubling the global scale leaves room for that, and loses nothing while scales stay normal.
    least = jnp.where(maxima > 0, maxima, jnp.inf).min()
    has_room = least >= 2 * scale * E2M1.largest * 2.0**E4M3.least_exponent
    return jnp.where(jnp.isfinite(totals.min()) & has_room, 2 * scale, scale)


def _distance_from_levels(magnitudes: jax.Array, scale: jax.Array) -> jax.Array:
    """Relative to each weight. A level is `scale` times 1 or 3 times a number of four bits."""
    distances = [
        jnp.abs(lax.reduce_precision(magnitudes / (odd * scale), 8, 3) * odd * scale - magnitudes)
        for odd in (1, 3)
    ]
    return jnp.where(magnitudes > 0, jnp.minimum(*distances) / magnitudes, 0)


def _reciprocal(g: jax.Array) -> jax.Array:
    """``1 / g`` rounded to nearest, which a GPU's division is not.

    One Newton step mends it. The residual is exact, being summed from products of 12-bit halves.
    """
    exponent = (_bits(g) & 0x7F800000) - 0x3F800000
    mantissa = _float(_bits(g) - exponent)
    guess = 1 / mantissa
    (a, b), (c, d) = ((high := lax.reduce_precision(x, 8, 11), x - high) for x in (mantissa, guess))
    residual = 1 - a * c - a * d - b * c - b * d
    return _float(_bits(guess + guess * residual) - exponent)


def _bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, jnp.int32)


def _float(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, jnp.float32)
