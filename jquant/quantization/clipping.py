"""The search for each group's range: clipping a few weights makes the grid finer for the rest."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jquant.quantization.grids import fit_grid, nearest_codes

_CANDIDATES = 24
_LEAST_SHARE = {2: 0.25, 3: 0.45, 4: 0.65, 8: 0.95}  # Of a group's whole range, by bits.


def search_grid(
    groups: jax.Array, cost: jax.Array, bits: int, symmetric: bool, scale_dtype: DTypeLike
) -> tuple[jax.Array, jax.Array]:
    """The grids with the least ``sum(cost * (weight - rounded) ** 2)``, among shrunken ranges.

    Args:
        groups: Weights ``[groups, size, out]``.
        cost: Of an error in each input, ``[groups, size]``.
        bits, symmetric, scale_dtype: As for `fit_grid`.

    Returns:
        Scales and float32 zero points, ``[groups, out]``.
    """
    high = groups.max(axis=1)
    # Keep one level below 0, since GPTQ version 1 cannot store a zero point of 0.
    low = jnp.minimum(groups.min(axis=1), -high / (2**bits - 2))

    def loss(share: jax.Array) -> jax.Array:
        scale, zero = fit_grid(share * low, share * high, bits, symmetric, scale_dtype)
        scale, zero = scale.astype(jnp.float32)[:, None], zero[:, None]
        errors = groups / scale + zero - nearest_codes(groups, scale, zero, bits)
        # In units of the group's range, so that no square overflows or vanishes.
        unit = scale[:, 0] / jnp.maximum(high - low, jnp.finfo(jnp.float32).tiny)
        return jnp.sum(cost[..., None] * errors**2, axis=1) * unit**2

    shares = jnp.asarray(np.linspace(1, _LEAST_SHARE[bits], _CANDIDATES, dtype=np.float32))
    share = shares[jnp.argmin(lax.map(loss, shares), axis=0)]
    scale, zero = fit_grid(share * low, share * high, bits, symmetric, scale_dtype)
    return scale, jnp.maximum(zero, 1)
