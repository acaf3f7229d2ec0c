"""Reads the values of config.json, as transformers 4 or 5 writes it, and checks each."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from jquant.layers.rope import Frequencies

_MOST, _MOST_LAYERS = 2**31 - 1, 4096


class Config(dict[str, Any]):
    """config.json, over the defaults of its family."""

    def count(
        self, key: str, *, default: int | None = None, least: int = 1, most: int = _MOST
    ) -> int:
        value = default if self.get(key) is None else self[key]
        if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
            raise ValueError(
                f"config.json: {key} must be an integer from {least} to {most}; got {value!r}."
            )
        return value

    def positive(self, key: str) -> float:
        value = self.get(key)
        if type(value) is bool or not isinstance(value, int | float) or not 0 < value < math.inf:
            raise ValueError(f"config.json: {key} must be a positive number; got {value!r}.")
        return float(value)

    def flag(self, key: str) -> bool:
        if (value := self.get(key)) not in (None, False, True):
            raise ValueError(f"config.json: {key} must be true or false; got {value!r}.")
        return bool(value)

    @property
    def layers(self) -> int:
        return self.count("num_hidden_layers", most=_MOST_LAYERS)

    @property
    def context_limit(self) -> int:
        """Linear scaling stretches the limit, as in vLLM. A llama3 config gives it stretched."""
        limit, rope = self.count("max_position_embeddings"), self._rope()
        factor = rope.positive("factor") if rope.get("rope_type") == "linear" else 1
        return int(min(limit * max(factor, 1), _MOST))

    def require(self, supported: Mapping[str, tuple[Any, ...]]) -> None:
        """Refuses a key whose value is not null and not among those that are listed for it."""
        for key, values in supported.items():
            if self.get(key) is not None and self[key] not in values:
                raise _unimplemented(key, self[key], values or (None,))

    def per_layer(self, key: str, supported: tuple[Any, ...], default: list[Any]) -> list[Any]:
        """A list with one of the `supported` values for each layer."""
        values = default if self.get(key) is None else self[key]
        if not isinstance(values, list) or len(values) != self.layers:
            raise ValueError(
                f"config.json: {key} must list the {self.layers} layers; got {values!r}."
            )
        for value in values:
            if value not in supported:
                raise _unimplemented(f"{key} entry", value, supported)
        return values

    def windows(self, enabled: bool, default: list[bool]) -> list[int | None]:
        """Each layer's window. `default` says which layers slide if there is no `layer_types`."""
        kinds = "full_attention", "sliding_attention"
        given = self.per_layer("layer_types", kinds, [kinds[slides] for slides in default])
        if not enabled or self.get("sliding_window") is None:
            return [None] * self.layers
        return [self.count("sliding_window") if kind == kinds[1] else None for kind in given]

    def frequencies(self, head_dim: int) -> Frequencies:
        rope = self._rope()
        rope.require({"rope_type": ("default", "linear", "llama3")})
        plain = rope.positive("rope_theta") ** -(np.arange(0, head_dim, 2) / head_dim)
        if rope.get("rope_type") in (None, "default"):
            return tuple(plain.tolist())
        stretched = plain / rope.positive("factor")
        if rope["rope_type"] == "linear":
            return tuple(stretched.tolist())
        # llama3 leaves the pairs that turn often within the original context as they are,
        # stretches those that turn seldom, and blends those between.
        low, high = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
        turns = plain * rope.positive("original_max_position_embeddings") / (2 * math.pi)
        share = np.clip((turns - low) / (high - low), 0, 1) if high > low else turns > low
        return tuple((share * plain + (1 - share) * stretched).tolist())

    def _rope(self) -> "Config":
        """Both dialects as one. The older `rope_scaling` wins: people add it to turn scaling on."""
        rope = Config(
            rope_theta=self["rope_theta"],
            original_max_position_embeddings=self["max_position_embeddings"],
        )
        for key in ("rope_parameters", "rope_scaling"):
            given = self.get(key) or {}
            if not isinstance(given, Mapping) or any(
                isinstance(v, Mapping) for v in given.values()
            ):
                raise ValueError(
                    f"config.json: {key} must be one set of settings for all layers; got {given!r}."
                )
            rope.update(given)
            if "type" in given and "rope_type" not in given:
                rope["rope_type"] = given["type"]
        if "factor" in rope and not rope.get("rope_type"):
            raise ValueError("config.json gives a rope scaling factor but no rope_type.")
        rope.require(
            {"partial_rotary_factor": (1,), "mrope_section": (), "llama_4_scaling_beta": ()}
        )
        return rope


def _unimplemented(key: str, value: Any, supported: tuple[Any, ...]) -> ValueError:
    return ValueError(
        f"config.json has {key} {value!r}, which is not implemented. "
        f"Supported: {', '.join(map(repr, supported))}."
    )
