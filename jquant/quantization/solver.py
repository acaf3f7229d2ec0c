"""From a weight and the moments of its inputs to codes and scales.

The loss is ``|wanted outputs - X Q^T|^2 + damping * |W - Q|^2``. Before rounding, it is least at
``target = W + H^-1 drift``, with H the damped Hessian, and what is left is GPTQ's loss around that
target. So one solve corrects a layer for the errors before it, the aim of GPTAQ and Qronos too.
"""

import dataclasses
import functools
import math
import numbers
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import cho_solve
from jax.typing import DTypeLike

from jquant.array import QuantizedArray
from jquant.packed import checks
from jquant.quantization.clipping import search_grid
from jquant.quantization.grids import find_grid
from jquant.quantization.hessian import Moments, dampings, factorize
from jquant.quantization.sweep import sweep
from pallas_kernels import INTEGER, check_bits, pad_to_multiple


@dataclasses.dataclass(frozen=True)
class Scheme:
    """The settings of `jquant.quantize_gptq` that shape the compiled program."""

    bits: int
    group_size: int | None
    symmetric: bool
    act_order: bool
    static_groups: bool
    scale_dtype: DTypeLike

    def __post_init__(self) -> None:
        object.__setattr__(self, "bits", check_bits(self.bits))
        object.__setattr__(self, "group_size", checks.check_group_size(self.group_size))


class Solution(NamedTuple):
    """A quantized matrix, not yet packed.

    Attributes:
        codes, scales, zeros, g_idx: As for `QuantizedArray.from_codes`.
        rounded: The float32 matrix that they stand for.
        error: The norm of the outputs' rounding error, relative to that of the outputs.
        is_finite: False if anything overflowed, or was not finite to begin with.
    """

    codes: jax.Array
    scales: jax.Array
    zeros: jax.Array
    g_idx: jax.Array | None
    rounded: jax.Array
    error: jax.Array
    is_finite: jax.Array

    def pack(self, scheme: Scheme) -> QuantizedArray:
        parts, bits, size = (self.codes, self.scales, self.zeros), scheme.bits, scheme.group_size
        return QuantizedArray.from_codes(*parts, bits=bits, group_size=size, g_idx=self.g_idx)


def check_damping(damping: float | None) -> None:
    if damping is not None and not (isinstance(damping, numbers.Real) and 0 <= damping < math.inf):
        raise ValueError(f"damping must be a number from 0 up, or None; got {damping!r}.")


def solve(
    weights: tuple[jax.Array, ...],
    moments: Moments,
    tokens: int,
    damping: float | None,
    scheme: Scheme,
) -> tuple[Solution, ...]:
    """Quantizes matrices that share their inputs as one; `moments.drift` spans them in turn."""
    start, default = map(np.float32, dampings(len(moments.hessian), tokens, damping))
    return _solve(weights, moments, (start, default), scheme)


@functools.partial(jax.jit, static_argnums=3)
def _solve(
    weights: tuple[jax.Array, ...],
    moments: Moments,
    damping: tuple[jax.Array, jax.Array],
    scheme: Scheme,
) -> tuple[Solution, ...]:
    dense = jnp.concatenate([w.astype(jnp.float32) for w in weights]).T  # [in, out] from here on.
    k, energy = len(dense), jnp.diag(moments.hessian)
    size = min(scheme.group_size or k, k)
    inputs = jnp.arange(k, dtype=jnp.int32)
    order = jnp.argsort(-energy).astype(jnp.int32) if scheme.act_order else inputs
    restore = jnp.zeros_like(order).at[order].set(inputs)

    unit = jnp.where(energy.any(), energy.mean(), 1)
    factor, _ = factorize(moments.hessian[order][:, order] / unit, *damping)
    # cho_solve wants L L^T, which is R R^T with both axes reversed.
    shift = cho_solve((factor[::-1, ::-1], True), moments.drift[order[::-1]] / unit)[::-1]
    target = dense[order] + shift

    # An input's error costs its squared pivot: the part that later inputs cannot make up for.
    by_group = restore if scheme.static_groups else inputs
    groups, cost = (_split(x[by_group], size) for x in (target, jnp.diag(factor) ** 2))
    scales, zeros = search_grid(groups, cost, scheme.bits, scheme.symmetric, scheme.scale_dtype)
    # Weights that lie on a grid keep it, unless GPTQ version 1 could not store its zero point.
    own = _split(dense[order][by_group], size).mT
    own_scales, own_zeros, found = find_grid(own, scheme.bits, scheme.symmetric, scheme.scale_dtype)
    found &= own_zeros > 0
    scales, zeros = jnp.where(found, own_scales, scales), jnp.where(found, own_zeros, zeros)
    group, wide = (order if scheme.static_groups else inputs) // size, scales.astype(jnp.float32)
    codes = sweep(target, factor, wide, zeros, group, scheme.bits)

    rounded = INTEGER.decode(codes, wide[group], zeros[group])
    lost, whole = (jnp.sum((factor.T @ x) ** 2, axis=0) for x in (target - rounded, target))
    is_finite = jnp.isfinite(unit) & jnp.isfinite(target).all() & jnp.isfinite(rounded).all()
    codes, rounded = codes[restore], rounded[restore]
    ends = np.cumsum([len(w) for w in weights]).tolist()
    return tuple(
        Solution(
            codes[:, part].T,
            scales[:, part].T,
            zeros[:, part].T.astype(jnp.int32),
            None if scheme.static_groups or not scheme.act_order else group[restore],
            rounded[:, part].T,
            jnp.sqrt(lost[part].sum() / jnp.maximum(whole[part].sum(), 1e-30)),
            is_finite,
        )
        for part in map(slice, [0, *ends], ends)
    )


def _split(x: jax.Array, size: int) -> jax.Array:
    return pad_to_multiple(x, size, axis=0).reshape(-1, size, *x.shape[1:])
