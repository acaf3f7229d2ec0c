"""The ops that may be fused with a product, in plain jnp.

x = rms_norm(x, norm + norm_offset)                   the prologue
y = x @ w.T
y = y + bias                                          the epilogue
y = gated_unit(y[..., :N/2], y[..., N/2:])            if gated
y = y + residual
"""

import dataclasses
from collections.abc import Iterable
from typing import Self

import jax
import jax.numpy as jnp

from pallas_kernels import target
from pallas_kernels.gemm.config import FEW_ROWS, Problem
from pallas_kernels.gemm.gating import Activation, gated_unit
from pallas_kernels.layout.tiles import TILE_K, TILE_N
from pallas_kernels.norm import rms_norm, with_offset

_SHORT_K = 2048
_MANY_ROWS = 512  # From here on, the gate is fused to keep its inputs out of memory.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Fusion:
    """Some of the ops above. `norm` is ``[K]``, `bias` is ``[N]``, `residual` is like y.

    `gated` is False or the activation; True stands for SiLU.
    """

    norm: jax.Array | None = None
    bias: jax.Array | None = None
    residual: jax.Array | None = None
    epsilon: float = dataclasses.field(default=0.0, metadata={"static": True})
    gated: bool | Activation = dataclasses.field(default=False, metadata={"static": True})
    norm_offset: float = dataclasses.field(default=0.0, metadata={"static": True})

    @property
    def is_empty(self) -> bool:
        return not (self.gated or jax.tree.leaves(self))

    @property
    def has_addends(self) -> bool:
        return self.bias is not None or self.residual is not None

    @property
    def activation(self) -> Activation:
        return "silu" if isinstance(self.gated, bool) else self.gated

    def before(self, x: jax.Array, batch_invariant: bool = False) -> jax.Array:
        """The prologue: the product's input."""
        if self.norm is None:
            return x
        return rms_norm(x, with_offset(self.norm, self.norm_offset), self.epsilon, batch_invariant)

    def after(self, y: jax.Array) -> jax.Array:
        """The epilogue, on the product `y`: computed in float32 at least, and rounded once."""
        wide = y.astype(jnp.promote_types(y.dtype, jnp.float32))
        if self.bias is not None:
            wide += self.bias.astype(wide.dtype)
        if self.gated:
            wide = gated_unit(self.activation, *jnp.split(wide, 2, axis=-1))
        if self.residual is not None:
            wide += self.residual.astype(wide.dtype)
        return wide.astype(y.dtype)

    def applied_to(self, p: Problem) -> Problem:
        """The problem of a kernel that does all these ops."""
        return dataclasses.replace(p, gated=bool(self.gated))

    def divide(
        self, p: Problem, can_norm: bool = False, gates_many: bool = False
    ) -> tuple[Self, Self]:
        """The ops that a kernel does itself, and those that are left to jnp around it.

        Fusing saves a launch, which matters only for a few rows. Each block has to repeat the norm,
        so fusing that pays only in the GEMV. `gates_many` says that tall blocks can take the gate.
        """
        adds = p.m <= FEW_ROWS and p.n % TILE_N == 0
        # Gating needs whole sums, so K cannot be split. Then N alone must fill the card, unless K
        # is so short that a block of the GEMV reads it in one iteration.
        is_whole = p.n >= p.k or (can_norm and p.k <= _SHORT_K)
        takes = {
            "norm": can_norm and p.k % 8 == 0,
            "bias": adds,
            "gated": (adds and p.n % (2 * TILE_N) == 0 and is_whole)
            or (gates_many and self._is_gate_worth_fusing(p)),
            "residual": adds and not self.gated,
        }
        return self._divide_by(takes)

    def divide_for_fp8(self, p: Problem) -> tuple[Self, Self]:
        """The same with FP8 activations. The kernel that rounds x can norm it on the way."""
        norms = p.k % TILE_K == 0 and self.norm is not None and self.norm.dtype == p.dtype
        gates = self._is_gate_worth_fusing(p) and not target.interpreting()
        return self._divide_by({"norm": norms, "bias": False, "gated": gates, "residual": False})

    def _is_gate_worth_fusing(self, p: Problem) -> bool:
        """With many rows, a bias is left to jnp, and the gate must follow it."""
        return p.m >= _MANY_ROWS and p.n % (2 * TILE_N) == 0 and p.n >= p.k and self.bias is None

    def _divide_by(self, takes: dict[str, bool]) -> tuple[Self, Self]:
        inside = [name for name in takes if takes[name]]
        return self.only(inside), self.only(takes.keys() - inside)

    def only(self, names: Iterable[str]) -> Self:
        """A fusion with only the ops that these fields stand for."""
        return type(self)(
            **{name: getattr(self, name) for name in (*names, "epsilon", "norm_offset")}
        )


NO_FUSION = Fusion()
