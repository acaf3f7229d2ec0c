"""The GEMM kernels on a GPU, over every width and every kind of configuration."""

import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jquant
from tests.support.repeats import repeats
from tests.support.weights import TOLERANCE, random_activations, random_weight, relative_error

pytestmark = pytest.mark.gpu

# "sm_80" forces the kernel for other cards onto this one.
both_kernels = pytest.mark.parametrize("target", ["sm_90", "sm_80"])


def check_products(weight, dtype, row_counts, target, **options):
    w, exact = weight.pack(), weight.exact().T
    for m in row_counts:
        x = random_activations(m, len(exact), dtype=dtype)
        with jquant.gpu_target(target):
            y = np.asarray(jquant.matmul(x, w.T, implementation="mosaic_gpu", **options))
        errors = [relative_error(a, b) for a, b in zip(y, x.astype("f8") @ exact, strict=True)]
        assert np.max(errors) < 1.5 * TOLERANCE[dtype], m  # The worst row, not the mean.
        assert np.mean(errors) < TOLERANCE[dtype], m


@both_kernels
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("group_size", [16, 32, 64, 128, None])
def test_every_width_and_group_size(group_size, bits, dtype, target):
    scale_dtypes = ["float16", "bfloat16", "float32"]
    scale_dtype = scale_dtypes[(bits + (group_size or 0) // 16) % 3]
    check_products(
        random_weight(320, 576, bits, group_size, scale_dtype), dtype, (1, 3, 5, 130), target
    )


@both_kernels
@pytest.mark.parametrize(
    ("k", "n"), [(100, 250), (896, 4864), (4864, 896), (4096, 4096), (1024, 9000), (384, 36000)]
)
@pytest.mark.parametrize("row_counts", [(1, 4, 13), (17, 64), (100, 600, 2000)])
def test_every_kind_of_shape(row_counts, k, n, target):
    check_products(random_weight(n, k, scale_dtype="bfloat16"), "bfloat16", row_counts, target)


@pytest.mark.parametrize(("k", "n"), [(18944, 2560), (32768, 192), (33000, 192), (2048, 6144)])
def test_one_long_row(k, n):
    check_products(random_weight(n, k, scale_dtype="bfloat16"), "bfloat16", (1,), "sm_90")


@both_kernels
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_every_code_meets_every_zero_point_exactly(bits, target):
    """bfloat16 takes them through subnormal numbers. The identity gives the weights back."""
    weight = random_weight(2**bits + 1, 256, bits, None, "bfloat16")
    weight.codes[:], weight.zeros[:, 0] = np.arange(256) % 2**bits, np.arange(2**bits + 1)
    weight.scales[:] = 1
    w, identity = weight.pack(), np.eye(256, dtype=jnp.bfloat16)
    with jquant.gpu_target(target):
        for m in 1, 16, 256:
            parts = [jquant.matmul(x, w.T) for x in np.split(identity, 256 // m)]
            np.testing.assert_array_equal(np.concatenate(parts).astype("f8"), weight.exact().T)


@both_kernels
@pytest.mark.parametrize("order", ["shuffled", "uneven"])
def test_act_order(order, target):
    check_products(random_weight(512, 1000, order=order), "float16", (1, 70), target)


@pytest.mark.parametrize(
    ("m", "k", "width"),
    [(1, 8, 128), (2, 8, 128), (1, 32768, 32768), (16, 14336, 14336), (300, 5000, 5120)],
)
def test_pipeline_that_reorders_inputs(m, k, width):
    from pallas_kernels.gemm.reorder import reorder

    x, order = (
        random_activations(m, k, dtype="bfloat16"),
        np.random.default_rng(0).permutation(width),
    )
    want = np.pad(x, ((0, 0), (0, width - k)))[:, order]
    np.testing.assert_array_equal(reorder(x, order.astype(np.int32)), want)


@both_kernels
@pytest.mark.parametrize(
    ("k", "n", "bits", "group_size", "dtype"),
    [
        (4096, 1024, 4, 32, "float16"),
        (1408, 9000, 4, 128, "float16"),
        (1664, 4096, 4, 128, "bfloat16"),
        (2048, 2048, 4, 128, "bfloat16"),  # 13 rows stay resident.
        (1152, 2048, 8, 64, "bfloat16"),
    ],
)
def test_batch_invariance(k, n, bits, group_size, dtype, target):
    """The end of K cancels its start, so the results are rounding errors: any order shows."""
    weight, x = (
        random_weight(n, k, bits, group_size),
        1024 * random_activations(1100, k, dtype=dtype),
    )
    half, groups = k // 256 * 128, k // 256 * 128 // group_size
    for array, size in (weight.codes, half), (weight.zeros, groups), (weight.scales, groups):
        array[:, -size:] = array[:, size - 1 :: -1]
    x[:, half:] = 0
    x[:, -half:] = -x[:, half - 1 :: -1]
    w = weight.pack()
    with jquant.gpu_target(target):
        whole = np.asarray(jquant.matmul(x, w.T, batch_invariant=True))
        assert np.mean(whole != 0) > 0.3 and np.abs(whole).max() < 1
        for first, count in (171, 1), (1, 3), (5, 13), (30, 30), (300, 128):
            part = jquant.matmul(x[first : first + count], w.T, batch_invariant=True)
            np.testing.assert_array_equal(part, whole[first : first + count])


@pytest.mark.parametrize(
    ("m", "k", "n", "group_size"),
    [(1, 1100, 200, 128), (3, 4500, 70, 32), (13, 768, 200, 128), (6, 4096, 70, 128)],
)
def test_pipeline_of_the_ordered_gemv(m, k, n, group_size):
    check_products(
        random_weight(n, k, 4, group_size), "bfloat16", [m], "sm_90", batch_invariant=True
    )


@both_kernels
def test_a_weight_and_an_output_past_2_to_the_31_elements(target):
    """Both are one small block, repeated: the last block must come out as the first."""
    weight, copies = random_weight(1024, 2048), 1100
    w = jax.tree.map(lambda tiles: jnp.tile(tiles, (copies, 1, 1)), weight.pack())
    x = random_activations(2048, 2048, dtype="float16")
    want = x.astype("f8") @ weight.exact().T
    for m in 1, 2048:
        with jquant.gpu_target(target):
            y = jquant.matmul(x[:m], w.T, implementation="mosaic_gpu")
        assert relative_error(y[:, -1024:], want[:m]) < TOLERANCE["float16"]
    rows = jquant.take(w, np.arange(-1024, 0), implementation="mosaic_gpu")
    np.testing.assert_array_equal(rows, weight.exact().astype("f2"))


@both_kernels
@pytest.mark.parametrize(
    ("m", "k", "n"),
    [
        # Up to four rows go to the GEMV. Five are the fewest that soak the pipelines.
        *((m, 4096, 4096) for m in (1, 2, 5, 64)),
        *((m, 8192, 57344) for m in (1, 2, 5, 16)),
        (16, 14336, 4096),
        (512, 4096, 14336),
        (128, 4096, 28672),
        (128, 8192, 57344),
    ],
)
def test_soak(m, k, n, target):
    """Seconds of back-to-back calls give the same bits. The clock only ends the run."""
    w = jax.tree.map(lambda tiles: jnp.tile(tiles, (n // 256, 1, 1)), random_weight(256, k).pack())
    x = jnp.asarray(random_activations(m, k, dtype="float16"))
    with jquant.gpu_target(target):
        first, end = x @ w.T, time.monotonic() + repeats(3, 0)
        while time.monotonic() < end:
            assert all([jnp.array_equal(x @ w.T, first) for _ in range(200)])  # noqa: C419
