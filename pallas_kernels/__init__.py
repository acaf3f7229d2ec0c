"""Pallas GPU kernels for quantized language models: plain arrays in, plain arrays out."""

from pallas_kernels.dispatch import Implementation, KernelUnavailableError, SlowPathWarning
from pallas_kernels.target import gpu_target, interpret

__all__ = [
    "Implementation",
    "KernelUnavailableError",
    "SlowPathWarning",
    "gpu_target",
    "interpret",
]
