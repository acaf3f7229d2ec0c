"""One weight over a mesh."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import NamedSharding

import jquant
from tests.support.machine_code import count_kernels, lower_for_cuda
from tests.support.meshes import (
    AUTO,
    EXPLICIT,
    both_meshes,
    eight_devices,
    make_mesh,
    run_moving_only,
    traffic,
)
from tests.support.weights import TOLERANCE, random_activations, random_weight, relative_error

pytestmark = eight_devices

ROWS = 7  # No weight has an axis of this length.
OUTPUTS, INPUTS, BOTH = P("model", None), P(None, "model"), P("data", "model")
WEIGHTS = {
    "whole tiles": random_weight(256, 512),
    "part tiles": random_weight(200, 384, 3, 32),
    "whole rows": random_weight(200, 200, 8, None, "float32"),
    "act-order": random_weight(200, 384, 4, 32, order="shuffled"),
}
IDS = np.array([0, 49, 50, 199, -1, 100, 256])


def cases(*pairs):
    return pytest.mark.parametrize(("name", "spec"), pairs, ids=str)


def sharded(name, mesh, spec):
    return WEIGHTS[name].pack().shard(NamedSharding(mesh, spec)), WEIGHTS[name].exact()


def rows_of(exact):
    return np.concatenate([exact[IDS[:-1]], np.full((1, exact.shape[1]), np.nan)]).astype("f4")


@both_meshes
@cases(
    ("whole tiles", INPUTS),
    ("part tiles", P(("data", "model"))),
    ("part tiles", BOTH),
    ("whole rows", INPUTS),
    ("act-order", OUTPUTS),
    ("act-order", BOTH),
)
def test_every_operation_is_right_and_moves_no_weight(name, spec, kind):
    w, exact = sharded(name, make_mesh(kind), spec)
    x, dy = random_activations(ROWS, w.shape[1]), random_activations(ROWS, w.shape[0], seed=2)

    def operations(x, dy, w):
        y, backward = jax.vjp(lambda x: x @ w.T, x)
        return y, backward(jnp.zeros_like(y) + dy)[0], jquant.take(w, IDS, dtype="float32")

    y, dx, rows = run_moving_only(ROWS, operations, x, dy, w)
    assert relative_error(y, x @ exact.T) < TOLERANCE["float32"]
    assert relative_error(dx, dy @ exact) < TOLERANCE["float32"]
    np.testing.assert_array_equal(rows, rows_of(exact))


def test_a_gathered_weight_would_be_noticed():
    w, _ = sharded("whole tiles", mesh := make_mesh(), OUTPUTS)
    with pytest.raises(AssertionError, match="u32"):
        run_moving_only(ROWS, lambda w: w.shard(NamedSharding(mesh, P())), w)


@cases(("whole tiles", OUTPUTS), ("part tiles", BOTH), ("whole rows", INPUTS), ("act-order", BOTH))
def test_sharding_loses_nothing(name, spec):
    mesh, whole = make_mesh(), WEIGHTS[name].pack()
    w, exact = sharded(name, mesh, spec)
    assert (w.shape, w.sharding.spec, w.T.sharding.spec) == (exact.shape, spec, P(*spec[::-1]))
    assert w.packed.tiles.addressable_shards[0].data.size * 4 <= w.packed.tiles.size
    np.testing.assert_array_equal(w.dequantize("float32"), exact.astype("f4"))
    again = w.T.shard(NamedSharding(mesh, P("data", None))).T
    assert again.sharding.spec == P(None, "data")
    for arrays, description in w.to_stored(), again.to_stored():
        assert description == whole.to_stored()[1]
        jax.tree.map(np.testing.assert_array_equal, arrays, whole.to_stored()[0])


@cases(("part tiles", BOTH), ("act-order", BOTH))
def test_a_sharded_weight_still_works_on_one_device(name, spec):
    w, exact = sharded(name, make_mesh(), spec)
    w, x = jax.device_put(w, jax.devices()[3]), random_activations(ROWS, 384)
    assert relative_error(x @ w.T, x @ exact.T) < TOLERANCE["float32"]
    np.testing.assert_array_equal(jquant.take(w, IDS, dtype="float32"), rows_of(exact))
    np.testing.assert_array_equal(w.to_codes().codes, WEIGHTS[name].codes)


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT, (EXPLICIT, AUTO)], ids=str)
def test_data_and_tensor_parallel_layers_need_one_sum(kind):
    mesh, up, down = make_mesh(kind), random_weight(512, 128), random_weight(128, 512, seed=3)
    x = random_activations(6, ROWS, 128, dtype="bfloat16")
    with jax.set_mesh(mesh):
        weights = [
            weight.pack().shard(NamedSharding(mesh, spec))
            for weight, spec in ((up, OUTPUTS), (down, INPUTS))
        ]
        args = jax.device_put(x, NamedSharding(mesh, P("data"))), *weights
        layers = jax.vmap(lambda x, up, down: (x @ up.T) @ down.T, (0, None, None))
        compiled = jax.jit(layers).lower(*args).compile()
        y = compiled(*args)
    assert traffic(compiled) == [("f32", (3, ROWS, 128))]
    assert (y.dtype, y.sharding.spec[0]) == (jnp.bfloat16, "data")
    assert relative_error(y, x.astype("f8") @ up.exact().T @ down.exact().T) < TOLERANCE["bfloat16"]


def test_a_bfloat16_gradient_is_summed_in_float32():
    w, exact = sharded("act-order", make_mesh(shape=(2, 2, 2)), BOTH)
    x, dy = (random_activations(ROWS, size, dtype="bfloat16") for size in (384, 200))
    compiled = jax.jit(lambda x, w: jax.vjp(lambda x: x @ w.T, x)[1](dy)[0]).lower(x, w).compile()
    assert {dtype for dtype, _ in traffic(compiled)} == {"f32"}
    assert relative_error(compiled(x, w), dy.astype("f8") @ exact) < TOLERANCE["bfloat16"]


@pytest.mark.kernel
@both_meshes
def test_vmap_over_a_batch_on_every_device(kind):
    mesh, weight = jax.make_mesh((8,), ("data",), (kind,)), WEIGHTS["act-order"]
    x = random_activations(8, 384, dtype="float16")
    args = jax.device_put(
        (x, weight.pack()), (NamedSharding(mesh, P("data")), NamedSharding(mesh, P()))
    )

    def f(x, w):
        y, backward = jax.vjp(jax.vmap(lambda row: row @ w.T), x)
        return y, backward(y)[0]

    compiled = jax.jit(f).lower(*args).compile()
    y, dx = compiled(*args)
    assert traffic(compiled) == []
    assert relative_error(y, x @ weight.exact().T) < TOLERANCE["float16"]
    assert relative_error(dx, np.asarray(y) @ weight.exact()) < TOLERANCE["float16"]
    assert count_kernels(f, *args) == 3  # The reordering, the product, and the gradient's gather.


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("name", ["part tiles", "act-order"])
def test_inside_shard_map_a_weight_is_its_share(name, check_vma):
    w, exact = sharded(name, mesh := make_mesh(), BOTH)
    x, dy = random_activations(ROWS, 384), random_activations(ROWS, 200, seed=2)

    def on_each_device(x, w):
        assert w.shape == (100, 96)
        return jax.lax.psum(x @ w.T, "model"), jquant.take(w, IDS[:3], dtype="float32")

    f = jax.shard_map(
        on_each_device,
        mesh=mesh,
        in_specs=(INPUTS, BOTH),
        out_specs=(P(None, "data"), BOTH),
        check_vma=check_vma,
    )
    loss = jax.grad(lambda x, w: ((out := f(x, w))[0].ravel() @ dy.ravel(), out), has_aux=True)
    dx, (y, rows) = jax.jit(loss)(x, w)
    assert relative_error(y, x @ exact.T) < TOLERANCE["float32"]
    assert relative_error(dx, dy @ exact) < TOLERANCE["float32"]
    np.testing.assert_array_equal(rows, exact[[0, 49, 50, 100, 149, 150]].astype("f4"))


def test_a_shard_map_over_some_axes_leaves_the_others_to_the_product():
    w, exact = sharded("act-order", mesh := make_mesh(), INPUTS)
    x = random_activations(2, ROWS, 384)
    specs = {"in_specs": (P("data"), P()), "out_specs": P("data"), "axis_names": {"data"}}
    y = run_moving_only(ROWS, jax.shard_map(lambda x, w: x @ w.T, mesh=mesh, **specs), x, w)
    assert relative_error(y, x @ exact.T) < TOLERANCE["float32"]


def test_device_put_is_enough_for_whole_tiles_on_an_explicit_mesh():
    weight, x = WEIGHTS["whole tiles"], random_activations(ROWS, 512)
    w = jax.device_put(weight.pack(), NamedSharding(make_mesh(EXPLICIT), BOTH))
    y = run_moving_only(ROWS, lambda x, w: x @ w.T, x, w)
    assert relative_error(y, x @ weight.exact().T) < TOLERANCE["float32"]


@both_meshes
def test_a_stack_is_sharded_under_jit_then_scanned_and_mapped(kind):
    mesh, x = make_mesh(kind), random_activations(ROWS, 192)
    layers = [random_weight(192, 192, 4, 16, seed=seed) for seed in range(2)]
    stack = jax.tree.map(lambda *leaves: jnp.stack(leaves), *(layer.pack() for layer in layers))
    spec = P("data" if kind == EXPLICIT else None, None, "model")
    with jax.set_mesh(mesh):
        shard = jax.jit(lambda w, spec: w.shard(NamedSharding(mesh, spec)), static_argnums=1)
        mapped = run_moving_only(ROWS, jax.vmap(lambda w: x @ w.T), shard(stack, spec))
        scanned = run_moving_only(
            ROWS,
            lambda stack: jax.lax.map(lambda w: x @ w.T, stack),
            shard(stack, P(None, "model")),
        )
    want = np.stack([x @ layer.exact().T for layer in layers])
    assert max(relative_error(y, want) for y in (mapped, scanned)) < TOLERANCE["float32"]


@both_meshes
def test_sampling_from_a_sharded_head(kind):
    w, exact = sharded("part tiles", make_mesh(kind), OUTPUTS)
    x = random_activations(ROWS, 384)
    tokens = jax.jit(lambda x, w: jquant.sample(x @ w.T, 5, top_k=1))(x, w)
    np.testing.assert_array_equal(tokens, (x @ exact.T).argmax(-1))


@pytest.mark.kernel
@pytest.mark.parametrize("where", ["auto", "explicit", "shard_map"])
def test_the_cuda_lowering_runs_kernels_on_each_share(where):
    mesh = make_mesh(EXPLICIT if where == "explicit" else AUTO)
    w, _ = sharded("act-order", mesh, BOTH)

    def f(x, w):
        y, backward = jax.vjp(lambda x: x @ w.T, x)
        return y, backward(y)[0], jquant.take(w, IDS)

    if where == "shard_map":
        f = jax.shard_map(f, mesh=mesh, in_specs=(INPUTS, BOTH), out_specs=BOTH)
    text = lower_for_cuda(f, random_activations(ROWS, 384, dtype="float16"), w)
    kernels = [line for line in text.splitlines() if "custom_call @mosaic_gpu" in line]
    assert len(kernels) == 4  # The reordering of x, the product, and two gathers.
    for line in (line for line in kernels if "reorder_inputs" not in line):
        shape = re.search(r"tensor<([\dx]+)xui32>", line)[1].split("x")
        assert 8 * math.prod(map(int, shape)) == w.packed.tiles.size


@pytest.mark.parametrize(
    ("weight", "spec", "message"),
    [
        (random_weight(64, 256), INPUTS, "splits a group of 128.*group_size that divides 64"),
        (random_weight(70, 256), OUTPUTS, "70 outputs do not divide among 4 devices"),
        (random_weight(64, 256), P(None, None, "model"), r"for the axes of \[64, 256\]"),
    ],
)
def test_an_impossible_split_says_what_to_do(weight, spec, message):
    with pytest.raises(ValueError, match=message):
        weight.pack().shard(NamedSharding(make_mesh(), spec))


def test_shard_wants_a_named_sharding():
    with pytest.raises(TypeError, match=r"NamedSharding\(mesh, spec\)"):
        WEIGHTS["whole tiles"].pack().shard(OUTPUTS)


@pytest.mark.parametrize(
    "weight", [WEIGHTS["part tiles"], random_weight(256, 512, order="shuffled")]
)
def test_cutting_tiles_without_shard_is_refused(weight):
    specs = {"in_specs": (P(), P("model")), "out_specs": INPUTS}
    f = jax.shard_map(lambda x, w: x @ w.T, mesh=make_mesh(), **specs)
    with pytest.raises(ValueError, match=r"w\.shard"):
        jax.eval_shape(f, random_activations(ROWS, weight.codes.shape[1]), weight.pack())
