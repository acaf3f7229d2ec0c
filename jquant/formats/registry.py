"""Which format some settings describe, and which of a checkpoint's tensors belong to it."""

from collections.abc import Mapping
from typing import Any

from jquant.formats import auto_round, fused, unsupported
from jquant.formats import settings as read
from jquant.formats.awq import Awq
from jquant.formats.base import Format, WritableFormat
from jquant.formats.bitsandbytes import BitsAndBytes
from jquant.formats.compressed_tensors import CompressedTensors
from jquant.formats.fp8 import Fp8
from jquant.formats.gptq import Gptq, GptqV2
from jquant.formats.marlin import Marlin
from jquant.formats.modelopt import ModelOpt
from jquant.formats.module import STACKED, WEIGHT, Module, StoredTensor
from jquant.formats.mxfp4 import Mxfp4
from jquant.formats.native import Native
from jquant.formats.settings import Settings

FORMATS: dict[str, type[WritableFormat]] = {
    "jquant": Native,
    "gptq": Gptq,
    "gptq_v2": GptqV2,
    "awq": Awq,
    "marlin": Marlin,
    "compressed-tensors": CompressedTensors,
    "mxfp4": Mxfp4,
}
_READ_ONLY: dict[str, type[Format]] = {
    "fp8": Fp8,
    "modelopt": ModelOpt,
    "bitsandbytes": BitsAndBytes,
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
    "weight_scale_2": "ModelOpt",
    "weight_global_scale": "compressed-tensors",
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
    method = "modelopt" if method.startswith("modelopt") else method or _guess_method(settings)
    if method == "gptq":
        method = read.word(settings, "format", "checkpoint_format", default="gptq")
        if read.flag(settings, "is_marlin_format"):
            method = "marlin"
        if method not in ("gptq", "gptq_v2", "marlin"):
            raise read.unsupported(f"GPTQ's checkpoint format {method!r}")
    if (kind := FORMATS.get(method) or _READ_ONLY.get(method)) is None:
        raise read.unsupported(f"The quantization method {method!r}")
    format = kind(settings)
    unsupported.check(settings)
    return format


def group(
    tensors: Mapping[str, StoredTensor], format: Format | None
) -> dict[str, Module | StoredTensor]:
    """A checkpoint's quantized modules and dense tensors, under the names that they load as."""
    by_path: dict[str, dict[str, StoredTensor]] = {}
    entries: dict[str, Module | StoredTensor] = {}
    stacks = fused.find(tensors, format)
    in_stacks = {stack.name_of(part) for stack in stacks.values() for part in stack.parts}
    for name, tensor in tensors.items():
        if name in in_stacks or (format is not None and format.drops(name)):
            continue
        if not is_reserved(name, tensor, format):
            entries[name] = tensor
        elif format is not None and (place := format.locate(name)):
            by_path.setdefault(place[0], {})[place[1]] = tensor
        else:
            raise _foreign(name, tensor, format)
    if format is None:
        return entries
    for name, stack in stacks.items():
        fused.describe(format, stack)
        entries[name] = stack
    for path, parts in by_path.items():
        name = format.weight_name(path)
        if format.shares_weight_name and name in entries and name not in stacks:
            del entries[name]
            parts = {WEIGHT: tensors[name], **parts}
        module = Module(path, parts)
        if WEIGHT in parts and len(parts[WEIGHT].shape) > 2 and not format.fused_codes:
            raise module.error(WEIGHT, STACKED)
        format.describe(module)
        if name in entries:
            raise module.error(format.parts[0], f"and the dense tensor {name!r} are both present")
        entries[name] = module
    for name, entry in entries.items():
        if not isinstance(entry, Module) and (problem := why_not_dense(name, entry, format)):
            raise ValueError(f"{entry.file}: tensor {name!r} {problem}.")
    return entries


def why_not_dense(name: str, tensor: Any, format: Format | None) -> str | None:
    """Why a tensor that is part of no quantized module cannot be taken as it is; None if it can."""
    if format is not None and fused.is_stray(name, tensor, format):
        return "belongs to a stack of experts' weights, whose codes are missing"
    if format is None or not format.shares_weight_name:
        return None
    part, dtype = name.rpartition(".")[2], tensor.dtype.name
    if meaning := unsupported.TENSORS.get(part):
        return f"asks for {meaning}, which is not supported"
    if part == "weight_zero_point":
        return f"holds zero points, which the {format.name} format does not have"
    if dtype.startswith("float8") or dtype in ("int8", "uint8"):
        is_stack = len(tensor.shape) > 2 and (part == WEIGHT or "experts" in name)
        if is_stack and not format.fused_codes:
            return STACKED
        if is_stack or part == WEIGHT or (dtype.startswith("float8") and len(tensor.shape) > 1):
            return f"is {dtype}, but its scales are missing (such as {name + '_scale'!r})"
    return None


def is_reserved(name: str, tensor: Any, format: Format | None) -> bool:
    """Whether a tensor of this name, dtype and shape is taken for part of a quantized module."""
    part = name.rpartition(".")[2]
    if part == "scales" and len(tensor.shape) == 1:  # AWQ scales some activations with these.
        return False
    if format is not None and format.locate(name):
        return True
    if part == "B" and tensor.dtype.name != "int32":
        return False
    return part in _QUANTIZED_PARTS and not isinstance(format, Native)


def _guess_method(settings: Settings) -> str:
    """The early files of most tools name no method."""
    if "quant_algo" in settings or isinstance(settings.get("quantization"), Mapping):
        return "modelopt"
    if "config_groups" in settings:
        return "compressed-tensors"
    if "load_in_4bit" in settings or "load_in_8bit" in settings:
        return "bitsandbytes"
    version = read.word(settings, "version") if isinstance(settings.get("version"), str) else ""
    return "awq" if "zero_point" in settings or version.startswith(("gem", "marlin")) else "gptq"


def _foreign(name: str, tensor: StoredTensor, format: Format | None) -> ValueError:
    settings = (
        f"the settings say {format.name}"
        if format
        else "there are no settings in quantize_config.json, quant_config.json, config.json or "
        "hf_quant_config.json"
    )
    kind = _QUANTIZED_PARTS[name.rpartition(".")[2]]
    return ValueError(
        f"{tensor.file}: tensor {name!r} comes from {kind}, but {settings}. {read.SUPPORTED}"
    )
