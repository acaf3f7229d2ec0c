"""One call that quantizes a Flax NNX or Equinox model."""

import importlib
import sys
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import jax

from jquant.nn.report import warn_if_mostly_dense
from jquant.nn.rounder import Rounder
from jquant.packed.checks import EncodingName
from jquant.quantization.recipe import Recipe
from jquant.quantization.rounding import GroupSize, settle_scheme

Model = TypeVar("Model")

_ADVICE = (
    "Linear layers need bits and embeddings embedding_bits; subclasses of either are left alone. "
    "For a model with layers of its own, use jquant.quantize_function."
)


def quantize_model(
    model: Model,
    *,
    bits: int | Literal["auto"] | None = "auto",
    group_size: GroupSize = "auto",
    symmetric: bool = False,
    encoding: EncodingName = "int",
    embedding_bits: int | None = None,
    where: Callable[[str, Any], bool] | None = None,
) -> Model:
    """A copy of a Flax NNX or Equinox model, with quantized layers in place of its dense ones.

    Other layers, and subclasses of the frameworks' own, are left alone, since they may compute
    anything. It warns if they hold most of the parameters: `jquant.quantize_function` serves those.

    Args:
        model: A module, or a pytree of Equinox modules. It is not changed, and may be abstract.
        bits: For linear layers: by default 4, or the encoding's own. None leaves them dense,
            unless they are given another encoding.
        group_size: As for `jquant.quantize`.
        symmetric: As for `jquant.quantize`.
        encoding: For linear layers, as for `jquant.quantize`. Embeddings are always integers.
        embedding_bits: For embeddings; None leaves them dense.
        where: Takes a layer's path, such as ``"blocks.0.up"``, and the layer. False leaves it.
    """
    bits = settle_scheme(encoding, None, group_size)[0] if bits == "auto" else bits
    recipe = Recipe(bits, embedding_bits, group_size, symmetric, encoding=encoding)
    rounder = Rounder(recipe.for_inputs(()), where)
    framework = importlib.import_module(f"jquant.nn.{_framework(model)}")
    converted = framework.convert(model, rounder)
    if not rounder.made:
        raise ValueError(
            f"{type(model).__name__} has no dense layer that these arguments select. {_ADVICE}"
        )
    dense = {id(array): array.size for array in framework.dense_parameters(converted)}
    unasked = sum(size for key, size in dense.items() if key not in rounder.left)
    warn_if_mostly_dense(sum(array.size for array, _ in rounder.made.values()), unasked, _ADVICE)
    return converted


def _framework(model: Any) -> str:
    """The module that converts it. A framework that was never imported cannot have built it."""
    nnx, equinox = sys.modules.get("flax.nnx"), sys.modules.get("equinox")
    if nnx is not None and isinstance(model, nnx.Module):
        return "flax_conversion"
    if equinox is not None:
        nodes = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, equinox.Module))
        if any(isinstance(node, equinox.Module) for node in nodes):
            return "equinox"
    raise TypeError(
        f"nn.quantize_model takes a Flax NNX or Equinox module; got {type(model).__name__}. For "
        "Linen or plain parameters, use jquant.quantize_function; for a LanguageModel, use "
        "jquant.quantize_model."
    )
