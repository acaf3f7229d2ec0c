"""One call that quantizes a Flax NNX or Equinox model."""

import importlib
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from jquant.nn.weights import Rounder
from jquant.packed import checks
from jquant.quantization.recipe import Recipe

Model = TypeVar("Model")


def quantize_model(
    model: Model,
    *,
    bits: int | None = 4,
    group_size: int | None = 128,
    symmetric: bool = False,
    embedding_bits: int | None = None,
    where: Callable[[str, Any], bool] | None = None,
) -> Model:
    """A copy of a Flax NNX or Equinox model, with quantized layers in place of its dense ones.

    Subclasses of the frameworks' layers are left alone, since they may compute anything.

    Args:
        model: A module, or a pytree of Equinox modules. It is not changed.
        bits: For linear layers; None leaves them dense.
        group_size: As for `jquant.quantize`.
        symmetric: As for `jquant.quantize`.
        embedding_bits: For embeddings; None leaves them dense.
        where: Takes a layer's path, such as ``"blocks.0.up"``, and the layer. False leaves it.
    """
    recipe = Recipe(bits, embedding_bits, checks.check_group_size(group_size), symmetric)
    rounder = Rounder(recipe, where)
    converted = importlib.import_module(f"jquant.nn.{_framework(model)}").convert(model, rounder)
    if not rounder.made:
        raise ValueError(
            f"{type(model).__name__} has no dense layer that these arguments select. Linear layers "
            "need bits and embeddings embedding_bits; subclasses of either are left alone."
        )
    return converted


def _framework(model: Any) -> str:
    """A framework that has not been imported cannot have built the model."""
    nnx, equinox = sys.modules.get("flax.nnx"), sys.modules.get("equinox")
    if nnx is not None and isinstance(model, nnx.Module):
        return "flax"
    if equinox is not None:
        nodes = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, equinox.Module))
        if any(isinstance(node, equinox.Module) for node in nodes):
            return "equinox"
    raise TypeError(
        f"nn.quantize_model takes a Flax NNX or Equinox module; got {type(model).__name__}. For "
        "plain parameters, map jquant.quantize over the matrices, each as [out, in]; for a "
        "LanguageModel, use jquant.quantize_model."
    )
