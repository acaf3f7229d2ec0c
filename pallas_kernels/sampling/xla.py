"""The jnp path. It finds each filter's cut by bisection, and never sorts."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.sampling import levels, noise
from pallas_kernels.sampling.mass import FixedPoint, Limbs
from pallas_kernels.sampling.settings import NO_TOKEN, Draw, Scale, Settings, has_token, min_p_cut

# A CPU takes this many values at a time, so that all passes over them stay in its L2 cache.
_CPU_CHUNK = 2**17


def sample_rows(
    values: jax.Array, settings: Settings, *, scale: type[Scale], with_cut: bool
) -> Draw:
    """Samples from ``values[rows, vocab]``. Each setting has a first axis of 1 or `rows`."""
    rows, vocab = values.shape
    settings = jax.tree.map(lambda s: jnp.broadcast_to(s, (rows, *s.shape[1:])), settings)
    one_row = functools.partial(_sample_row, scale)

    def in_chunks(*args: jax.Array) -> Draw:
        chunk = _CPU_CHUNK // vocab
        return lax.map(lambda row: one_row(*row), args, batch_size=chunk if chunk > 1 else None)

    if jax.export.is_symbolic_dim(rows) or rows * vocab <= _CPU_CHUNK:
        draw = jax.vmap(one_row)(values, settings)
    else:
        draw = lax.platform_dependent(values, settings, cpu=in_chunks, default=jax.vmap(one_row))
    return draw if with_cut else Draw(draw.token, None)


def _sample_row(scale_type: type[Scale], values: jax.Array, settings: Settings) -> Draw:
    x = values.astype(jnp.float32)
    top = levels.top_level(x).max()
    scale = scale_type(levels.value_of(top), settings.temperature)
    greedy, valid = settings.is_greedy(top), has_token(scale_type, top)

    # A filter that is off searches an empty range, which takes no pass.
    tiles, searching = _as_tiles(x), valid & ~greedy
    cut = jnp.full_like(top, scale.bottom)
    ceiling = jnp.where(searching & settings.uses_top_k(x.size), top, cut)
    cut = _highest_rejected(lambda n: _count_above(x, n) >= settings.top_k, cut, ceiling)

    mass_above = functools.partial(_mass_above, FixedPoint(x.size), tiles, scale.weight(tiles))
    limit = settings.top_p * mass_above(cut)
    ceiling = jnp.where(searching & settings.uses_top_p(), top, cut)
    cut = _highest_rejected(lambda n: mass_above(n) >= limit, cut, ceiling)
    cut = jnp.where(greedy, top - 1, jnp.maximum(cut, min_p_cut(scale, top, settings.min_p)))

    gumbel = noise.gumbel(settings.key(), jnp.arange(x.size, dtype=jnp.int32))
    scores = jnp.where(greedy, 0, scale.log2_weight(x) + gumbel)
    token = lax.argmax(jnp.where(x > levels.value_of(cut), scores, -jnp.inf), 0, jnp.int32)
    return Draw(jnp.where(valid, token, NO_TOKEN), cut)


def _highest_rejected(
    rejects: Callable[[jax.Array], jax.Array], low: jax.Array, high: jax.Array
) -> jax.Array:
    """The highest level below `high` that a filter rejects, or `low` if there is none above it."""

    def halve(bounds: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        low, high = bounds
        middle = levels.midpoint(low, high)
        rejected = rejects(middle)
        return jnp.where(rejected, middle, low), jnp.where(rejected, high, middle)

    return lax.while_loop(lambda bounds: bounds[0] + 1 < bounds[1], halve, (low, high))[0]


def _as_tiles(x: jax.Array) -> jax.Array:
    """The row as ``[tiles, slots, lanes]``, padded with -inf. A short row gets a smaller tile."""
    lanes = min(noise.LANES, x.size)
    slots = min(noise.SLOTS, -(-x.size // lanes))
    padded = jnp.pad(x, (0, -x.size % (slots * lanes)), constant_values=-jnp.inf)
    return padded.reshape(-1, slots, lanes)


def _count_above(x: jax.Array, level: jax.Array) -> jax.Array:
    return jnp.sum(x > levels.value_of(level), dtype=jnp.int32)


def _mass_above(
    fixed: FixedPoint, tiles: jax.Array, weights: jax.Array, level: jax.Array
) -> jax.Array:
    cut = levels.value_of(level)
    slots = (jnp.where(tiles[:, j] > cut, weights[:, j], 0) for j in range(tiles.shape[1]))
    groups = fixed.encode(functools.reduce(jnp.add, slots))
    lanes = Limbs(*(limb.sum(0, dtype=jnp.int32) for limb in groups)).carried()
    return fixed.decode(Limbs(*(limb.sum(dtype=jnp.int32) for limb in lanes)))
