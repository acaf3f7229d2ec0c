"""The definition of sampling, with a sort. The faster paths give the same tokens."""

import jax
import jax.numpy as jnp

from pallas_kernels.sampling import noise
from pallas_kernels.sampling.settings import NO_TOKEN, Settings


@jax.jit
def sample(logits: jax.Array, settings: Settings) -> jax.Array:
    """One token for each row of ``logits[rows, vocab]``. Every setting has one value per row."""
    return jax.vmap(_sample_row)(logits.astype(jnp.float32), settings)


def _sample_row(x: jax.Array, settings: Settings) -> jax.Array:
    vocab, top = x.size, x.max()
    ranked = -jnp.sort(-x)
    weights = jnp.exp((ranked - top) / settings.temperature)

    kth = ranked[jnp.where(settings.uses_top_k(vocab), settings.top_k, vocab) - 1]
    mass = jnp.cumsum(jnp.where(ranked >= kth, weights, 0))
    pth = ranked[jnp.argmax(mass >= settings.top_p * mass[-1])]
    z = (x - top) / settings.temperature
    kept = (x >= kth) & ((x >= pth) | ~settings.uses_top_p()) & (z >= jnp.log(settings.min_p))

    scores = z / jnp.log(2) + noise.gumbel(settings.key(), jnp.arange(vocab, dtype=jnp.int32))
    token = jnp.argmax(jnp.where(kept, scores, -jnp.inf))
    token = jnp.where((settings.temperature == 0) | (top == jnp.inf), jnp.argmax(x), token)
    return jnp.where(jnp.isnan(x).any() | (top == -jnp.inf), NO_TOKEN, token).astype(jnp.int32)
