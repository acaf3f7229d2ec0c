import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jquant import QuantizedArray
from tests.support.weights import bit_stream, random_weight


@given(
    n=st.integers(1, 130),
    k=st.integers(1, 300),
    bits=st.sampled_from([2, 3, 4, 8]),
    group_size=st.sampled_from([None, 16, 24, 32, 64, 128, 256]),
    scale_dtype=st.sampled_from(["float16", "bfloat16", "float32"]),
    order=st.sampled_from([None, "shuffled", "uneven"]),
)
def test_packing_loses_nothing(n, k, bits, group_size, scale_dtype, order):
    weight = random_weight(n, k, bits, group_size, scale_dtype, order)
    w = weight.pack()
    assert (w.shape, w.bits, w.group_size, w.dtype) == ((n, k), bits, group_size, scale_dtype)
    np.testing.assert_array_equal(w.dequantize(jnp.float32), weight.exact().astype(np.float32))
    codes, scales, zeros, g_idx = w.to_codes()
    np.testing.assert_array_equal(codes, weight.codes)
    np.testing.assert_array_equal(scales, weight.scales)
    np.testing.assert_array_equal(zeros, weight.zeros)
    consecutive = np.arange(k) // (group_size or k)
    np.testing.assert_array_equal(consecutive if g_idx is None else g_idx, weight.g_idx)


@pytest.mark.parametrize(("bits", "order"), [(2, None), (3, "shuffled"), (4, None), (8, None)])
def test_from_words_reads_bit_streams(bits, order):
    weight = random_weight(70, 200, bits, 64, order=order)
    words = np.asfortranarray(bit_stream(weight.codes, bits))
    w = QuantizedArray.from_words(
        words,
        weight.scales,
        weight.zeros,
        in_features=200,
        bits=bits,
        group_size=64,
        g_idx=weight.g_idx,
    )
    np.testing.assert_array_equal(w.dequantize(jnp.float32), weight.exact())


def test_a_weight_packed_in_several_blocks():
    weight = random_weight(4300, 1100)
    w = weight.pack()
    np.testing.assert_array_equal(w.dequantize(jnp.float32), weight.exact())
    np.testing.assert_array_equal(w.to_codes().codes, weight.codes)


def test_layout_version_1_is_as_documented():
    """Stored weights depend on these positions: they change only with the layout version."""
    weight = random_weight(128, 256, group_size=64)
    arrays, description = weight.pack().to_stored()
    assert description["layout_version"] == 1
    tile = np.asarray(arrays["tiles"])[1, 1]
    row, k = np.indices((64, 128))
    j, lane, odd = k // 8, k // 2 % 4, k % 2
    codes = tile[16 * row + 4 * lane + j // 4] >> (16 * odd + 4 * (j % 4)) & 15
    np.testing.assert_array_equal(codes, weight.codes[64:, 128:])
    np.testing.assert_array_equal(tile[1024:1088].view("f2"), weight.scales[64:, 2:].ravel())
    np.testing.assert_array_equal(tile[1088:].view("u1"), weight.zeros[64:, 2:].ravel())


@pytest.mark.parametrize("order", [None, "shuffled"])
def test_stored_form_round_trips(order):
    weight = random_weight(70, 200, 4, 64, order=order)
    arrays, description = weight.pack().to_stored()
    w = QuantizedArray.from_stored(jax.device_get(arrays), json.loads(json.dumps(description)))
    np.testing.assert_array_equal(w.dequantize(jnp.float32), weight.exact())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layout_version": 2}, "layout version 2: .*encoding"),
        ({"layout_version": 3}, "layout version 3"),
        ({"shape": [200, 200]}, "tiles must be"),
        ({"bits": 5}, "bits"),
        ({"stride": None}, "malformed"),
        ({"ordered": False, "stride": 128}, "contradicts"),
        ({"shape": [70, 199]}, "each of its 199 inputs"),
    ],
)
def test_an_unsound_stored_form_is_refused(change, message):
    arrays, description = random_weight(70, 200, 4, 64, order="shuffled").pack().to_stored()
    with pytest.raises(ValueError, match=message):
        QuantizedArray.from_stored(arrays, description | change)


def test_zeros_default_to_the_middle_code():
    w = QuantizedArray.from_codes([[0, 8, 15]], np.float16([[0.5]]), bits=4, group_size=None)
    np.testing.assert_array_equal(w.dequantize(), np.float16([[-4, 0, 3.5]]), strict=True)


def test_transpose_size_and_repr():
    weight = random_weight(128, 256)
    w = weight.pack()
    assert w.T.shape == (256, 128)
    assert w.T.T.shape == w.shape
    np.testing.assert_array_equal(w.T.dequantize(jnp.float32), weight.exact().T)
    assert w.nbytes == 128 * 256 // 2 + 128 * 2 * 3
    assert repr(w) == "QuantizedArray([128, 256], 4 bits, groups of 128, float16 scales, 0.0172 MB)"
    assert "4 bits" in repr(jax.tree.map(lambda _: None, w))


def test_nothing_dequantizes_by_accident():
    w = random_weight(128, 256).pack()
    assert all(jnp.issubdtype(leaf.dtype, jnp.integer) for leaf in jax.tree.leaves(w))
    with pytest.raises(TypeError, match="dequantize"):
        np.asarray(w)
    with pytest.raises(TypeError):
        jnp.ones(w.shape) + w


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"bits": 5}, ValueError, "bits must be one of"),
        ({"group_size": 0}, ValueError, "group_size"),
        ({"codes": np.full((4, 64), 16)}, ValueError, r"codes must lie in 0\.\.15"),
        ({"codes": np.full((4, 64), -1)}, ValueError, r"codes must lie in 0\.\.15"),
        ({"codes": np.zeros((4, 64))}, TypeError, "codes must be integers"),
        ({"codes": np.zeros(64, int)}, ValueError, "codes must be a matrix"),
        ({"scales": np.ones((2, 4), "f2")}, ValueError, r"scales must be \[4, 2\]"),
        ({"scales": np.ones((4, 2), int)}, TypeError, "scales must be one of"),
        ({"zeros": np.full((4, 2), 17)}, ValueError, r"zeros must lie in 0\.\.16"),
        ({"g_idx": np.full(64, 2)}, ValueError, r"g_idx must lie in 0\.\.1"),
        ({"g_idx": np.zeros(63, int)}, ValueError, r"g_idx must be \[64\]"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    good = {"codes": np.zeros((4, 64), int), "scales": np.ones((4, 2), "f2")}
    with pytest.raises(error, match=message):
        QuantizedArray.from_codes(**good | {"bits": 4, "group_size": 32} | change)
