import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import P
from jax.sharding import NamedSharding

import jquant
from jquant import QuantizedArray
from jquant.array import stack
from jquant.checkpoint.placement import Placement
from jquant.packed import joining
from tests.support.compiling import compilations
from tests.support.floats import FLOAT_ENCODINGS, random_floats
from tests.support.meshes import both_meshes, eight_devices, make_mesh
from tests.support.weights import random_weight

N, K = 24, 96


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def experts(*orders, n=N, k=K, group_size=32):
    return [random_weight(n, k, 4, group_size, order=o, seed=i) for i, o in enumerate(orders)]


def stacked(weights):
    return stack([weight.pack() for weight in weights])


def assert_holds(w, weights):
    exact = np.stack([weight.exact() for weight in weights])
    np.testing.assert_array_equal(w.dequantize("float32"), exact.astype("f4"))


def assert_same_codes(got, want):
    jax.tree.map(np.testing.assert_array_equal, got.to_codes(), want.to_codes())


@pytest.mark.parametrize(
    "orders",
    [slow((None, None, None)), (None, "shuffled", "shuffled"), slow(("shuffled", "uneven", None))],
)
def test_each_matrix_keeps_its_codes_and_its_order(orders):
    weights = experts(*orders)
    w = stacked(weights)
    assert (w.shape, w.mT.shape, len(w)) == ((3, N, K), (3, K, N), 3)
    assert_holds(w, weights)
    for i, weight in enumerate(weights):
        assert_same_codes(w[i], weight.pack())
    codes, scales, zeros, g_idx = w.to_codes()
    np.testing.assert_array_equal(codes, np.stack([weight.codes for weight in weights]))
    assert (g_idx is None) == (not any(orders))
    again = QuantizedArray.from_codes(codes, scales, zeros, bits=4, group_size=32, g_idx=g_idx)
    jax.tree.map(np.testing.assert_array_equal, again, w)
    arrays, description = w.to_stored()
    assert description["layout_version"] == 2
    assert_holds(QuantizedArray.from_stored(arrays, json.loads(json.dumps(description))), weights)
    with pytest.raises(ValueError, match=r"tiles must be \[2, "):
        QuantizedArray.from_stored(arrays, description | {"shape": [2, N, K]})
    with pytest.raises(ValueError, match=r"zeros must begin with the stack's axes \[3\]"):
        QuantizedArray.from_codes(codes, scales, zeros[0], bits=4, group_size=32)


@settings(max_examples=2)
@given(
    st.lists(st.sampled_from([None, "shuffled", "uneven"]), min_size=2, max_size=2),
    st.sampled_from([(100, 24), (150, 64), (256, 128)]),
)
def test_any_groups_are_stacked(orders, sizes):
    weights = experts(*orders, k=sizes[0], group_size=sizes[1])
    assert_holds(QuantizedArray.from_stored(*stacked(weights).to_stored()), weights)


@pytest.mark.slow
def test_each_nvfp4_matrix_keeps_its_global_scale():
    weights = [random_floats(N, K, "nvfp4", seed=i) for i in range(3)]
    weights[1].global_scale = np.float32(0.37)
    weights[2].global_scale = np.linspace(1, 2, N, dtype="f4")
    w = stacked(weights)
    for i, weight in enumerate(weights):
        assert_same_codes(w[i], weight.pack())
    for some in w[:2], w:
        codes, scales, factors = some.to_codes()
        assert factors.shape == ((2,) if len(some) == 2 else (3, N))
        again = QuantizedArray.from_codes(codes, scales, encoding="nvfp4", global_scale=factors)
        assert_same_codes(again[1], weights[1].pack())


@pytest.mark.parametrize("encoding", [slow("int"), "nvfp4", slow("mxfp4")])
def test_rows_are_taken_anywhere(encoding):
    if encoding == "int":
        w = stacked(experts(None, "shuffled", "shuffled", n=80))
    else:  # NVFP4's global scale changes after 40 rows.
        w = jquant.concatenate([random_floats(40, K, encoding, seed=i).pack() for i in range(2)])
    dense, rows = np.asarray(w.dequantize("float32")), np.r_[1:80:2, 0:80:2]
    taken = QuantizedArray.from_packed(joining.take_rows(w.packed, rows))
    np.testing.assert_array_equal(taken.dequantize("float32"), dense[..., rows, :])
    for part, want in zip(joining.split(w.packed, [40, 40]), np.split(dense, 2, -2), strict=True):
        assert part.packing.layout == w.packed.packing.layout
        np.testing.assert_array_equal(QuantizedArray.from_packed(part).dequantize("float32"), want)


def test_indexing_follows_numpy():
    weights = experts(None, "shuffled", "shuffled")
    w = stacked(weights)
    for key in -1, np.int64(1), jnp.int32(2):
        assert_same_codes(w[key], weights[key].pack())
    assert_holds(w[::-1], weights[::-1])
    assert [matrix.shape for matrix in w.mT] == [(K, N)] * 3
    pick = jax.jit(lambda w, i: w[i])
    for i, picked in (1, 1), (-1, 2), (7, 2):
        assert_same_codes(pick(w, i), weights[picked].pack())
    layers = stack([w, w[::-1]])
    assert_holds(layers[1], weights[::-1])
    assert layers[:, 1:].shape == (2, 2, N, K)
    assert_same_codes(layers[1, 0], weights[2].pack())


@pytest.mark.parametrize(
    ("key", "error", "message"),
    [
        (3, IndexError, "Index 3 is out of range for a stack of 3"),
        (-4, IndexError, "Index -4"),
        (slice(2, 2), IndexError, "cannot be empty"),
        ((0, 0), TypeError, "jquant.take"),
        *((key, TypeError, "integer or a slice") for key in (1.0, True, None, ..., [0], "a")),
    ],
)
def test_a_bad_index_is_named(key, error, message):
    with pytest.raises(error, match=message):
        stacked(experts(None, None, None))[key]


def test_stacking_and_indexing_compile_once_for_all_matrices():
    matrix = experts(None)[0].pack()
    with compilations() as names:
        w = stack([matrix] * 40)
        assert len(list(w)) == 40
    assert len(names) <= 3


def test_unlike_weights_are_not_stacked():
    w = experts(None)[0].pack()
    assert joining.why_not_stackable([w.packed, w.packed]) is None
    with pytest.raises(ValueError, match="differ in their shapes"):
        stack([w, w.T])
    with pytest.raises(ValueError, match="differ in their encoding"):
        stack([w, random_floats(N, K, "nvfp4").pack()])
    with pytest.raises(ValueError, match="not empty"):
        stack([])
    with pytest.raises(ValueError, match="leading axes"):
        jquant.concatenate([w, stack([w] * 3)])


@pytest.mark.parametrize("n", [slow(N), 64])
def test_stacks_are_concatenated_matrix_by_matrix(n):
    weights = experts(None, "shuffled", "shuffled", n=n)
    w = stacked(weights)
    joined = jquant.concatenate([w, w])
    exact = np.stack([np.tile(weight.exact(), (2, 1)) for weight in weights])
    np.testing.assert_array_equal(joined.dequantize("float32"), exact.astype("f4"))
    if n == 64:
        for part in joining.split(joined.packed, [n, n]):
            jax.tree.map(np.testing.assert_array_equal, part, w.packed)


@pytest.mark.parametrize("encoding", ["int", *map(slow, FLOAT_ENCODINGS)])
def test_a_stack_is_rounded_as_its_matrices_are(encoding):
    dense = np.random.default_rng(0).standard_normal((2, N, K), "f4") * [[[1]], [[50]]]
    w = jquant.quantize(dense, encoding=encoding)
    for i, matrix in enumerate(dense):
        jax.tree.map(
            np.testing.assert_array_equal, w[i], jquant.quantize(matrix, encoding=encoding)
        )
    dense[1, 0, 0] = np.nan
    with pytest.raises(ValueError, match="NaN or infinity"):
        jquant.quantize(dense, encoding=encoding)


@eight_devices
@both_meshes
@pytest.mark.parametrize(
    ("spec", "order"),
    [slow(P("data", "model", None), None), (P("data", None, "model"), "shuffled")],
)
def test_a_sharded_stack_is_indexed(kind, spec, order):
    weights, mesh = experts(None, order), make_mesh(kind, (2, 3))
    w = stacked(weights).shard(NamedSharding(mesh, spec))
    assert (w.sharding.spec, w.packed.split.experts) == (spec, ("data",))
    assert w.packed.tiles.addressable_shards[0].data.size * 6 == w.packed.tiles.size
    assert_holds(w, weights)
    assert w[1].sharding.spec == P(*spec[1:])
    assert_same_codes(w[1], weights[1].pack())
    with pytest.raises(ValueError, match="Stack them first"):
        stack([w[1], w[1]])
    with pytest.raises(ValueError, match="2 weights do not divide among 3 devices"):
        w.shard(NamedSharding(mesh, P("model")))


@eight_devices
def test_a_stack_is_placed_by_the_first_side_that_divides():
    place, w = Placement(make_mesh(shape=(2, 3))), stacked(experts(None, None))
    for tensor in w, np.zeros(w.shape, "f4"):
        assert place("w", tensor, (0, 1)).sharding.spec == P(None, "model", None)
        assert place("w", tensor, (0, 2)).sharding.spec == P(None, None, "model")
    assert place("w", stacked(experts(None, None, None))).sharding.spec == P("model", None, None)


@pytest.mark.slow
@eight_devices
@both_meshes
def test_a_stack_of_part_tiles_is_sharded_over_an_abstract_mesh(kind):
    weights, mesh = experts(None, None), make_mesh(kind, (2, 3))
    target = NamedSharding(mesh.abstract_mesh, P("data", "model"))
    with jax.set_mesh(mesh):
        assert_holds(jax.jit(lambda w: w.shard(target))(stacked(weights)), weights)
