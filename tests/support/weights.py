"""Random quantized weights, with their exact values in float64 NumPy."""

import dataclasses

import jax.numpy as jnp
import numpy as np

from jquant import QuantizedArray


@dataclasses.dataclass
class Weight:
    codes: np.ndarray
    scales: np.ndarray
    zeros: np.ndarray
    g_idx: np.ndarray
    bits: int
    group_size: int | None

    def exact(self):
        steps = self.codes.astype(np.float64) - self.zeros[:, self.g_idx]
        return steps * self.scales.astype(np.float64)[:, self.g_idx]

    def pack(self):
        return QuantizedArray.from_codes(
            self.codes,
            self.scales,
            self.zeros,
            bits=self.bits,
            group_size=self.group_size,
            g_idx=self.g_idx,
        )


def random_weight(n, k, bits=4, group_size=128, scale_dtype="float16", order=None, seed=0):
    """Zero points reach 2**bits. `order` is None, "shuffled" (act-order) or "uneven" groups."""
    rng = np.random.default_rng(seed)
    g_idx = np.arange(k) // (group_size or k)
    groups = g_idx[-1] + 1
    if order is not None:
        g_idx = rng.permutation(g_idx) if order == "shuffled" else rng.integers(0, groups, k)
    scales = rng.uniform(0.5, 1.5, (n, groups)) * rng.choice([-1, 1], (n, groups)) / 2**bits / 8
    return Weight(
        rng.integers(0, 2**bits, (n, k), np.uint8),
        scales.astype(jnp.dtype(scale_dtype)),
        rng.integers(0, 2**bits + 1, (n, groups)),
        g_idx,
        bits,
        group_size,
    )


def random_activations(*shape, dtype="float32", seed=1):
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(jnp.dtype(dtype))


def bit_stream(fields, bits):
    """Each row as a little-endian stream of int32 words."""
    single = np.unpackbits(
        fields.astype(np.uint8)[..., None], axis=-1, count=bits, bitorder="little"
    )
    single = single.reshape(len(fields), -1)
    single = np.pad(single, ((0, 0), (0, -single.shape[1] % 32)))
    return np.packbits(single, axis=1, bitorder="little").copy().view("<i4")


def relative_error(got, want):
    got, want = np.asarray(got).astype(np.float64), np.asarray(want).astype(np.float64)
    assert got.shape == want.shape
    return np.linalg.norm(got - want) / np.linalg.norm(want)


# A rounding to p bits errs by about 2**-p / 2.4 (root mean square). A product may round twice:
# the weight, then the sum.
TOLERANCE = {"float32": 2e-6, "float16": 5e-4, "bfloat16": 4e-3}
