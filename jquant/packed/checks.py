"""Checks on the arguments that describe a quantized weight."""

from typing import Any, Literal, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import (
    ENCODINGS,
    SCALE_DTYPES,
    AnyArray,
    check_bits,
    check_dtype,
    is_integer,
    is_traced,
)

EncodingName = Literal["int", "fp8", "nvfp4", "mxfp4", "nf4"]


class FloatEncoding(NamedTuple):
    """A code's width, the usual group size, and whether the format allows no other."""

    bits: int
    group_size: int
    is_fixed: bool


def _float_encoding(name: str, usual_group_size: int = 0) -> FloatEncoding:
    """Without `usual_group_size`, a group is always the one block that the tiles allow."""
    encoding = ENCODINGS[name]
    size = usual_group_size or encoding.micro_block or encoding.scale_blocks[0]
    return FloatEncoding(encoding.bits[0], size, is_fixed=not usual_group_size)


FLOAT_ENCODINGS = {
    "fp8": _float_encoding("fp8", 128),
    "nvfp4": _float_encoding("nvfp4"),
    "mxfp4": _float_encoding("mxfp4"),
    "nf4": _float_encoding("nf4", 64),
}


def check_encoding(encoding: Any) -> EncodingName:
    names = "int", *FLOAT_ENCODINGS
    if not isinstance(encoding, str) or encoding not in names:
        raise ValueError(f"encoding must be one of {names}; got {encoding!r}.")
    return encoding  # type: ignore[return-value]


def check_scheme(encoding: Any, bits: Any, group_size: Any) -> tuple[int, int | None]:
    """A width and a group size that suit the encoding. None and "auto" stand for its own."""
    if check_encoding(encoding) == "int":
        return check_bits(bits), check_group_size(group_size)
    own = FLOAT_ENCODINGS[encoding]
    if bits is not None and not (is_integer(bits) and bits == own.bits):
        raise ValueError(f'encoding="{encoding}" has {own.bits} bits; got bits={bits!r}.')
    is_auto = isinstance(group_size, str) and group_size == "auto"
    size = own.group_size if is_auto else check_group_size(group_size)
    if own.is_fixed and size != own.group_size:
        raise ValueError(
            f'encoding="{encoding}" has groups of {own.group_size}; got group_size={group_size!r}.'
        )
    return own.bits, size


def check_group_size(group_size: Any) -> int | None:
    """The group size, with GPTQ's -1 read as None."""
    if group_size is None:
        return None
    if not is_integer(group_size) or (group_size < 1 and group_size != -1):
        raise ValueError(
            f"group_size must be a positive integer, or None for one group per row; "
            f"got {group_size!r}."
        )
    return None if group_size == -1 else int(group_size)


def check_matrix(name: str, value: AnyArray, *, or_stack: bool = False) -> None:
    if value.ndim < 2 or value.size == 0 or (value.ndim > 2 and not or_stack):
        wanted = "a matrix [out, in]" + " or a stack of them" * or_stack
        raise ValueError(f"{name} must be {wanted}, not empty; got {list(value.shape)}.")


def check_scales(scales: AnyArray) -> AnyArray:
    """The scales in a dtype that tiles can hold: float64 becomes float32, as JAX would have it."""
    scales = scales.astype(np.float32) if scales.dtype == np.float64 else scales
    check_dtype("scales", scales, SCALE_DTYPES)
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
