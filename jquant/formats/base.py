"""What every stored format offers."""

import abc
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from jquant.array import QuantizedArray
from jquant.formats.module import WEIGHT, Geometry, Module, join
from jquant.formats.settings import Settings
from jquant.formats.survey import is_transposed_embedding


class CheckpointWarning(UserWarning):
    """A checkpoint was loaded or saved, but something in it may be wrong."""


class Format(abc.ABC):
    """A format under one checkpoint's settings, which the constructor checks.

    Attributes:
        name: What users call it.
        parts: The last components of the names of a quantized module's tensors.
        shares_weight_name: Whether a module's codes may be in ``weight``, where a dense module
            has its values. The module's other tensors then show that it is quantized.
        fused_codes: The parts that may hold the codes of a whole stack, as `fused` describes.
        settings: The ``quantization_config``.
        vocab_size: The model's, if its config gives one.
        warnings: What `decode` has found suspect, by kind, so that each is reported once.
    """

    name: str
    parts: ClassVar[tuple[str, ...]]
    shares_weight_name = False
    fused_codes: tuple[str, ...] = ()
    vocab_size: int | None = None

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.warnings: dict[str, str] = {}

    def locate(self, name: str) -> tuple[str, str] | None:
        """The path of the module that a tensor belongs to, and its part; None for any other."""
        path, _, part = name.rpartition(".")
        return (path, part) if part in self.parts else None

    def drops(self, name: str) -> bool:
        """Whether a tensor is left out, as it only serves to round activations or the KV cache."""
        return False

    def weight_name(self, path: str) -> str:
        """The name under which the module at `path` is loaded."""
        return join(path, WEIGHT)

    @abc.abstractmethod
    def describe(self, module: Module) -> Geometry:
        """Checks a module's dtypes and shapes, and reads none of its codes or scales."""

    @abc.abstractmethod
    def decode(self, module: Module) -> QuantizedArray:
        """Reads a module's weight."""


class WritableFormat(Format):
    """A format that jquant also saves."""

    def module_path(self, name: str) -> str:
        """The inverse of `weight_name`."""
        return name.rpartition(".")[0]

    @classmethod
    def writable(cls, name: str, tensor: Any) -> Any:
        """`tensor`, or the same values in a form that this format can hold."""
        return tensor.dequantize("float32") if is_transposed_embedding(name, tensor) else tensor

    @classmethod
    def copies(cls, tensors: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
        """Those of `tensors` that other tools must also find under a second name, by that name."""
        return {}

    @classmethod
    @abc.abstractmethod
    def for_weights(cls, tensors: Mapping[str, Any], origin: Format | None) -> Self:
        """The format with settings that hold `tensors`, or an error that says why there are none.

        `origin` is the format that the weights came from. Its settings are used wherever several
        would fit the weights.
        """

    @abc.abstractmethod
    def encode(self, path: str, w: QuantizedArray) -> dict[str, Any]:
        """The arrays that store `w`, by part."""

    def notes(self, path: str, w: QuantizedArray) -> dict[str, str]:
        """The metadata that goes into a file with `w`."""
        return {}
