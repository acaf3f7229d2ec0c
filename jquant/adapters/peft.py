"""PEFT's files for a LoRA adapter, and what their settings mean."""

import contextlib
import json
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jquant.checkpoint import atomic, limits, tensor_file
from jquant.checkpoint.destination import check_destination
from jquant.checkpoint.reader import open_source
from jquant.checkpoint.source import SourceLike

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_TENSOR = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
# With any of these set, a module's output is not ``W x + scale * B A x``.
_REFUSED = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "fan_in_fan_out",
    "modules_to_save",
    "target_parameters",
    "trainable_token_indices",
    "layer_replication",
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "monteclora_config",
)
# These initializations take the adapter's first values out of the base model's weights.
_CHANGE_THE_BASE = "pissa", "olora", "corda", "astra", "loftq", "lora_ga"


class Factors(NamedTuple):
    """One module's ``lora_A`` ``[rank, in]`` and ``lora_B`` ``[out, rank]``."""

    a: jax.Array
    b: jax.Array


def read(source: SourceLike, revision: str | None) -> tuple[dict[str, Factors], dict[str, Any]]:
    """The factors in float32, by their modules' paths; and the settings."""
    files = open_source(source, revision)
    with files.read_lock(), contextlib.ExitStack() as stack:
        weights = files.chosen or WEIGHTS
        if missing := [name for name in (CONFIG, weights) if not files.has(name)]:
            hint = " A pickled adapter_model.bin is never opened." * files.has("adapter_model.bin")
            raise FileNotFoundError(f"{files.label} has no {missing[0]}, as an adapter does.{hint}")
        label = files.describe(CONFIG)
        settings = limits.parse_object(label, files.read(CONFIG, limits.CONFIG_BYTES))
        _check_settings(label, settings)
        halves: dict[str, dict[str, jax.Array]] = {}
        for name, tensor in files.header(weights, stack).tensors.items():
            match = _TENSOR.fullmatch(name)
            if (
                not match
                or len(tensor.shape) != 2
                or not jnp.issubdtype(tensor.dtype, jnp.floating)
            ):
                raise ValueError(
                    f"{tensor.file} holds {name!r}, which is not implemented: only the matrices "
                    "lora_A and lora_B of linear layers are."
                )
            halves.setdefault(match[1], {})[match[2].lower()] = jnp.asarray(
                tensor.read(), "float32"
            )
    if not halves:
        raise ValueError(f"{files.describe(weights)} holds no tensor.")
    for path, pair in halves.items():
        if len(pair) == 1:
            raise ValueError(f"{files.describe(weights)} has only one of {path}'s two matrices.")
        rank, found = _setting(settings, "r", path), (len(pair["a"]), pair["b"].shape[1])
        if found != (rank, rank):
            raise ValueError(
                f"{label} gives {path} the rank {rank}, but its matrices have {found}."
            )
    return {path: Factors(**pair) for path, pair in halves.items()}, settings


def write(folder: SourceLike, factors: Mapping[str, Factors], settings: Mapping[str, Any]) -> None:
    """Replaces the two files at once, and leaves the folder's others alone."""
    tensors = {
        f"base_model.model.{path}.lora_{half}.weight": matrix
        for path, pair in factors.items()
        for half, matrix in zip("AB", pair, strict=True)
    }
    with atomic.replacing(check_destination(folder, "jquant"), lambda _: ()) as staged:
        tensor_file.write(staged / WEIGHTS, tensors, {"format": "pt"})
        (staged / CONFIG).write_text(json.dumps(settings, indent=2) + "\n")


def scale(settings: Mapping[str, Any], path: str) -> float:
    """What multiplies a module's ``B A x``."""
    rank = _setting(settings, "r", path)
    divisor = math.sqrt(rank) if settings.get("use_rslora") else rank
    return _setting(settings, "lora_alpha", path) / divisor


def _setting(settings: Mapping[str, Any], key: str, path: str) -> float:
    """The first pattern that fits the path, or all after one of its dots, overrides the value."""
    patterns = settings.get("rank_pattern" if key == "r" else "alpha_pattern") or {}
    fitting = (v for pattern, v in patterns.items() if re.match(rf"(.*\.)?({pattern})$", path))
    return next(fitting, settings.get(key, 8))


def _check_settings(label: str, settings: Mapping[str, Any]) -> None:
    def refuse(key: str, problem: str = "which is not implemented") -> ValueError:
        return ValueError(f"{label} has {key} {settings.get(key)!r}, {problem}.")

    if settings.get("peft_type") != "LORA":
        raise refuse("peft_type")
    if settings.get("bias") not in (None, "none"):
        raise refuse("bias")
    for key in filter(settings.get, _REFUSED):
        raise refuse(key)
    if str(settings.get("init_lora_weights")).lower().startswith(_CHANGE_THE_BASE):
        raise refuse("init_lora_weights", "which changes the base model's weights too")
    if not isinstance(settings.get("use_rslora"), bool | None):
        raise refuse("use_rslora", "which must be true or false")
    for key in "r", "lora_alpha":
        if not _is_valid(key, settings.get(key, 8)):
            raise refuse(key, "which must be a positive number")
    for key, of in ("rank_pattern", "r"), ("alpha_pattern", "lora_alpha"):
        patterns = settings.get(key) or {}
        if not isinstance(patterns, dict) or not all(_is_valid(of, v) for v in patterns.values()):
            raise refuse(key, "which must map patterns to positive numbers")
        try:
            _setting(settings, of, "")
        except re.error as error:
            raise refuse(key, f"which has a faulty regular expression: {error}") from None


def _is_valid(key: str, value: Any) -> bool:
    if key == "r":
        return type(value) is int and value > 0
    return type(value) in (int, float) and 0 <= value < math.inf
