"""GPTQ's pass over the inputs: each is rounded in turn, and later ones make up for its error.

With the Hessian factored as ``H = R R^T``, R upper triangular, the loss is ``|R^T (w - q)|^2``. Its
term i holds only inputs up to i, and is least for

    q[i] = nearest(w[i] + sum over j < i of (w[j] - q[j]) * R[j, i] / R[i, i]).

These are GPTQ's codes, found with no inverse of H (Chee et al., arXiv:2307.13304).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jquant.quantization.float_codes import nearest_float_codes
from jquant.quantization.grids import nearest_codes
from pallas_kernels import ENCODINGS, pad_to_multiple

_BLOCK = 32  # Inputs rounded one by one, between two matrix products.


class Levels(NamedTuple):
    """What weights are rounded to. Only integers heed their zero point."""

    encoding: str
    bits: int

    def codes(self, x: jax.Array, scale: jax.Array, zero: jax.Array) -> jax.Array:
        if self.encoding == "int":
            return nearest_codes(x, scale, zero, self.bits)
        return nearest_float_codes(x, scale, self.encoding)

    def decode(self, codes: jax.Array, scale: jax.Array, zero: jax.Array) -> jax.Array:
        encoding = ENCODINGS[self.encoding]
        return encoding.decode(codes, scale, zero if encoding.has_zero_point else None)


def sweep(
    weights: jax.Array,
    factor: jax.Array,
    scales: jax.Array,
    zeros: jax.Array,
    group: jax.Array,
    levels: Levels,
) -> jax.Array:
    """The uint8 codes of `weights` ``[in, out]``, rounded from the first row to the last.

    `factor` is R, `scales` and `zeros` are float32 ``[groups, out]``, and `group` ``[in]`` gives
    each input's row in them.
    """
    k, n = weights.shape
    feedback = jnp.triu(factor / jnp.diag(factor), 1).T
    feedback = pad_to_multiple(pad_to_multiple(feedback, _BLOCK, axis=0), _BLOCK, axis=1)
    weights, group = pad_to_multiple(weights, _BLOCK, axis=0), pad_to_multiple(group, _BLOCK)
    blocks = len(weights) // _BLOCK

    def round_block(errors: jax.Array, block: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        start, w, rows, g = block
        moved = w + jnp.matmul(rows, errors, precision="highest")  # Later errors are still 0.
        within = lax.dynamic_slice_in_dim(rows, start, _BLOCK, axis=1)
        scale, zero = scales[g], zeros[g]
        q = _round_rows(w, moved, within, scale, zero, levels)
        errors = lax.dynamic_update_slice_in_dim(errors, w - q, start, axis=0)
        return errors, levels.codes(q, scale, zero).astype(jnp.uint8)

    by_block = [x.reshape(blocks, _BLOCK, *x.shape[1:]) for x in (weights, feedback, group)]
    starts = jnp.arange(blocks) * _BLOCK
    codes = lax.scan(round_block, jnp.zeros_like(weights), (starts, *by_block))[1]
    return codes.reshape(-1, n)[:k]


def _round_rows(
    w: jax.Array,
    moved: jax.Array,
    feedback: jax.Array,
    scale: jax.Array,
    zero: jax.Array,
    levels: Levels,
) -> jax.Array:
    """One block's rounded weights. An iteration is elementwise, so it launches few kernels."""

    def nearest(x: jax.Array, scale: jax.Array, zero: jax.Array) -> jax.Array:
        return levels.decode(levels.codes(x, scale, zero), scale, zero)

    def round_row(i: jax.Array, moved: jax.Array) -> jax.Array:
        # The feedback is strictly lower triangular: rows up to i stay as they are.
        return moved + feedback[:, i, None] * (w[i] - nearest(moved[i], scale[i], zero[i]))

    return nearest(lax.fori_loop(0, len(w), round_row, moved), scale, zero)
