"""Random FP8, NVFP4, MXFP4 and NF4 weights, with their exact values in float64 NumPy."""

import dataclasses

import ml_dtypes
import numpy as np
from scipy import stats

from jquant import QuantizedArray

FLOAT_ENCODINGS = ("fp8", "nvfp4", "mxfp4", "nf4")
GROUP_SIZES = {"fp8": 128, "nvfp4": 16, "mxfp4": 32, "nf4": 64}


def _values(dtype, count):
    with np.errstate(invalid="ignore"):
        return np.arange(count, dtype=np.uint8).view(dtype).astype(np.float64)


def _normal_float():
    """QLoRA's definition. bitsandbytes' table is this to float32's precision."""
    last = 0.9677083
    positive, negative = (stats.norm.ppf(np.linspace(last, 0.5, n)[:-1]) for n in (9, 8))
    return np.sort([*-negative, 0, *positive]) / positive[0]


E4M3, E2M1 = _values(ml_dtypes.float8_e4m3fn, 256), _values(ml_dtypes.float4_e2m1fn, 16)
VALUES = {"fp8": E4M3, "nvfp4": E2M1, "mxfp4": E2M1, "nf4": _normal_float()}


@dataclasses.dataclass
class FloatWeight:
    encoding: str
    codes: np.ndarray
    scales: np.ndarray
    group_size: int | None
    global_scale: np.ndarray | None = None

    def exact(self):
        k = self.codes.shape[1]
        scales = self.scales.astype(np.float64).repeat(self.group_size or k, axis=1)[:, :k]
        factor = 1 if self.global_scale is None else np.float64(self.global_scale)[..., None]
        return VALUES[self.encoding][self.codes] * scales * factor

    def pack(self):
        options = {"group_size": self.group_size, "global_scale": self.global_scale}
        return QuantizedArray.from_codes(self.codes, self.scales, encoding=self.encoding, **options)


def random_floats(n, k, encoding, group_size="usual", scale_dtype="float32", seed=0):
    """Every code but NaN occurs, and NVFP4 has subnormal scales too. Weights are near 0.1."""
    rng = np.random.default_rng(seed)
    group_size = GROUP_SIZES[encoding] if group_size == "usual" else group_size
    shape = n, -(-k // (group_size or k))
    codes = rng.choice(np.flatnonzero(~np.isnan(VALUES[encoding])), (n, k)).astype(np.uint8)
    if encoding == "nvfp4":
        scales = rng.integers(0, 127, shape, np.uint8).view(ml_dtypes.float8_e4m3fn)
        return FloatWeight(encoding, codes, scales, 16, np.float32(rng.uniform(2e-4, 4e-4)))
    if encoding == "mxfp4":
        scales = rng.integers(119, 124, shape, np.uint8).view(ml_dtypes.float8_e8m0fnu)
        return FloatWeight(encoding, codes, scales, 32)
    scales = rng.uniform(0.5, 1.5, shape) * (1e-3 if encoding == "fp8" else 0.2)
    return FloatWeight(encoding, codes, scales.astype(np.dtype(scale_dtype)), group_size)


def rounded_to_fp8(x):
    """Each row, scaled by a power of two to a largest value of 128 to 256, as E4M3."""
    x = np.asarray(x).astype("f8")
    scale = 2.0 ** (np.frexp(np.abs(x).max(-1, keepdims=True))[1] - 8)
    return (x / scale).astype(ml_dtypes.float8_e4m3fn).astype("f8") * scale
