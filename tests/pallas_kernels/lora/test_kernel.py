import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

import jquant
from pallas_kernels import constant_weights, lora_bias, reference_lora_bias
from tests.support import machine_code
from tests.support.repeats import repeats
from tests.support.weights import random_weight, relative_error

EPSILON = 1e-5


def operands(rank, k, parts, options, dtype, size=1.0):
    """The arguments of `lora_bias`, and its result in float64."""
    rng, n, ranks = np.random.default_rng(rank + k), sum(parts), rank * len(parts)
    shapes = (k,), (ranks, k), (n, ranks), (k,), (n,)
    spreads = size, k**-0.5, rank**-0.5, 8, 1
    pairs = zip(spreads, shapes, strict=True)
    arrays = [rng.normal(0, spread, shape) for spread, shape in pairs]
    arrays[2] *= scipy.linalg.block_diag(*(np.ones((size, rank)) for size in parts))
    arrays = [jnp.asarray(array, dtype) for array in arrays]
    x, a, b, norm, bias = (np.asarray(array, np.float64) for array in arrays)
    x = norm * x / np.sqrt(np.mean(x * x) + EPSILON) if "norm" in options else x
    arrays[3:] = (
        arrays[3 + i] if name in options else None for i, name in enumerate(("norm", "bias"))
    )
    return arrays, b @ (a @ x) + (bias if "bias" in options else 0)


def test_the_reference_follows_float64():
    arrays, expected = operands(3, 20, (7,), "norm bias", "float32")
    assert relative_error(reference_lora_bias(*arrays, EPSILON), expected) < 1e-6


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rank", "k", "parts", "options", "dtype", "size"),
    [
        (16, 4096, (4096, 1024, 1024), "norm", "bfloat16", 1),
        (16, 14336, (4096,), "", "float16", 1),
        (8, 72, (70,), "bias", "bfloat16", 1),
        (
            24,
            4104,
            (513, 7, 8200),
            "norm bias",
            "float16",
            1e4,
        ),  # x times the norm's weight would overflow.
        (64, 576, (960, 960), "norm", "float16", 1e-5),
        (8, 128, (64,), "norm bias", "float16", 0),
    ],
)
def test_the_kernel_follows_float64(rank, k, parts, options, dtype, size):
    arrays, expected = operands(rank, k, parts, options, dtype, size)
    run = functools.partial(lora_bias, epsilon=EPSILON, parts=parts)
    assert machine_code.count_kernels(run, *arrays) == 1
    # Only the normed x is rounded.
    bound = float(jnp.finfo(dtype).eps) if "norm" in options else 1e-5
    assert relative_error(run(*arrays), expected) < bound


@pytest.mark.kernel
def test_the_kernel_has_room_for_its_largest_factors():
    shapes = (8192,), (128, 8192), (28672, 128), (8192,), (28672,)
    arrays = [jax.ShapeDtypeStruct(shape, jnp.float16) for shape in shapes]
    run = functools.partial(lora_bias, epsilon=EPSILON, parts=(14336, 14336))
    ptx = machine_code.check(machine_code.compile_kernels(run, *arrays))
    assert ptx.count("mma.sync") == 8 * (1 + 64 // 16)  # A copy in a branch would hang.


@pytest.mark.kernel
@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="no kernel starts early")
def test_an_early_start_reads_only_the_factors_before_it_waits():
    """A thread has four loads of `a` and one of `b`; then two of x, two of the norm, and a bias."""

    def run(*arrays):
        with constant_weights():
            return lora_bias(*arrays, epsilon=EPSILON, parts=(4096,))

    shapes = (4096,), (16, 4096), (4096, 16), (4096,), (4096,)
    arrays = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes]
    [kernel] = machine_code.compile_kernels(run, *arrays)
    before, _, after = kernel.ptx.partition("griddepcontrol.wait")
    assert (before.count("ld.global"), after.count("ld.global")) == (4 + 1, 2 + 2 + 1)
    assert "launch_dependents" in before and "st.global" not in before
    assert "ld.global.nc" not in kernel.ptx


@pytest.mark.gpu
def test_soak_of_early_starts_between_products():
    """They give the bits of late ones, though each norm's weight is written just before."""
    (x, a, b, norm, _), _ = operands(16, 4096, (4096,), "norm", "bfloat16")
    w = random_weight(4096, 4096).pack()

    @jax.jit
    def chain(x, w, a, b, norm):
        for step in range(6):
            own = norm + x[0] if step % 3 == 0 else norm
            bias = lora_bias(x, a, b, own, None, epsilon=EPSILON, parts=(4096,))
            x = jquant.matmul(x[None], w.T, norm=norm, bias=bias, implementation="mosaic_gpu")[0]
        return x

    late = np.asarray(chain(x, w, a, b, norm))
    assert np.isfinite(late).all()
    with constant_weights():
        for _ in range(repeats(300)):
            np.testing.assert_array_equal(chain(x, w, a, b, norm), late)
