"""What the Flax and Equinox layers share: checking a weight, and applying it."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jquant.array import QuantizedArray
from pallas_kernels import check_shape


def check_layer(weight: Any, bias: ArrayLike | None = None) -> None:
    if not isinstance(weight, QuantizedArray):
        raise TypeError(
            f"weight must be a QuantizedArray [out, in]; got {type(weight).__name__}. Make one "
            "with jquant.quantize, or convert a whole model with jquant.nn.quantize_model."
        )
    if weight.packed.transposed:
        raise ValueError("weight must be [out, in], as in PyTorch: pass w, not w.T.")
    if bias is not None:
        meaning = f"one for each output of the weight {list(weight.shape)}"
        check_shape("bias", as_bias(bias), weight.shape[:-1], meaning)


def as_bias(bias: Any) -> Any:
    """A JAX array, unless it is abstract."""
    return bias if isinstance(bias, jax.ShapeDtypeStruct) else jnp.asarray(bias)


def affine(
    x: ArrayLike, weight: QuantizedArray, bias: jax.Array | None, dtype: DTypeLike
) -> jax.Array:
    """``x @ weight.T + bias`` in `dtype`."""
    y = jnp.asarray(x, dtype) @ weight.T
    return y if bias is None else y + jnp.broadcast_to(bias.astype(y.dtype), y.shape)


def promoted(x: ArrayLike, param_dtype: DTypeLike | None) -> DTypeLike:
    """The type that a dense layer with weights of `param_dtype` would compute in."""
    return jnp.result_type(x, float if param_dtype is None else param_dtype)
