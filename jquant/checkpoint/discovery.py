"""Which of a source's files hold the settings, the weights and the tokenizer."""

import dataclasses
import pathlib
from collections.abc import Mapping
from typing import Any

from jquant.checkpoint import limits
from jquant.checkpoint.names import (
    CONFIG,
    GGUF,
    INDEX,
    MODELOPT_SETTINGS,
    NEVER_THE_MODEL,
    OTHER_WEIGHTS,
    SETTINGS_FILES,
    WEIGHTS,
    is_companion,
)
from jquant.checkpoint.source import Source, gguf_error
from jquant.formats import settings as read
from jquant.formats.messages import listed
from jquant.formats.settings import Settings

SETTINGS_KEYS = ("quantization_config", "compression_config")


@dataclasses.dataclass(frozen=True)
class WeightFiles:
    """The safetensors files of a checkpoint.

    Attributes:
        shards: The files' names.
        index: The name of the index, if there is one.
        weight_map: The shard of each tensor, by the index.
        guessed: Whether the file has no expected name, and was chosen as the only one there.
    """

    shards: list[str]
    index: str | None = None
    weight_map: Mapping[str, str] = dataclasses.field(default_factory=dict)
    guessed: bool = False

    @property
    def names(self) -> list[str]:
        return self.shards + ([self.index] if self.index else [])


def read_configs(source: Source) -> dict[str, bytes]:
    """``config.json``, the first of the settings files, and ModelOpt's, if they are there."""
    present = source.names
    names = [CONFIG] * (CONFIG in present) + [n for n in SETTINGS_FILES if n in present][:1]
    names += [MODELOPT_SETTINGS] * (MODELOPT_SETTINGS in present)
    return {name: source.read(name, limits.CONFIG_BYTES) for name in names}


def read_companions(source: Source) -> dict[str, bytes]:
    names = sorted(filter(is_companion, source.names))
    if len(names) > limits.COMPANION_FILES:
        raise ValueError(
            f"{source.label} has {len(names)} companion files and chat templates, where the limit "
            f"is {limits.COMPANION_FILES}."
        )
    return {name: source.read(name, limits.COMPANION_BYTES) for name in names}


def refuse_gguf(source: Source) -> None:
    """Raises if a source's weights are GGUF files, and no safetensors."""
    names = source.names
    files = sorted(name for name in names if name.lower().endswith(GGUF))
    if files and not any(name.endswith((WEIGHTS, INDEX)) for name in names):
        raise gguf_error(f"{source.label} holds {listed(files)}")


def embedded_settings(config: Mapping[str, Any]) -> Settings:
    """The quantization settings inside a config; empty if there are none."""
    key = next((key for key in SETTINGS_KEYS if config.get(key)), SETTINGS_KEYS[0])
    return read.table(config, key) or read.table(read.table(config, "text_config"), key)


def without_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: without_settings(value) if key == "text_config" and isinstance(value, dict) else value
        for key, value in config.items()
        if key not in SETTINGS_KEYS
    }


def find_settings(
    config: Mapping[str, Any], files: Mapping[str, bytes]
) -> tuple[str, Settings] | None:
    """The quantization settings and the name of their file; None for a dense checkpoint."""
    embedded = embedded_settings(config)
    for name in SETTINGS_FILES:
        if name in files and (settings := limits.parse_object(name, files[name])):
            if "quant_method" not in settings and "quant_method" in embedded:
                settings["quant_method"] = embedded["quant_method"]
            return name, settings
    if "quantization" in config and embedded and "quant_method" not in embedded:
        raise read.unsupported("MLX's quantization")
    if _defers_to_modelopt(embedded) and (apart := modelopt_settings(files)):
        return MODELOPT_SETTINGS, apart
    return (CONFIG, embedded) if embedded else None


def modelopt_settings(files: Mapping[str, bytes]) -> Settings:
    """The settings in hf_quant_config.json; empty if it is absent or quantizes no weight."""
    if MODELOPT_SETTINGS not in files:
        return {}
    stored = limits.parse_object(MODELOPT_SETTINGS, files[MODELOPT_SETTINGS])
    inner = stored.get("quantization", stored)
    if isinstance(inner, dict) and inner.get("quant_algo") is None:
        return {}
    return stored | {"quant_method": "modelopt"}


def _defers_to_modelopt(embedded: Settings) -> bool:
    """Whether a config's settings are empty, or leave the algorithm to hf_quant_config.json."""
    is_modelopt = str(embedded.get("quant_method")).lower().startswith("modelopt")
    return not embedded or (is_modelopt and not embedded.keys() & {"quant_algo", "quantization"})


def expected_names(settings: Settings) -> list[str]:
    """The names that weights may have under these settings, in the order that they are tried."""
    bases = ["model"]
    if settings:
        bits, size = read.integer(settings, "bits", "w_bit") or 4, read.group_size(settings)
        bases[:0] = [f"gptq_model-{bits}bit-{g}g" for g in ([size] if size else [-1, 128])]
    if (base := settings.get("model_file_base_name")) is not None:
        if not isinstance(base, str):
            raise read.malformed("model_file_base_name", "a string", base)
        bases.insert(0, base.removesuffix(WEIGHTS))
    return [base + suffix for base in bases for suffix in (WEIGHTS, INDEX)]


def find_weights(source: Source, settings: Settings) -> WeightFiles:
    names = source.names
    name = source.chosen or next((n for n in expected_names(settings) if n in names), None)
    guessed = name is None
    name = name or _only_candidate(source)
    if not name.endswith(INDEX):
        return WeightFiles([name], guessed=guessed)
    weight_map = read_index(source, name)
    first_tensors = {shard: tensor for tensor, shard in reversed(weight_map.items())}
    for shard, tensor in first_tensors.items():
        if shard not in names and not source.has(shard):
            raise FileNotFoundError(
                f"{source.describe(name)} puts tensor {tensor!r} in {shard!r}, which is missing "
                f"from {source.label}."
            )
    return WeightFiles(sorted(first_tensors), name, weight_map, guessed)


def read_index(source: Source, name: str) -> dict[str, str]:
    """An index's ``weight_map``. Every shard is a safetensors file within the source."""
    label = source.describe(name)
    weight_map = limits.parse_object(label, source.read(name, limits.HEADER_BYTES)).get(
        "weight_map"
    )
    if not isinstance(weight_map, dict) or not weight_map:
        raise ValueError(f"{label} must have a weight_map that names each tensor's file.")
    cleaned: dict[str, str] = {}
    for tensor, shard in weight_map.items():
        if isinstance(shard, str) and shard in cleaned:
            continue
        path = pathlib.PureWindowsPath(str(shard))  # It parses both / and \, and drive letters.
        if (
            path.anchor
            or ".." in path.parts
            or path.suffix != WEIGHTS
            or not isinstance(shard, str)
        ):
            raise ValueError(
                f"{label} puts tensor {tensor!r} in {shard!r}; a shard must be a .safetensors file "
                "that is not outside the checkpoint's folder."
            )
        cleaned[shard] = path.as_posix()
    return {tensor: cleaned[shard] for tensor, shard in weight_map.items()}


def _only_candidate(source: Source) -> str:
    names = sorted(n for n in source.names if "/" not in n and not n.startswith(NEVER_THE_MODEL))
    candidates = [n for n in names if n.endswith(INDEX)] or [
        n for n in names if n.endswith(WEIGHTS)
    ]
    others = [n for n in names if n.endswith(OTHER_WEIGHTS) and n != "training_args.bin"]
    gguf = [n for n in names if n.lower().endswith(GGUF)]
    if len(candidates) == 1 and not others and not gguf and "-of-" not in candidates[0]:
        return candidates[0]
    message = f"{source.label} has no model.safetensors or model.safetensors.index.json."
    if others:
        message += (
            f" It has {listed(others)}, but jquant reads only safetensors and never opens a "
            "pickle: convert the weights to safetensors first."
        )
    if gguf:
        message += f" It has {listed(gguf)}, but GGUF is not supported."
    if candidates:
        message += f" To load one of {listed(candidates)}, give the path of that file."
    raise (ValueError if others or gguf or candidates else FileNotFoundError)(message)
