"""`matmul` and `take` under JAX's transformations, on the jnp path and on the real kernels."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, export, lax
from jax.sharding import AxisType, NamedSharding

import jquant
from tests.support.machine_code import count_kernels
from tests.support.paths import both_paths
from tests.support.weights import TOLERANCE, random_activations, random_weight, relative_error

N, K = 72, 192
LAYERS = [random_weight(N, K, 4, 64, order="shuffled", seed=seed) for seed in range(3)]
EXACT = np.stack([layer.exact() for layer in LAYERS])
X = random_activations(3, 5, K, dtype="float16")
DY = random_activations(3, 5, N, dtype="float16", seed=2)
IDS = np.array([[0, 71, -1, 5, 64], [3, 3, 9, 70, 1], [8, 7, 6, 5, 4]], np.int32)


@pytest.fixture(scope="module")
def w():
    return LAYERS[0].pack()


@pytest.fixture(scope="module")
def stack():
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *(layer.pack() for layer in LAYERS))


def product(implementation):
    return lambda x, w: jquant.matmul(x, w.T, implementation=implementation)


def lookup(implementation):
    return lambda ids, w: jquant.take(w, ids, implementation=implementation)


def pull_back(f):
    return lambda x, w, dy: jax.vjp(lambda x: f(x, w), x)[1](dy)[0]


def assert_close(got, want):
    assert got.dtype == jnp.float16
    assert relative_error(got, want) < TOLERANCE["float16"]


@both_paths
def test_vmap_over_inputs(w, implementation):
    f = jax.vmap(jax.vmap(product(implementation), (0, None)), (1, None), 1)
    assert_close(jax.jit(f)(X, w), X @ EXACT[0].T)
    rows = jax.vmap(lookup(implementation), (0, None))(IDS, w)
    np.testing.assert_array_equal(rows, EXACT[0][IDS].astype("f2"))


@both_paths
def test_vmap_over_stacked_weights(stack, implementation):
    assert_close(jax.vmap(product(implementation))(X, stack), X @ EXACT.mT)
    assert_close(jax.vmap(product(implementation), (None, 0))(X[0], stack), X[0] @ EXACT.mT)
    rows = jax.vmap(lookup(implementation))(IDS, stack)
    np.testing.assert_array_equal(rows, EXACT[np.arange(3)[:, None], IDS].astype("f2"))
    np.testing.assert_array_equal(stack.dequantize(), EXACT.astype("f2"))


@both_paths
def test_grad_and_jvp_reach_the_activations(w, implementation):
    f = product(implementation)
    assert_close(pull_back(f)(X, w, DY), DY @ EXACT[0])
    assert_close(jax.jit(pull_back(jax.checkpoint(f)))(X, w, DY), DY @ EXACT[0])
    y, dy = jax.jvp(lambda x: f(x, w), (X,), (X[::-1],))
    assert_close(y, X @ EXACT[0].T)
    assert_close(dy, X[::-1] @ EXACT[0].T)


@both_paths
def test_grad_and_vmap_nest_either_way(stack, implementation):
    f = product(implementation)
    assert_close(jax.jit(pull_back(jax.vmap(f)))(X, stack, DY), DY @ EXACT)
    assert_close(jax.jit(jax.vmap(pull_back(f)))(X, stack, DY), DY @ EXACT)


@both_paths
def test_scan_over_stacked_weights_and_its_gradient(stack, implementation):
    def scanned(x, stack):
        def step(_, layer):
            x, w = layer
            return None, (product(implementation)(x, w), lookup(implementation)(IDS[0], w))

        return lax.scan(step, None, (x, stack))[1]

    y, backward, rows = jax.vjp(lambda x: scanned(x, stack), X, has_aux=True)
    assert_close(y, X @ EXACT.mT)
    assert_close(backward(DY)[0], DY @ EXACT)
    np.testing.assert_array_equal(rows, EXACT[:, IDS[0]].astype("f2"))


@both_paths
@pytest.mark.parametrize("where", ["auto", "explicit", "shard_map"])
def test_on_a_mesh_of_one_device(w, where, implementation):
    kind = AxisType.Explicit if where == "explicit" else AxisType.Auto
    mesh = jax.make_mesh((1, 1), ("a", "b"), (kind, kind), devices=jax.devices()[:1])
    f, take = product(implementation), lookup(implementation)
    if where == "shard_map":
        on_mesh = functools.partial(jax.shard_map, mesh=mesh)
        f = on_mesh(
            lambda x, w: lax.psum(product(implementation)(x, w), "b"),
            in_specs=(P(None, None, "b"), P("a", "b")),
            out_specs=P(None, None, "a"),
        )
        take = on_mesh(take, in_specs=(P(), P("a", "b")), out_specs=P("a", None, "b"))

    @jax.jit
    def operations(x, w):
        y, backward = jax.vjp(lambda x: f(x, w), x)
        return y, backward(jnp.zeros_like(y) + DY)[0], take(IDS, w)

    y, dx, rows = operations(X, w.shard(NamedSharding(mesh, P("a", "b"))))
    assert_close(y, X @ EXACT[0].T)
    assert_close(dx, DY @ EXACT[0])
    np.testing.assert_array_equal(rows, EXACT[0][IDS].astype("f2"))


@both_paths
def test_with_x64(implementation):
    with jax.enable_x64():
        w = LAYERS[0].pack()
        y, backward = jax.vjp(lambda x: product(implementation)(x, w), X)
        assert_close(y, X @ EXACT[0].T)
        assert_close(backward(DY)[0], DY @ EXACT[0])
        rows = lookup(implementation)(jnp.asarray(IDS, jnp.int64), w)
        np.testing.assert_array_equal(rows, EXACT[0][IDS].astype("f2"))


def test_second_derivatives(w):
    hessian = jax.jit(jax.hessian(lambda x, w: ((x @ w.T) ** 2).sum() / 2))(X[0, 0].astype("f4"), w)
    assert relative_error(hessian, EXACT[0].T @ EXACT[0]) < TOLERANCE["float32"]


def test_the_backward_pass_keeps_no_dense_weight(w, stack):
    def scanned(x, stack):
        return lax.map(lambda w: x @ w.T, stack)

    for f, weight in (product(None), w), (scanned, stack):
        kept = jax.eval_shape(lambda w, f=f: jax.vjp(lambda x: f(x, w), X)[1], weight)
        assert 0 < sum(a.size * a.dtype.itemsize for a in jax.tree.leaves(kept)) <= weight.nbytes


@both_paths
def test_export_survives_serialization(w, implementation):
    def f(x, ids, w):
        return product(implementation)(x, w), lookup(implementation)(ids, w)

    allow = [export.DisabledSafetyCheck.custom_call("mosaic_gpu_v2")]
    exported = export.export(jax.jit(f), disabled_checks=allow)(X, IDS, w)
    y, rows = export.deserialize(exported.serialize()).call(X, IDS, w)
    assert_close(y, X @ EXACT[0].T)
    np.testing.assert_array_equal(rows, EXACT[0][IDS].astype("f2"))


def test_export_with_a_symbolic_batch(w):
    f = jax.jit(lambda x, ids, w: (product("xla")(x, w), lookup("xla")(ids, w)))
    specs = export.symbolic_args_specs((X, IDS), ("b, ...", "b, ..."))
    y, rows = export.export(f)(*specs, w).call(X, IDS, w)
    assert_close(y, X @ EXACT[0].T)
    np.testing.assert_array_equal(rows, EXACT[0][IDS].astype("f2"))
    with pytest.raises(jquant.KernelUnavailableError, match="symbolic"):
        export.export(jax.jit(product("mosaic_gpu")))(specs[0], w)


def test_eval_shape_needs_no_data():
    w = jax.eval_shape(jquant.quantize, jax.ShapeDtypeStruct((1000, 4096), jnp.bfloat16))
    y = jax.eval_shape(product(None), jax.ShapeDtypeStruct((2, 4096), jnp.float16), w)
    rows = jax.eval_shape(lookup(None), IDS, w)
    assert (y.shape, y.dtype) == ((2, 1000), jnp.float16)
    assert (rows.shape, rows.dtype) == ((3, 5, 4096), jnp.bfloat16)


@pytest.mark.kernel
def test_the_cuda_lowering_keeps_the_kernels(w, stack):
    f = product("mosaic_gpu")
    assert count_kernels(jax.vmap(f, (0, None)), X, w) == 2  # It reorders x, then multiplies.
    assert count_kernels(jax.vmap(lookup("mosaic_gpu")), IDS, stack) == 1
    assert count_kernels(pull_back(jax.vmap(f)), X, stack, DY) == 1  # It dequantizes.
    assert count_kernels(pull_back(product("xla")), X, w, DY) == 0
    with jax.enable_x64():
        assert count_kernels(lambda x, w: (f(x, w), lookup("mosaic_gpu")(IDS, w)), X, w) == 3


def test_casting_floating_leaves_leaves_a_weight_alone(w):
    def cast(leaf):
        return leaf.astype(jnp.bfloat16) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf

    np.testing.assert_array_equal(jax.tree.map(cast, w).dequantize(), EXACT[0].astype("f2"))


def test_a_weight_that_was_cast_is_refused(w):
    spoiled = jax.tree.map(lambda leaf: leaf.astype(jnp.float32), w)
    for use in lambda w: X @ w.T, lambda w: jquant.take(w, IDS), lambda w: w.dequantize():
        with pytest.raises(TypeError, match=r"cannot be cast or trained.*jquant\.nn\.partition"):
            use(spoiled)


def test_a_gradient_of_codes_is_refused(w):
    def total(scales):
        weight = jquant.QuantizedArray.from_codes(LAYERS[0].codes, scales, bits=4, group_size=64)
        return (X @ weight.T).sum()

    with pytest.raises(TypeError, match="allow_int"):
        jax.grad(lambda w: (X @ w.T).sum())(w)
    with pytest.raises(TypeError, match=r"no gradient.*LoRA.*stop_gradient"):
        jax.grad(total)(LAYERS[0].scales)
