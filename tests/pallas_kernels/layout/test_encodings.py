"""A new weight type is one way to decode in jnp and one in registers, and nothing else."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels
from pallas_kernels import INTEGER, Layout, pack, packed_gather, packed_gemm, unpack
from pallas_kernels.gemm.config import Config
from pallas_kernels.layout.encodings import ENCODINGS
from tests.pallas_kernels.conftest import interpreted_and_on_gpu
from tests.support.machine_code import check, compile_kernels
from tests.support.sign_magnitude import NAME, VALUES, register
from tests.support.weights import TOLERANCE, random_activations, relative_error


@pytest.fixture(autouse=True)
def registered(monkeypatch, request):
    runs_kernels = any(map(request.node.get_closest_marker, ("kernel", "gpu")))
    register(monkeypatch.setitem, with_decoder=runs_kernels)


def random_tiles(n, k, scale_block=32, scale_dtype="float16"):
    """The tiles, their layout, and the weight in float64."""
    rng, layout = np.random.default_rng(0), Layout(4, scale_block, scale_dtype, NAME)
    codes = rng.integers(0, 16, (n, k), np.uint8)
    scales = rng.uniform(0.01, 0.03, (n, -(-k // scale_block))).astype(jnp.dtype(scale_dtype))
    exact = VALUES[codes] * scales.astype("f8").repeat(scale_block, axis=1)[:, :k]
    return pack(codes, scales, None, layout), layout, exact


def product_error(m, k, n, dtype, implementation, *scales):
    tiles, layout, exact = random_tiles(n, k, *scales)
    x = random_activations(m, k, dtype=dtype)
    y = packed_gemm(x, tiles, layout, n, implementation=implementation)
    return relative_error(y, x.astype("f8") @ exact.T)


def check_gather(implementation):
    (tiles, layout, exact), ids = random_tiles(70, 150), np.array([69, 0, -3, 64, 31], np.int32)
    rows = packed_gather(ids, tiles, layout, (70, 150), "float32", implementation=implementation)
    np.testing.assert_array_equal(rows, exact[ids])  # No product needs more than 14 bits.


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_integers_decode_elementwise(dtype):
    codes, zeros = np.array([[0, 7, 255]] * 2, dtype), np.array([[8], [255]], dtype)
    weights = INTEGER.decode(codes, np.float16([[0.5], [-2]]), zeros)
    assert weights.dtype == jnp.float32
    np.testing.assert_array_equal(weights, [[-4, -0.5, 123.5], [510, 496, 0]])


def test_tiles_hold_no_zero_points():
    tiles, layout, _ = random_tiles(64, 128)
    assert tiles.nbytes == 64 * 128 // 2 + 64 * 4 * 2  # The codes, and four scales to a row.
    codes, scales, zeros = unpack(tiles, layout)
    assert zeros is None
    np.testing.assert_array_equal(pack(codes, scales, None, layout), tiles)
    with pytest.raises(ValueError, match="extras must be None"):
        pack(codes, scales, scales.astype("i4"), layout)
    with pytest.raises(ValueError, match="extras must not be None"):
        pack(codes, scales, None, Layout(4, 32, "float16"))


def test_a_layout_takes_only_what_its_encoding_allows():
    with pytest.raises(ValueError, match=r"bits must be one of \(4,\); got 8"):
        Layout(8, 32, "float16", NAME)
    with pytest.raises(ValueError, match="encoding must be one of"):
        Layout(4, 32, "float16", "unheard of")


@pytest.mark.parametrize(("m", "scale_block"), [(1, 128), (3, 16), (20, 32)])
def test_the_jnp_gemm(m, scale_block):
    assert product_error(m, 200, 70, "float32", "xla", scale_block) < TOLERANCE["float32"]


def test_the_jnp_gather():
    check_gather("xla")
    tiles, layout, exact = random_tiles(70, 150)
    whole = packed_gather(None, tiles, layout, exact.shape, "float32", implementation="xla")
    np.testing.assert_array_equal(whole, exact)


@interpreted_and_on_gpu
def test_the_gather_kernel(place):
    check_gather("mosaic_gpu")


@pytest.mark.kernel
@pytest.mark.parametrize("math", ["mma", "wgmma", "wgmma_scaled"])
def test_the_interpreted_sm90_kernel(math, interpreted):
    from pallas_kernels.gemm.sm90 import kernel

    tiles, layout, exact = random_tiles(64, 200, scale_block=64)
    x = random_activations(3, 200, dtype="float16")
    y = kernel.gemm(x, tiles, layout, Config(8, math))
    assert relative_error(y, x.astype("f8") @ exact.T) < TOLERANCE["float16"]


@pytest.mark.kernel
def test_every_encoding_has_a_decoder():
    from pallas_kernels.mosaic.decoders import DECODERS

    assert DECODERS.keys() == ENCODINGS.keys()


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("capability", "m", "dtype", "name"),
    [
        (90, 1, "float16", "dequant_gemv"),
        (90, 8, "bfloat16", "dequant_gemm_sm90"),
        (90, 64, "float16", "dequant_gemm_sm90"),
        (80, 8, "bfloat16", "dequant_gemm_sm80"),
    ],
)
def test_the_gemm_kernels_compile_with_its_decoder(capability, m, dtype, name):
    layout = Layout(4, 32, "float16", NAME)
    x = jax.ShapeDtypeStruct((m, 1024), dtype)
    tiles = jax.ShapeDtypeStruct(layout.shape(512, 1024), "uint32")
    product = functools.partial(packed_gemm, layout=layout, n=512)
    ptx = check(compile_kernels(product, x, tiles, capability=capability))
    assert name in ptx
    assert str(0x00070007) in ptx  # The mask of two magnitudes.


@pytest.mark.kernel
def test_the_gather_kernel_compiles_with_its_values():
    tiles, layout, exact = random_tiles(70, 150)
    gather = functools.partial(packed_gather, layout=layout, shape=exact.shape, dtype="float16")
    assert "dequant_gather" in check(compile_kernels(gather, np.zeros(9, np.int32), tiles))


@pytest.mark.gpu
@pytest.mark.parametrize("target", ["sm_90", "sm_80"])
@pytest.mark.parametrize(("dtype", "scale_block"), [("float16", 32), ("bfloat16", 128)])
def test_the_gemm_kernels_on_a_gpu(dtype, scale_block, target):
    for m in 1, 4, 5, 130:
        with pallas_kernels.gpu_target(target):
            error = product_error(m, 576, 320, dtype, "mosaic_gpu", scale_block)
        assert error < TOLERANCE[dtype], m
