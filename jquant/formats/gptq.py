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
from typing import Any, Self

import numpy as np

from jquant.array import QuantizedArray
from jquant.formats import bitstream, dynamic, gptq_zeros
from jquant.formats import settings as read
from jquant.formats.base import CheckpointWarning, Format, WritableFormat
from jquant.formats.bitstream import count_words
from jquant.formats.dynamic import Rule, Rules
from jquant.formats.module import INDICES, SCALES, WORDS, Geometry, Module, join
from jquant.formats.settings import Settings
from jquant.formats.survey import HEAD, Survey, Traits, host_codes, is_embedding, survey
from jquant.packed.packing import count_groups
from pallas_kernels import BITS, next_power_of_2

# Settings that record how the codes were chosen, and so stay true when they are saved again.
_PROVENANCE = ("damp_percent", "static_groups", "true_sequential", "meta")

# What jquant notes in the file's metadata about an embedding, by whether it is transposed.
_ORIENTATIONS = ("the vocabulary is the outputs", "the vocabulary is the inputs")


class Gptq(WritableFormat):
    """Version 1, which stores zero points minus one, or version 2, as the settings say."""

    parts = ("qweight", "qzeros", "scales", "g_idx")

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.name = read.word(settings, "format", "checkpoint_format", default="gptq")
        read.flag(settings, "lm_head")  # Only its type matters: the tensors show what is quantized.
        self.rules = Rules(settings)
        quantizers = " ".join(read.strings(read.table(settings, "meta"), "quantizer"))
        version = re.search(r"gptqmodel:\s*v?([0-9]{1,9})", quantizers.lower())
        self.by_gptqmodel = version is not None
        self._by_old_gptqmodel = version is not None and int(version[1]) < 7

    @classmethod
    def writable(cls, name: str, tensor: Any) -> Any:
        return tensor

    def describe(self, module: Module) -> Geometry:
        rows, n = module.require("qweight", WORDS, None, None)
        groups, columns = module.require("scales", SCALES, None, None)
        zero_shape = module.require("qzeros", WORDS, None, None)
        rule = self.rules.for_module(module.path)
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
        transposed = self._is_transposed(module, n, k)
        for bits in widths:
            # Only a vocabulary may leave the last word partly empty.
            fits = rows == count_words(k, bits) and (transposed or 32 * rows == k * bits)
            if not fits or (columns, zero_shape) != (n, (groups, count_words(n, bits))):
                continue
            for size in (None if size == -1 else size for size in sizes):
                if count_groups(k, size) == groups:
                    return Geometry(n, k, bits, size, rule.desc_act and groups > 1, transposed)
        raise module.mismatch(
            "qweight",
            f"GPTQ with {widths[0]} bits and group size {sizes[0]}: qweight [K*bits/32, N], "
            "qzeros [groups, N*bits/32], scales [groups, N] and g_idx [K]",
        )

    def decode(self, module: Module) -> QuantizedArray:
        n, k, bits, group_size, _, transposed, *_ = self.describe(module)
        scales, g_idx = module.read("scales"), None
        if "g_idx" in module.parts:
            g_idx = module.read("g_idx")
            module.check_groups("g_idx", g_idx, len(scales))
        if self.name == "gptq_v2":
            zeros = bitstream.unpack(module.read("qzeros"), bits, n)
        else:
            zeros = gptq_zeros.decode_v1(module.read("qzeros"), bits, n, self._by_old_gptqmodel)
        self._check_zeros(module, zeros, bits)
        w = QuantizedArray.from_words(
            module.read("qweight").T,
            scales.T,
            zeros.T,
            in_features=k,
            bits=bits,
            group_size=group_size,
            g_idx=g_idx,
        )
        return w.T if transposed else w

    def _is_transposed(self, module: Module, n: int, k: int) -> bool:
        """Whether the module is an embedding whose inputs are the vocabulary, as GPTQModel's are.

        An embedding that jquant quantized has the vocabulary as its outputs.
        """
        if not is_embedding(module.path):
            return False
        if (note := module.parts["qweight"].note) in _ORIENTATIONS:
            return note == _ORIENTATIONS[True]
        if self.vocab_size and not self.vocab_size == n == k:
            return k == self.vocab_size
        # jquant copies GPTQModel's version stamp when it saves, but also writes this key.
        return self.by_gptqmodel and self.settings.get("model_file_base_name") != "model"

    def _check_zeros(self, module: Module, zeros: np.ndarray, bits: int) -> None:
        if self.name == "gptq" and not self.by_gptqmodel and not zeros.all():
            problem = (
                "has a zero point of 0, on which GPTQ version 1 tools disagree. It was read as "
                "GPTQModel reads it; if AutoGPTQ wrote the file, neighbouring zero points were "
                "lost then. Other modules may have the same fault"
            )
            self.warnings.setdefault("zero", str(module.error("qzeros", problem)))
        mislabelled = 2 ** (bits - 1) + (1 if self.name == "gptq" else -1)
        if (zeros == mislabelled).all() and self.rules.for_module(module.path).sym:
            problem = (
                f"is symmetric by its settings, but its zero points are all {mislabelled} when "
                f"read as {self.name!r}. The settings probably name the wrong checkpoint_format: "
                "it is 'gptq' or 'gptq_v2'"
            )
            self.warnings.setdefault("version", str(module.error("qzeros", problem)))

    @classmethod
    def for_weights(cls, tensors: Mapping[str, Any], origin: Format | None) -> Self:
        found = survey(tensors, "gptq", float16=True)
        for traits in found.quantized:
            _check_fit(traits)
        warn_of_embeddings(found, "gptq")
        source = origin if isinstance(origin, Gptq) else cls({})
        if source._by_old_gptqmodel and any(traits.bits == 3 for traits in found.quantized):
            source = cls({})  # Its version stamp would make readers expect the old 3-bit dialect.
        version = cls._choose_version(found, source)
        provenance = {key: source.settings[key] for key in _PROVENANCE if key in source.settings}
        return cls(
            _widths_and_groups(found, source.rules.default)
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
        if source.name == "gptq_v2" or source.by_gptqmodel or not wrapped:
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
        codes, scales, zeros, g_idx = host_codes(w, float16=True)
        pack_zeros = bitstream.pack if self.name == "gptq_v2" else gptq_zeros.encode_v1
        return {
            "qweight": bitstream.pack(codes, w.bits).T,
            "qzeros": pack_zeros(zeros.T, w.bits),
            "scales": scales.T.astype(np.float16),
            "g_idx": g_idx,
        }

    def notes(self, path: str, w: QuantizedArray) -> dict[str, str]:
        if not is_embedding(path):
            return {}
        return {join(path, "qweight"): _ORIENTATIONS[w.to_stored()[1]["transposed"]]}


class GptqV2(Gptq):
    """Writes version 2 whatever the weights."""

    @classmethod
    def _choose_version(cls, found: Survey, source: Gptq) -> str:
        return "gptq_v2"


def warn_of_embeddings(found: Survey, format: str) -> None:
    if paths := [t.path for t in found.quantized if is_embedding(t.path) and not t.transposed]:
        warnings.warn(
            f"{paths[0]!r} looks like a quantized embedding. jquant reads it back from the "
            f"{format} format, but other tools do not.",
            CheckpointWarning,
            stacklevel=2,
        )


def _usual_sizes(k: int, groups: int) -> list[int]:
    """Sizes that might cut `k` inputs into `groups`: the least, and the next power of two."""
    least = -(-k // groups)
    return [next_power_of_2(least), least]


def _check_fit(traits: Traits) -> None:
    multiple = 32 if traits.bits == 3 else 32 // traits.bits
    traits.require(
        traits.n % multiple == 0 and (traits.k % multiple == 0 or traits.transposed),
        "gptq",
        f"both sizes to be multiples of {multiple} at {traits.bits} bits",
    )
    traits.require_scales_and_zeros("gptq")


def _widths_and_groups(found: Survey, preferred: Rule) -> dict[str, Any]:
    """The top-level bits and group size, and a ``dynamic`` rule for each module that differs."""
    schemes = {traits.path: (traits.bits, traits.group_size or -1) for traits in found.quantized}
    counts = collections.Counter(schemes.values())
    usual = max(counts, key=lambda scheme: (scheme == preferred[:2], counts[scheme]))
    overrides: dict[str, Settings | None] = {path: None for path in found.dense if path != HEAD}
    for path, (bits, group_size) in schemes.items():
        # GPTQModel has defaults of its own for a head and an embedding.
        if (bits, group_size) != usual or path == HEAD or is_embedding(path):
            overrides[path] = {"bits": bits, "group_size": group_size}
    settings = {"bits": usual[0], "group_size": usual[1]}
    return settings | ({"dynamic": dynamic.to_setting(overrides)} if overrides else {})
