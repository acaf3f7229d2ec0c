"""GPTQModel's ``dynamic`` setting: other widths and groups for the modules that a pattern matches.

A key is a regular expression that must match the start of a module's path. It may have a prefix:
``+:`` changes nothing, and ``-:`` leaves the module dense.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from jquant.formats import settings as read
from jquant.formats.settings import Settings

# vLLM joins these modules into one, and matches the patterns against the joined name.
_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


class Rule(NamedTuple):
    """The settings for some modules. None stands for a value that is not given."""

    bits: int | None = None
    group_size: int | None = None
    desc_act: bool = False
    sym: bool = False

    def updated(self, settings: Settings) -> Self:
        return self._replace(
            bits=read.bits(settings) or self.bits,
            group_size=read.group_size(settings) or self.group_size,
            desc_act=read.flag(settings, "desc_act", self.desc_act),
            sym=read.flag(settings, "sym", self.sym),
        )


class Rules:
    """The top-level settings, as `default`, and the patterns that override them."""

    def __init__(self, settings: Settings) -> None:
        self.default = Rule().updated(settings)
        dynamic = read.table(settings, "dynamic")
        self._overrides = [
            (read.regex(key.removeprefix("+:")), self.default.updated(read.table(dynamic, key)))
            for key in dynamic
            if not key.startswith("-:")  # The tensors show which modules are dense.
        ]

    def for_module(self, path: str) -> Rule:
        return next((rule for key, rule in self._overrides if key.match(path)), self.default)


def to_setting(overrides: Mapping[str, Settings | None]) -> dict[str, Any]:
    """The setting that gives each path its overrides, or leaves it dense if they are None.

    vLLM's joined names get a pattern too, where all of their parts agree. If they do not, vLLM
    cannot load the checkpoint under any patterns.
    """
    joined = {}
    for path, values in overrides.items():
        parent, dot, last = path.rpartition(".")
        for name, parts in _FUSED.items():
            if last == parts[0] and all(
                overrides.get(parent + dot + p, 0) == values for p in parts
            ):
                joined[parent + dot + name] = values
    return {
        f"{'-' if values is None else '+'}:{re.escape(path)}$": values or {}
        for path, values in (joined | dict(overrides)).items()
    }
