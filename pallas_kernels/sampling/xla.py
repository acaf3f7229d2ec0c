"""The jnp path. It never sorts: it bisects for top_k's cut, and tests winners against top_p."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.sampling import levels, noise
from pallas_kernels.sampling.mass import FixedPoint, Limbs
from pallas_kernels.sampling.settings import (
    NO_TOKEN,
    Draw,
    Extra,
    Scale,
    Settings,
    has_token,
    min_p_cut,
)
from pallas_kernels.sizes import cdiv

# A CPU takes this many values at a time, so that all passes over them stay in its L2 cache.
_CPU_CHUNK = 2**17


def sample_rows(values: jax.Array, settings: Settings, *, scale: type[Scale], extra: Extra) -> Draw:
    """Samples from ``values[rows, vocab]``. Each setting has a first axis of 1 or `rows`."""
    if extra == "logprob":
        draw = sample_rows(values, settings, scale=scale, extra="cut")
        return Draw(draw.token, logprob=logprobs(values, settings, draw))
    rows, vocab = values.shape
    settings = jax.tree.map(lambda s: jnp.broadcast_to(s, (rows, *s.shape[1:])), settings)
    one_row = functools.partial(_sample_row, scale, extra == "cut")

    def in_chunks(*args: jax.Array) -> Draw:
        chunk = _CPU_CHUNK // vocab
        return lax.map(lambda row: one_row(*row), args, batch_size=chunk if chunk > 1 else None)

    if jax.export.is_symbolic_dim(rows) or rows * vocab <= _CPU_CHUNK:
        return jax.vmap(one_row)(values, settings)
    return lax.platform_dependent(values, settings, cpu=in_chunks, default=jax.vmap(one_row))


def logprobs(logits: jax.Array, settings: Settings, draw: Draw) -> jax.Array:
    """The token's log-softmax over the kept set, in plain jnp so that it has a gradient."""
    assert draw.cut is not None
    x = logits.astype(jnp.float32)
    top = lax.stop_gradient(x).max(-1, keepdims=True)
    token, temperature = draw.token[..., None], settings.temperature[..., None]
    certain = settings._replace(temperature=temperature).is_greedy(levels.level_of(top))
    chosen = jnp.arange(x.shape[-1]) == jnp.maximum(token, 0)
    certain |= token < 0
    kept = ~certain & (x > levels.value_of(draw.cut)[..., None])
    z = jnp.where(kept, x - top, 0) / jnp.where(certain, 1, temperature)
    total = jnp.sum(jnp.where(kept | chosen, jnp.exp(z), 0), -1)
    return jnp.where(draw.token < 0, jnp.nan, jnp.sum(jnp.where(chosen, z, 0), -1) - jnp.log(total))


def _sample_row(
    scale_type: type[Scale], with_cut: bool, values: jax.Array, settings: Settings
) -> Draw:
    vocab, x = values.size, _as_tiles(values.astype(jnp.float32))
    top = _over_slots(jnp.maximum, levels.top_level, x).max()
    scale = scale_type(levels.value_of(top), settings.temperature)
    greedy, valid = settings.is_greedy(top), has_token(scale_type, top)

    # A filter that is off searches an empty range, which takes no pass.
    bottom = jnp.full_like(top, scale.bottom)
    uses_k, uses_p = (
        on & valid & ~greedy for on in (settings.uses_top_k(vocab), settings.uses_top_p())
    )
    ceiling = jnp.where(uses_k, top, bottom)
    cut = _highest_rejected(lambda n: _count_above(x, n) >= settings.top_k, bottom, ceiling)

    mass_above = functools.partial(_mass_above, FixedPoint(vocab), x, scale.weight(x))
    limit = settings.top_p * mass_above(cut)
    cut = jnp.where(greedy, top - 1, jnp.maximum(cut, min_p_cut(scale, top, settings.min_p)))

    def rejects(level: jax.Array) -> jax.Array:
        return uses_p & (level < top) & (mass_above(level) >= limit)

    if with_cut:
        cut = _highest_rejected(rejects, cut, jnp.where(uses_p, top, cut))
    tokens = jnp.arange(x.size, dtype=jnp.int32).reshape(x.shape)
    gumbel = noise.gumbel(settings.key(), tokens, groups=tokens[:, :1])
    token = _gumbel_max(
        x, tokens, jnp.where(greedy, 0, scale.log2_weight(x) + gumbel), cut, rejects
    )
    return Draw(jnp.where(valid, token, NO_TOKEN), cut if with_cut else None)


def _gumbel_max(
    x: jax.Array,
    tokens: jax.Array,
    scores: jax.Array,
    floor: jax.Array,
    rejects: Callable[[jax.Array], jax.Array],
) -> jax.Array:
    """The best kept token. If the winner is rejected, it tries again among the larger values."""

    def run(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        floor = levels.value_of(carry[1])
        best = _over_slots(
            jnp.maximum, lambda x, s: jnp.where(x > floor, s, -jnp.inf), x, scores
        ).max()

        def winners(x: jax.Array, score: jax.Array, token: jax.Array) -> jax.Array:
            return jnp.where((x > floor) & (score == best), token, tokens.size - 1)

        token = _over_slots(jnp.minimum, winners, x, scores, tokens).min()
        level = levels.level_of(x.ravel()[token])
        return token, level, (level > carry[1]) & rejects(level)

    return lax.while_loop(lambda carry: carry[2], run, (floor, floor, floor == floor))[0]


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
    slots = min(noise.SLOTS, cdiv(x.size, lanes))
    padded = jnp.pad(x, (0, -x.size % (slots * lanes)), constant_values=-jnp.inf)
    return padded.reshape(-1, slots, lanes)


def _over_slots(
    combine: Callable[..., jax.Array], term: Callable[..., jax.Array], *tiles: jax.Array
) -> jax.Array:
    """Combines each group's terms in slot order. On a CPU this also beats XLA's reductions."""
    terms = (term(*(array[:, slot] for array in tiles)) for slot in range(tiles[0].shape[1]))
    return functools.reduce(combine, terms)


def _count_above(x: jax.Array, level: jax.Array) -> jax.Array:
    cut = levels.value_of(level)
    return _over_slots(jnp.add, lambda x: (x > cut).astype(jnp.int32), x).sum(dtype=jnp.int32)


def _mass_above(fixed: FixedPoint, x: jax.Array, weights: jax.Array, level: jax.Array) -> jax.Array:
    cut = levels.value_of(level)
    groups = fixed.encode(_over_slots(jnp.add, lambda x, w: jnp.where(x > cut, w, 0), x, weights))
    lanes = Limbs(*(limb.sum(0, dtype=jnp.int32) for limb in groups)).carried()
    return fixed.decode(Limbs(*(limb.sum(dtype=jnp.int32) for limb in lanes)))
