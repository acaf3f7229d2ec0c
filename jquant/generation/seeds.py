"""A JAX key for each request, held on the host as its words."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

_KEYS_PER_CALL = 64  # A fixed number, so that one program serves any count.


class Key(NamedTuple):
    words: np.ndarray
    impl: Any


def for_prompts(keys: jax.Array, count: int) -> list[Key]:
    """From one key for each prompt; or from a shared key, which the first prompt uses as it is."""
    words, impl = np.asarray(jax.random.key_data(keys)), jax.random.key_impl(keys)
    if keys.ndim > 0:
        return [Key(row, impl) for row in words]
    return [Key(words, impl), *_fold_in([Key(words, impl)] * (count - 1), range(1, count))]


def for_samples(keys: Sequence[Key], n: int) -> list[Key]:
    """`n` keys for each of `keys`, starting with itself."""
    # These count down, and prompts count up, so that no sample has another prompt's key.
    numbers = [2**32 - i for i in range(1, n)]
    later = iter(_fold_in([key for key in keys for _ in numbers], numbers * len(keys)))
    return [next(later) if i else key for key in keys for i in range(n)]


def on_device(keys: Sequence[Key]) -> jax.Array:
    # Stacked on the host, since jnp.stack would compile a program for each number of keys.
    words = jax.device_put(np.stack([key.words for key in keys]))
    return jax.random.wrap_key_data(words, impl=keys[0].impl)


def _fold_in(keys: Sequence[Key], numbers: Sequence[int]) -> list[Key]:
    folded: list[Key] = []
    for start in range(0, len(keys), _KEYS_PER_CALL):
        places = [min(start + i, len(keys) - 1) for i in range(_KEYS_PER_CALL)]
        data = np.array([numbers[i] for i in places], np.uint32)
        words = np.asarray(_fold_each(on_device([keys[i] for i in places]), data))
        folded += [Key(row, keys[0].impl) for row in words]
    return folded[: len(keys)]


@jax.jit
def _fold_each(keys: jax.Array, data: jax.Array) -> jax.Array:
    # Under vmap, keys of the type "unsafe_rbg" would come out differently.
    return jax.lax.map(lambda pair: jax.random.key_data(jax.random.fold_in(*pair)), (keys, data))
