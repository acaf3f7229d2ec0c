"""What GPTQ needs to know of a layer's inputs, and its damped factorization."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

_TRIES = 12  # Each with ten times the damping of the last.
_USUAL_DAMPING = 0.01
_LEAST_DAMPING = 1e-6  # Less is lost in float32's rounding of the Hessian.

_State = tuple[jax.Array, jax.Array, jax.Array]  # Tries, damping, factor.


class Moments(NamedTuple):
    """Sums over tokens, in float32, where X ``[tokens, in]`` holds the inputs that a layer gets.

    Attributes:
        hessian: ``X^T X``, ``[in, in]``.
        drift: ``X^T (wanted outputs - X W^T)``, ``[in, out]``, with the dense weight W. It is not
            zero when earlier layers have been quantized.
    """

    hessian: jax.Array
    drift: jax.Array


def moments(inputs: jax.Array, errors: jax.Array) -> Moments:
    """``X^T X`` and ``X^T errors``. A GPU may round the factors to tf32, for its tensor cores."""
    x = inputs.reshape(-1, inputs.shape[-1]).astype(jnp.float32)
    return Moments(x.T @ x, x.T @ errors.reshape(len(x), -1).astype(jnp.float32))


def dampings(inputs: int, tokens: int, given: float | None) -> tuple[float, float]:
    """The damping to start with, and the default, which `factorize` may fall back on.

    The default is GPTQ's usual 0.01, and more when there are few tokens for each weight to be
    fitted to. With too few tokens, a smaller damping would fit the weights to their noise.
    """
    default = _USUAL_DAMPING + 3.5 * inputs / tokens
    if given is None:
        return default, default
    has_enough = tokens >= (4 * inputs if given < _USUAL_DAMPING else inputs)
    return given if has_enough else max(given, default), default


def factorize(
    hessian: jax.Array, damping: jax.Array, default: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """An upper triangular R with ``R R^T = hessian + damping * D``, and the damping it took.

    The Hessian's diagonal must have a mean of 1, or be 0. D is diagonal, halfway between that
    diagonal and 1: with the identity alone, large inputs' chance correlations would be trusted.
    The damping grows until R exists. One below the usual gives way to `default` if the Hessian is
    nearly singular, where R may exist and yet make errors grow without bound.
    """
    backward = hessian[::-1, ::-1]
    ridge = (jnp.diag(backward) + 1) / 2

    def has_failed(state: _State) -> jax.Array:
        tries, used, lower = state
        # Exact arithmetic gives no pivot below the damping: a smaller one is rounding noise.
        least = jnp.maximum(used, _USUAL_DAMPING) * ridge / 2
        return (tries < _TRIES) & ~jnp.all(jnp.diag(lower) ** 2 > least)

    def attempt(state: _State) -> _State:
        tries, used, _ = state
        used = jnp.where(tries == 0, used, jnp.where(used < _USUAL_DAMPING, default, used * 10))
        return tries + 1, used, lax.linalg.cholesky(backward + jnp.diag(used * ridge))

    start = jnp.int32(0), jnp.maximum(damping, _LEAST_DAMPING), jnp.zeros_like(hessian)
    _, used, lower = lax.while_loop(has_failed, attempt, start)
    return lower[::-1, ::-1], used
