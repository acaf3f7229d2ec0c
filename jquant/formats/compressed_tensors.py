"""compressed-tensors' ``pack-quantized`` format.

    weight_packed      int32  [N, ceil(K * bits / 32)]       each row is a bit stream of codes
    weight_scale       any    [N, groups]
    weight_shape       int64  [2]                            N and K
    weight_zero_point  int32  [ceil(N * bits / 32), groups]  if asymmetric; columns are bit streams
    weight_g_idx       int32  [K]                            with ``actorder: "group"``

The tool adds ``2**(bits - 1)`` to its signed codes and zero points, so the fields are our unsigned
ones. Old versions keep zero points unpacked and signed, and put ten 3-bit fields in each word.
"""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from jquant.array import QuantizedArray
from jquant.formats import bitstream
from jquant.formats import settings as read
from jquant.formats.base import Format
from jquant.formats.bitstream import count_words
from jquant.formats.compressed_tensors_schemes import Scheme, Targets, settings_for
from jquant.formats.module import INDICES, SCALES, WORDS, Geometry, Module
from jquant.formats.settings import Settings
from jquant.formats.survey import Traits, host_codes, is_kv_cache_scale, survey
from jquant.packed.packing import count_groups

_PACKED, _SCALE, _SHAPE = "weight_packed", "weight_scale", "weight_shape"
_ZERO, _G_IDX = "weight_zero_point", "weight_g_idx"


class CompressedTensors(Format):
    name = "compressed-tensors"
    parts = (_PACKED, _SCALE, _SHAPE, _ZERO, _G_IDX)

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._targets = Targets(settings)
        self.kv_cache_scheme = read.table(settings, "kv_cache_scheme")

    def describe(self, module: Module) -> Geometry:
        """K is in the data of weight_shape, so this assumes that each row fills its last word."""
        return self._geometry(module, None)

    def decode(self, module: Module) -> QuantizedArray:
        module.require(_SHAPE, INDICES, 2)
        n, k, bits, group_size, *_ = self._geometry(module, tuple(module.read(_SHAPE).tolist()))
        words, scales = module.read(_PACKED), module.read(_SCALE)
        if words.shape[1] != count_words(k, bits):
            words = bitstream.pack(_unpack(words, bits, k), bits)
        return QuantizedArray.from_words(
            words,
            scales,
            _read_zeros(module, bits, n),
            in_features=k,
            bits=bits,
            group_size=group_size,
            g_idx=self._read_g_idx(module, scales.shape[1]),
        )

    def _geometry(self, module: Module, shape: tuple[int, ...] | None) -> Geometry:
        n, words = module.require(_PACKED, WORDS, None, None)
        rows, groups = module.require(_SCALE, SCALES, None, None)
        module.require(_SHAPE, INDICES, 2)
        known = module.require(_G_IDX, INDICES, None)[0] if _G_IDX in module.parts else None
        schemes = self._targets.candidates(module.path)
        for scheme in schemes:
            bits, size = scheme.bits, scheme.group_size
            k = known or (shape[1] if shape else min(words * 32 // bits, groups * (size or 2**62)))
            fits = words in _word_counts(k, bits) and count_groups(k, size) == groups
            if fits and rows == n and shape in (None, (n, k)):
                _check_optional_parts(module, scheme, n, groups)
                return Geometry(n, k, bits, size, scheme.act_order and groups > 1)
        raise module.mismatch(
            _PACKED,
            f"{schemes[0].bits} bits and group size {schemes[0].group_size}"
            + (f" for the weight_shape {list(shape)}" if shape else "")
            + ": weight_packed [N, K*bits/32] and weight_scale [N, groups]",
        )

    def _read_g_idx(self, module: Module, groups: int) -> np.ndarray | None:
        if _G_IDX not in module.parts:
            return None
        g_idx = module.read(_G_IDX)
        if (g_idx == -1).all():  # The tool stores -1 if it never chose an order.
            return None
        module.check_groups(_G_IDX, g_idx, groups)
        return g_idx

    @classmethod
    def for_weights(cls, tensors: Mapping[str, Any], origin: Format | None) -> Self:
        found = survey(tensors, cls.name)
        schemes = {}
        for traits in found.quantized:
            _check_fit(traits)
            size = traits.group_size if traits.k >= (traits.group_size or 0) else None
            scheme = Scheme(traits.bits, size, traits.symmetric, traits.act_order)
            if isinstance(origin, CompressedTensors):  # Keep its redundant zero points and g_idx.
                before = origin._targets.candidates(traits.path)[0]
                if before[:2] == scheme[:2]:
                    scheme = scheme._replace(
                        symmetric=scheme.symmetric and before.symmetric,
                        act_order=scheme.act_order or before.act_order,
                    )
            schemes[traits.path] = scheme
        settings = settings_for(schemes, found.dense)
        if isinstance(origin, CompressedTensors) and (kv := origin.kv_cache_scheme):
            # Other tools need the scheme and its scales together; a dynamic scheme has no scales.
            usable = kv.get("dynamic") or any(map(is_kv_cache_scale, tensors))
            settings["kv_cache_scheme"] = kv if usable else None
        return cls(settings)

    def encode(self, path: str, w: QuantizedArray) -> dict[str, Any]:
        codes, scales, zeros, g_idx = host_codes(w)
        scheme = self._targets.candidates(path)[0]
        parts = {
            _PACKED: bitstream.pack(codes, w.bits),
            _SCALE: scales,
            _SHAPE: np.array(codes.shape, np.int64),
        }
        if not scheme.symmetric:
            parts[_ZERO] = bitstream.pack(zeros.T, w.bits).T
        if scheme.act_order:
            parts[_G_IDX] = g_idx
        return parts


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
        module.require(_G_IDX, INDICES, None, why="the settings have actorder: group")
    if _ZERO not in module.parts and scheme.symmetric:
        return
    why = "" if scheme.symmetric else "the settings have symmetric: false"
    rows, _ = module.require(_ZERO, (*WORDS, "int8"), None, groups, why=why)
    wanted = (n,) if module.parts[_ZERO].dtype == np.int8 else _word_counts(n, scheme.bits)
    if rows not in wanted:
        raise module.error(_ZERO, f"must have shape {[wanted[0], groups]}; got {[rows, groups]}")


def _read_zeros(module: Module, bits: int, n: int) -> np.ndarray | None:
    if _ZERO not in module.parts:
        return None
    stored = module.read(_ZERO)
    if stored.dtype != np.int8:
        return _unpack(stored.T, bits, n).T
    zeros = stored.astype(np.int16) + 2 ** (bits - 1)
    if zeros.min() < 0 or zeros.max() >= 2**bits:
        raise module.error(
            _ZERO, f"must hold {bits}-bit values; got {stored.min()} to {stored.max()}"
        )
    return zeros


def _check_fit(traits: Traits) -> None:
    name = CompressedTensors.name
    traits.require(
        traits.groups == 1 or traits.k % (traits.group_size or 1) == 0,
        name,
        f"the group size {traits.group_size} to divide the inputs",
    )
    traits.require(traits.even_groups, name, "g_idx to give every group the same number of inputs")
    traits.require_scales_and_zeros(name)
