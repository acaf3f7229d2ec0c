"""compressed-tensors' settings: which scheme quantizes which module."""

import collections
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, Self

from jquant.formats import settings as read
from jquant.formats.byte_codes import Block
from jquant.formats.settings import Settings
from jquant.formats.survey import HEAD, is_embedding
from jquant.formats.wrappers import as_loaded
from jquant.packed.checks import FLOAT_ENCODINGS, EncodingName

PACKED, NAIVE, _MIXED = "pack-quantized", "naive-quantized", "mixed-precision"
# The formats that hold each encoding, the one that jquant writes first. All but those whose names
# end in "pack-quantized" have a byte for each code.
LAYOUTS = {
    "int": (PACKED, "int-quantized", NAIVE),
    "fp8": ("float-quantized", NAIVE),
    "nvfp4": ("nvfp4-pack-quantized",),
    "mxfp4": ("mxfp4-pack-quantized",),
}
_FP4_STRATEGIES = {"nvfp4": "tensor_group", "mxfp4": "group"}
_FP4_SCALE_DTYPES = {"nvfp4": "torch.float8_e4m3fn", "mxfp4": "torch.uint8"}
# Whether each value of ``actorder`` comes with a weight_g_idx.
_STORES_ORDER = dict.fromkeys(("group", "dynamic", "true"), True)
_STORES_ORDER |= dict.fromkeys(("weight", "static", "false", "none"), False)


class Scheme(NamedTuple):
    bits: int
    group_size: int | None
    symmetric: bool = True
    act_order: bool = False
    encoding: EncodingName = "int"
    layout: str = PACKED
    group_rows: int | None = 1  # Rows that share a scale; None for all of them.
    strategy: str = ""  # Only for floats, where a block of one row is not the same as a group.

    @property
    def block(self) -> Block:
        return Block(self.group_rows, self.group_size)

    @property
    def is_unpacked(self) -> bool:
        """Whether the codes are in ``weight``, a byte each."""
        return not self.layout.endswith(PACKED)

    @classmethod
    def of_floats(cls, encoding: EncodingName, block: Block, strategy: str = "") -> Self:
        """The scheme that jquant writes. FP4 has only one `strategy`."""
        bits, layout = FLOAT_ENCODINGS[encoding].bits, LAYOUTS[encoding][0]
        strategy = _FP4_STRATEGIES.get(encoding, strategy)
        return cls(bits, block.columns, True, False, encoding, layout, block.rows, strategy)

    @classmethod
    def parse(cls, group: Settings, default_format: str) -> Self:
        """The scheme of one of the ``config_groups``."""
        weights = read.table(group, "weights")
        encoding, layout = _encoding_and_layout(group, default_format)
        strategy, block = _strategy_and_block(weights, encoding, layout)
        if read.flag(weights, "dynamic"):
            raise read.unsupported("compressed-tensors with 'dynamic' scales for weights")
        if (order := str(weights.get("actorder")).lower()) not in _STORES_ORDER:
            raise read.malformed("actorder", "'weight', 'group' or null", weights["actorder"])
        symmetric, act_order = read.flag(weights, "symmetric", default=True), _STORES_ORDER[order]
        if encoding == "int":
            bits = read.bits(weights) or 8
            return cls(bits, block.columns, symmetric, act_order, encoding, layout, block.rows)
        if not symmetric or act_order:
            setting = "actorder: group" if symmetric else "symmetric: false"
            raise read.unsupported(f"compressed-tensors' {encoding} with {setting}")
        return cls.of_floats(encoding, block, strategy)

    def as_group(self, targets: list[str]) -> dict[str, Any]:
        strategy = self.strategy or ("channel" if self.group_size is None else "group")
        weights: dict[str, Any] = {
            "num_bits": self.bits,
            "type": "int" if self.encoding == "int" else "float",
            "symmetric": self.symmetric,
            "strategy": strategy,
            "group_size": None if strategy == "block" else self.group_size,
            "dynamic": False,
        }
        if self.act_order:
            weights["actorder"] = "group"
        if strategy == "block":
            weights["block_structure"] = list(self.block)
        if self.encoding in _FP4_SCALE_DTYPES:
            weights["scale_dtype"] = _FP4_SCALE_DTYPES[self.encoding]
        return {
            "targets": targets,
            "weights": weights,
            "input_activations": None,
            "output_activations": None,
        }


def _encoding_and_layout(group: Settings, default_format: str) -> tuple[EncodingName, str]:
    weights, layout = (
        read.table(group, "weights"),
        read.word(group, "format", default=default_format),
    )
    if layout != _MIXED and not any(layout in layouts for layouts in LAYOUTS.values()):
        raise read.unsupported(f"compressed-tensors' format {layout!r}")
    kind, bits = read.word(weights, "type", default="int"), read.bits(weights) or 8
    encoding: EncodingName | None = "int" if kind == "int" else None
    if (kind, bits) == ("float", 8):
        encoding = "fp8"
    elif (kind, bits) == ("float", 4):
        is_mx = read.group_size(weights) == 32 if layout == _MIXED else layout in LAYOUTS["mxfp4"]
        encoding = "mxfp4" if is_mx else "nvfp4"
    if encoding is None or layout not in (_MIXED, *LAYOUTS[encoding]):
        raise read.unsupported(
            f"compressed-tensors' format {layout!r} with {bits}-bit weights of type {kind!r}"
        )
    if layout == _MIXED:  # Early files give the groups no format: the tool inferred it like this.
        is_unpacked = encoding == "int" and bool(group.get("input_activations"))
        layout = LAYOUTS[encoding][is_unpacked]
    return encoding, layout


def _strategy_and_block(weights: Settings, encoding: str, layout: str) -> tuple[str, Block]:
    size, shape = read.group_size(weights), read.block_shape(weights, "block_structure")
    is_grouped = (size or -1) > 0
    whole = "tensor" if size is None and layout != PACKED else "channel"
    strategy = read.word(weights, "strategy", default="group" if is_grouped else whole)
    allowed: tuple[str, ...] = ("group", "channel")
    if encoding in _FP4_STRATEGIES:
        allowed = ("group", _FP4_STRATEGIES[encoding])
        if size != (own := FLOAT_ENCODINGS[encoding].group_size):
            raise read.unsupported(f"{encoding} with a group_size of {size}, not {own},")
    elif layout != PACKED:
        allowed += ("tensor", "block")
    if strategy not in allowed:
        raise read.unsupported(f"compressed-tensors' strategy {strategy!r} in {layout!r}")
    if strategy == "block":
        if shape is None:
            raise read.malformed("block_structure", "given for the strategy 'block'", None)
        return strategy, Block(*shape)
    if shape is not None:
        raise read.unsupported(f"A 'block_structure' with the strategy {strategy!r}")
    if strategy.endswith("group"):
        if not is_grouped:
            raise read.malformed("group_size", "positive", weights.get("group_size"))
        return strategy, Block(1, size)
    return strategy, Block(None if strategy == "tensor" else 1, None)


class Targets:
    """The schemes in a checkpoint's settings, by the modules that they apply to.

    Attributes:
        distinct: Each of the schemes once.
        rounds_inputs: Whether any group quantizes activations, and so may store scales for them.
    """

    def __init__(self, settings: Settings) -> None:
        layout = read.word(settings, "format", default=PACKED)
        groups = read.table(settings, "config_groups")
        self._schemes: dict[str, Scheme] = {}
        self.rounds_inputs = False
        for name in groups:
            group = read.table(groups, name)
            if read.table(group, "input_activations"):
                self.rounds_inputs = True
                if group.get("weights") is None:  # Such as a group for attention's q, k and v.
                    continue
            scheme = Scheme.parse(group, layout)
            self._schemes |= dict.fromkeys(read.strings(group, "targets"), scheme)
        if not self._schemes:
            raise read.unsupported(f"compressed-tensors' format {layout!r} with no config_groups")
        self._patterns = [
            (read.regex(target.removeprefix("re:")), scheme)
            for target, scheme in sorted(self._schemes.items())
            if target.startswith("re:")
        ]
        self.distinct = list(dict.fromkeys(self._schemes.values()))

    def has_embedding(self, path: str) -> bool:
        """Whether the embedding at `path` is a target by its path or class."""
        return path in self._schemes or "Embedding" in self._schemes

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
        return sorted(self.distinct, key=lambda scheme: scheme != likely)


def settings_for(
    schemes: Mapping[str, Scheme], dense: list[str], stacks: Collection[str]
) -> dict[str, Any]:
    """Settings that give each path its scheme. The most common one targets the class ``Linear``."""
    linear = {path: s for path, s in schemes.items() if not (is_embedding(path) or path in stacks)}
    counts = collections.Counter(linear.values())
    targets = {scheme: ["Linear"] for scheme, _ in counts.most_common(1)}
    usual = next(iter(targets), None)
    for path, scheme in schemes.items():
        if scheme != usual or path not in linear:
            targets.setdefault(scheme, []).extend(_names(path))
    layouts = {scheme.layout for scheme in targets}
    groups = [
        scheme.as_group(paths) | ({} if layouts == {PACKED} else {"format": scheme.layout})
        for scheme, paths in targets.items()
    ]
    return {
        "quant_method": "compressed-tensors",
        "format": _MIXED if len(layouts) > 1 else layouts.pop(),
        "quantization_status": "compressed",
        "config_groups": {f"group_{i}": group for i, group in enumerate(groups)},
        "ignore": _ignored(dense, schemes),
        "kv_cache_scheme": None,
    }


def _ignored(dense: list[str], quantized: Collection[str]) -> list[str]:
    """What the class ``Linear`` must leave out: dense modules, a tied head, and dense towers.

    transformers may rename the modules of a tower, such as a vision encoder, so a pattern covers
    those as well. A tower is a module of the top two levels whose name no quantized path has.
    """
    names = [name for path in dense for name in _names(path)]
    has_head = HEAD in names or any(HEAD in _names(path) for path in quantized)
    words = {word for path in quantized for word in path.split(".")}
    towers = (
        next((word for word in path.split(".")[:-1][:2] if word not in words), "") for path in dense
    )
    patterns = [rf"re:(.*\.)?{word}\..*" for word in dict.fromkeys(towers) if word.isidentifier()]
    return names + [HEAD] * (not has_head) + patterns


def _names(path: str) -> list[str]:
    """A module's path in the file and, if it differs, in transformers' model."""
    return list(dict.fromkeys([path, as_loaded(path)]))
