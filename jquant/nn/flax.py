"""Quantized layers for Flax NNX, called as their dense namesakes are."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from jquant.array import QuantizedArray
from jquant.nn.layout import Layout
from jquant.nn.packed_calls import call_packed, check_fit
from jquant.nn.views import Parameter, View
from jquant.nn.weights import affine, check_layer, promoted
from jquant.ops.api import take
from jquant.packed import meshes

QWIX_ADVICE = (
    "Apply qwix to the dense model, and then quantize it with jquant.quantize_function, leaving "
    "the adapters out with `where`."
)


class Quantized(nnx.Variable):
    """Holds a `QuantizedArray`. It is no `nnx.Param`, so gradients and optimizers pass it by."""

    def set_value(self, value: Any, **options: Any) -> None:
        held = self.get_value()
        if isinstance(value, jax.ShapeDtypeStruct) and isinstance(held, QuantizedArray):
            # On a mesh, nnx.eval_shape takes the weight for an array, and gives it a sharding so.
            value = jax.tree.map(functools.partial(meshes.place, sharding=value.sharding), held)
        super().set_value(value, **options)


class _Layer(nnx.Module):
    weight: Quantized

    def _weight(self) -> QuantizedArray:
        if hasattr(self, "qwix_path"):  # qwix marks each module of a model that it has taken.
            message = "qwix cannot see jquant's layers: it gives them no adapters and no rules."
            warnings.warn(f"{message} {QWIX_ADVICE}", stacklevel=1)
        return self.weight.get_value()


class Linear(_Layer):
    """Stands in for `nnx.Linear`.

    Args:
        weight: ``[out, in]``: the transpose of a Flax kernel.
        bias: ``[out]``; it stays trainable.
        dtype: Of the computation; by default the input's, promoted with any `param_dtype`.
        param_dtype: That of the dense kernel that `weight` replaces.
    """

    def __init__(
        self,
        weight: QuantizedArray,
        bias: ArrayLike | None = None,
        *,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike | None = None,
    ) -> None:
        check_layer(weight, bias)
        self.weight = Quantized(weight)
        self.bias = nnx.data(None if bias is None else nnx.Param(jnp.asarray(bias)))
        self.out_features, self.in_features = weight.shape[-2:]
        self.dtype, self.param_dtype = dtype, param_dtype

    @property
    def use_bias(self) -> bool:
        return self.bias is not None

    def __call__(self, inputs: ArrayLike, out_sharding: Any = None) -> jax.Array:
        """``[..., in]`` to ``[..., out]``."""
        bias = None if self.bias is None else self.bias[...].ravel()
        dtype = self.dtype or promoted(inputs, self.param_dtype)
        return _reshard(affine(inputs, self._weight(), bias, dtype), out_sharding)


class LinearGeneral(Linear):
    """Stands in for `nnx.LinearGeneral`, which attention layers are made of.

    It contracts the input's axes `axis`, and puts axes of sizes `out_shape` last.
    """

    def __init__(
        self, weight: QuantizedArray, axis: Sequence[int], out_shape: Sequence[int], **options: Any
    ) -> None:
        super().__init__(weight, **options)
        self.axis, self.out_shape = tuple(axis), tuple(out_shape)

    def __call__(self, inputs: ArrayLike, out_sharding: Any = None) -> jax.Array:
        x, count = jnp.asarray(inputs), len(self.axis)
        x = jnp.moveaxis(x, sorted(axis % x.ndim for axis in self.axis), range(-count, 0))
        y = super().__call__(jax.lax.collapse(x, x.ndim - count))
        return _reshard(y.reshape(*y.shape[:-1], *self.out_shape), out_sharding)


class LoRALinear(Linear):
    """Stands in for `nnx.LoRALinear`. `lora` is an `nnx.LoRA`, which stays dense and trainable."""

    def __init__(self, weight: QuantizedArray, lora: nnx.LoRA, **options: Any) -> None:
        super().__init__(weight, **options)
        self.lora = lora

    def __call__(self, x: Any, out_sharding: Any = None) -> jax.Array:
        return super().__call__(x, out_sharding) + self.lora(x)


class Einsum(_Layer):
    """Stands in for `nnx.Einsum`.

    Args:
        weight: ``[..., out, in]``: the kernel's axes that are in both the input and the result,
            then those that are only in the result, then the summed ones, each part in order.
        einsum_str: Such as ``"btd,dnh->btnh"``.
        kernel_shape: That of the dense kernel that `weight` replaces.
        bias: Shaped as the kernel's axes are in the result; it stays trainable.
        dtype, param_dtype: As for `Linear`.
    """

    def __init__(
        self,
        weight: QuantizedArray,
        einsum_str: str,
        kernel_shape: Sequence[int],
        bias: ArrayLike | None = None,
        *,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike | None = None,
    ) -> None:
        check_layer(weight)
        self.einsum_str, self.kernel_shape = einsum_str.replace(" ", ""), tuple(kernel_shape)
        if einsum_axes(self.einsum_str) is None:
            raise ValueError(
                f"In {einsum_str!r}, the kernel must name each of its axes once, and have one that "
                "is summed with the input and one that is only in the result."
            )
        self.weight = Quantized(weight)
        self.bias = nnx.data(None if bias is None else nnx.Param(jnp.asarray(bias)))
        self.dtype, self.param_dtype = dtype, param_dtype

    def __call__(
        self, inputs: ArrayLike, einsum_str: str | None = None, out_sharding: Any = None
    ) -> jax.Array:
        """Another `einsum_str` must sum over the same axes of the kernel."""
        subscripts = (einsum_str or self.einsum_str).replace(" ", "")
        x = jnp.asarray(inputs, self.dtype or promoted(inputs, self.param_dtype))
        layout = Layout.of_axes(self.kernel_shape, *einsum_axes(self.einsum_str))  # type: ignore[misc]
        layout = layout.simplified()
        kernel = Parameter("The kernel", jax.ShapeDtypeStruct(layout.shape, x.dtype), layout)
        einsum = functools.partial(jnp.einsum, subscripts, out_sharding=out_sharding)
        y = call_packed(einsum, x, View.of(kernel, check_fit(kernel, self._weight())))
        if self.bias is None:
            return y
        _, letters, result = _einsum_parts(subscripts)
        sizes = dict(zip(letters, self.kernel_shape, strict=True))
        result = result.replace("...", "." * (y.ndim - len(result) + 3))
        return y + self.bias[...].astype(y.dtype).reshape([sizes.get(c, 1) for c in result])


class Embed(_Layer):
    """Stands in for `nnx.Embed`. `weight` is ``[num_embeddings, features]``."""

    def __init__(self, weight: QuantizedArray, *, dtype: DTypeLike | None = None) -> None:
        check_layer(weight)
        self.weight = Quantized(weight)
        self.num_embeddings, self.features = weight.shape[-2:]
        self.dtype = dtype or weight.dtype

    def __call__(self, inputs: ArrayLike, out_sharding: Any = None) -> jax.Array:
        """Ids of any shape to ``[..., features]``."""
        return _reshard(take(self._weight(), inputs, dtype=self.dtype), out_sharding)

    def attend(self, query: ArrayLike, out_sharding: Any = None) -> jax.Array:
        """``[..., features]`` to ``[..., num_embeddings]``: a tied head."""
        return _reshard(affine(query, self._weight(), None, self.dtype), out_sharding)


def _einsum_parts(subscripts: str) -> list[str]:
    return subscripts.replace("->", ",").split(",")


def einsum_axes(subscripts: str) -> tuple[list[int], list[int]] | None:
    """The kernel's axes of outputs and of inputs, counted from the end; None if no product fits."""
    if len(parts := _einsum_parts(subscripts)) != 3:
        return None
    x, kernel, result = parts
    places = {letter: i - len(kernel) for i, letter in enumerate(kernel)}
    outputs = [axis for letter, axis in places.items() if letter not in x]
    inputs = [axis for letter, axis in places.items() if letter not in result]
    is_product = outputs and inputs and len(places) == len(kernel) and not {*outputs} & {*inputs}
    return (outputs, inputs) if is_product else None


def _reshard(y: jax.Array, out_sharding: Any) -> jax.Array:
    return y if out_sharding is None else jax.sharding.reshard(y, out_sharding)
