"""compressed-tensors, and its ``pack-quantized`` format. `compressed_tensors_bytes` has the others.

    weight_packed      int32  [N, ceil(K * bits / 32)]       each row is a bit stream of codes
    weight_scale       any    [N, groups]
    weight_shape       int64  [2]                            N and K
    weight_zero_point  int32  [ceil(N * bits / 32), groups]  if asymmetric; columns are bit streams
    weight_g_idx       int32  [K]                            with ``actorder: "group"``

The tool adds ``2**(bits - 1)`` to its signed codes and zero points, so the fields are our unsigned
ones. Old versions keep zero points unpacked and signed, and put ten 3-bit fields in each word.
"""

import contextlib
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from jquant.array import QuantizedArray
from jquant.formats import bitstream
from jquant.formats import compressed_tensors_bytes as byte_formats
from jquant.formats import compressed_tensors_floats as floats
from jquant.formats import compressed_tensors_tables as tables
from jquant.formats import settings as read
from jquant.formats.activation_scales import is_input_scale, is_kv_cache_scale
from jquant.formats.base import Format, WritableFormat
from jquant.formats.bitstream import count_words
from jquant.formats.compressed_tensors_bytes import CODES, G_IDX, GLOBAL_SCALE, SCALE, SHAPE, ZERO
from jquant.formats.compressed_tensors_schemes import NAIVE, PACKED, Scheme, Targets, settings_for
from jquant.formats.fused import Fused
from jquant.formats.module import INDICES, SCALES, WEIGHT, WORDS, Geometry, Module
from jquant.formats.settings import Settings
from jquant.formats.survey import PORTABLE_FLOATS, Traits, host_codes, survey
from jquant.packed.packing import count_groups


class CompressedTensors(WritableFormat):
    name = "compressed-tensors"
    parts = (CODES, SCALE, SHAPE, ZERO, G_IDX, GLOBAL_SCALE)

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._targets = Targets(settings)
        self.shares_weight_name = any(s.layout != PACKED for s in self._targets.distinct)
        self.fused_codes = (CODES, WEIGHT) if self.shares_weight_name else (CODES,)
        self.kv_cache_scheme = read.table(settings, "kv_cache_scheme")

    def drops(self, name: str) -> bool:
        """The scales of a ``kv_cache_scheme`` stay, so that they can be saved with it."""
        is_unused = is_input_scale(name) or (is_kv_cache_scale(name) and not self.kv_cache_scheme)
        return self._targets.rounds_inputs and is_unused

    def describe(self, module: Module) -> Geometry:
        """K is in the data of weight_shape, so this assumes that each row fills its last word."""
        if scheme := self._byte_scheme(module):
            return byte_formats.describe(module, scheme)
        return self._geometry(module, None)

    def decode(self, module: Module) -> QuantizedArray:
        if scheme := self._byte_scheme(module):
            return byte_formats.decode(module, scheme)
        shape = tuple(module.read(SHAPE).tolist()[-2:]) if _has_shape(module) else None
        n, k, bits, group_size, *_ = self._geometry(module, shape)
        words, scales = module.read(CODES), module.read(SCALE)
        if words.shape[1] != count_words(k, bits):
            words = bitstream.pack(_unpack(words, bits, k), bits)
        return QuantizedArray.from_words(
            words,
            scales,
            _read_zeros(module, bits, n),
            in_features=k,
            bits=bits,
            group_size=group_size,
            g_idx=byte_formats.read_g_idx(module, scales.shape[1]),
        )

    def scheme_of(self, path: str) -> Scheme:
        """The likeliest scheme, which under settings that jquant wrote is the right one."""
        return self._targets.candidates(path)[0]

    def _byte_scheme(self, module: Module) -> Scheme | None:
        """The module's scheme; None if it is pack-quantized. If none fits, the likeliest."""
        schemes = self._targets.candidates(module.path)
        if SHAPE in module.parts and any(scheme.layout == PACKED for scheme in schemes):
            return None
        for scheme in (scheme for scheme in schemes if scheme.layout != PACKED):
            with contextlib.suppress(ValueError):
                byte_formats.describe(module, scheme)
                return scheme
        return None if schemes[0].layout == PACKED else schemes[0]

    def _geometry(self, module: Module, shape: tuple[int, ...] | None) -> Geometry:
        n, words = module.require(CODES, WORDS, None, None)
        rows, groups = module.require(SCALE, SCALES, None, None)
        has_shape = _has_shape(module)
        known = module.require(G_IDX, INDICES, None)[0] if G_IDX in module.parts else None
        module.allow_only((CODES, SCALE, SHAPE, ZERO, G_IDX), PACKED)
        schemes = [s for s in self._targets.candidates(module.path) if s.layout == PACKED]
        for scheme in schemes:
            bits, size = scheme.bits, scheme.group_size
            k = known or (shape[1] if shape else min(words * 32 // bits, groups * (size or 2**62)))
            fits = words in _word_counts(k, bits) and count_groups(k, size) == groups
            if fits and rows == n and shape in (None, (n, k)):
                _check_optional_parts(module, scheme, n, groups)
                is_open = size is None and not (has_shape or known)
                if is_open and any(s.group_size is None and s.bits != bits for s in schemes):
                    raise module.error(SHAPE, "is missing, and several widths would fit the codes")
                return Geometry(n, k, bits, size, scheme.act_order and groups > 1)
        raise module.mismatch(
            CODES,
            f"{schemes[0].bits} bits and group size {schemes[0].group_size}"
            + (f" for the weight_shape {list(shape)}" if shape else "")
            + ": weight_packed [N, K*bits/32] and weight_scale [N, groups]",
        )

    @classmethod
    def copies(cls, tensors: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
        return tables.tied_head(tensors, config)

    @classmethod
    def for_weights(cls, tensors: Mapping[str, Any], origin: Format | None) -> Self:
        found = survey(tensors, cls.name, encodings=PORTABLE_FLOATS, holds_stacks=True)
        schemes = {}
        for traits in found.quantized:
            _check_fit(traits)
            size = traits.group_size if traits.k >= (traits.group_size or 0) else None
            scheme = Scheme(traits.bits, size, traits.symmetric, traits.act_order)
            if isinstance(origin, CompressedTensors):  # Keep its redundant zero points and g_idx.
                before = origin.scheme_of(traits.path)
                if before[:2] == scheme[:2]:
                    scheme = scheme._replace(
                        symmetric=scheme.symmetric and before.symmetric,
                        act_order=scheme.act_order or before.act_order,
                    )
            schemes[traits.path] = scheme
        for path in tables.unpacked_paths(tensors):
            schemes[path] = schemes[path]._replace(layout=NAIVE)
        earlier = {}
        if isinstance(origin, CompressedTensors):
            earlier = {path: origin.scheme_of(path) for path in found.floats}
        schemes |= floats.choose_schemes(found.floats, earlier)
        tables.warn_if_packed(schemes, origin._targets if isinstance(origin, cls) else None)
        settings = settings_for(schemes, found.dense, found.stacks)
        if isinstance(origin, CompressedTensors) and (kv := origin.kv_cache_scheme):
            # Other tools need the scheme and its scales together; a dynamic scheme has no scales.
            usable = kv.get("dynamic") or any(map(is_kv_cache_scale, tensors))
            settings["kv_cache_scheme"] = kv if usable else None
        return cls(settings)

    def encode(self, path: str, w: QuantizedArray) -> dict[str, Any]:
        scheme = self.scheme_of(path)
        if w.encoding != "int":
            return floats.encode(w, scheme)
        if scheme.is_unpacked:
            return tables.encode(w, scheme)
        codes, scales, zeros, g_idx = host_codes(w)
        parts = {
            CODES: bitstream.pack(codes, w.bits),
            SCALE: scales,
            SHAPE: np.array(codes.shape, np.int64),
        }
        if not scheme.symmetric:
            parts[ZERO] = bitstream.pack(zeros.T, w.bits).T
        if scheme.act_order:
            parts[G_IDX] = g_idx
        return parts

    def notes(self, path: str, w: QuantizedArray) -> dict[str, str]:
        return floats.notes(path, w) if w.encoding == "nvfp4" else {}


def _has_shape(module: Module) -> bool:
    """Checks weight_shape. Only a stack may lack it, and its rows then fill their words."""
    is_stack = isinstance(module, Fused)
    if SHAPE in module.parts or not is_stack:
        module.require(SHAPE, INDICES, 3 if is_stack else 2)
    return SHAPE in module.parts


def _word_counts(fields: int, bits: int) -> tuple[int, int]:
    """The words in a bit stream of `fields`, and in the old layout, where no field spans two."""
    return count_words(fields, bits), -(-fields // (32 // bits))


def _unpack(words: np.ndarray, bits: int, count: int) -> np.ndarray:
    """The fields in either layout: the number of words tells which it is."""
    if words.shape[1] == count_words(count, bits):
        return bitstream.unpack(words, bits, count)
    by_word = bitstream.unpack(words[..., None], bits, 32 // bits)
    return by_word.reshape(len(words), -1)[:, :count]


def _check_optional_parts(module: Module, scheme: Scheme, n: int, groups: int) -> None:
    if scheme.act_order:
        module.require(G_IDX, INDICES, None, why="the settings have actorder: group")
    if ZERO not in module.parts and scheme.symmetric:
        return
    why = "" if scheme.symmetric else "the settings have symmetric: false"
    rows, _ = module.require(ZERO, (*WORDS, "int8"), None, groups, why=why)
    wanted = (n,) if module.parts[ZERO].dtype == np.int8 else _word_counts(n, scheme.bits)
    if rows not in wanted:
        raise module.error(ZERO, f"must have shape {[wanted[0], groups]}; got {[rows, groups]}")


def _read_zeros(module: Module, bits: int, n: int) -> np.ndarray | None:
    if ZERO not in module.parts:
        return None
    if module.parts[ZERO].dtype == np.int8:
        return byte_formats.unsigned_zeros(module, bits)
    return _unpack(module.read(ZERO).T, bits, n).T


def _check_fit(traits: Traits) -> None:
    name = CompressedTensors.name
    traits.require(
        traits.groups == 1 or traits.k % (traits.group_size or 1) == 0,
        name,
        f"the group size {traits.group_size} to divide the inputs",
    )
    traits.require(traits.even_groups, name, "g_idx to give every group the same number of inputs")
    traits.require_scales_and_zeros(name)
