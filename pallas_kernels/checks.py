"""Checks on users' arguments. Each names the argument, what it must be, and what it is."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.layout.encodings import BITS

AnyArray = jax.Array | np.ndarray


def is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def as_array(value: Any) -> AnyArray:
    """A JAX array as it is, and anything else as a NumPy array, on the host."""
    return value if isinstance(value, jax.Array) else np.asarray(value)


def check_bits(bits: Any, name: str = "bits") -> int:
    if not is_integer(bits) or bits not in BITS:
        raise ValueError(f"{name} must be one of {BITS}; got {bits!r}.")
    return int(bits)


def check_shape(name: str, value: AnyArray, wanted: tuple[int, ...], meaning: str) -> None:
    if value.shape != wanted:
        raise ValueError(f"{name} must be {list(wanted)} ({meaning}); got {list(value.shape)}.")


def check_dtype(name: str, value: AnyArray, allowed: tuple[str, ...] = ("int32", "uint32")) -> None:
    """By default, that it holds 32-bit words."""
    if value.dtype.name not in allowed:
        wanted = " or ".join(allowed) if len(allowed) < 3 else f"one of {allowed}"
        raise TypeError(f"{name} must be {wanted}; got {value.dtype}.")


def check_floats(name: str, value: AnyArray) -> None:
    if not jnp.issubdtype(value.dtype, jnp.floating):
        raise TypeError(f"{name} must be floating-point; got {value.dtype}.")


def check_integers(name: str, value: AnyArray, largest: int) -> None:
    """Checks the dtype and, unless the array is traced, that it lies in ``0..largest``."""
    if not jnp.issubdtype(value.dtype, jnp.integer):
        raise TypeError(f"{name} must be integers; got {value.dtype}.")
    if not is_traced(value) and ((host := np.asarray(value)).min() < 0 or host.max() > largest):
        raise ValueError(
            f"{name} must lie in 0..{largest}; got values from {host.min()} to {host.max()}."
        )
