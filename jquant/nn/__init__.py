"""Quantized weights in other people's models: any function, Flax NNX, Equinox and optax."""

import importlib
from types import ModuleType

from jquant.nn.convert import quantize_model
from jquant.nn.function import quantize_function
from jquant.nn.training import combine, freeze, partition

__all__ = ["combine", "freeze", "partition", "quantize_function", "quantize_model"]


def __getattr__(name: str) -> ModuleType:
    if name in ("flax", "equinox"):  # Each imports its framework.
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
