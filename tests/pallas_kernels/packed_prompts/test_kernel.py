import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import packed_attention
from tests.support import machine_code
from tests.support.weights import relative_error

SCALE = 0.2


def check(lengths, heads, kv_heads, head_dim, dtype, implementation):
    """Against each prompt alone, in float64."""
    rng, time, starts = np.random.default_rng(0), sum(lengths), np.cumsum([0, *lengths[:-1]])
    shapes = (time, heads, head_dim), *[(kv_heads, time, head_dim)] * 2
    arrays = [jax.device_put(rng.normal(size=shape).astype(jnp.dtype(dtype))) for shape in shapes]
    first = np.repeat(starts, lengths).astype(np.int32)
    found = np.float64(packed_attention(*arrays, first, SCALE, implementation))
    q, keys, values = (np.asarray(array, np.float64) for array in arrays)
    for start, length in zip(starts, lengths, strict=True):
        own = slice(start, start + length)
        k, v = (x[:, own].repeat(heads // kv_heads, axis=0) for x in (keys, values))
        weights = np.tril(np.exp(SCALE * q[own].swapaxes(0, 1) @ k.swapaxes(1, 2)))
        expected = (weights @ v / weights.sum(axis=2, keepdims=True)).swapaxes(0, 1)
        assert relative_error(found[own], expected) < max(float(jnp.finfo(dtype).eps), 1e-5)


def test_the_reference():
    check([3, 1, 6], 4, 2, 8, "float32", "xla")


@pytest.mark.kernel
def test_interpreted(interpreted):
    check([70, 1, 121], 1, 1, 128, "float16", "mosaic_gpu")


@pytest.mark.kernel
def test_machine_code():
    shapes = (128, 4, 128), (2, 128, 128), (2, 128, 128)
    arrays = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes]
    run = functools.partial(packed_attention, scale=SCALE)
    machine_code.check(machine_code.compile_kernels(run, *arrays, np.zeros(128, np.int32)))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    [
        ([70, 1, 57, 64, 64], 6, 2, 64, "bfloat16"),
        ([1, 700, *[127] * 10, 77], 32, 8, 128, "float16"),
    ],
)
def test_on_the_card(case):
    check(*case, "mosaic_gpu")
