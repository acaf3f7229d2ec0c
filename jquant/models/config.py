"""Reads the values of config.json, as transformers 4 or 5 writes it, and checks each."""

import math
from collections.abc import Mapping
from typing import Any

MOST, _MOST_LAYERS = 2**31 - 1, 4096


class Config(dict[str, Any]):
    """config.json, over the defaults of its family."""

    def count(
        self, key: str, *, default: int | None = None, least: int = 1, most: int = MOST
    ) -> int:
        value = default if self.get(key) is None else self[key]
        if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
            raise ValueError(
                f"config.json: {key} must be an integer from {least} to {most}; got {value!r}."
            )
        return value

    def positive(self, key: str, default: float | None = None) -> float:
        value = default if self.get(key) is None else self[key]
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

    def section(self, key: str) -> "Config":
        """The settings under `key`; none if it is absent."""
        if not isinstance(value := self.get(key) or {}, Mapping):
            raise ValueError(f"config.json: {key} must be an object; got {value!r}.")
        return Config(value)

    def without(self, *keys: str) -> "Config":
        """For a family that has read these itself, where Llama's parts would refuse them."""
        return Config({key: value for key, value in self.items() if key not in keys})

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


def _unimplemented(key: str, value: Any, supported: tuple[Any, ...]) -> ValueError:
    return ValueError(
        f"config.json has {key} {value!r}, which is not implemented. "
        f"Supported: {', '.join(map(repr, supported))}."
    )
