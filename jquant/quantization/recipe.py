"""Which of a model's weights to round as it loads, and how."""

import dataclasses
import functools
from typing import Literal, NoReturn

from jquant.array import QuantizedArray
from jquant.layers.linear import Matrix
from jquant.models.config import Config
from jquant.models.weights import EMBEDDING, HEAD
from jquant.packed import checks, sharding
from jquant.quantization.rounding import quantize
from pallas_kernels import BITS

GroupSize = int | Literal["auto"] | None
_AUTO_GROUP_SIZES = (128, 64, 32)


def auto_group_size(config: Config) -> int:
    """The largest usual size that divides every layer's inputs; else 32, with short last groups."""
    inputs = config.hidden_size, config.intermediate_size, config.heads * config.head_dim
    fitting = (size for size in _AUTO_GROUP_SIZES if all(k % size == 0 for k in inputs))
    return next(fitting, _AUTO_GROUP_SIZES[-1])


@dataclasses.dataclass(frozen=True)
class Recipe:
    """`bits` is for the linear layers, `embedding_bits` for the embedding and the head."""

    bits: int | None
    embedding_bits: int | None
    group_size: GroupSize

    def __post_init__(self) -> None:
        for name, bits in ("bits", self.bits), ("embedding_bits", self.embedding_bits):
            if bits is not None and (bits not in BITS or isinstance(bits, float)):
                raise ValueError(f"{name} must be one of {BITS}, or None; got {bits!r}.")
        if self.group_size == "auto":
            return
        checks.check_group_size(self.group_size)
        if self.bits is None and self.embedding_bits is None:
            raise ValueError(
                f"group_size={self.group_size} has no effect without bits or embedding_bits: "
                "give one of them too, or leave it out."
            )

    def apply(self, config: Config, name: str, tensor: Matrix) -> Matrix:
        """`tensor`, quantized if the recipe covers it."""
        is_table = name in (EMBEDDING, HEAD)
        bits = self.embedding_bits if is_table else self.bits
        if isinstance(tensor, QuantizedArray):
            if self.bits is not None or bits is not None:
                option = "embedding_bits" if self.bits is None else "bits"
                self.refuse(option, f"{name} has {tensor.bits} bits")
            return tensor
        if bits is None or tensor.ndim != 2:
            return tensor
        group_size = auto_group_size(config) if self.group_size == "auto" else self.group_size
        try:
            rounded = functools.partial(quantize, bits=bits, group_size=group_size)
            return sharding.quantize_in_place_of(tensor, rounded)
        except ValueError as error:
            raise ValueError(f"{name} cannot be quantized: {error}") from error

    def refuse(self, option: str, evidence: str) -> NoReturn:
        raise ValueError(
            f"{option}={getattr(self, option)} was given, but the checkpoint is already quantized "
            f"({evidence}). Leave {option} out to run it as it is stored."
        )
