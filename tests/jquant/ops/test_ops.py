import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jquant
from pallas_kernels import target
from pallas_kernels.gemm import reference, xla
from tests.support.paths import both_paths
from tests.support.weights import TOLERANCE, random_activations, random_weight, relative_error


@given(
    m=st.sampled_from([1, 3, 17]),
    n=st.integers(20, 130),
    k=st.integers(20, 300),
    bits=st.sampled_from([2, 3, 4, 8]),
    group_size=st.sampled_from([None, 16, 24, 32, 64, 128, 256]),
    scale_dtype=st.sampled_from(["float16", "bfloat16", "float32"]),
    order=st.sampled_from([None, "shuffled", "uneven"]),
)
def test_matmul_and_take_match_float64(m, n, k, bits, group_size, scale_dtype, order):
    weight = random_weight(n, k, bits, group_size, scale_dtype, order)
    w, x, ids = weight.pack(), random_activations(m, k), np.array([0, n - 1, n // 2])
    y = jquant.matmul(x, w.T, implementation="xla")
    assert relative_error(y, x @ weight.exact().T) < TOLERANCE["float32"]
    rows = jquant.take(w, ids, dtype=jnp.float32)
    np.testing.assert_array_equal(rows, weight.exact()[ids].astype(np.float32))


@pytest.mark.parametrize("m", [2, 40])
def test_the_reference_and_the_accelerator_formulation(m):
    weight = random_weight(64, 256, scale_dtype="bfloat16")
    w, x = weight.pack(), random_activations(m, 256, dtype="float16")
    for gemm in reference.gemm, jax.jit(xla._on_accelerator, static_argnums=2):
        y = gemm(x, w.packed.tiles, w.packed.packing.layout)
        assert relative_error(y, x.astype("f8") @ weight.exact().T) < TOLERANCE["float16"]


@both_paths
@pytest.mark.parametrize(
    ("k", "n", "group_size"), [(192, 72, 64), (192, 64, 128), (10944, 2048, 128), (576, 1536, 64)]
)
@pytest.mark.parametrize("m", [1, 33])
def test_awkward_layer_shapes(k, n, group_size, m, implementation):
    weight, x = random_weight(n, k, 4, group_size), random_activations(m, k, dtype="float16")
    y = jquant.matmul(x, weight.pack().T, implementation=implementation)
    assert relative_error(y, x.astype("f8") @ weight.exact().T) < TOLERANCE["float16"]


@both_paths
@pytest.mark.parametrize("leading", [(0,), (1,), (3,), (17,), (129,), (), (2, 1, 3), (2, 0)])
def test_any_batch_shape_and_a_nan_stays_in_its_row(leading, implementation):
    weight = random_weight(72, 192, group_size=64)
    x = random_activations(*leading, 192, dtype="bfloat16")
    x.reshape(-1, 192)[1::2, 5] = np.nan
    y = np.asarray(jquant.matmul(x, weight.pack().T, implementation=implementation))
    assert (y.shape, y.dtype) == ((*leading, 72), jnp.bfloat16)
    y, x = y.reshape(-1, 72).astype("f8"), x.reshape(-1, 192).astype("f8")
    assert np.isnan(y[1::2]).all()
    if y.size:
        assert relative_error(y[::2], x[::2] @ weight.exact().T) < TOLERANCE["bfloat16"]


@both_paths
@pytest.mark.parametrize("m", [1, 40, 130])
def test_partial_sums_past_float16_range_cancel(m, implementation):
    k = 14336
    codes = np.where(np.arange(k) < k // 2, 15, 1) * np.ones((64, 1), int)
    w = jquant.QuantizedArray.from_codes(codes, np.ones((64, 112), "f2"), bits=4, group_size=128)
    x = np.full((m, k), 200, np.float16)
    x[:, 0] = 201
    y = jquant.matmul(x, w.T, implementation=implementation)
    np.testing.assert_array_equal(y, np.full((m, 64), 7))


@both_paths
@pytest.mark.parametrize("m", [1, 130])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_scales_below_float16_range_are_used_exactly(m, dtype, implementation):
    weight = random_weight(64, 256, scale_dtype="bfloat16")
    weight.scales = (weight.scales.astype("f4") * 1e-7).astype(jnp.bfloat16)
    x = (random_activations(m, 256) * 1e4).astype(jnp.dtype(dtype))
    y = jquant.matmul(x, weight.pack().T, implementation=implementation)
    assert relative_error(y, x.astype("f8") @ weight.exact().T) < TOLERANCE[dtype]


@both_paths
@pytest.mark.parametrize("m", [1, 40, 256])
def test_float16_scales_lose_nothing_under_bfloat16_activations(m, implementation):
    """One-hot rows read the weights out: each must be the exact value, rounded once."""
    weight = random_weight(64, 256, scale_dtype="float16")
    x = np.eye(m, 256, dtype=jnp.bfloat16)
    y = jquant.matmul(x, weight.pack().T, implementation=implementation)
    np.testing.assert_array_equal(y, weight.exact().T[:m].astype("f4").astype(jnp.bfloat16))


@both_paths
def test_the_same_call_gives_the_same_bits(implementation):
    w, x = random_weight(256, 1024).pack(), jnp.asarray(random_activations(3, 1024, dtype="f2"))
    results = [jquant.matmul(x, w.T, implementation=implementation) for _ in range(1000)]
    assert len({np.asarray(y).tobytes() for y in results}) == 1


@pytest.mark.parametrize(
    ("implementation", "dtype"),
    [("xla", "float32"), pytest.param("mosaic_gpu", "float16", marks=pytest.mark.gpu)],
)
def test_batch_invariance(implementation, dtype):
    weight, x = random_weight(512, 2048), random_activations(300, 2048, dtype=dtype)
    w = weight.pack()

    def product(x):
        return jquant.matmul(x, w.T, batch_invariant=True, implementation=implementation)

    whole = np.asarray(product(x))
    assert relative_error(whole, x.astype("f8") @ weight.exact().T) < TOLERANCE[dtype]
    for rows in slice(171, 172), slice(5, 18), slice(250, 300):
        np.testing.assert_array_equal(product(x[rows]), whole[rows])


def test_a_small_product_builds_no_dense_weight():
    w = jax.eval_shape(jquant.quantize, jax.ShapeDtypeStruct((8192, 8192), jnp.bfloat16))
    for m in 1, 8:
        x = jax.ShapeDtypeStruct((m, 8192), jnp.bfloat16)
        compiled = jax.jit(lambda x, w: x @ w.T).lower(x, w).compile()
        assert compiled.memory_analysis().temp_size_in_bytes < w.nbytes


def test_the_operator_from_either_side():
    weight, x = random_weight(72, 192, group_size=64), random_activations(3, 192, dtype="f2")
    w, want = weight.pack(), x.astype("f8") @ weight.exact().T
    for y in x @ w.T, jnp.asarray(x) @ w.T, (w @ x.T).T:
        assert relative_error(y, want) < TOLERANCE["float16"]


@both_paths
@pytest.mark.parametrize("order", [None, "shuffled"])
def test_take_reads_ids_as_jnp_take_does(order, implementation):
    weight = random_weight(72, 192, group_size=64, order=order)
    ids = np.array([[0, 71, -1, -72], [72, -73, 2**32 + 1, -(2**40)]])
    rows = np.asarray(jquant.take(weight.pack(), ids, implementation=implementation))
    assert (rows.shape, rows.dtype) == ((2, 4, 192), np.float16)
    np.testing.assert_array_equal(rows[0], weight.exact()[ids[0]].astype(np.float16))
    assert np.isnan(rows[1]).all()


@both_paths
def test_take_with_any_ids(implementation):
    weight = random_weight(300, 192, group_size=64)
    w, table = weight.pack(), weight.exact().astype(np.float16)
    for ids in 5, [], jnp.int8([-1, 100]), np.uint8([255]):
        rows = jquant.take(w, ids, implementation=implementation)
        np.testing.assert_array_equal(rows, table[np.asarray(ids, int)], strict=True)
    assert np.isnan(jquant.take(w, jnp.uint32([2**32 - 1]), implementation=implementation)).all()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda w: np.ones((2, 128), "f2") @ w, ValueError, r"write x @ w\.T"),
        (lambda w: np.ones((2, 100), "f2") @ w.T, ValueError, r"\[2, 100\].*128 features"),
        (lambda w: jquant.matmul(1.0, w.T), ValueError, "128 features"),
        (lambda w: np.ones((2, 128), "i4") @ w.T, TypeError, "got int32"),
        (lambda w: jquant.matmul(np.ones(128), np.ones((128, 2))), TypeError, "QuantizedArray"),
        (lambda w: jquant.take(w.T, [0]), ValueError, r"not w\.T"),
        (lambda w: jquant.take(w, [0.5]), TypeError, "ids must be integers"),
        (lambda w: jquant.take(w, [0], dtype=jnp.int32), TypeError, "floating-point"),
        (lambda w: jquant.take(w, [0], implementation="triton"), ValueError, "'triton'"),
        (
            lambda w: jquant.matmul(np.ones(128, "f4"), w.T, implementation="mosaic_gpu"),
            jquant.KernelUnavailableError,
            "not float32",
        ),
    ],
)
def test_misuse_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call(random_weight(128, 128).pack())


@pytest.mark.skipif(target.local_gpu() is not None, reason="needs a machine with no GPU")
def test_asking_for_the_kernel_never_falls_back():
    w = random_weight(128, 128).pack()
    with pytest.raises(jquant.KernelUnavailableError, match=r"NVIDIA GPU|jax 0\.11\.2"):
        jquant.matmul(np.ones(128, "f2"), w.T, implementation="mosaic_gpu")
