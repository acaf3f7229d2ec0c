"""What may be done around a product, in plain jnp. No kernel code: this imports under any JAX.

In order:

    x = rms_norm(x, gain)
    y = x @ w.T + bias
    y = silu(y[..., :N/2]) * y[..., N/2:]    if gated
    y = y + residual
"""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.gemm.config import FEW_ROWS, Problem
from pallas_kernels.layout.tiles import TILE_N
from pallas_kernels.sizes import pad_to_multiple


def _mean(x: jax.Array) -> jax.Array:
    return jnp.mean(x, axis=-1, keepdims=True)


def _mean_in_fixed_order(x: jax.Array) -> jax.Array:
    """By halves. The order of a reduction is the compiler's to choose, and depends on the batch."""
    count = x.shape[-1]
    while x.shape[-1] > 1:
        x = jnp.add(*jnp.split(pad_to_multiple(x, 2), 2, axis=-1))
    return x / count


def rms_norm(
    x: jax.Array, gain: jax.Array, epsilon: float, mean: Callable[[jax.Array], jax.Array] = _mean
) -> jax.Array:
    """``gain * x / rms(x)`` over the last axis, in float32 and rounded once."""
    wide = x.astype(jnp.float32)
    normed = wide * lax.rsqrt(mean(wide * wide) + epsilon)
    return (normed * gain.astype(jnp.float32)).astype(x.dtype)


def gated_unit(gate: jax.Array, up: jax.Array) -> jax.Array:
    return gate * lax.logistic(gate) * up


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Fusion:
    """Some of the steps above, with `gain` ``[K]``, `bias` ``[N]`` and `residual` shaped as y."""

    gain: jax.Array | None = None
    bias: jax.Array | None = None
    residual: jax.Array | None = None
    epsilon: float = dataclasses.field(default=0.0, metadata={"static": True})
    gated: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def is_empty(self) -> bool:
        return not (self.gated or jax.tree.leaves(self))

    def before(self, x: jax.Array, batch_invariant: bool = False) -> jax.Array:
        """The product's input."""
        mean = _mean_in_fixed_order if batch_invariant else _mean
        return x if self.gain is None else rms_norm(x, self.gain, self.epsilon, mean)

    def after(self, y: jax.Array) -> jax.Array:
        """The result, from the product: computed in float32 at least, and rounded once."""
        wide = y.astype(jnp.promote_types(y.dtype, jnp.float32))
        if self.bias is not None:
            wide += self.bias.astype(wide.dtype)
        if self.gated:
            wide = gated_unit(*jnp.split(wide, 2, axis=-1))
        if self.residual is not None:
            wide += self.residual.astype(wide.dtype)
        return wide.astype(y.dtype)

    def applied_to(self, p: Problem) -> Problem:
        """The problem of a kernel that does all these steps."""
        return dataclasses.replace(p, gated=self.gated)

    def divide(self, p: Problem, can_norm: bool = False) -> tuple[Self, Self]:
        """The steps that a kernel does itself, and those that are left around it.

        What fusing saves is a launch, which counts only for a few rows. Each block repeats the
        norm, which pays only in the kernel for up to four.
        """
        adds = p.m <= FEW_ROWS and p.n % TILE_N == 0
        takes = {
            "gain": can_norm and p.k % 8 == 0,
            "bias": adds,
            # A block needs whole sums to gate them, so N alone must fill the card.
            "gated": adds and p.n % (2 * TILE_N) == 0 and p.n >= p.k,
            "residual": adds and not self.gated,
        }
        inside = [name for name in takes if takes[name]]
        return self.only(inside), self.only(takes.keys() - inside)

    def only(self, names: Iterable[str]) -> Self:
        """The steps that these fields stand for, and no others."""
        return type(self)(epsilon=self.epsilon, **{name: getattr(self, name) for name in names})


NO_FUSION = Fusion()
