"""A prompt's q, k and v, against float64 NumPy."""

import jax
import numpy as np
import pytest

from pallas_kernels import delta_net_heads
from tests.support.machine_code import check, compile_kernels
from tests.support.repeats import repeats
from tests.support.weights import TOLERANCE


def random_inputs(batch, time, heads, taps, dtype, conv_dtype):
    rng, channels = np.random.default_rng(0), 128 * (2 * heads[0] + heads[1])
    qkvz = rng.standard_normal((batch, time, channels + 128 * heads[1])).astype(dtype)
    recent = rng.standard_normal((batch, channels, taps - 1)).astype(dtype)
    conv = rng.standard_normal((channels, taps)).astype(conv_dtype)
    return qkvz, recent, conv, (batch, heads[1], 128, 128)


def check_heads(found, qkvz, recent, conv, key_heads):
    inputs = np.concatenate([recent.swapaxes(1, 2), qkvz[..., : len(conv)]], 1).astype("f8")
    windows = np.lib.stride_tricks.sliding_window_view(inputs, conv.shape[1], axis=1)
    mixed = (windows * conv.astype("f8")).sum(-1).reshape(*qkvz.shape[:2], -1, 128)
    q, k, v = np.split(mixed / (1 + np.exp(-mixed)), [key_heads, 2 * key_heads], axis=2)
    q, k = (x / np.sqrt((x * x).sum(-1, keepdims=True) + 1e-6) for x in (q, k))
    for x, want in zip(found, (q / np.sqrt(128), k, v), strict=True):
        errors = np.linalg.norm(np.float64(x) - want, axis=-1) / np.linalg.norm(want, axis=-1)
        assert x.dtype == qkvz.dtype and errors.max() < TOLERANCE[x.dtype.name]


def test_the_jnp_path():
    inputs = random_inputs(2, 5, (1, 2), 4, "float32", "float32")
    check_heads(delta_net_heads(*inputs), *inputs[:3], 1)


@pytest.mark.kernel
def test_machine_code():
    *arrays, shape = random_inputs(1, 40, (2, 4), 4, "bfloat16", "bfloat16")
    assert "ex2.approx" in check(compile_kernels(lambda *x: delta_net_heads(*x, shape), *arrays))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    [
        (2, 37, (3, 9), 4, "bfloat16", "bfloat16"),
        (3, 2, (1, 1), 4, "float16", "float32"),
        (1, 32, (2, 4), 2, "float16", "float16"),
    ],
    ids=str,
)
def test_pipeline(case):
    inputs = random_inputs(*case)
    first = delta_net_heads(*inputs)
    check_heads(first, *inputs[:3], case[2][0])
    for _ in range(repeats(20)):
        jax.tree.map(np.testing.assert_array_equal, delta_net_heads(*inputs), first)
