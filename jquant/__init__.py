"""Run quantized language models in JAX."""

from jquant.array import QuantizedArray
from jquant.checkpoint.container import Checkpoint
from jquant.checkpoint.reader import cache_path, load
from jquant.checkpoint.writer import save
from jquant.formats.base import CheckpointWarning
from jquant.models.cache import KVCache
from jquant.models.model import LanguageModel
from jquant.ops import matmul, take
from jquant.quantization.rounding import quantize
from jquant.sampling import key, sample
from pallas_kernels import KernelUnavailableError, SlowPathWarning, gpu_target

__all__ = [
    "Checkpoint",
    "CheckpointWarning",
    "KVCache",
    "KernelUnavailableError",
    "LanguageModel",
    "QuantizedArray",
    "SlowPathWarning",
    "cache_path",
    "gpu_target",
    "key",
    "load",
    "matmul",
    "quantize",
    "sample",
    "save",
    "take",
]
