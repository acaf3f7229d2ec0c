"""A seed for each request, held on the host as the two words that `jquant.sample` draws from."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

from pallas_kernels import seed_words

Key: TypeAlias = np.ndarray  # uint32[2]

_KEY_TYPE = "threefry2x32"
_KEYS_PER_CALL = 64  # A fixed number, so that one program serves any count.


def for_prompts(seeds: Any, count: int) -> list[Key]:
    """From one seed for each prompt; or from a shared seed, which the first prompt uses as it is.

    `seeds` are from `check_seed`. Those on the host stay there, which saves a wait for the device.
    """
    kind: Any = _KEY_TYPE
    if jax.dtypes.issubdtype(seeds.dtype, jax.dtypes.prng_key):
        words, kind = np.asarray(jax.random.key_data(seeds)), jax.random.key_impl(seeds)
    else:
        words = np.asarray(seed_words(seeds))
    numbers = np.arange(count) if seeds.ndim == 0 else np.zeros(count)
    return _derive(np.broadcast_to(words, (count, words.shape[-1])), kind, numbers)


def for_samples(keys: Sequence[Key], n: int) -> list[Key]:
    """`n` keys for each of `keys`, starting with itself."""
    # These count down, and prompts count up, so that no sample has another prompt's key.
    numbers = np.tile(-np.arange(n) % 2**32, len(keys))
    return _derive(np.repeat(keys, n, axis=0), _KEY_TYPE, numbers)


def on_device(keys: Sequence[Key]) -> jax.Array:
    # Stacked on the host, since jnp.stack would compile a program for each number of keys.
    return jax.random.wrap_key_data(jax.device_put(np.stack(keys)), impl=_KEY_TYPE)


def _derive(words: np.ndarray, kind: Any, numbers: np.ndarray) -> list[Key]:
    """Folds each number but 0 into its key."""
    if words.shape[1] == 2 and not numbers.any():
        return list(words)
    derived: list[Key] = []
    for start in range(0, len(words), _KEYS_PER_CALL):
        rows = np.minimum(start + np.arange(_KEYS_PER_CALL), len(words) - 1)
        keys = jax.random.wrap_key_data(jax.device_put(words[rows]), impl=kind)
        derived.extend(np.asarray(_derive_on_device(keys, numbers[rows].astype(np.uint32))))
    return derived[: len(words)]


@jax.jit
def _derive_on_device(keys: jax.Array, numbers: jax.Array) -> jax.Array:
    def derive(pair: tuple[jax.Array, jax.Array]) -> jax.Array:
        key, number = pair
        key = jax.lax.select(number == 0, key, jax.random.fold_in(key, number))
        words = jax.random.key_data(key)
        return words if len(words) == 2 else jax.random.bits(key, (2,), np.uint32)

    if jax.random.key_impl(keys) == _KEY_TYPE:
        return jax.vmap(derive)((keys, numbers))
    return jax.lax.map(derive, (keys, numbers))  # Under vmap, "rbg" keys all draw from the first.
