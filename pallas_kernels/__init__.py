"""Pallas GPU kernels for quantized language models: plain arrays in, plain arrays out."""

from pallas_kernels.attention.api import decode_attention
from pallas_kernels.dispatch import Implementation, KernelUnavailableError
from pallas_kernels.gather.api import dequant_gather
from pallas_kernels.gptq.api import gptq_gemm
from pallas_kernels.notices import SlowPathWarning, UntestedJaxWarning
from pallas_kernels.sampling.api import top_p_sampling
from pallas_kernels.target import gpu_target, interpret

__all__ = [
    "Implementation",
    "KernelUnavailableError",
    "SlowPathWarning",
    "UntestedJaxWarning",
    "decode_attention",
    "dequant_gather",
    "gptq_gemm",
    "gpu_target",
    "interpret",
    "top_p_sampling",
]
