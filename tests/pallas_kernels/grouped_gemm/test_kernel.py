"""The grouped GEMM's kernels: in the interpreter, as machine code, and on a GPU."""

import itertools
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jquant
from jquant.ops.experts import moe, ragged_dot
from pallas_kernels import TILE_N, Fusion
from pallas_kernels.gemm.config import Config
from pallas_kernels.grouped_gemm import api
from pallas_kernels.grouped_gemm.row_tiles import most_tiles
from tests.pallas_kernels.conftest import interpreted_and_on_gpu
from tests.support.experts import (
    CLAMPED,
    Layer,
    abstract_stack,
    exact_activation,
    exact_moe,
    exact_ragged_dot,
    random_stack,
    routed_tokens,
)
from tests.support.machine_code import check, compile_kernels
from tests.support.repeats import repeats
from tests.support.weights import TOLERANCE, random_activations, relative_error

Shape = jax.ShapeDtypeStruct
both_kernels = pytest.mark.parametrize("target", ["sm_90", "sm_80"])

# (target, M, sizes, K, N, activation, config). A scaled case has one block in use: the interpreter
# sees races between two blocks' registers. In "gated, scaled", the block's last pair is past N.
PIPELINES = {
    "split K": ("sm_90", 12, [9, 0, 2], 256, 64, False, Config(split=2)),
    "persistent": (
        *("sm_90", 47, [0, 3, 43], 200, 128, False),
        Config(40, "wgmma_scaled", n_workers=2, producer=True, blocks=1, heights=(8,)),
    ),
    "sm80": ("sm_80", 6, [2, 0, 3], 200, 130, False, Config(n_tiles=2)),
    "gated": ("sm_90", 3, [0, 3], 128, 256, "gelu", Config(n_tiles=2)),
    "gated, scaled": (
        *("sm_90", 35, [0, 35], 128, 128, CLAMPED),
        Config(40, "wgmma_scaled", 2, 2, producer=True),
    ),
    "gated, sm80": ("sm_80", 3, [0, 3], 128, 256, CLAMPED, Config(n_tiles=2)),
}
# Too slow for the interpreter: several bands of tiles, and stages that are used again.
LONG_PIPELINES = {
    "short tiles": (
        "sm_90",
        90,
        [17, 0, 1, 60],
        1000,
        256,
        "silu",
        Config(16, n_tiles=2, k_tiles=2, heights=(8,)),
    ),
    "tall tiles": (
        *("sm_90", 900, [1, 250, 0, 72, 500], 704, 640, "silu"),
        Config(72, "wgmma_scaled", 2, 2, producer=True, stages=3, blocks=7, heights=(8, 40)),
    ),
}


def product(x, w, sizes):
    return ragged_dot(x, w.mT, sizes, implementation="mosaic_gpu")


def products_among(kernels):
    return [kernel for kernel in kernels if "dequant_gemm" in kernel.ptx]


def check_pipeline(target, m, sizes, k, n, activation, config, gathers=False):
    """With a bias, and with rows in no group, which come out as zeros."""
    from pallas_kernels.grouped_gemm.kernel import grouped_gemm

    (w, exact), x = random_stack(len(sizes), n, k), random_activations(m, k, dtype="float16")
    bias = random_activations(len(sizes), w._tiles_v1.shape[1] * TILE_N, dtype="bfloat16")
    sources = np.random.default_rng(0).integers(m, size=m, dtype="i4") if gathers else None
    arguments = np.int32(sizes), w._packing.layout, config, Fusion(bias=bias, gated=activation)
    with jquant.gpu_target(target):
        y = jax.jit(grouped_gemm, static_argnums=(3, 4))(x, w._tiles_v1, *arguments, sources)
    want = exact_ragged_dot(x[sources] if gathers else x, exact, sizes)
    want[: sum(sizes)] += bias[:, :n].astype("f8").repeat(sizes, axis=0)
    want = exact_activation(activation, *np.split(want, 2, axis=1)) if activation else want
    assert relative_error(y[:, :n], want) < TOLERANCE["float16"]
    assert not np.any(y[sum(sizes) :])


@interpreted_and_on_gpu
@pytest.mark.parametrize("name", PIPELINES)
def test_pipeline(name, place):
    check_pipeline(*PIPELINES[name])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "gathers"),
    [("split K", True), ("persistent", True), *itertools.product(LONG_PIPELINES, (False, True))],
)
def test_pipeline_on_a_card(name, gathers):
    check_pipeline(*(PIPELINES | LONG_PIPELINES)[name], gathers)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("groups", "m", "height"), [(1, 5, 8), (70, 300, 8), (50, 99, 8), (256, 4000, 24)]
)
def test_pipeline_s_table_of_tiles(groups, m, height):
    """Sizes may be negative, fall short of the rows or exceed them."""
    from pallas_kernels.gemm.group_search import tile_table

    rng, count = np.random.default_rng(0), most_tiles(m, groups, height)
    for most in 0, m // groups, 4 * m // groups, 2**31 - 1:
        sizes, tiles, start = rng.integers(-most // 4, most, groups, "i4", endpoint=True), [], 0
        for expert, size in enumerate(sizes.tolist()):
            end = min(start + max(size, 0), m)
            tiles += [[expert, row, min(row + height, end)] for row in range(start, end, height)]
            start = end
        table = np.asarray(tile_table(sizes, m, height, count))
        assert table[: len(tiles), :3].tolist() == tiles
        assert (table[len(tiles) :, 1:3] == start).all() and (table[:, 3] == len(tiles)).all()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tokens", "chosen", "experts"),
    [(3, 1, 2), (201, 6, 70), (4096, 8, 256), (9001, 8, 4), (9001, 1, 3)],
)
def test_pipeline_s_sort(tokens, chosen, experts):
    ids = np.random.default_rng(0).integers(-1, experts + 2, (tokens, chosen), "i4")
    sizes, token_of, places = jax.device_get(api.sort_choices(ids, experts, True))
    groups = np.where(ids < 0, experts, ids.clip(max=experts)).ravel()
    np.testing.assert_array_equal(sizes, np.bincount(groups, minlength=experts)[:experts])
    np.testing.assert_array_equal(np.sort(places), np.arange(ids.size))
    np.testing.assert_array_equal(np.sort(groups)[places], groups)
    np.testing.assert_array_equal(token_of[places], np.arange(tokens).repeat(chosen))


@pytest.mark.parametrize(
    ("tokens", "chosen", "n", "dtype", "result"),
    [
        (3, 2, 64, "float16", "float32"),
        *(
            pytest.param(*case, marks=pytest.mark.gpu)
            for case in [
                (5, 1, 64, "float16", "float16"),
                (70, 3, 192, "bfloat16", "float32"),
                (9, 16, 2880, "bfloat16", "bfloat16"),
            ]
        ),
    ],
)
def test_pipeline_s_weighted_sum(tokens, chosen, n, dtype, result):
    """Some ids are out of range, and their weights are NaN."""
    rng, y = np.random.default_rng(0), random_activations(tokens * chosen, n, dtype=dtype)
    ids, places = rng.integers(-1, 9, (tokens, chosen), "i4"), rng.permutation(len(y)).astype("i4")
    weights = np.where((ids >= 0) & (ids < 8), rng.uniform(0.1, 1, ids.shape), np.nan).astype("f4")
    sums = api.sum_choices(y, places, weights, ids, 8, jnp.dtype(result))
    terms = y.astype("f8")[places].reshape(tokens, chosen, n) * weights[..., None]
    assert sums.dtype == result
    assert relative_error(sums, np.nansum(terms, axis=1)) < TOLERANCE[result]


@pytest.mark.kernel
@pytest.mark.usefixtures("interpreted")
def test_ragged_dot_with_act_order():
    w, exact = random_stack(3, 40, 96, group_size=32, order="shuffled")
    x, sizes = random_activations(3, 96, dtype="bfloat16"), [1, 0, 2]
    error = relative_error(product(x, w, sizes), exact_ragged_dot(x, exact, sizes))
    assert error < TOLERANCE["bfloat16"]


@pytest.mark.kernel
@pytest.mark.parametrize(("capability", "m"), [(90, 128), (90, 32768), (80, 1024)])
def test_machine_code(capability, m):
    arguments = Shape((m, 2048), "bfloat16"), abstract_stack(128, 1536, 2048), Shape((128,), "i4")
    kernels = compile_kernels(product, *arguments, capability=capability)
    check(products_among(kernels), shared_kib=227 if capability == 90 else 99)


@pytest.mark.kernel
@pytest.mark.parametrize("capability", [90, 80])
def test_machine_code_with_a_gather_a_bias_and_a_gate(capability):
    w = abstract_stack(32, 1408, 2048)

    def gated(x, tiles, sizes, bias, sources):
        options = {"rows_per_group": 512, "implementation": "mosaic_gpu"}
        return api.ragged_gemm(
            x, tiles, sizes, w._packing.layout, Fusion(bias=bias, gated=CLAMPED), sources, **options
        )

    arguments = (
        Shape((4096, 2048), "bfloat16"),
        w._tiles_v1,
        Shape((32,), "i4"),
        Shape((32, 1408), "bfloat16"),
        Shape((16384,), "i4"),
    )
    kernels = compile_kernels(gated, *arguments, capability=capability)
    assert "ex2" in check(products_among(kernels), shared_kib=227 if capability == 90 else 99)


@pytest.mark.kernel
def test_machine_code_of_the_sort_and_the_weighted_sum():
    ids, rows = Shape((2048, 16), "i4"), (Shape((32768, 512), "bfloat16"), Shape((32768,), "i4"))
    check(compile_kernels(lambda ids: api.sort_choices(ids, 256, True), ids))
    arguments = *rows, Shape(ids.shape, "f4"), ids
    check(compile_kernels(lambda *arrays: api.sum_choices(*arrays, 256, rows[0].dtype), *arguments))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("target", "encoding", "hidden", "width", "tokens"),
    [
        ("sm_90", "int", 1024, 704, 5),
        ("sm_90", "fp8", 512, 256, 100),
        ("sm_90", "mxfp4", 2880, 704, 700),
        ("sm_80", "nvfp4", 512, 256, 100),
    ],
)
def test_moe(target, encoding, hidden, width, tokens):
    layer = Layer.random(4, hidden, width, encoding=encoding)
    x, ids, weights = routed_tokens(tokens, hidden, 4, dtype="bfloat16")
    apart = (layer.gate, layer.up), layer.down
    for stacks, routing in itertools.product((apart, layer.joined()), (ids, np.full_like(ids, 3))):
        with jquant.gpu_target(target):
            y = moe(x, *stacks, routing, weights, implementation="mosaic_gpu", **layer.biases)
        want = exact_moe(x, *layer.exact, routing, weights, **layer.biases)
        assert relative_error(y, want) < 2 * TOLERANCE["bfloat16"]  # Two products in a row.


@pytest.mark.gpu
@both_kernels
def test_batch_invariance(target):
    layer = Layer.random(4, 512, 512)
    x, ids, weights = routed_tokens(40, 512, 4, dtype="float16")
    stacks, options = ((layer.gate, layer.up), layer.down), {"implementation": "mosaic_gpu"}
    with jquant.gpu_target(target):
        whole, part = (
            moe(x[some], *stacks, ids[some], weights[some], batch_invariant=True, **options)
            for some in (slice(None), slice(17, 18))
        )
    np.testing.assert_array_equal(part, whole[17:18])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("target", "m"), [("sm_90", 8), ("sm_90", 128), ("sm_90", 32768), ("sm_80", 1024)]
)
def test_soak(target, m):
    """Seconds of back-to-back calls, with two routings in turn, give the same bits."""
    w = jax.tree.map(lambda tiles: jnp.tile(tiles, (32, 6, 1, 1)), random_stack(4, 256, 2048)[0])
    x, rng = jnp.asarray(random_activations(m, 2048, dtype="bfloat16")), np.random.default_rng(0)
    routings = [rng.multinomial(m, rng.dirichlet(np.full(128, even))) for even in (10, 0.1)]
    with jquant.gpu_target(target):
        firsts, end = [product(x, w, sizes) for sizes in routings], time.monotonic() + repeats(2, 0)
        while time.monotonic() < end:
            calls = 50 * list(zip(routings, firsts, strict=True))
            assert all([jnp.array_equal(product(x, w, sizes), y) for sizes, y in calls])  # noqa: C419


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [6, 160, 3000])
def test_soak_of_a_layer(tokens):
    """The sort orders a group's rows anyhow, and still every call gives the same bits."""
    stacks = jax.device_put(Layer.random(8, 512, 256).joined())
    routed = jax.device_put(routed_tokens(tokens, 512, 8, dtype="bfloat16"))
    layer = jax.jit(lambda stacks, x, *rest: moe(x, *stacks, *rest, implementation="mosaic_gpu"))
    first, end = layer(stacks, *routed), time.monotonic() + repeats(2, 0)
    while time.monotonic() < end:
        assert all([jnp.array_equal(layer(stacks, *routed), first) for _ in range(100)])  # noqa: C419
