"""Products with ``activations="fp8"``."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jquant
from pallas_kernels.gemm import activations
from pallas_kernels.gemm.config import Config
from pallas_kernels.gemm.fusion import Fusion
from tests.pallas_kernels.conftest import interpreted_and_on_gpu
from tests.support import fusion
from tests.support.floats import random_floats, rounded_to_fp8
from tests.support.machine_code import compile_kernels, count_kernels
from tests.support.repeats import repeats
from tests.support.weights import TOLERANCE, random_activations, random_weight, relative_error

WEIGHTS = {
    "fp8": functools.partial(random_floats, encoding="fp8"),
    "int": functools.partial(random_weight, scale_dtype="bfloat16"),
}


def uneven_rows(m, k, dtype):
    """Rows of different sizes, each with an outlier."""
    x = random_activations(m, k) * 2.0 ** (np.arange(m)[:, None] % 5 - 4)
    x[np.arange(m), np.arange(m) * 37 % k] *= 20
    return x.astype(dtype)


def product(x, w, **options):
    return jquant.matmul(x, w.T, activations="fp8", **options)


@given(st.integers(0, 2**32 - 1), st.integers(-60, 60), st.sampled_from(["float32", "bfloat16"]))
def test_rounding_is_to_the_nearest_e4m3(seed, exponent, dtype):
    x = random_activations(4, 64, seed=seed) * 2.0 ** (exponent - np.arange(64) % 22)
    x = x.astype(dtype)
    np.testing.assert_array_equal(np.float64(jax.jit(activations.rounded)(x)), rounded_to_fp8(x))


@pytest.mark.parametrize("name", WEIGHTS)
def test_the_jnp_path_rounds_many_rows_only(name):
    weight, x = WEIGHTS[name](64, 128), uneven_rows(256, 128, "float32")
    w, exact = weight.pack(), weight.exact().T
    assert relative_error(product(x, w), rounded_to_fp8(x) @ exact) < TOLERANCE["float32"]
    assert relative_error(product(x[:255], w), x[:255].astype("f8") @ exact) < TOLERANCE["float32"]


def test_other_weights_batch_invariance_and_gradients_see_no_rounding():
    x, weight = uneven_rows(256, 128, "float32"), random_weight(64, 128, bits=8)
    assert relative_error(product(x, weight.pack()), x @ weight.exact().T) < TOLERANCE["float32"]
    weight = WEIGHTS["int"](64, 128)
    y = product(x, weight.pack(), batch_invariant=True)
    assert relative_error(y, x @ weight.exact().T) < TOLERANCE["float32"]
    gradient = jax.grad(lambda x: product(x, weight.pack()).sum())(x)
    assert relative_error(gradient[7], weight.exact().sum(0)) < TOLERANCE["float32"]


def test_an_unknown_type_is_refused():
    with pytest.raises(ValueError, match=r'None or "fp8"; got .int8'):
        jquant.matmul(np.ones(128, "f4"), WEIGHTS["int"](64, 128).pack().T, activations="int8")


@interpreted_and_on_gpu
@pytest.mark.parametrize("name", WEIGHTS)
def test_pipeline(name, place):
    from pallas_kernels.gemm.sm90 import kernel

    weight, x = WEIGHTS[name](190, 330), uneven_rows(75, 330, "float16")
    config, w = Config(40, "fp8", n_workers=2, producer=True, blocks=1), weight.pack().packed
    y = np.asarray(kernel.gemm(x, w.tiles, w.packing.layout, config))[:, :190]
    # Tensor cores keep about 14 bits of a tile's sum, so this has bfloat16's tolerance.
    assert relative_error(y, rounded_to_fp8(x) @ weight.exact().T) < TOLERANCE["bfloat16"]


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "rows", "blocks"), [("fp8", 256, 1), ("int", 136, None)])
def test_pipeline_whose_workers_take_turns(name, rows, blocks):
    from pallas_kernels.gemm.sm90 import kernel

    weight, x = WEIGHTS[name](190, 330), uneven_rows(301, 330, "bfloat16")
    config = Config(
        rows, "fp8", n_workers=2, producer=True, blocks=blocks, piece=16 * -(-rows // 48)
    )
    w, want = weight.pack().packed, rounded_to_fp8(x) @ weight.exact().T
    y = np.asarray(kernel.gemm(x, w.tiles, w.packing.layout, config))[:, :190]
    assert max(map(relative_error, y, want)) < TOLERANCE["bfloat16"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "rows", "blocks", "gated"), [("fp8", 256, 1, True), ("int", 120, None, "gelu")]
)
def test_pipeline_with_a_gate(name, rows, blocks, gated):
    from pallas_kernels.gemm.sm90 import kernel

    weight, x = WEIGHTS[name](256, 330), uneven_rows(301, 330, "bfloat16") / 16
    config = Config(rows, "fp8", n_workers=2, producer=True, blocks=blocks, piece=48)
    w = weight.pack().packed
    want = fusion.exact(rounded_to_fp8(x), weight.exact(), epsilon=0, gated=gated)
    y = np.asarray(kernel.gemm(x, w.tiles, w.packing.layout, config, Fusion(gated=gated)))
    assert max(map(relative_error, y, want)) < fusion.TOLERANCE["bfloat16"]


@interpreted_and_on_gpu
def test_pipeline_with_a_norm(place):
    """Powers of 2 and of equal size are normed exactly, so every path rounds the same numbers."""
    from pallas_kernels.gemm.sm90 import kernel

    weight, rng = WEIGHTS["int"](64, 384), np.random.default_rng(0)
    signs, norm = rng.choice([-1, 1], (40, 384)), rng.integers(-64, 64, 384) / 32
    x = (signs * 2.0 ** (np.arange(40)[:, None] % 7 - 3)).astype("bfloat16")
    config, w = Config(40, "fp8", n_workers=2, producer=True), weight.pack().packed
    ops = Fusion(norm.astype(x.dtype), norm_offset=1.0)
    y = np.asarray(kernel.gemm(x, w.tiles, w.packing.layout, config, ops))
    want = rounded_to_fp8((signs * (norm + 1)).astype(x.dtype)) @ weight.exact().T
    assert max(map(relative_error, y, want)) < TOLERANCE["bfloat16"]


@pytest.mark.kernel
def test_a_norm_and_a_gate_add_no_kernel_and_spill_nothing():
    x, norm = (jax.ShapeDtypeStruct(shape, "bfloat16") for shape in ((2048, 1024), (1024,)))
    w = jax.eval_shape(WEIGHTS["int"](6144, 1024).pack)
    kernels = compile_kernels(lambda x, w, norm: product(x, w, norm=norm, gated=True), x, w, norm)
    assert [(kernel.spill_bytes, kernel.warnings) for kernel in kernels] == [(0, [])] * 2
    assert all(any(op in kernel.ptx for kernel in kernels) for op in ("rsqrt", "ex2.approx"))


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("name", "m", "k", "chunk"),
    [("fp8", 2048, 1024, 96), ("int", 1100, 1152, 88), ("int", 256, 1280, 128)],
)
def test_both_kernels_compile_with_no_spills(name, m, k, chunk):
    x = jax.ShapeDtypeStruct((m, k), "bfloat16")
    kernels = compile_kernels(product, x, jax.eval_shape(WEIGHTS[name](6144, k).pack))
    assert [(kernel.spill_bytes, kernel.warnings) for kernel in kernels] == [(0, [])] * 2
    assert any(f"m64n{chunk}k32.f32.e4m3.e4m3" in kernel.ptx for kernel in kernels)


@pytest.mark.kernel
def test_other_cards_do_not_round():
    x, w = jax.ShapeDtypeStruct((256, 128), "bfloat16"), WEIGHTS["fp8"](64, 128).pack()
    with jquant.gpu_target("sm_89"):
        assert count_kernels(product, x, w) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("name", WEIGHTS)
@pytest.mark.parametrize(
    ("m", "k", "n"), [(256, 28672, 256), (300, 200, 70), (2000, 1024, 4096), (1300, 640, 4500)]
)
def test_the_kernels_match_float64_on_rounded_rows(name, m, k, n):
    weight, x = WEIGHTS[name](n, k), uneven_rows(m, k, "bfloat16")
    w, want = weight.pack(), rounded_to_fp8(x) @ weight.exact().T
    first = product(x, w, implementation="mosaic_gpu")
    errors = [relative_error(*rows) for rows in zip(np.asarray(first), want, strict=True)]
    assert max(errors) < TOLERANCE["bfloat16"]
    assert relative_error(product(x, w, implementation="xla"), want) < TOLERANCE["bfloat16"]
    soak = [
        (product(x, w, implementation="mosaic_gpu") == first).all() for _ in range(repeats(300, 1))
    ]
    assert all(soak)


@pytest.mark.gpu
def test_a_row_that_is_not_finite_gives_nan_and_spoils_no_other():
    weight, x = WEIGHTS["int"](64, 128), uneven_rows(256, 128, "float16")
    x[1, 5], x[2, 100], x[3] = np.inf, np.nan, 0
    y = np.asarray(product(x, weight.pack(), implementation="mosaic_gpu"))
    assert np.isnan(y[1:3]).all()
    assert not y[3].any()
    assert relative_error(y[4:], rounded_to_fp8(x[4:]) @ weight.exact().T) < TOLERANCE["bfloat16"]
