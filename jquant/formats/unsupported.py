"""Settings that change what a model computes in ways that jquant does not apply.

The tools copy one another's keys, so every format is checked for all of them. Any other key is
applied by its format, or only records how the codes were chosen or which kernel to use.
"""

import re
from collections.abc import Mapping

from jquant.formats import settings as read
from jquant.formats.settings import Settings

_ROTATION, _ACTIVATIONS = "inputs that are rotated as the model runs", "quantized activations"
_SCALED_INPUTS, _LOW_RANK = "inputs that are scaled as the model runs", "a low-rank correction"

# What each key asks for, unless it is null, false or empty.
_KEYS = {
    # GPTQModel
    "rotation": _ROTATION,
    "activation": _ACTIVATIONS,
    "adapter": "a low-rank correction in another file",
    # AutoRound
    "rotation_config": _ROTATION,
    "rotation_configs": _ROTATION,
    "hadamard_config": _ROTATION,
    "spinquant_config": _ROTATION,
    "static_attention_dtype": _ACTIVATIONS,
    "attention_input_activations": _ACTIVATIONS,
    "super_bits": "quantized scales",
    # compressed-tensors
    "transform_config": _ROTATION,
    "input_activations": _ACTIVATIONS,
    "output_activations": _ACTIVATIONS,
    "moe_sparsity_config": "pruned experts",
    "block_structure": "scales for blocks of several rows",
    "sub_block_structure": "scales for blocks of several rows",
    # ModelOpt
    "pre_quant_scale": _SCALED_INPUTS,
    "lora_rank": _LOW_RANK,
}
# A config group's format applies the blocks, and leaves the activations unrounded.
_READ_IN_GROUPS = ("input_activations", "block_structure")
# Tensors that change a module's function, by the last component of their names.
TENSORS = {
    "pre_quant_scale": _SCALED_INPUTS,
    "_pre_quant_scale": _SCALED_INPUTS,
    "svdquant_lora_a": _LOW_RANK,
    "svdquant_lora_b": _LOW_RANK,
}
# Objects that hold more settings. `origin` is in the jquant format, `quantization` in ModelOpt's.
_NESTED = ("weights", "origin", "quantization")
# Objects that hold the settings of some modules, under any names.
_BY_MODULE = ("dynamic", "extra_config", "config_groups", "quantized_layers")

_INTEGER_TYPE = re.compile(r"(opt_)?(rtn_)?int[0-9]*(_a?sym(_gptq)?)?")


def check(settings: Settings, in_config_group: bool = False) -> None:
    """Raises ValueError, naming the key, if the settings ask for any of those at any depth."""
    for key, value in (*settings.items(), *read.table(settings, "meta").items()):
        if in_config_group and key in _READ_IN_GROUPS:
            continue
        if value and (meaning := _KEYS.get(str(key).lower())):  # GPTQModel ignores case.
            raise read.unsupported(f"The setting {key!r}, which asks for {meaning},")
    if (read.integer(settings, "act_bits") or 16) < 16:
        raise read.unsupported(f"The setting 'act_bits', which asks for {_ACTIVATIONS},")
    kind = read.word(settings, "data_type", default="int")
    if not _INTEGER_TYPE.fullmatch(kind) and not read.is_dense(settings):
        raise read.unsupported(f"The data_type {kind!r}")
    if (words := read.word(settings, "pack_dtype", default="int32")).split(".")[-1] != "int32":
        raise read.unsupported(f"The pack_dtype {words!r}, not 'int32',")
    if read.word(settings, "backend") == "llm-awq":
        raise read.unsupported("The backend 'llm-awq', which has its own layout,")
    sparsity = read.table(settings, "sparsity_config")
    if sparsity and (layout := read.word(sparsity, "format")) != "dense":
        raise read.unsupported(f"A sparsity_config with the format {layout!r}")

    inner = [(key, settings.get(key)) for key in _NESTED]
    for key in _BY_MODULE:
        if isinstance(settings.get(key), Mapping):
            inner += [(key, value) for value in settings[key].values()]
    for key, value in inner:
        if isinstance(value, Mapping):
            check(value, in_config_group or key == "config_groups")
