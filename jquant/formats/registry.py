"""Which format some settings describe, and which of a checkpoint's tensors belong to it."""

from collections.abc import Mapping
from typing import Any

from jquant.formats import auto_round, unsupported
from jquant.formats import settings as read
from jquant.formats.awq import Awq
from jquant.formats.base import Format
from jquant.formats.compressed_tensors import CompressedTensors
from jquant.formats.gptq import Gptq, GptqV2
from jquant.formats.marlin import Marlin
from jquant.formats.module import Module, StoredTensor
from jquant.formats.native import Native
from jquant.formats.settings import Settings

FORMATS: dict[str, type[Format]] = {
    "jquant": Native,
    "gptq": Gptq,
    "gptq_v2": GptqV2,
    "awq": Awq,
    "marlin": Marlin,
    "compressed-tensors": CompressedTensors,
}

# Tensors that only a quantized module has. Loaded as dense, they would be meaningless.
_QUANTIZED_PARTS = {
    "qweight": "GPTQ or AWQ",
    "qzeros": "GPTQ or AWQ",
    "B": "Marlin",
    "weight_packed": "compressed-tensors",
    "jquant_tiles": "the jquant format",
    "weight_scale": "fp8, int8 or compressed-tensors",
    "weight_scale_inv": "fp8",
    "q_weight": "exl2",
    "trellis": "exl3",
    "absmax": "bitsandbytes",
    "SCB": "bitsandbytes",
    "W_q": "HQQ",
}


def identify(settings: Settings) -> Format:
    """The format that `settings` describe. Raises ValueError, naming it, if it is unknown."""
    method = read.word(settings, "quant_method", "method").replace("_", "-")
    if method == "auto-round":
        unsupported.check(settings)
        return identify(auto_round.translate(settings))
    if not method:  # Early files of both tools name no method.
        version = read.word(settings, "version") if isinstance(settings.get("version"), str) else ""
        by_awq = "zero_point" in settings or version.startswith(("gem", "marlin"))
        method = (
            "compressed-tensors" if "config_groups" in settings else "awq" if by_awq else "gptq"
        )
    if method == "gptq":
        method = read.word(settings, "format", "checkpoint_format", default="gptq")
        if read.flag(settings, "is_marlin_format"):
            method = "marlin"
        if method not in ("gptq", "gptq_v2", "marlin"):
            raise read.unsupported(f"GPTQ's checkpoint format {method!r}")
    if method not in FORMATS:
        raise read.unsupported(f"The quantization method {method!r}")
    format = FORMATS[method](settings)
    unsupported.check(settings)
    return format


def group(
    tensors: Mapping[str, StoredTensor], format: Format | None
) -> dict[str, Module | StoredTensor]:
    """A checkpoint's quantized modules and dense tensors, under the names that they load as."""
    by_path: dict[str, dict[str, StoredTensor]] = {}
    entries: dict[str, Module | StoredTensor] = {}
    for name, tensor in tensors.items():
        path, _, part = name.rpartition(".")
        if not is_reserved(name, tensor, format):
            entries[name] = tensor
        elif format is not None and part in format.parts:
            by_path.setdefault(path, {})[part] = tensor
        else:
            raise _foreign(name, tensor, format)
    if format is None:
        return entries
    for path, parts in by_path.items():
        module, name = Module(path, parts), format.weight_name(path)
        format.describe(module)
        if name in entries:
            raise module.error(format.parts[0], f"and the dense tensor {name!r} are both present")
        entries[name] = module
    return entries


def is_reserved(name: str, tensor: Any, format: Format | None) -> bool:
    """Whether a tensor of this name, dtype and shape is taken for part of a quantized module."""
    part = name.rpartition(".")[2]
    if part == "scales" and len(tensor.shape) == 1:  # AWQ scales some activations with these.
        return False
    if format is not None and part in format.parts:
        return True
    if part == "B" and tensor.dtype.name != "int32":
        return False
    return part in _QUANTIZED_PARTS and not isinstance(format, Native)


def _foreign(name: str, tensor: StoredTensor, format: Format | None) -> ValueError:
    settings = (
        f"the settings say {format.name}"
        if format
        else "there are no settings in quantize_config.json, quant_config.json or config.json"
    )
    kind = _QUANTIZED_PARTS[name.rpartition(".")[2]]
    return ValueError(
        f"{tensor.file}: tensor {name!r} comes from {kind}, but {settings}. {read.SUPPORTED}"
    )
