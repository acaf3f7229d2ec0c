"""From the rope's settings in config.json to its frequencies and the context limit."""

import math
from collections.abc import Mapping

import numpy as np

from jquant.layers.rope import Frequencies, Rope
from jquant.models.config import MOST, Config

_TYPES = "default", "linear", "llama3", "yarn", "dynamic", "longrope", "proportional"
_ORIGINAL = "original_max_position_embeddings"


def read_rope(config: Config, head_dim: int) -> Rope:
    rope = settings(config)
    kind, share = rope["rope_type"], rope.positive("partial_rotary_factor", 1)
    size = head_dim if kind == "proportional" else int(head_dim * share)
    if share > 1 or size % 2 or not size:
        raise ValueError(
            f"config.json: partial_rotary_factor must give an even number of the {head_dim} "
            f"features of a head; got {share}."
        )
    plain = rope.positive("rope_theta") ** -(np.arange(0, size, 2) / size)
    match kind:
        case "linear":
            return Rope(_listed(plain / rope.positive("factor")))
        case "llama3":
            return Rope(_blend(plain, rope.positive("factor"), _llama3_share(rope, plain)))
        case "yarn":
            return _yarn(rope, plain)
        case "dynamic":
            limit = rope.count("max_position_embeddings")
            return Rope(_listed(plain), limit=limit, factor=rope.positive("factor"))
        case "longrope":
            return _longrope(rope, plain)
        case "proportional":
            plain[int(share * head_dim // 2) :] = 0
            return Rope(_listed(plain / rope.positive("factor", 1)))
    return Rope(_listed(plain))


def context_limit(config: Config) -> int:
    """As in vLLM, a factor stretches it. Configs of the other types give it stretched already."""
    limit, rope = config.count("max_position_embeddings"), settings(config)
    if rope["rope_type"] in ("linear", "dynamic", "yarn"):
        start = rope.count(_ORIGINAL) if rope["rope_type"] == "yarn" else limit
        return int(min(max(limit, start * rope.positive("factor", 1)), MOST))
    return limit


def settings(config: Config) -> Config:
    """Both dialects as one. The older `rope_scaling` wins: people add it to turn scaling on."""
    shared = "rope_theta", "partial_rotary_factor", "max_position_embeddings"
    rope = Config({key: config.get(key) for key in shared})
    for key in "rope_parameters", "rope_scaling":
        given = config.get(key) or {}
        if not isinstance(given, Mapping) or any(isinstance(v, Mapping) for v in given.values()):
            raise ValueError(
                f"config.json: {key} must be one set of settings for all layers; got {given!r}."
            )
        rope.update(given)
        if "type" in given and "rope_type" not in given:
            rope["rope_type"] = given["type"]
    rope[_ORIGINAL] = (
        config.get(_ORIGINAL) or rope.get(_ORIGINAL) or rope["max_position_embeddings"]
    )
    if "factor" in rope and not rope.get("rope_type"):
        raise ValueError("config.json gives a rope scaling factor but no rope_type.")
    rope["rope_type"] = rope.get("rope_type") or "default"
    rope.require({"rope_type": _TYPES, "mrope_section": (), "llama_4_scaling_beta": ()})
    return rope


def _llama3_share(rope: Config, plain: np.ndarray) -> np.ndarray:
    """Pairs that turn often within the original context stay as they are; seldom, are stretched."""
    low, high = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
    turns = plain * rope.positive(_ORIGINAL) / (2 * math.pi)
    return np.clip((turns - low) / (high - low), 0, 1) if high > low else turns > low


def _yarn(rope: Config, plain: np.ndarray) -> Rope:
    """As llama3, but with a blend that is linear in a pair's index, and a larger scale."""
    factor, size, theta = _stretch(rope), 2 * len(plain), rope.positive("rope_theta")
    if theta == 1:
        raise ValueError("config.json: rope_theta must not be 1 for yarn.")

    def pair_with(turns: float) -> float:
        return size / 2 * math.log(rope.positive(_ORIGINAL) / (2 * math.pi * turns), theta)

    def growth(key: str | None = None) -> float:
        return 1 + 0.1 * (1 if key is None else rope.positive(key)) * math.log(max(factor, 1))

    low, high = pair_with(rope.positive("beta_fast", 32)), pair_with(rope.positive("beta_slow", 1))
    if "truncate" not in rope or rope.flag("truncate"):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, size - 1)
    ramp = np.clip((np.arange(len(plain)) - low) / (high - low or 0.001), 0, 1)
    has_both = rope.get("mscale") and rope.get("mscale_all_dim")
    scale = growth("mscale") / growth("mscale_all_dim") if has_both else growth()
    return Rope(_blend(plain, factor, 1 - ramp), rope.positive("attention_factor", scale))


def _longrope(rope: Config, plain: np.ndarray) -> Rope:
    def divided_by(key: str) -> Frequencies:
        if not isinstance(factors := rope.get(key), list) or len(factors) != len(plain):
            raise ValueError(f"config.json: {key} must list {len(plain)} numbers; got {factors!r}.")
        return _listed(plain / [Config({key: factor}).positive(key) for factor in factors])

    limit = rope.count(_ORIGINAL, least=2)
    scale = rope.positive(
        "attention_factor", math.sqrt(1 + math.log(max(_stretch(rope), 1), limit))
    )
    return Rope(divided_by("short_factor"), scale, limit, divided_by("long_factor"))


def _stretch(rope: Config) -> float:
    return rope.positive("factor", rope.count("max_position_embeddings") / rope.count(_ORIGINAL))


def _blend(plain: np.ndarray, factor: float, share_kept: np.ndarray) -> Frequencies:
    return _listed(share_kept * plain + (1 - share_kept) * (plain / factor))


def _listed(frequencies: np.ndarray) -> Frequencies:
    return tuple(frequencies.tolist())
