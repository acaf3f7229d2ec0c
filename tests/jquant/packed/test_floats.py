"""FP8, NVFP4, MXFP4 and NF4 weights do all that integer ones do."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jquant
from jquant import QuantizedArray
from tests.support.floats import FLOAT_ENCODINGS, random_floats
from tests.support.weights import TOLERANCE, random_activations, random_weight, relative_error

each_encoding = pytest.mark.parametrize("encoding", FLOAT_ENCODINGS)


def assert_holds(w, exact):
    np.testing.assert_allclose(w.dequantize("float32"), exact, rtol=1e-6)


@each_encoding
def test_weights_are_exact_on_every_jnp_path(encoding):
    weight = random_floats(70, 200, encoding)
    w, exact, ids = weight.pack(), weight.exact(), np.array([69, 0, -3, 64, 31])
    assert w.encoding == encoding
    assert_holds(w, exact)
    rows = jquant.take(w, ids, dtype="float32", implementation="xla")
    np.testing.assert_array_equal(rows, np.asarray(w.dequantize("float32"))[ids])
    for m in 2, 20:
        x = random_activations(m, 200)
        assert relative_error(x @ w.T, x.astype("f8") @ exact.T) < TOLERANCE["float32"]
    back = w.to_codes()
    np.testing.assert_array_equal(back.codes, weight.codes)
    assert np.asarray(back.scales).tobytes() == weight.scales.tobytes()
    assert (back.scales.dtype, back.global_scale) == (weight.scales.dtype, weight.global_scale)


@settings(max_examples=4)
@given(st.sampled_from(["fp8", "nf4"]), st.sampled_from([None, 16, 24, 256]), st.integers(1, 300))
def test_any_group_size_fits_fp8_and_nf4(encoding, group_size, k):
    weight = random_floats(5, k, encoding, group_size, "bfloat16")
    assert_holds(weight.pack(), weight.exact())


@pytest.mark.parametrize(
    ("encoding", "bits"), [("fp8", 8.25), ("nvfp4", 4.5 + 1 / 32), ("mxfp4", 4.25), ("nf4", 4.5)]
)
def test_the_bits_of_a_weight(encoding, bits):
    assert 8 * jax.eval_shape(random_floats(64, 256, encoding).pack).nbytes == bits * 64 * 256


@pytest.mark.parametrize("sizes", [(64, 64), (24, 40), (20, 50)])
def test_joined_nvfp4_weights_keep_their_own_global_scales(sizes):
    parts = [random_floats(n, 48, "nvfp4", seed=seed) for seed, n in enumerate(sizes)]
    joined = jquant.concatenate([part.pack() for part in parts])
    assert_holds(joined, np.concatenate([part.exact() for part in parts]))
    wanted = np.repeat([part.global_scale for part in parts], sizes)
    np.testing.assert_array_equal(joined.to_codes().global_scale, wanted)


def test_only_one_encoding_is_joined():
    weights = random_floats(64, 64, "nf4").pack(), random_weight(64, 64, 4, 64, "float32").pack()
    with pytest.raises(ValueError, match="differ in their inputs, encoding"):
        jquant.concatenate(weights)


@each_encoding
def test_sharding_cuts_inside_tiles(encoding):
    parts = [
        random_floats(n, 192, encoding, *[32] * (encoding != "nvfp4"), seed=n) for n in (16, 24)
    ]
    w, exact = jquant.concatenate([p.pack() for p in parts]), np.vstack([p.exact() for p in parts])
    mesh = jax.sharding.Mesh(np.reshape(jax.devices("cpu")[:4], (2, 2)), ("a", "b"))
    sharded, x = w.shard(NamedSharding(mesh, P("a", "b"))), random_activations(2, 192)
    assert relative_error(x @ sharded.T, x.astype("f8") @ exact.T) < TOLERANCE["float32"]
    np.testing.assert_array_equal(sharded.to_codes().codes, np.vstack([p.codes for p in parts]))


@pytest.mark.parametrize("encoding", ["nvfp4", "mxfp4"])
def test_gradients_stacks_and_fused_ops(encoding):
    weights = [random_floats(64, 96, encoding, seed=seed) for seed in range(2)]
    stack = jax.tree.map(lambda *leaves: jnp.stack(leaves), *(w.pack() for w in weights))
    x, bias = random_activations(96), random_activations(64)
    gradient = jax.grad(lambda x, w: jquant.matmul(x, w.T, bias=bias).sum())
    got = jax.jit(jax.vmap(gradient, (None, 0)))(x, stack)
    assert relative_error(got, [w.exact().sum(0) for w in weights]) < TOLERANCE["float32"]


@each_encoding
def test_stored_weights_say_that_they_need_layout_2(encoding):
    w = random_floats(70, 200, encoding).pack()
    arrays, description = w.to_stored()
    assert description["layout_version"] == 2
    again = QuantizedArray.from_stored(arrays, json.loads(json.dumps(description)))
    assert jax.tree.structure(again) == jax.tree.structure(w)
    with pytest.raises(ValueError, match="encoding must be one of"):
        QuantizedArray.from_stored(arrays, description | {"encoding": "fp6"})


def test_an_exported_program_takes_them():
    weight, x = random_floats(8, 32, "nvfp4"), random_activations(1, 32)
    exported = jax.export.export(jax.jit(lambda x, w: x @ w.T))(x, weight.pack())
    y = jax.export.deserialize(exported.serialize()).call(x, weight.pack())
    assert relative_error(y, x.astype("f8") @ weight.exact().T) < TOLERANCE["float32"]


@pytest.mark.parametrize(
    ("encoding", "part", "byte", "message"),
    [
        ("fp8", "codes", 0x7F, "codes holds E4M3's NaN"),
        ("fp8", "codes", 0xFF, "codes holds E4M3's NaN"),
        ("nf4", "codes", 16, "codes must"),
        ("nvfp4", "scales", 0x7F, "negative number or NaN"),
        ("nvfp4", "scales", 0x81, "negative number or NaN"),
        ("mxfp4", "scales", 0xFF, "negative number or NaN"),
    ],
)
def test_bytes_that_are_no_weights_are_refused(encoding, part, byte, message):
    weight = random_floats(4, 64, encoding)
    getattr(weight, part).view(np.uint8)[3, 1] = byte
    with pytest.raises(ValueError, match=message):
        weight.pack()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"group_size": 32}, ValueError, "has groups of 16"),
        ({"global_scale": np.ones(3)}, ValueError, "one for each output"),
        ({"scales": np.ones((4, 4), "f4")}, TypeError, "float8_e4m3fn"),
        ({"encoding": "nf4"}, ValueError, "global_scale belongs to"),
        ({"encoding": "FP4"}, ValueError, "encoding must be one of"),
    ],
)
def test_arguments_that_do_not_suit_the_encoding(change, error, message):
    with pytest.raises(error, match=message):
        dataclasses.replace(random_floats(4, 64, "nvfp4"), **change).pack()
