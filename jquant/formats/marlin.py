"""Marlin, as AutoGPTQ serializes it: symmetric 4-bit codes in the Marlin kernel's own order.

    B  int32    [K / 16, 2 N]
    s  float16  [groups, N]

Both orders only permute the digits of an index, so each is a reshape and a transpose. In `B`, with
the digits' ranges in brackets and the eight nibbles of a word last:

    stored   r[K/16]  u[N/64]  t[8]  lane[4]  j[4]  |  odd[2]  upper_n[2]  upper_k[2]
    output   n = 64 u + 16 j + 8 upper_n + t
    input    k = 16 r + 8 upper_k + 2 lane + odd
"""

from collections.abc import Mapping
from typing import Any, Self

import jax
import numpy as np

from jquant.array import QuantizedArray
from jquant.formats import bitstream
from jquant.formats import settings as read
from jquant.formats.base import Format, WritableFormat
from jquant.formats.gptq import warn_of_embeddings
from jquant.formats.module import SCALES, WORDS, Geometry, Module
from jquant.formats.settings import Settings
from jquant.formats.survey import HEAD, Traits, host_codes, survey
from pallas_kernels import pack_fields, unpack_fields

# From the stored digits to (u, j, upper_n, t, r, upper_k, lane, odd), which is [n, k].
_TO_MATRIX = (1, 4, 6, 2, 0, 7, 3, 5)


class Marlin(WritableFormat):
    name = "marlin"
    parts = ("B", "s", "workspace")  # The last is the kernel's scratch space, if it was saved.

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        if (bits := read.bits(settings)) not in (None, 4):
            raise read.unsupported(f"Marlin with {bits} bits, not 4,")
        self._group_size = read.group_size(settings)

    def describe(self, module: Module) -> Geometry:
        rows, columns = module.require("B", WORDS, None, None)
        groups, n = module.require("s", SCALES, None, None)
        k = 16 * rows
        if columns != 2 * n or n % 64 or k % groups or (groups > 1 and k // groups != 128):
            raise module.mismatch("B", "Marlin: B [K/16, 2N], and s [K/128, N] or [1, N]")
        if groups == 1 and self._group_size not in (None, -1, k):
            raise module.mismatch("s", f"Marlin with group size {self._group_size}")
        whole_row = groups == 1 and self._group_size != k
        return Geometry(n, k, 4, None if whole_row else k // groups)

    def decode(self, module: Module) -> QuantizedArray:
        _, k, _, group_size, *_ = self.describe(module)
        stored = module.read("s")
        scales = stored[:, np.argsort(_scale_order(*stored.shape))]
        return QuantizedArray.from_words(
            _to_rows(module.read("B")), scales.T, in_features=k, bits=4, group_size=group_size
        )

    @classmethod
    def for_weights(cls, tensors: Mapping[str, Any], origin: Format | None) -> Self:
        found = survey(tensors, cls.name, float16=True)
        for traits in found.quantized:
            _check_fit(traits)
        warn_of_embeddings(found, cls.name)
        group_size = found.shared_group_size(cls.name)
        return cls(
            {
                "bits": 4,
                "group_size": 128 if group_size == 128 else -1,
                "desc_act": False,
                "sym": True,
                "lm_head": any(traits.path == HEAD for traits in found.quantized),
                "quant_method": "gptq",
                "is_marlin_format": True,
                "checkpoint_format": "marlin",
                "model_file_base_name": "model",
            }
        )

    def encode(self, path: str, w: QuantizedArray) -> dict[str, Any]:
        codes, scales, _, _ = host_codes(w, float16=True)
        n, k = codes.shape
        nibbles = codes.reshape(n // 64, 4, 2, 8, k // 16, 2, 4, 2).transpose(
            np.argsort(_TO_MATRIX).tolist()
        )
        return {
            "B": bitstream.pack(nibbles.reshape(k // 16, 16 * n), 4),
            "s": scales.T[:, _scale_order(*scales.T.shape)].astype(np.float16),
        }


@jax.jit
def _to_rows(words: jax.Array) -> jax.Array:
    """From `B` to a bit stream of codes for each output, on the device."""
    k, n = 16 * len(words), words.shape[1] // 2
    nibbles = unpack_fields(words, 4).astype(np.uint8).reshape(k // 16, n // 64, 8, 4, 4, 2, 2, 2)
    return pack_fields(nibbles.transpose(_TO_MATRIX).reshape(n, k), 4)


def _scale_order(groups: int, n: int) -> np.ndarray:
    """The output whose scale stands at each position of a row of `s`."""
    digits = (-1, 8, 8) if groups > 1 else (-1, 4, 4, 2)
    return np.arange(n).reshape(digits).swapaxes(1, 2).reshape(n)


def _check_fit(traits: Traits) -> None:
    traits.require(traits.bits == 4, "marlin", f"4 bits; got {traits.bits}")
    traits.require(traits.symmetric, "marlin", "symmetric weights, with every zero point 8")
    traits.require(
        not traits.act_order, "marlin", "consecutive groups, with no act-order (desc_act)"
    )
    traits.require(
        traits.groups == 1 or traits.group_size == 128,
        "marlin",
        f"a group size of 128, or one group per row; got {traits.group_size}",
    )
    traits.require(
        traits.n % 256 == 0 and traits.k % 128 == 0,
        "marlin",
        "a shape with a multiple of 256 outputs and of 128 inputs",
    )
    traits.require_scales_and_zeros("marlin")
