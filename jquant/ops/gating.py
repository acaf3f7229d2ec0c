"""The gated activations of an expert's MLP."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp


@dataclasses.dataclass(frozen=True)
class ClampedSwiGLU:
    """gpt-oss's activation: ``(up + 1) * gate * sigmoid(alpha * gate)``.

    First the gate is clamped to at most `limit`, and up to ``-limit..limit``.
    """

    limit: float = 7.0
    alpha: float = 1.702


Activation = Literal["silu", "gelu"] | ClampedSwiGLU
_BY_NAME = {"silu": jax.nn.silu, "gelu": jax.nn.gelu}  # This GELU is the tanh form.


def check_activation(activation: Any) -> Activation:
    if not isinstance(activation, ClampedSwiGLU) and activation not in tuple(_BY_NAME):
        raise ValueError(
            f'activation must be "silu", "gelu" or a ClampedSwiGLU; got {activation!r}.'
        )
    return activation


def activate(activation: Activation, gate: jax.Array, up: jax.Array) -> jax.Array:
    """The input of an expert's last product: computed in float32 at least, and rounded once."""
    dtype, wide = gate.dtype, jnp.promote_types(gate.dtype, jnp.float32)
    gate, up = gate.astype(wide), up.astype(wide)
    if isinstance(activation, ClampedSwiGLU):
        limit = activation.limit
        gate, up = jnp.minimum(gate, limit), jnp.clip(up, -limit, limit)
        return ((up + 1) * gate * jax.nn.sigmoid(activation.alpha * gate)).astype(dtype)
    check_activation(activation)
    return (_BY_NAME[activation](gate) * up).astype(dtype)  # type: ignore[operator]
