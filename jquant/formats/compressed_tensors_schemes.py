"""compressed-tensors' settings: which scheme quantizes which module."""

import collections
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from jquant.formats import settings as read
from jquant.formats.settings import Settings
from jquant.formats.survey import HEAD, is_embedding

_PACKED = "pack-quantized"
# Whether each value of ``actorder`` comes with a weight_g_idx.
_STORES_ORDER = dict.fromkeys(("group", "dynamic", "true"), True)
_STORES_ORDER |= dict.fromkeys(("weight", "static", "false", "none"), False)


class Scheme(NamedTuple):
    bits: int
    group_size: int | None
    symmetric: bool
    act_order: bool

    @classmethod
    def parse(cls, group: Settings, default_format: str) -> Self:
        """The scheme of one of the ``config_groups``."""
        if (layout := read.word(group, "format", default=default_format)) != _PACKED:
            raise read.unsupported(f"compressed-tensors' format {layout!r}")
        weights = read.table(group, "weights")
        if (kind := read.word(weights, "type", default="int")) != "int":
            raise read.unsupported(f"compressed-tensors with weights of type {kind!r}")
        size = read.group_size(weights) or -1
        strategy = read.word(weights, "strategy", default="group" if size > 0 else "channel")
        if strategy not in ("group", "channel"):
            raise read.unsupported(f"compressed-tensors' strategy {strategy!r}")
        if strategy == "group" and size < 0:
            raise read.malformed("group_size", "positive", weights.get("group_size"))
        if read.flag(weights, "dynamic"):
            raise read.unsupported("compressed-tensors with 'dynamic' scales for weights")
        if (order := str(weights.get("actorder")).lower()) not in _STORES_ORDER:
            raise read.malformed("actorder", "'weight', 'group' or null", weights["actorder"])
        return cls(
            read.bits(weights) or 8,
            size if strategy == "group" else None,
            read.flag(weights, "symmetric", default=True),
            _STORES_ORDER[order],
        )

    def as_group(self, targets: list[str]) -> dict[str, Any]:
        weights = {
            "num_bits": self.bits,
            "type": "int",
            "symmetric": self.symmetric,
            "strategy": "channel" if self.group_size is None else "group",
            "group_size": self.group_size,
            "dynamic": False,
        }
        return {
            "targets": targets,
            "weights": weights | ({"actorder": "group"} if self.act_order else {}),
            "input_activations": None,
            "output_activations": None,
        }


class Targets:
    """The schemes in a checkpoint's settings, by the modules that they apply to."""

    def __init__(self, settings: Settings) -> None:
        layout = read.word(settings, "format", default=_PACKED)
        groups = read.table(settings, "config_groups")
        self._schemes: dict[str, Scheme] = {}
        for name in groups:
            group = read.table(groups, name)
            scheme = Scheme.parse(group, layout)
            self._schemes |= dict.fromkeys(read.strings(group, "targets"), scheme)
        if not self._schemes:
            raise read.unsupported(f"compressed-tensors' format {layout!r} with no config_groups")
        self._patterns = [
            (read.regex(target.removeprefix("re:")), scheme)
            for target, scheme in sorted(self._schemes.items())
            if target.startswith("re:")
        ]
        self._distinct = list(dict.fromkeys(self._schemes.values()))

    def candidates(self, path: str) -> list[Scheme]:
        """The schemes that may apply to a module, the likeliest first.

        A path beats a pattern, and a pattern a class name. A checkpoint does not record classes,
        so the module's name suggests one, and its shapes must decide.
        """
        if path in self._schemes:
            return [self._schemes[path]]
        for pattern, scheme in self._patterns:
            if pattern.match(path):
                return [scheme]
        likely = self._schemes.get("Embedding" if is_embedding(path) else "Linear")
        return sorted(self._distinct, key=lambda scheme: scheme != likely)


def settings_for(schemes: Mapping[str, Scheme], dense: list[str]) -> dict[str, Any]:
    """Settings that give each path its scheme. The most common one targets the class ``Linear``."""
    linear = collections.Counter(s for path, s in schemes.items() if not is_embedding(path))
    targets = {scheme: ["Linear"] for scheme, _ in linear.most_common(1)}
    usual = next(iter(targets), None)
    for path, scheme in schemes.items():
        if scheme != usual or is_embedding(path):
            targets.setdefault(scheme, []).append(path)
    tied_head = [] if HEAD in schemes or HEAD in dense else [HEAD]
    return {
        "quant_method": "compressed-tensors",
        "format": _PACKED,
        "quantization_status": "compressed",
        "config_groups": {
            f"group_{i}": scheme.as_group(paths)
            for i, (scheme, paths) in enumerate(targets.items())
        },
        "ignore": dense + tied_head,
        "kv_cache_scheme": None,
    }
