"""The grouped GEMM's kernels: in the interpreter, as machine code, and on a GPU."""

import itertools
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jquant
from jquant.ops.experts import moe, ragged_dot
from pallas_kernels import Fusion, group_ends
from pallas_kernels.gemm.config import Config
from pallas_kernels.grouped_gemm import api
from tests.pallas_kernels.conftest import interpreted_and_experimental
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
from tests.support.machine_code import check, compile_kernels, count_kernels
from tests.support.repeats import repeats
from tests.support.weights import TOLERANCE, random_activations, relative_error

Shape = jax.ShapeDtypeStruct
both_kernels = pytest.mark.parametrize("target", ["sm_90", "sm_80"])

# (target, M, sizes, K, N, config). Each has an empty group, an unused tile and a row in no group.
# The scaled case has one block in use: the interpreter sees races between two blocks' registers.
PIPELINES = {
    "split K": ("sm_90", 12, [9, 0, 2], 256, 64, Config(split=2)),
    "scaled": (
        *("sm_90", 36, [0, 0, 35], 200, 128),
        Config(40, "wgmma_scaled", n_workers=2, producer=True),
    ),
    "sm80": ("sm_80", 6, [2, 0, 3], 200, 130, Config(n_tiles=2)),
}
# (target, activation, rows of the one group, N, config). The scaled block's last pair is past N.
GATED = {
    "mma": ("sm_90", "gelu", 3, 256, Config(n_tiles=2)),
    "scaled": ("sm_90", CLAMPED, 35, 128, Config(40, "wgmma_scaled", 2, 2, producer=True)),
    "sm80": ("sm_80", CLAMPED, 3, 256, Config(n_tiles=2)),
}


def product(x, w, sizes):
    return ragged_dot(x, w.mT, sizes, implementation="mosaic_gpu")


@interpreted_and_experimental
@pytest.mark.parametrize("name", PIPELINES)
def test_pipeline(name, place):
    from pallas_kernels.grouped_gemm.kernel import grouped_gemm

    target, m, sizes, k, n, config = PIPELINES[name]
    (w, exact), x = random_stack(3, n, k), random_activations(m, k, dtype="float16")
    gemm = jax.jit(grouped_gemm, static_argnums=(3, 4))
    with jquant.gpu_target(target):
        y = gemm(x, w._tiles_v1, group_ends(np.array(sizes), m), w._packing.layout, config)
    assert relative_error(y[:, :n], exact_ragged_dot(x, exact, sizes)) < TOLERANCE["float16"]


@interpreted_and_experimental
@pytest.mark.parametrize("name", GATED)
def test_pipeline_with_a_bias_and_a_gate(name, place):
    from pallas_kernels.grouped_gemm.kernel import grouped_gemm

    target, activation, m, n, config = GATED[name]
    (w, exact), x = random_stack(2, n, 128), random_activations(m, 128, dtype="float16")
    fusion = Fusion(bias=random_activations(2, n, dtype="bfloat16"), gated=activation)
    gemm = jax.jit(grouped_gemm, static_argnums=(3, 4))
    with jquant.gpu_target(target):
        y = gemm(x, w._tiles_v1, np.array([0, m]), w._packing.layout, config, fusion)
    both = x.astype("f8") @ exact[1].T + fusion.bias[1].astype("f8")
    want = exact_activation(activation, *np.split(both, 2, axis=1))
    assert relative_error(y, want) < TOLERANCE["float16"]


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
    check(kernels, shared_kib=227 if capability == 90 else 99)


@pytest.mark.kernel
@pytest.mark.parametrize("capability", [90, 80])
def test_machine_code_with_a_bias_and_a_gate(capability):
    w = abstract_stack(32, 1408, 2048)

    def gated(x, tiles, ends, bias):
        options = {"rows_per_group": 512, "implementation": "mosaic_gpu"}
        return api.ragged_gemm(
            x, tiles, ends, w._packing.layout, Fusion(bias=bias, gated=CLAMPED), **options
        )

    arguments = (
        Shape((16384, 2048), "bfloat16"),
        w._tiles_v1,
        Shape((32,), "i4"),
        Shape((32, 1408), "bfloat16"),
    )
    kernels = compile_kernels(gated, *arguments, capability=capability)
    assert "ex2" in check(kernels, shared_kib=227 if capability == 90 else 99)


@pytest.mark.kernel
def test_the_kernel_runs_only_by_name_until_it_is_made_the_default(monkeypatch):
    def kernels(m):
        arguments = Shape((m, 128), "bfloat16"), abstract_stack(2, 64, 128), Shape((2,), "i4")
        return count_kernels(lambda x, w, sizes: ragged_dot(x, w.mT, sizes), *arguments)

    for m, is_default in (5, False), (7, True):  # A shape that is traced once keeps its choice.
        monkeypatch.setattr(api, "KERNEL_IS_DEFAULT", is_default)
        assert kernels(m) == is_default


@pytest.mark.gpu
@pytest.mark.experimental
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
@pytest.mark.experimental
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
@pytest.mark.experimental
@pytest.mark.parametrize(
    ("target", "m"), [("sm_90", 8), ("sm_90", 128), ("sm_90", 32768), ("sm_80", 1024)]
)
def test_soak(target, m):
    """Seconds of back-to-back calls, with two routings in turn, give the same bits."""
    w = jax.tree.map(lambda tiles: jnp.tile(tiles, (32, 6, 1, 1)), random_stack(4, 256, 2048)[0])
    x, rng = jnp.asarray(random_activations(m, 2048, dtype="bfloat16")), np.random.default_rng(0)
    routings = [rng.multinomial(m, rng.dirichlet(np.full(128, even))) for even in (10, 0.1)]
    with jquant.gpu_target(target):
        firsts, end = [product(x, w, sizes) for sizes in routings], time.monotonic() + repeats(3, 0)
        while time.monotonic() < end:
            calls = 50 * list(zip(routings, firsts, strict=True))
            assert all([jnp.array_equal(product(x, w, sizes), y) for sizes, y in calls])  # noqa: C419
