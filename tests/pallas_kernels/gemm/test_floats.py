"""The kernels on FP8, NVFP4, MXFP4 and NF4 weights."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jquant
from pallas_kernels.gemm.config import Config, Problem
from pallas_kernels.gemm.heuristics import sm90_config
from tests.pallas_kernels.conftest import interpreted_and_on_gpu
from tests.support import fusion
from tests.support.floats import FLOAT_ENCODINGS, random_floats
from tests.support.machine_code import check, compile_kernels
from tests.support.repeats import repeats
from tests.support.weights import TOLERANCE, random_activations, relative_error

each_encoding = pytest.mark.parametrize("encoding", FLOAT_ENCODINGS)


def product(x, w, **options):
    return jquant.matmul(x, w.T, implementation="mosaic_gpu", **options)


@each_encoding
@interpreted_and_on_gpu
def test_the_gather_gives_the_bits_of_the_jnp_path(place, encoding):
    weight, ids = random_floats(70, 150, encoding), np.array([69, 0, -3, 64, 31, 8], np.int32)
    rows, plain = (
        jquant.take(weight.pack(), ids, dtype="float32", implementation=implementation)
        for implementation in ("mosaic_gpu", "xla")
    )
    np.testing.assert_allclose(rows, weight.exact()[ids], rtol=1e-6)
    np.testing.assert_array_equal(rows, plain)


@pytest.mark.kernel
def test_the_interpreted_gemm(interpreted):
    weight, x = random_floats(64, 200, "mxfp4"), random_activations(9, 200, dtype="bfloat16")
    y = product(x, weight.pack())
    assert relative_error(y, x.astype("f8") @ weight.exact().T) < TOLERANCE["bfloat16"]


@interpreted_and_on_gpu
@pytest.mark.parametrize(
    "config",
    [
        Config(40, "wgmma_scaled", 2, stages=2, producer=True, blocks=1, piece=32),
        Config(24, "wgmma_scaled", k_workers=2, split=2, producer=True),
    ],
)
def test_pipeline_with_a_scale_for_each_row(config, place):
    from pallas_kernels.gemm.sm90 import kernel

    n = 64 if config.split > 1 else 192  # The interpreter sees races between two blocks' registers.
    weight, x = random_floats(n, 620, "nvfp4"), random_activations(20, 620, dtype="float16")
    weight.global_scale = np.linspace(1e-4, 1e-3, n, dtype=np.float32)
    w = weight.pack().packed
    y = kernel.gemm(x, w.tiles, w.packing.layout, config)
    assert relative_error(y, x.astype("f8") @ weight.exact().T) < TOLERANCE["float16"]


@pytest.mark.gpu
def test_pipeline_with_two_stages():
    from pallas_kernels.gemm.sm90 import kernel

    weight, x = random_floats(192, 384, "fp8"), random_activations(300, 384, dtype="bfloat16")
    config = Config(256, "wgmma_scaled", 2, stages=2, producer=True, blocks=1, piece=128)
    w = weight.pack().packed
    y = kernel.gemm(x, w.tiles, w.packing.layout, config)
    assert relative_error(y, x.astype("f8") @ weight.exact().T) < TOLERANCE["bfloat16"]


@pytest.mark.kernel
@each_encoding
@pytest.mark.parametrize(("capability", "m"), [(90, 1), (90, 512), (80, 16)])
def test_the_kernels_compile_with_no_spills(encoding, capability, m):
    x = jax.ShapeDtypeStruct((m, 4096), "bfloat16")
    w = jax.eval_shape(random_floats(6144, 4096, encoding).pack)
    assert "dequant_gem" in check(compile_kernels(product, x, w, capability=capability))


@pytest.mark.gpu
@each_encoding
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_each_code_is_decoded_exactly(encoding, dtype):
    """With one-hot rows and scales that are powers of two, no sum or product is rounded."""
    weight = random_floats(128, 128, encoding)
    if encoding == "nvfp4":
        weight.global_scale = np.float32(0.25)
    elif encoding != "mxfp4":
        weight.scales[:] = 0.25
    y = product(np.eye(128, dtype=dtype), weight.pack())
    np.testing.assert_array_equal(y, weight.exact().T.astype(dtype))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("encoding", "m"), [*itertools.product(FLOAT_ENCODINGS, (16, 2040)), ("fp8", 1650)]
)
def test_soak(encoding, m):
    """Back-to-back calls give the same bits, which are right."""
    weight, x = random_floats(256, 4096, encoding), random_activations(m, 4096, dtype="bfloat16")
    w = jax.tree.map(lambda tiles: jnp.tile(tiles, (16, 1, 1)), weight.pack())
    want, x = np.tile(x.astype("f8") @ weight.exact().T, 16), jnp.asarray(x)
    first = product(x, w)
    assert relative_error(first, want) < TOLERANCE["bfloat16"]
    soak = [(product(x, w) == first).all() for _ in range(repeats(1000, 1))]
    assert all(soak)


@pytest.mark.gpu
def test_tall_blocks_that_store_in_short_pieces():
    weight, x = random_floats(4224, 1024, "nvfp4"), random_activations(2040, 1024, dtype="bfloat16")
    w = weight.pack()
    problem = Problem(2040, 1024, 4224, x.dtype, w.packed.packing.layout)
    assert sm90_config(problem, 132).piece == 16
    assert relative_error(product(x, w), x.astype("f8") @ weight.exact().T) < TOLERANCE["bfloat16"]


@pytest.mark.gpu
@each_encoding
@pytest.mark.parametrize(
    ("target", "m", "dtype"),
    [
        ("sm_90", 1, "bfloat16"),
        ("sm_90", 4, "float16"),
        ("sm_90", 16, "bfloat16"),
        ("sm_90", 130, "bfloat16"),
        ("sm_80", 20, "bfloat16"),
    ],
)
def test_fused_products_of_joined_weights(encoding, target, m, dtype):
    # Rows of NVFP4 share their global scale if the parts have multiples of 8 rows.
    sizes = (100, 284) if m in (4, 16) else (104, 280)
    parts = [random_floats(n, 576, encoding, seed=n) for n in sizes]
    w = jquant.concatenate([part.pack() for part in parts])
    x = random_activations(m, 576, dtype=dtype)
    ops = fusion.random_steps("norm bias residual", (m,), 576, 384, dtype)
    with jquant.gpu_target(target):
        y = product(x, w, **ops)
    want = fusion.exact(x, np.vstack([part.exact() for part in parts]), **ops)
    assert relative_error(y, want) < fusion.TOLERANCE[dtype]
