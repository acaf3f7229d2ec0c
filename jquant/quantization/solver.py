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
from jquant.packed.checks import EncodingName
from jquant.quantization.clipping import search_grid
from jquant.quantization.float_scales import Scales, fit_scales
from jquant.quantization.global_scale import fit_global_scale
from jquant.quantization.grids import find_grid
from jquant.quantization.hessian import Moments, dampings, factorize
from jquant.quantization.sweep import Levels, sweep
from pallas_kernels import pad_to_multiple


@dataclasses.dataclass(frozen=True)
class Scheme:
    """The settings of `jquant.quantize_gptq` that shape the compiled program."""

    bits: int
    group_size: int | None
    symmetric: bool
    act_order: bool
    static_groups: bool
    scale_dtype: DTypeLike
    encoding: EncodingName = "int"

    def __post_init__(self) -> None:
        bits, group_size = checks.check_scheme(self.encoding, self.bits, self.group_size)
        object.__setattr__(self, "bits", bits)
        object.__setattr__(self, "group_size", group_size)
        if self.encoding != "int" and not self.static_groups:
            raise ValueError(
                f'static_groups=False needs a g_idx, which encoding="{self.encoding}" cannot hold.'
            )


class Solution(NamedTuple):
    """A quantized matrix, not yet packed.

    Attributes:
        codes, scales, zeros, g_idx, global_scale: As for `QuantizedArray.from_codes`.
        rounded: The float32 matrix that they stand for.
        error: The norm of the outputs' rounding error, relative to that of the outputs.
        is_finite: False if anything overflowed, or was not finite to begin with.
    """

    codes: jax.Array
    scales: jax.Array
    zeros: jax.Array | None
    g_idx: jax.Array | None
    global_scale: jax.Array | None
    rounded: jax.Array
    error: jax.Array
    is_finite: jax.Array

    def pack(self, scheme: Scheme) -> QuantizedArray:
        return QuantizedArray.from_codes(
            self.codes,
            self.scales,
            self.zeros,
            bits=scheme.bits,
            group_size=scheme.group_size,
            g_idx=self.g_idx,
            encoding=scheme.encoding,
            global_scale=self.global_scale,
        )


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
    """Quantizes matrices that share their inputs as one; `moments.drift` spans them in turn.

    In NVFP4 they share their global scale too.
    """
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
    ends = np.cumsum([len(w) for w in weights]).tolist()
    parts, global_scale = list(map(slice, [0, *ends], ends)), None
    if is_integer := scheme.encoding == "int":
        scales, zeros = _integer_grids(groups, cost, _split(dense[order][by_group], size), scheme)
        wide = scales.astype(jnp.float32)
    else:
        if scheme.encoding == "nvfp4":
            global_scale = fit_global_scale([target[restore].T])
        scales, wide = _float_scales(groups, cost, parts, global_scale, scheme)
        zeros = jnp.zeros_like(wide)
    group = (order if scheme.static_groups else inputs) // size
    levels = Levels(scheme.encoding, scheme.bits)
    codes = sweep(target, factor, wide, zeros, group, levels)

    rounded = levels.decode(codes, wide[group], zeros[group])
    lost, whole = (jnp.sum((factor.T @ x) ** 2, axis=0) for x in (target - rounded, target))
    is_finite = jnp.isfinite(unit) & jnp.isfinite(target).all() & jnp.isfinite(rounded).all()
    codes, rounded = codes[restore], rounded[restore]
    return tuple(
        Solution(
            codes[:, part].T,
            scales[:, part].T,
            zeros[:, part].T.astype(jnp.int32) if is_integer else None,
            None if scheme.static_groups or not scheme.act_order else group[restore],
            global_scale,
            rounded[:, part].T,
            jnp.sqrt(lost[part].sum() / jnp.maximum(whole[part].sum(), 1e-30)),
            is_finite,
        )
        for part in parts
    )


def _integer_grids(
    groups: jax.Array, cost: jax.Array, dense: jax.Array, scheme: Scheme
) -> tuple[jax.Array, jax.Array]:
    """Scales and zero points for the target's `groups`. `dense` is in groups too."""
    settings = scheme.bits, scheme.symmetric, scheme.scale_dtype
    scales, zeros = search_grid(groups, cost, *settings)
    # Weights that lie on a grid keep it, unless GPTQ version 1 could not store its zero point.
    own_scales, own_zeros, found = find_grid(dense.mT, *settings)
    found &= own_zeros > 0
    return jnp.where(found, own_scales, scales), jnp.where(found, own_zeros, zeros)


def _float_scales(
    groups: jax.Array,
    cost: jax.Array,
    parts: list[slice],
    global_scale: jax.Array | None,
    scheme: Scheme,
) -> Scales:
    """FP8's blocks span outputs, and must start afresh with each matrix in `parts`."""
    settings = scheme.encoding, scheme.group_size or 1, scheme.scale_dtype, global_scale
    parts = parts if scheme.encoding == "fp8" else [slice(None)]
    found = (fit_scales(groups[..., part], cost, *settings) for part in parts)
    return jax.tree.map(lambda *scales: jnp.concatenate(scales, axis=1), *found)


def _split(x: jax.Array, size: int) -> jax.Array:
    return pad_to_multiple(x, size, axis=0).reshape(-1, size, *x.shape[1:])
