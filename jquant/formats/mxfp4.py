"""``quant_method: "mxfp4"``: gpt-oss's stacks of E experts. All its other tensors are dense.

    <name>_blocks  uint8  [E, N, K / 32, 16]  E2M1 codes, as `byte_codes` describes
    <name>_scales  uint8  [E, N, K / 32]      E8M0

`fused` takes the stacks apart, so the methods here see one matrix.
"""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from jquant.array import QuantizedArray
from jquant.formats import byte_codes
from jquant.formats import settings as read
from jquant.formats.base import Format, WritableFormat
from jquant.formats.module import WEIGHT, Geometry, Module
from jquant.formats.settings import Settings
from jquant.formats.survey import does_not_fit

_BLOCKS, _SCALES, _DENSE = "weight_blocks", "weight_scales", "modules_to_not_convert"
_GROUP_SIZE = 32


class Mxfp4(WritableFormat):
    name = "mxfp4"
    parts = (_BLOCKS, _SCALES)
    fused_codes = (_BLOCKS,)

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._dense = read.strings(settings, _DENSE)

    def describe(self, module: Module) -> Geometry:
        n, groups, _ = module.require(_BLOCKS, ("uint8",), None, None, _GROUP_SIZE // 2)
        module.require(_SCALES, byte_codes.EXPONENTS, n, groups)
        module.allow_only(self.parts, "MXFP4")
        return Geometry(n, groups * _GROUP_SIZE, 4, _GROUP_SIZE, encoding="mxfp4")

    def decode(self, module: Module) -> QuantizedArray:
        return byte_codes.decode_fp4(module, _BLOCKS, _SCALES, "mxfp4")

    @classmethod
    def for_weights(cls, tensors: Mapping[str, Any], origin: Format | None) -> Self:
        dense = []
        for name, w in tensors.items():
            if isinstance(w, QuantizedArray):
                _check_fit(name, w)
            elif w.ndim == 2 and name.endswith(f".{WEIGHT}"):
                dense.append(name.rpartition(".")[0])
        kept = list(origin._dense) if isinstance(origin, Mxfp4) else dense
        return cls({"quant_method": cls.name, _DENSE: kept})

    def encode(self, path: str, w: QuantizedArray) -> dict[str, Any]:
        codes, scales, *_ = w.to_codes()
        blocks = byte_codes.pack_nibbles(np.asarray(codes)).reshape(*scales.shape, -1)
        return {_BLOCKS: blocks, _SCALES: np.asarray(scales).view(np.uint8)}


def _check_fit(name: str, w: QuantizedArray) -> None:
    if w.ndim != 3:
        need = "quantized weights to be stacks [experts, out, in], and all else dense"
    elif w.encoding != "mxfp4":
        need = f"the encoding mxfp4; got {w.encoding}"
    elif w.packed.transposed:
        need = "stacks as [experts, out, in], not transposed: pass w.mT"
    elif w.shape[-1] % _GROUP_SIZE:
        need = f"the group size {_GROUP_SIZE} to divide the inputs"
    else:
        return
    raise does_not_fit(f"{name!r} {list(w.shape)}", Mxfp4.name, need)
