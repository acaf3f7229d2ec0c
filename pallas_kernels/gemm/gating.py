"""The gated activations of an MLP. The jnp path and every kernel take them from here.

Each is ``gate * sigmoid(logit) * up``:

    silu      logit = gate
    gelu      logit = 2 sqrt(2 / pi) (gate + 0.044715 gate^3), as (1 + tanh(u)) / 2 = sigmoid(2 u)
    clamped   logit = alpha gate, after both are clamped and 1 is added to up
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax

_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


@dataclasses.dataclass(frozen=True)
class ClampedSwiGLU:
    """gpt-oss's activation: ``(up + 1) * gate * sigmoid(alpha * gate)``.

    First the gate is clamped to at most `limit`, and up to ``-limit..limit``.
    """

    limit: float = 7.0
    alpha: float = 1.702


Activation = Literal["silu", "gelu"] | ClampedSwiGLU
Pairwise = Callable[[Any, float], Any]  # An elementwise minimum or maximum.


def check_activation(activation: Any, name: str = "activation") -> Activation:
    if not isinstance(activation, ClampedSwiGLU) and activation not in ("silu", "gelu"):
        raise ValueError(f'{name} must be "silu", "gelu" or a ClampedSwiGLU; got {activation!r}.')
    return activation


def gate_and_logit(activation: Activation, gate: Any, minimum: Pairwise) -> tuple[Any, Any]:
    """The first factor, and the sigmoid's argument. `gate` is an array or a kernel's scalar."""
    if isinstance(activation, ClampedSwiGLU):
        gate = minimum(gate, float(activation.limit))
        return gate, gate * float(activation.alpha)
    if check_activation(activation) == "gelu":
        return gate, gate * (gate * _GELU_CUBIC * gate + _GELU_LINEAR)
    return gate, gate


def up_factor(activation: Activation, up: Any, minimum: Pairwise, maximum: Pairwise) -> Any:
    """The last factor."""
    if isinstance(activation, ClampedSwiGLU):
        return minimum(maximum(up, -float(activation.limit)), float(activation.limit)) + 1.0
    return up


def gated_unit(activation: Activation, gate: jax.Array, up: jax.Array) -> jax.Array:
    """The activation, with every step in the dtype of its arguments."""
    gate, logit = gate_and_logit(activation, gate, jnp.minimum)
    return gate * lax.logistic(logit) * up_factor(activation, up, jnp.minimum, jnp.maximum)


def activate(activation: Activation, gate: jax.Array, up: jax.Array) -> jax.Array:
    """`gated_unit` in float32 at least, rounded once."""
    wide = jnp.promote_types(gate.dtype, jnp.float32)
    return gated_unit(activation, gate.astype(wide), up.astype(wide)).astype(gate.dtype)
