"""Reads config.json, as transformers 4 or 5 writes it, and refuses what is not implemented."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
ROPE_TYPES = ("default", "linear", "llama3")

# What transformers assumes for an absent key.
_COMMON_DEFAULTS = {"rms_norm_eps": 1e-6, "rope_theta": 10000.0}
_QWEN_DEFAULTS = {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "sliding_window": 4096},
    "qwen2": _QWEN_DEFAULTS,
    "qwen3": {**_QWEN_DEFAULTS, "head_dim": 128},
}

# Settings that would change the logits, with the values that are implemented. Null is always fine.
_IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "rope_traditional": (False,),
    "is_causal": (True,),
    "use_bidirectional_attention": (False,),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "clip_qkv": (),
    "dual_chunk_attention_config": (),
    "mrope_section": (),
    "llama_4_scaling_beta": (),
}
_LAYER_TYPES = ("full_attention", "sliding_attention")
_MOST_LAYERS = 4096
_WIDEST_HEAD = 65536


@dataclasses.dataclass(frozen=True)
class Config:
    """A decoder's architecture.

    Attributes:
        windows: For each layer, how many tokens a token sees, itself included; None for all.
        frequencies: The rotary angle per position, for each pair of a head's features.
        biased: The projections that have a bias, such as ``"q_proj"``.
        stored_dtype: The name of the dtype that the model was saved in, if the config gives it.
    """

    model_type: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    context_limit: int
    norm_epsilon: float
    windows: tuple[int | None, ...]
    frequencies: tuple[float, ...] = dataclasses.field(repr=False)
    biased: tuple[str, ...]
    qk_norm: bool
    tied: bool
    stored_dtype: str | None

    @property
    def layers(self) -> int:
        return len(self.windows)


def parse_config(stored: Mapping[str, Any] | None) -> Config:
    """The architecture that config.json describes; ValueError if it cannot be run faithfully."""
    if not stored:
        raise ValueError("A language model needs its config.json, and this checkpoint has none.")
    model_type = _model_type(stored)
    raw = {**_COMMON_DEFAULTS, **_DEFAULTS[model_type], **stored}
    _refuse_unimplemented(raw)
    hidden_size, heads = _count(raw, "hidden_size"), _count(raw, "num_attention_heads")
    kv_heads = _count(raw, "num_key_value_heads", default=heads)
    head_dim = _count(raw, "head_dim", default=hidden_size // heads, most=_WIDEST_HEAD)
    if heads % kv_heads:
        raise ValueError(
            f"config.json: num_attention_heads ({heads}) must be a multiple of "
            f"num_key_value_heads ({kv_heads})."
        )
    if head_dim % 2:
        raise ValueError(f"config.json: head_dim must be even, for rope; got {head_dim}.")
    stored_dtype = raw.get("dtype") or raw.get("torch_dtype")
    return Config(
        model_type=model_type,
        vocab_size=_count(raw, "vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=_count(raw, "intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        context_limit=_count(raw, "max_position_embeddings"),
        norm_epsilon=_positive(raw, "rms_norm_eps"),
        windows=_windows(raw, model_type),
        frequencies=tuple(_frequencies(raw, head_dim).tolist()),
        biased=_biased(raw, model_type),
        qk_norm=model_type == "qwen3",
        tied=bool(raw.get("tie_word_embeddings")),
        stored_dtype=stored_dtype if isinstance(stored_dtype, str) else None,
    )


def _model_type(raw: Mapping[str, Any]) -> str:
    model_type, classes = raw.get("model_type"), raw.get("architectures") or []
    classes = classes if isinstance(classes, list) else [classes]
    for name, causal_class in ARCHITECTURES.items():
        # Early conversions spell it "LLaMAForCausalLM".
        listed = causal_class.lower() in (str(c).lower() for c in classes)
        if (listed and model_type in (name, None)) or (model_type == name and not classes):
            return name
    supported = ", ".join(f"{name} ({cls})" for name, cls in ARCHITECTURES.items())
    raise ValueError(
        f"config.json has model_type {model_type!r} and architectures {classes}, which is not "
        f"implemented. Supported: {supported}. jquant.load opens the tensors of any architecture."
    )


def _refuse_unimplemented(raw: Mapping[str, Any]) -> None:
    for key, values in _IMPLEMENTED.items():
        if raw.get(key) is not None and raw[key] not in values:
            raise _unimplemented(key, raw[key], values or (None,))


def _unimplemented(key: str, value: Any, supported: tuple[Any, ...]) -> ValueError:
    return ValueError(
        f"config.json has {key} {value!r}, which is not implemented. "
        f"Supported: {', '.join(map(repr, supported))}."
    )


def _biased(raw: Mapping[str, Any], model_type: str) -> tuple[str, ...]:
    names: tuple[str, ...] = ()
    if model_type == "qwen2":
        names += ("q_proj", "k_proj", "v_proj")
    if model_type in ("llama", "qwen3") and raw.get("attention_bias"):
        names += ("q_proj", "k_proj", "v_proj", "o_proj")
    if model_type == "llama" and raw.get("mlp_bias"):
        names += ("gate_proj", "up_proj", "down_proj")
    return names


def _windows(raw: Mapping[str, Any], model_type: str) -> tuple[int | None, ...]:
    layers = _count(raw, "num_hidden_layers", most=_MOST_LAYERS)
    kinds = raw.get("layer_types")
    if kinds is not None:
        if not isinstance(kinds, list) or len(kinds) != layers:
            raise ValueError(
                f"config.json: layer_types must list the {layers} layers; got {kinds!r}."
            )
        supported = _LAYER_TYPES[:1] if model_type == "llama" else _LAYER_TYPES
        for kind in kinds:
            if kind not in supported:
                raise _unimplemented("layer_types entry", kind, supported)

    slides = model_type == "mistral" or (model_type != "llama" and raw.get("use_sliding_window"))
    if not slides or raw["sliding_window"] is None:
        return (None,) * layers
    window = _count(raw, "sliding_window")
    if kinds is not None:
        return tuple(window if kind == "sliding_attention" else None for kind in kinds)
    first = 0 if model_type == "mistral" else _count(raw, "max_window_layers", least=0)
    return tuple(window if layer >= first else None for layer in range(layers))


def _frequencies(raw: Mapping[str, Any], head_dim: int) -> np.ndarray:
    rope = _rope_parameters(raw)
    kind = rope.get("rope_type") or "default"
    if kind not in ROPE_TYPES:
        raise _unimplemented("rope type", kind, ROPE_TYPES)
    _refuse_unimplemented(rope)
    frequencies = _positive(rope, "rope_theta") ** -(np.arange(0, head_dim, 2) / head_dim)
    if kind == "default":
        return frequencies
    stretched = frequencies / _positive(rope, "factor")
    if kind == "linear":
        return stretched
    # llama3 keeps the pairs that turned often within the original context, stretches those that
    # turned seldom, and blends those between.
    low, high = _positive(rope, "low_freq_factor"), _positive(rope, "high_freq_factor")
    turns = frequencies * _positive(rope, "original_max_position_embeddings") / (2 * math.pi)
    kept = np.clip((turns - low) / (high - low), 0, 1) if high > low else turns > low
    return kept * frequencies + (1 - kept) * stretched


def _rope_parameters(raw: Mapping[str, Any]) -> dict[str, Any]:
    """Both dialects as one mapping. The older `rope_scaling` is how people switch scaling on."""
    rope = {
        "rope_theta": raw["rope_theta"],
        "original_max_position_embeddings": raw["max_position_embeddings"],
    }
    for key in ("rope_parameters", "rope_scaling"):
        given = raw.get(key) or {}
        if not isinstance(given, Mapping) or any(isinstance(v, Mapping) for v in given.values()):
            raise ValueError(
                f"config.json: {key} must be one set of settings for all layers; got {given!r}."
            )
        rope.update(given)
        if "type" in given and "rope_type" not in given:
            rope["rope_type"] = given["type"]
    if "factor" in rope and not rope.get("rope_type"):
        raise ValueError("config.json gives a rope scaling factor but no rope_type.")
    return rope


def _count(
    raw: Mapping[str, Any],
    key: str,
    *,
    default: int | None = None,
    least: int = 1,
    most: int = 2**31 - 1,
) -> int:
    value = default if raw.get(key) is None else raw[key]
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
        raise ValueError(
            f"config.json: {key} must be an integer from {least} to {most}; got {value!r}."
        )
    return value


def _positive(raw: Mapping[str, Any], key: str) -> float:
    value = raw.get(key)
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ValueError(f"config.json: {key} must be a positive number; got {value!r}.")
    return float(value)
