"""Random weights in GPTQ's and compressed-tensors' layouts, with their values by NumPy."""

import jax.numpy as jnp
import numpy as np

from tests.support.weights import bit_stream, random_weight


def gptq_case(k, n, bits=4, group_size=128, order=None, scale_dtype="float16"):
    """(qweight, qzeros, scales, g_idx), and the float64 weight [K, N].

    `order` is as for `random_weight`, or "swapped": two inputs then have each other's group.
    """
    weight = random_weight(
        n, k, bits, group_size, scale_dtype, None if order == "swapped" else order
    )
    if order == "swapped":
        weight.g_idx[[k // 3, -2]] = weight.g_idx[[-2, k // 3]]
    weight.zeros = weight.zeros.clip(min=1)  # Stored minus one: from 1 to 2**bits.
    stored = (
        bit_stream(weight.codes, bits).T,
        bit_stream(weight.zeros.T - 1, bits),
        weight.scales.T,
        weight.g_idx.astype(np.int32),
    )
    return stored, weight.exact().T


def table_case(vocab, hidden, bits, group_size, dtype):
    """Words over the whole int32 range, scales, and the table that they hold."""
    rng = np.random.default_rng(0)
    packed = rng.integers(-(2**31), 2**31, (vocab, -(-hidden * bits // 32)), np.int32)
    scales = rng.standard_normal((vocab, hidden // group_size)).astype(jnp.dtype(dtype))
    stream = np.unpackbits(packed.view(np.uint8), axis=1, bitorder="little")[:, : hidden * bits]
    codes = np.packbits(stream.reshape(vocab, hidden, bits), axis=-1, bitorder="little")[..., 0]
    unscaled = codes.astype(np.float32) - 2 ** (bits - 1)
    return (
        packed,
        scales,
        (unscaled * scales.astype("f4").repeat(group_size, 1)).astype(scales.dtype),
    )
