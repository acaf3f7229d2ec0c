"""``quant_method: "fp8"``, as DeepSeek, Qwen, transformers and AutoFP8 write it.

    weight            float8_e4m3fn  [N, K]
    weight_scale_inv  float or E8M0  one for each block of ``weight_block_size``, or for the tensor

The scales multiply, despite their name. Some writers call them ``weight_scale``.
"""

from jquant.array import QuantizedArray
from jquant.formats import byte_codes
from jquant.formats import settings as read
from jquant.formats.activation_scales import is_activation_scale
from jquant.formats.base import Format
from jquant.formats.byte_codes import EXPONENTS, PER_TENSOR, Block
from jquant.formats.fused import Fused
from jquant.formats.module import SCALES, WEIGHT, Geometry, Module
from jquant.formats.settings import Settings
from pallas_kernels import E8M0, cdiv

_SCALE_INV, _SCALE = "weight_scale_inv", "weight_scale"
_E4M3_NAMES = ("e4m3", "e4m3fn", "float8_e4m3fn", "fp8")


class Fp8(Format):
    name = "fp8"
    parts = (_SCALE_INV, _SCALE)
    shares_weight_name = True
    fused_codes = (WEIGHT,)

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        for key in "fmt", "format", "checkpoint_format", "expert_dtype":
            read.choice(settings, key, *_E4M3_NAMES)
        read.choice(settings, "weight_scale_semantics", "multiplier")  # GPTQModel's may divide.
        # Only the types of these matter: the tensors show what is quantized.
        read.word(settings, "activation_scheme")
        for key in "modules_to_not_convert", "modules_to_convert", "ignored_layers":
            read.strings(settings, key)
        are_exponents = read.choice(settings, "scale_fmt", "float", "ue8m0") == "ue8m0"
        self._scale_dtypes = (*SCALES, *(EXPONENTS if are_exponents else [E8M0]))
        shape = read.block_shape(settings, "weight_block_size")
        self._block = Block(*shape) if shape else PER_TENSOR

    def drops(self, name: str) -> bool:
        return is_activation_scale(name)

    def describe(self, module: Module) -> Geometry:
        scale = _scale_part(module)
        module.allow_only((WEIGHT, scale), f"FP8 that has a {scale}")
        return byte_codes.describe_fp8(module, scale, self._block_of(module), self._scale_dtypes)

    def decode(self, module: Module) -> QuantizedArray:
        return byte_codes.decode_fp8(module, _scale_part(module), self._block_of(module))

    def _block_of(self, module: Module) -> Block:
        """Scales for whole tensors stay apart where transformers fuses gates and ups."""
        scales = module.parts.get(_scale_part(module))
        is_pair = isinstance(module, Fused) and scales is not None and scales.shape == (2, 1)
        if is_pair and self._block == PER_TENSOR:
            return Block(cdiv(module.parts[WEIGHT].shape[0], 2), None)
        return self._block


def _scale_part(module: Module) -> str:
    return _SCALE if _SCALE in module.parts else _SCALE_INV
