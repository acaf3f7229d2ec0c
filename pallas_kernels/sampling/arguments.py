"""Checks and converts what users pass: values, settings, seeds and steps."""

import functools
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.checks import AnyArray, check_floats, is_integer, is_traced
from pallas_kernels.sampling.mass import MAX_VOCAB
from pallas_kernels.sampling.settings import split_seed

_INT32_MAX = 2**31 - 1
_KEY_TYPE = "threefry2x32"

# For each setting: its largest value (the least is 0), and its range in words.
_RANGES = {
    "temperature": (float(np.finfo(np.float32).max), "finite and at least 0 (0 is greedy)"),
    "top_k": (np.inf, "at least 0 (0 turns it off)"),
    "top_p": (1, "between 0 and 1 (1 turns it off)"),
    "min_p": (1, "between 0 and 1 (0 turns it off)"),
    "step": (2**32 - 1, "between 0 and 2**32 - 1"),
}


def check_values(name: str, values: Any) -> AnyArray:
    """Logits or probabilities, as an array ``[..., vocab]``."""
    check_floats(name, values := _as_array(name, values))
    if values.ndim == 0 or not 0 < values.shape[-1] <= MAX_VOCAB:
        raise ValueError(
            f"{name} must be [..., vocab] with 1 to {MAX_VOCAB} tokens; got {list(values.shape)}."
        )
    return values


def check_setting(name: str, value: Any) -> AnyArray:
    """A setting or step as an array. Its range is checked unless it is traced."""
    if name == "top_k" and isinstance(value, int) and value > _INT32_MAX:
        value = _INT32_MAX
    array = _as_array(name, value)
    whole = name in ("top_k", "step")
    kinds = (jnp.integer,) if whole else (jnp.integer, jnp.floating)
    largest, wanted = _RANGES[name]
    if not any(jnp.issubdtype(array.dtype, kind) for kind in kinds):
        kind = "an integer" if whole else "a number"
        raise TypeError(f"{name} must be {kind}, {wanted}, or one per row; got {_show(value)}.")
    if _can_read(array):
        host = np.asarray(array)
        exact = host.astype(np.float64)
        if (bad := host[~((exact >= 0) & (exact <= largest))]).size:
            raise ValueError(f"{name} must be {wanted}; got {bad[0]}.")
    if isinstance(array, jax.Array):
        return array
    if name == "top_k":
        return np.minimum(array.astype(np.float64), _INT32_MAX).astype(np.int32)
    return array.astype(np.uint32 if whole else np.float32)


def check_seed(seed: Any) -> AnyArray:
    """Seeds as an array of integers or of typed keys. Those on the host become 64 bits wide."""
    if isinstance(seed, numbers.Integral | list | tuple | range) and not _holds_jax(seed):
        seed = _wide_integers(seed)
    array = _as_array("seed", seed)
    if _is_key(array):
        return array
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(
            f"seed must be an integer, an integer array or a typed JAX key; got {_show(seed)}."
        )
    if array.dtype == np.uint32 and array.shape[-1:] == (2,):
        raise TypeError(
            f"seed is uint32{list(array.shape)}, which could be an old-style JAX key or two seeds. "
            "Pass jax.random.wrap_key_data(seed) for a key, or another integer type for seeds."
        )
    return array if isinstance(array, jax.Array) else array.astype(np.uint64)


def seed_words(seed: AnyArray) -> AnyArray:
    """The result of `check_seed` as ``uint32[..., 2]``: high and low word, in two's complement."""
    if isinstance(seed, np.ndarray):
        return np.stack([seed >> np.uint64(32), seed], axis=-1).astype(np.uint32)
    if _is_key(seed):
        words = jax.random.key_data(seed)
        if words.shape[-1] == 2:
            return words
        two_words = functools.partial(jax.random.bits, shape=(2,), dtype=jnp.uint32)
        # Not vmap, under which keys of the type "rbg" all draw from the first.
        return jax.lax.map(two_words, seed.reshape(-1)).reshape(*seed.shape, 2)
    wide = seed if seed.dtype.itemsize >= 4 else seed.astype(jnp.int32)
    return jnp.stack(split_seed(wide), axis=-1)


def seed_setting(seed: AnyArray) -> AnyArray:
    """As `seed_words`; but a traced 32-bit seed stays whole, since to split it takes a launch."""
    is_whole = is_traced(seed) and seed.dtype in (jnp.int32, jnp.uint32)
    return seed[..., None] if is_whole else seed_words(seed)


def as_keys(seeds: Any) -> jax.Array:
    """Typed keys that hold all 64 bits of each seed."""
    seeds = check_seed(seeds)
    if isinstance(seeds, jax.Array) and _is_key(seeds):
        return seeds
    return jax.random.wrap_key_data(jax.device_put(seed_words(seeds)), impl=_KEY_TYPE)


def check_per_row(name: str, shape: tuple[int, ...], batch: tuple[int, ...]) -> None:
    aligned = zip(reversed(shape), reversed(batch), strict=False)
    if len(shape) > len(batch) or any(size not in (1, rows) for size, rows in aligned):
        raise ValueError(
            f"{name} must be a scalar or have one value per row, shape {list(batch)}; "
            f"got shape {list(shape)}."
        )


def _as_array(name: str, value: Any) -> AnyArray:
    if isinstance(value, jax.Array):
        return value
    try:
        return jnp.asarray(value) if _holds_jax(value) else np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is not a rectangular array: {error}") from None


def _wide_integers(seeds: Any) -> np.ndarray:
    """Python integers as uint64. NumPy alone would make floats of ``[-1, 2**63]``."""
    objects = np.array(seeds, dtype=object)
    for seed in objects.flat:
        if not is_integer(seed):
            raise TypeError(f"A seed must be an integer; got {seed!r}.")
        if not -(2**63) <= int(seed) < 2**64:
            raise ValueError(f"A seed must fit in 64 bits; got {seed}.")
    return np.array([int(seed) % 2**64 for seed in objects.flat], np.uint64).reshape(objects.shape)


def _holds_jax(value: Any) -> bool:
    return any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value))


def _is_key(array: AnyArray) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def _can_read(array: AnyArray) -> bool:
    if isinstance(array, jax.core.Tracer):
        return False
    return isinstance(array, np.ndarray) or array.is_fully_addressable or array.is_fully_replicated


def _show(value: Any) -> str:
    if isinstance(value, AnyArray):
        return f"{value.dtype}{list(value.shape)}"
    return repr(value)
