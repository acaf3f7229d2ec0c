"""Checks on the arguments that describe a quantized weight."""

import numbers
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import BITS, SCALE_DTYPES

AnyArray = jax.Array | np.ndarray


def is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def as_array(value: Any) -> AnyArray:
    """A JAX array as it is, and anything else as a NumPy array, on the host."""
    return value if isinstance(value, jax.Array) else np.asarray(value)


def check_bits(bits: Any) -> int:
    if not isinstance(bits, numbers.Integral) or bits not in BITS:
        raise ValueError(f"bits must be one of {BITS}; got {bits!r}.")
    return int(bits)


def check_group_size(group_size: Any) -> int | None:
    """The group size, with GPTQ's -1 read as None."""
    if group_size is None:
        return None
    whole = isinstance(group_size, numbers.Integral) and not isinstance(group_size, bool)
    if not whole or (group_size < 1 and group_size != -1):
        raise ValueError(
            f"group_size must be a positive integer, or None for one group per row; "
            f"got {group_size!r}."
        )
    return None if group_size == -1 else int(group_size)


def check_matrix(name: str, value: AnyArray) -> None:
    if value.ndim != 2 or value.size == 0:
        raise ValueError(f"{name} must be a matrix [out, in], not empty; got {list(value.shape)}.")


def check_shape(name: str, value: AnyArray, wanted: tuple[int, ...], meaning: str) -> None:
    if value.shape != wanted:
        raise ValueError(f"{name} must be {list(wanted)} ({meaning}); got {list(value.shape)}.")


def check_integers(name: str, value: AnyArray, largest: int) -> None:
    """Checks the dtype and, unless the array is traced, that it lies in ``0..largest``."""
    if not jnp.issubdtype(value.dtype, jnp.integer):
        raise TypeError(f"{name} must be integers; got {value.dtype}.")
    if not is_traced(value):
        host = np.asarray(value)
        if host.min() < 0 or host.max() > largest:
            raise ValueError(
                f"{name} must lie in 0..{largest}; got values from {host.min()} to {host.max()}."
            )


def check_scales(scales: AnyArray) -> AnyArray:
    """The scales in a dtype that tiles can hold: float64 becomes float32, as JAX would have it."""
    if scales.dtype == np.float64:
        return scales.astype(np.float32)
    if scales.dtype.name not in SCALE_DTYPES:
        raise TypeError(f"scales must be one of {SCALE_DTYPES}; got {scales.dtype}.")
    return scales


def check_float_dtype(dtype: Any) -> np.dtype:
    """`dtype` as JAX will use it."""
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"dtype must be a floating-point type; got {jnp.dtype(dtype)}.")
    return jax.dtypes.canonicalize_dtype(dtype)


def refuse_gradient(scales: AnyArray) -> AnyArray:
    """The scales, unless they are being differentiated: packed, they would pass on zeros."""
    return _no_gradient(scales) if is_traced(scales) else scales


@jax.custom_jvp
def _no_gradient(scales: AnyArray) -> AnyArray:
    return scales


@_no_gradient.defjvp
def _raise_for_gradient(*_: Any) -> NoReturn:
    raise TypeError(
        "A quantized weight's codes and scales have no gradient. Keep the weight frozen and train "
        "a dense adapter beside it (LoRA). For a straight-through estimator, quantize "
        "jax.lax.stop_gradient(dense)."
    )
