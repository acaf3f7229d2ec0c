"""What the Flax and Equinox layers share: rounding a layer's weight, and applying it."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jquant.array import QuantizedArray
from jquant.quantization.recipe import Recipe, Role
from pallas_kernels import as_array, check_shape


@dataclasses.dataclass
class Rounder:
    """The settings of `quantize_model`, and the weights that it has made so far."""

    recipe: Recipe
    where: Callable[[str, Any], bool] | None
    # By the id of the dense weight, which is held too, so that its id stays its own.
    made: dict[tuple[int, object], tuple[Any, Any]] = dataclasses.field(default_factory=dict)

    def __call__(
        self,
        path: str,
        layer: Any,
        dense: jax.Array,
        role: Role,
        arrange: Callable[[jax.Array], jax.Array] = jnp.asarray,
    ) -> QuantizedArray | None:
        """``arrange(dense)``, which is ``[..., out, in]``, quantized; None to leave the layer."""
        scheme = self.recipe.scheme_for(role)
        if scheme is None or (self.where is not None and not self.where(path, layer)):
            return None
        if (key := (id(dense), scheme)) not in self.made:  # Tied layers share one copy.
            self.made[key] = dense, self.recipe.round(path or "The layer", role, arrange(dense))
        return self.made[key][1]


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
        check_shape("bias", as_array(bias), weight.shape[:-1], meaning)


def affine(
    x: ArrayLike, weight: QuantizedArray, bias: jax.Array | None, dtype: DTypeLike
) -> jax.Array:
    """``x @ weight.T + bias`` in `dtype`."""
    y = jnp.asarray(x, dtype) @ weight.T
    return y if bias is None else y + jnp.broadcast_to(bias.astype(y.dtype), y.shape)


def promoted(x: ArrayLike, param_dtype: DTypeLike | None) -> DTypeLike:
    """The type that a dense layer with weights of `param_dtype` would compute in."""
    return jnp.result_type(x, float if param_dtype is None else param_dtype)
