"""Run quantized language models in JAX."""

from jquant.array import QuantizedArray
from jquant.ops import matmul, take
from jquant.quantization.rounding import quantize
from pallas_kernels import KernelUnavailableError, SlowPathWarning, gpu_target

__all__ = [
    "KernelUnavailableError",
    "QuantizedArray",
    "SlowPathWarning",
    "gpu_target",
    "matmul",
    "quantize",
    "take",
]
