"""Run quantized language models in JAX."""

from jquant import interrupts  # noqa: F401  It must come before jax, which takes a second.

# isort: split
from jquant import nn
from jquant.adapters.adapter import Adapter
from jquant.array import QuantizedArray, concatenate, stack
from jquant.checkpoint.container import Checkpoint
from jquant.checkpoint.reader import cache_path, load
from jquant.checkpoint.writer import save
from jquant.formats.base import CheckpointWarning
from jquant.generation.answers import Completion, Token
from jquant.language_model import LanguageModel
from jquant.models.cache import KVCache
from jquant.models.families import register_family
from jquant.nn import quantize_function
from jquant.ops.api import matmul, take
from jquant.ops.experts import ClampedSwiGLU, moe, ragged_dot
from jquant.quantization.gptq import quantize_gptq
from jquant.quantization.rounding import quantize
from jquant.sampling import key, sample
from jquant.tasks.evaluation import evaluate
from jquant.tasks.quantizer import quantize_model
from pallas_kernels import (
    KernelUnavailableError,
    SlowPathWarning,
    UntestedJaxWarning,
    decode_attention,
    gpu_target,
)

__all__ = [
    "Adapter",
    "Checkpoint",
    "CheckpointWarning",
    "ClampedSwiGLU",
    "Completion",
    "KVCache",
    "KernelUnavailableError",
    "LanguageModel",
    "QuantizedArray",
    "SlowPathWarning",
    "Token",
    "UntestedJaxWarning",
    "cache_path",
    "concatenate",
    "decode_attention",
    "evaluate",
    "gpu_target",
    "key",
    "load",
    "matmul",
    "moe",
    "nn",
    "quantize",
    "quantize_function",
    "quantize_gptq",
    "quantize_model",
    "ragged_dot",
    "register_family",
    "sample",
    "save",
    "stack",
    "take",
]
