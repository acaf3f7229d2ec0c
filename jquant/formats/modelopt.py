"""NVIDIA ModelOpt's FP8 and NVFP4, with the codes in ``weight`` as `byte_codes` describes.

    weight_scale    FP8: one for the tensor, each row, or each block of 128 x 128
                    NVFP4: one for every 16 inputs
    weight_scale_2  NVFP4's global scale, which multiplies

The ``config_groups`` in its settings only restate ``quant_algo``, and are not read.
"""

from jquant.array import QuantizedArray
from jquant.formats import byte_codes
from jquant.formats import settings as read
from jquant.formats.activation_scales import is_activation_scale
from jquant.formats.base import Format
from jquant.formats.byte_codes import PER_ROW, PER_TENSOR, Block
from jquant.formats.module import WEIGHT, Geometry, Module
from jquant.formats.settings import Settings

_SCALE, _GLOBAL_SCALE = "weight_scale", "weight_scale_2"

_MIXED = "mixed_precision"
_NVFP4 = ("nvfp4", "w4a16_nvfp4")  # They differ only in their activations.
_FP8 = {"fp8": PER_TENSOR, "fp8_per_channel_per_token": PER_ROW, "fp8_pb_wo": Block(128, 128)}


class ModelOpt(Format):
    name = "modelopt"
    parts = (_SCALE, _GLOBAL_SCALE)
    shares_weight_name = True

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        settings = read.table(settings, "quantization") or settings  # As in hf_quant_config.json.
        for key in "ignore", "exclude_modules":
            read.strings(settings, key)  # Only its type matters: the tensors show what is dense.
        self._algorithm = _algorithm(settings)
        layers = read.table(settings, "quantized_layers")
        self._by_path = {path: _algorithm(read.table(layers, path)) for path in layers}

    def drops(self, name: str) -> bool:
        return is_activation_scale(name)

    def describe(self, module: Module) -> Geometry:
        if block := self._fp8_block(module):
            module.allow_only((WEIGHT, _SCALE), "FP8")
            return byte_codes.describe_fp8(module, _SCALE, block)
        geometry = byte_codes.describe_fp4(module, WEIGHT, _SCALE, "nvfp4")
        byte_codes.check_global_scale(module, _GLOBAL_SCALE)
        return geometry

    def decode(self, module: Module) -> QuantizedArray:
        if block := self._fp8_block(module):
            return byte_codes.decode_fp8(module, _SCALE, block)
        global_scale = byte_codes.read_global_scale(module, _GLOBAL_SCALE)
        return byte_codes.decode_fp4(module, WEIGHT, _SCALE, "nvfp4", global_scale)

    def _fp8_block(self, module: Module) -> Block | None:
        """What shares a scale in an FP8 module; None for an NVFP4 one."""
        if (algorithm := self._by_path.get(module.path, self._algorithm)) != _MIXED:
            return _FP8.get(algorithm)
        # quantized_layers may name a module as it was before the export, so its tensors decide.
        codes, scales = module.parts.get(WEIGHT), module.parts.get(_SCALE)
        if codes is None or scales is None or codes.dtype.name == "uint8" or len(codes.shape) != 2:
            return None
        fitting = (block for block in _FP8.values() if scales.shape in block.shapes(*codes.shape))
        return next(fitting, PER_TENSOR)


def _algorithm(settings: Settings) -> str:
    algorithm = read.word(settings, "quant_algo", default=_MIXED)
    if algorithm not in (_MIXED, *_NVFP4, *_FP8):
        raise read.unsupported(f"ModelOpt's quant_algo {settings['quant_algo']!r}")
    if (size := read.integer(settings, "group_size")) not in (None, 16) and algorithm in _NVFP4:
        raise read.unsupported(f"NVFP4 with a group_size of {size}, not 16,")
    if read.flag(settings, "has_zero_point"):
        raise read.unsupported("ModelOpt's 'has_zero_point'")
    return algorithm
