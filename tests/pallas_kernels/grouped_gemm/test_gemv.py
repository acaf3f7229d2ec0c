"""`moe` and `ragged_dot` for few rows. The interpreter runs all but the GEMV itself."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jquant
from pallas_kernels import Fusion, Layout, indexed_gemm, ragged_gemm
from pallas_kernels.gemm.config import Problem
from pallas_kernels.gemm.gemv import plan as gemv_plan
from tests.pallas_kernels.conftest import interpreted_and_on_gpu
from tests.support.experts import (
    CLAMPED,
    Layer,
    abstract_stack,
    exact_moe,
    exact_ragged_dot,
    random_stack,
    routed_tokens,
)
from tests.support.machine_code import check, compile_kernels, lower_for_cuda
from tests.support.weights import TOLERANCE, random_activations, relative_error

Shape = jax.ShapeDtypeStruct
moe = functools.partial(jquant.moe, implementation="mosaic_gpu")


def check_layer(layer, stacks, tokens, chosen, dtype, activation):
    """With a usual routing, and with ids out of range, whose weights are NaN."""
    experts, hidden, _ = layer.down.shape
    x, ids, weights = routed_tokens(tokens, hidden, experts, chosen, dtype)
    strays = np.resize([-1, experts - 1, experts, 0, 2**31 - 1, 0, -(2**31)], ids.shape)
    unusable = np.where((strays < 0) | (strays >= experts), np.nan, weights)
    run = jax.jit(functools.partial(moe, activation=activation))
    for routing in (ids, weights), (strays, unusable):
        want = exact_moe(x, *layer.exact, *routing, activation, **layer.biases)
        error = relative_error(run(x, *stacks, *routing, **layer.biases), want)
        assert error < 2 * TOLERANCE[dtype]  # Two products in a row.


@interpreted_and_on_gpu
def test_a_fused_layer(place):
    layer = Layer.random(16, 100, 64)
    check_layer(layer, layer.joined(), 2, 2, "float16", CLAMPED)


@interpreted_and_on_gpu
def test_act_order_and_more_terms_than_a_block_can_add(place):
    layer = Layer.random(20, 72, 40, group_size=32, order="shuffled")
    check_layer(layer, ((layer.gate, layer.up), layer.down), 1, 5, "float16", "gelu")


@interpreted_and_on_gpu
def test_ragged_dot(place):
    (w, exact), x = random_stack(40, 70, 100), random_activations(4, 100, dtype="float16")
    sizes = [0, 2, *[0] * 37, 1]
    y = jquant.ragged_dot(x, w.mT, sizes, implementation="mosaic_gpu")
    assert relative_error(y, exact_ragged_dot(x, exact, sizes)) < TOLERANCE["float16"]


@pytest.mark.kernel
@pytest.mark.usefixtures("interpreted")
def test_a_mesh_that_splits_experts_and_width():
    layer = Layer.random(8, 64, 128, group_size=64)
    devices = np.reshape(jax.devices("cpu")[:4], (2, 2))
    on = functools.partial(jax.NamedSharding, jax.sharding.Mesh(devices, ("experts", "width")))
    pair = [w.shard(on(jax.P("experts", "width"))) for w in (layer.gate, layer.up)]
    down = layer.down.shard(on(jax.P("experts", None, "width")))
    check_layer(layer, (pair, down), 1, 2, "float16", "silu")


@pytest.mark.kernel
@pytest.mark.usefixtures("interpreted")
def test_gradients_and_vmap():
    layer = Layer.random(16, 64, 64)
    x, ids, weights = routed_tokens(2, 64, 16, dtype="float16")
    stacks = layer.joined()

    def total(weights):
        return moe(x, *stacks, ids, weights).astype(jnp.float32).sum()

    # The result is linear in the weights, so a weight's gradient is the result for it alone.
    alone = np.eye(ids.size, dtype="f4").reshape(-1, *ids.shape)
    want = [exact_moe(x, *layer.exact, ids, one).sum() for one in alone]
    gradient, mapped = jax.jit(lambda: (jax.grad(total)(weights), jax.vmap(total)(alone)))()
    assert relative_error(gradient.ravel(), want) < 4 * TOLERANCE["float16"]
    assert relative_error(mapped, want) < 4 * TOLERANCE["float16"]


def abstract_layer(experts, chosen, hidden, width):
    """The arguments of `moe` for one token."""
    stacks = abstract_stack(experts, 2 * width, hidden), abstract_stack(experts, hidden, width)
    return Shape((1, hidden), "bfloat16"), *stacks, *(Shape((1, chosen), t) for t in ("i4", "f4"))


@pytest.mark.kernel
def test_machine_code():
    def layer(*arrays):
        return moe(*arrays[:-2], activation=CLAMPED, gate_up_bias=arrays[-2], down_bias=arrays[-1])

    biases = Shape((128, 1408), "bfloat16"), Shape((128, 2880), "float32")
    arguments = *abstract_layer(128, 8, 2880, 704), *biases
    first, second = compile_kernels(layer, *arguments)
    for kernel in first, second:
        assert "indexed_gemv" in check([kernel], shared_kib=99)
    assert "stablehlo.sort" not in lower_for_cuda(layer, *arguments)


@pytest.mark.kernel
@pytest.mark.parametrize("options", [{"implementation": "xla"}, {"batch_invariant": True}])
def test_the_jnp_path_and_batch_invariance_keep_the_sort(options):
    program = str(jax.make_jaxpr(functools.partial(moe, **options))(*abstract_layer(8, 2, 64, 64)))
    assert "sort[" in program
    assert "indexed_gemv" not in program


def test_a_plan_covers_its_problem_and_fits():
    layouts = Layout(4, 128, "bfloat16"), Layout(8, 64, "float32")
    sizes = itertools.product((64, 704, 14336, 32768), (128, 2880, 28672), layouts)
    for (k, n, layout), rows, teams in itertools.product(sizes, (1, 72), range(1, 18)):
        p = Problem(1, k, n, jnp.dtype("bfloat16"), layout)
        if gemv_plan.can_sum(p, teams):
            plan = gemv_plan.choose_for_stack(p, 132, rows, teams)
            assert plan.jobs(p) * plan.strips * 16 == n
            assert 1 <= plan.blocks <= plan.jobs(p)
            assert plan.workers <= plan.warps
            assert plan.warps * teams in range(4, 33, 4)
            assert plan.shared_bytes(p) <= 98 * 1024


def test_what_a_stack_cannot_fuse_is_named():
    layout, x, ids = Layout(4, 128, "float16"), np.ones((2, 128), "f2"), np.zeros((2, 2), "i4")
    stack = np.zeros((4, *layout.shape(192, 128)), "u4")
    for arguments, message in [
        ((Fusion(gated=True),), "two halves of whole tiles"),
        ((Fusion(bias=np.ones((4, 190))),), r"bias must be \[4, 192\]"),
        ((Fusion(norm=np.ones(128)),), "no norm"),
        ((Fusion(), np.ones(4)), "a weight for each id"),
    ]:
        with pytest.raises(ValueError, match=message):
            indexed_gemm(x, stack, ids, layout, *arguments)
    with pytest.raises(ValueError, match="do not fit"):
        indexed_gemm(np.ones((3, 128), "f2"), stack, ids, layout)
    with pytest.raises(ValueError, match="not batch-invariant"):
        fusion = Fusion(bias=np.ones((4, 192)))
        ragged_gemm(x, stack, ids.ravel(), layout, fusion, rows_per_group=1, batch_invariant=True)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("options", "hidden", "width", "tokens", "chosen", "dtype", "activation"),
    [
        ({}, 2048, 192, 1, 8, "bfloat16", "silu"),
        ({"bits": 3, "group_size": 32}, 200, 704, 2, 3, "float16", "gelu"),
        ({"bits": 8, "group_size": 64}, 704, 100, 1, 6, "float16", "silu"),
        ({"bits": 2}, 256, 2880, 3, 1, "bfloat16", "silu"),
        ({"encoding": "fp8"}, 1024, 256, 2, 4, "bfloat16", "gelu"),
        ({"encoding": "mxfp4"}, 2880, 704, 1, 4, "bfloat16", CLAMPED),
        ({"encoding": "nvfp4"}, 512, 704, 4, 2, "float16", CLAMPED),
        ({"encoding": "nf4"}, 512, 256, 1, 2, "bfloat16", "silu"),
    ],
    ids=str,
)
def test_encodings_and_widths(options, hidden, width, tokens, chosen, dtype, activation):
    layer = Layer.random(4 * tokens * chosen, hidden, width, **options)
    check_layer(layer, layer.joined(), tokens, chosen, dtype, activation)
