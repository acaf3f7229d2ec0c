"""GPTQ, versions 1 and 2, as AutoGPTQ and GPTQModel write it.

qweight  int32    [K * bits / 32, N]       each column is a bit stream of codes
qzeros   int32    [groups, N * bits / 32]  each row is a bit stream; see `gptq_zeros`
scales   float16  [groups, N]
g_idx    int32    [K]                      the group of each input
"""

import collections
import re
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from jquant.array import QuantizedArray
from jquant.formats import bitstream, gptq_zeros
from jquant.formats import settings as read
from jquant.formats.base import CheckpointWarning, Format
from jquant.formats.bitstream import count_words
from jquant.formats.module import INDICES, SCALES, WORDS, Geometry, Module
from jquant.formats.settings import Settings
from jquant.formats.survey import HEAD, Survey, Traits, host_codes, is_embedding, survey
from jquant.packed.packing import count_groups
from pallas_kernels import BITS

# Settings that record how the codes were chosen, and so stay true when they are saved again.
_PROVENANCE = ("damp_percent", "static_groups", "true_sequential", "meta")


class _Rule(NamedTuple):
    """The settings for some modules. None stands for a value that is not given."""

    bits: int | None
    group_size: int | None
    desc_act: bool
    sym: bool

    @classmethod
    def parse(cls, settings: Settings, default: "_Rule") -> Self:
        return cls(
            read.bits(settings) or default.bits,
            read.group_size(settings) or default.group_size,
            read.flag(settings, "desc_act", default.desc_act),
            read.flag(settings, "sym", default.sym),
        )


class Gptq(Format):
    """Version 1, which stores zero points minus one, or version 2, as the settings say."""

    parts = ("qweight", "qzeros", "scales", "g_idx")

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.name = read.word(settings, "format", "checkpoint_format", default="gptq")
        words = read.word(settings, "pack_dtype", default="int32").removeprefix("torch.")
        if words != "int32":
            raise read.unsupported(f"GPTQ with pack_dtype {words!r}, not 'int32',")
        self._rule = _Rule.parse(settings, _Rule(None, None, desc_act=False, sym=False))
        dynamic = read.table(settings, "dynamic")
        self._overrides = [
            (read.regex(key.removeprefix("+:")), _Rule.parse(read.table(dynamic, key), self._rule))
            for key in dynamic
            if not key.startswith("-:")  # The tensors show which modules are dense.
        ]
        quantizers = " ".join(read.strings(read.table(settings, "meta"), "quantizer"))
        version = re.search(r"gptqmodel:\s*v?([0-9]{1,9})", quantizers.lower())
        self._by_gptqmodel = version is not None
        self._by_old_gptqmodel = version is not None and int(version[1]) < 7

    def describe(self, module: Module) -> Geometry:
        rows, n = module.require("qweight", WORDS, None, None)
        groups, columns = module.require("scales", SCALES, None, None)
        zero_shape = module.require("qzeros", WORDS, None, None)
        rule = self._rule_for(module.path)
        if "g_idx" in module.parts:  # It gives K, so the settings only break ties between shapes.
            (k,) = module.require("g_idx", INDICES, None)
            widths = [rule.bits or 4, *BITS]
            sizes = [rule.group_size or -1, -1, *_usual_sizes(k, groups)]
        elif rule.desc_act:
            raise module.error("g_idx", "is missing, but the settings have desc_act: true")
        else:
            widths = [rule.bits or 4]
            k = rows * 32 // widths[0]
            sizes = [rule.group_size] if rule.group_size else [-1, *_usual_sizes(k, groups)]
        for bits in widths:
            if (32 * rows, columns, zero_shape) != (k * bits, n, (groups, count_words(n, bits))):
                continue
            for size in (None if size == -1 else size for size in sizes):
                if count_groups(k, size) == groups:
                    return Geometry(n, k, bits, size, rule.desc_act and groups > 1)
        raise module.mismatch(
            "qweight",
            f"GPTQ with {widths[0]} bits and group size {sizes[0]}: qweight [K*bits/32, N], "
            "qzeros [groups, N*bits/32], scales [groups, N] and g_idx [K]",
        )

    def decode(self, module: Module) -> QuantizedArray:
        n, k, bits, group_size, _ = self.describe(module)
        scales, g_idx = module.read("scales"), None
        if "g_idx" in module.parts:
            g_idx = module.read("g_idx")
            module.check_groups("g_idx", g_idx, len(scales))
        if self.name == "gptq_v2":
            zeros = bitstream.unpack(module.read("qzeros"), bits, n)
        else:
            zeros = gptq_zeros.decode_v1(module.read("qzeros"), bits, n, self._by_old_gptqmodel)
        self._check_zeros(module, zeros, bits)
        return QuantizedArray.from_words(
            module.read("qweight").T,
            scales.T,
            zeros.T,
            in_features=k,
            bits=bits,
            group_size=group_size,
            g_idx=g_idx,
        )

    def _rule_for(self, path: str) -> _Rule:
        for pattern, rule in self._overrides:
            if pattern.match(path):
                return rule
        return self._rule

    def _check_zeros(self, module: Module, zeros: np.ndarray, bits: int) -> None:
        if self.name == "gptq" and not self._by_gptqmodel and not zeros.all():
            problem = (
                "has a zero point of 0, on which GPTQ version 1 tools disagree. It was read as "
                "GPTQModel reads it; if AutoGPTQ wrote the file, neighbouring zero points were "
                "lost then. Other modules may have the same fault"
            )
            self.warnings.setdefault("zero", str(module.error("qzeros", problem)))
        mislabelled = 2 ** (bits - 1) + (1 if self.name == "gptq" else -1)
        if (zeros == mislabelled).all() and self._rule_for(module.path).sym:
            problem = (
                f"is symmetric by its settings, but its zero points are all {mislabelled} when "
                f"read as {self.name!r}. The settings probably name the wrong checkpoint_format: "
                "it is 'gptq' or 'gptq_v2'"
            )
            self.warnings.setdefault("version", str(module.error("qzeros", problem)))

    @classmethod
    def for_weights(cls, tensors: Mapping[str, Any], origin: Format | None) -> Self:
        found = survey(tensors, "gptq")
        for traits in found.quantized:
            _check_fit(traits)
        warn_of_embeddings(found, "gptq")
        source = origin if isinstance(origin, Gptq) else cls({})
        if source._by_old_gptqmodel and any(traits.bits == 3 for traits in found.quantized):
            source = cls({})  # Its version stamp would make readers expect the old 3-bit dialect.
        version = cls._choose_version(found, source)
        provenance = {key: source.settings[key] for key in _PROVENANCE if key in source.settings}
        return cls(
            _widths_and_groups(found, source._rule)
            | {
                "desc_act": any(traits.act_order for traits in found.quantized),
                "sym": all(traits.symmetric for traits in found.quantized),
                "lm_head": any(traits.path == HEAD for traits in found.quantized),
                "quant_method": "gptq",
                "checkpoint_format": version,
                "format": version,
                "pack_dtype": "int32",
                "model_file_base_name": "model",
            }
            | provenance
        )

    @classmethod
    def _choose_version(cls, found: Survey, source: "Gptq") -> str:
        """Version 1, which most tools read, unless the source or a zero point of 0 forbids it."""
        wrapped = [traits.path for traits in found.quantized if traits.zero_range[0] == 0]
        if source.name == "gptq_v2" or source._by_gptqmodel or not wrapped:
            return source.name
        warnings.warn(
            f"{wrapped[0]!r} has a zero point of 0, on which GPTQ version 1 readers disagree, so "
            "the checkpoint is saved as gptq_v2. Tools older than that version, such as "
            "AutoGPTQ 0.7, misread it: quantize symmetrically for those.",
            CheckpointWarning,
            stacklevel=2,
        )
        return "gptq_v2"

    def encode(self, path: str, w: QuantizedArray) -> dict[str, Any]:
        codes, scales, zeros, g_idx = host_codes(w)
        pack_zeros = bitstream.pack if self.name == "gptq_v2" else gptq_zeros.encode_v1
        return {
            "qweight": bitstream.pack(codes, w.bits).T,
            "qzeros": pack_zeros(zeros.T, w.bits),
            "scales": scales.T.astype(np.float16),
            "g_idx": g_idx,
        }


class GptqV2(Gptq):
    """Writes version 2 whatever the weights."""

    @classmethod
    def _choose_version(cls, found: Survey, source: Gptq) -> str:
        return "gptq_v2"


def warn_of_embeddings(found: Survey, format: str) -> None:
    if paths := [traits.path for traits in found.quantized if is_embedding(traits.path)]:
        warnings.warn(
            f"{paths[0]!r} looks like a quantized embedding. jquant reads it back from the "
            f"{format} format, but other tools expect only linear layers to be quantized there.",
            CheckpointWarning,
            stacklevel=2,
        )


def _usual_sizes(k: int, groups: int) -> list[int]:
    """Sizes that might cut `k` inputs into `groups`: the least, and the next power of two."""
    least = -(-k // groups)
    return [1 << (least - 1).bit_length(), least]


def _check_fit(traits: Traits) -> None:
    multiple = 32 if traits.bits == 3 else 32 // traits.bits
    traits.require(
        traits.n % multiple == 0 and traits.k % multiple == 0,
        "gptq",
        f"both sizes to be multiples of {multiple} at {traits.bits} bits",
    )
    traits.require_scales_and_zeros("gptq", float16=True)


def _widths_and_groups(found: Survey, preferred: _Rule) -> dict[str, Any]:
    """The top-level bits and group size, and a ``dynamic`` rule for each module that differs."""
    schemes = {traits.path: (traits.bits, traits.group_size or -1) for traits in found.quantized}
    counts = collections.Counter(schemes.values())
    usual = max(counts, key=lambda scheme: (scheme == preferred[:2], counts[scheme]))
    dynamic: dict[str, Any] = {f"-:{re.escape(path)}$": {} for path in found.dense if path != HEAD}
    for path, (bits, group_size) in schemes.items():
        if (bits, group_size) != usual or path == HEAD:  # GPTQModel has its own default for a head.
            dynamic[f"+:{re.escape(path)}$"] = {"bits": bits, "group_size": group_size}
    return {"bits": usual[0], "group_size": usual[1]} | ({"dynamic": dynamic} if dynamic else {})
