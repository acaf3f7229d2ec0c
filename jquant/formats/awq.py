"""AWQ's GEMM layout, as AutoAWQ writes it: 4-bit codes packed along the outputs.

    qweight  int32    [K, N / 8]
    qzeros   int32    [groups, N / 8]
    scales   float16  [groups, N]

The nibbles of a word, from the lowest, belong to outputs 0, 2, 4, 6, 1, 3, 5, 7 of its eight.
"""

from collections.abc import Mapping
from typing import Any, Self

import jax
import numpy as np

from jquant.array import QuantizedArray
from jquant.formats import bitstream
from jquant.formats import settings as read
from jquant.formats.base import Format, WritableFormat
from jquant.formats.dynamic import Rules
from jquant.formats.module import SCALES, WORDS, Geometry, Module
from jquant.formats.settings import Settings
from jquant.formats.survey import HEAD, Traits, host_codes, is_embedding, survey
from jquant.packed.packing import count_groups
from pallas_kernels import pack_fields

_OUTPUT_OF_NIBBLE = (0, 2, 4, 6, 1, 3, 5, 7)
_NIBBLE_OF_OUTPUT = np.argsort(_OUTPUT_OF_NIBBLE)


class Awq(WritableFormat):
    name = "awq"
    parts = ("qweight", "qzeros", "scales")

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        for key in "version", "format", "checkpoint_format":
            if (layout := read.word(settings, key, default="gemm")) != "gemm":
                raise read.unsupported(f"AWQ's {layout!r} layout")
        read.flag(settings, "zero_point")  # Only its type matters: qzeros is stored either way.
        if (bits := read.bits(settings)) not in (None, 4):
            raise read.unsupported(f"AWQ with {bits} bits, not 4,")
        self._rules = Rules(settings)

    def describe(self, module: Module) -> Geometry:
        k, words = module.require("qweight", WORDS, None, None)
        rule = self._rules.for_module(module.path)
        if rule.bits not in (None, 4):
            raise module.error("qweight", f"has {rule.bits} bits, but AWQ is supported only with 4")
        size = None if rule.group_size == -1 else rule.group_size or 128
        groups = count_groups(k, size)
        shapes = [
            module.require("qzeros", WORDS, None, None),
            module.require("scales", SCALES, None, None),
        ]
        if shapes != [(groups, words), (groups, 8 * words)] or k % (size or k):
            raise module.mismatch(
                "qweight",
                f"AWQ with group size {size or -1}, which divides K: qweight [K, N/8], "
                "qzeros [groups, N/8] and scales [groups, N]",
            )
        return Geometry(8 * words, k, 4, size)

    def decode(self, module: Module) -> QuantizedArray:
        n, k, _, group_size, *_ = self.describe(module)
        nibbles = bitstream.unpack(module.read("qzeros"), 4, n).reshape(-1, n // 8, 8)
        return QuantizedArray.from_words(
            _to_rows(module.read("qweight")),
            module.read("scales").T,
            nibbles[..., _NIBBLE_OF_OUTPUT].reshape(-1, n).T,
            in_features=k,
            bits=4,
            group_size=group_size,
        )

    @classmethod
    def for_weights(cls, tensors: Mapping[str, Any], origin: Format | None) -> Self:
        found = survey(tensors, cls.name, float16=True)
        for traits in found.quantized:
            _check_fit(traits)
        group_size = found.shared_group_size(cls.name)
        if all(traits.groups == 1 for traits in found.quantized) and any(
            traits.k != group_size for traits in found.quantized
        ):
            group_size = -1
        for traits in found.quantized:
            divides = traits.k % group_size == 0
            traits.require(divides, cls.name, f"the group size {group_size} to divide the inputs")
        return cls(
            {
                "quant_method": "awq",
                "version": "gemm",
                "bits": 4,
                "group_size": group_size,
                "zero_point": True,
                "modules_to_not_convert": [path for path in found.dense if path != HEAD] or None,
            }
        )

    def encode(self, path: str, w: QuantizedArray) -> dict[str, Any]:
        codes, scales, zeros, _ = host_codes(w, float16=True)
        return {
            "qweight": _pack(codes),
            "qzeros": _pack(zeros),
            "scales": scales.T.astype(np.float16),
        }


@jax.jit
def _to_rows(words: jax.Array) -> jax.Array:
    """From words ``[K, N / 8]`` to a bit stream of codes for each output, on the device."""
    shifts = np.uint32(4) * _NIBBLE_OF_OUTPUT.astype(np.uint32)
    codes = words.view(np.uint32).T[:, None] >> shifts[:, None] & 15
    return pack_fields(codes.reshape(-1, len(words)), 4)


def _pack(fields: np.ndarray) -> np.ndarray:
    by_word = fields.reshape(-1, 8, fields.shape[1])[:, _OUTPUT_OF_NIBBLE].swapaxes(1, 2)
    return bitstream.pack(by_word, 4)[..., 0].T


def _check_fit(traits: Traits) -> None:
    traits.require(traits.bits == 4, "awq", f"4 bits; got {traits.bits}")
    traits.require(not traits.act_order, "awq", "consecutive groups, with no act-order (desc_act)")
    traits.require(traits.n % 8 == 0, "awq", "a multiple of 8 outputs")
    inner = traits.path != HEAD and not is_embedding(traits.path)
    traits.require(inner, "awq", "the embedding and the head to be dense")
    traits.require_scales_and_zeros("awq")
