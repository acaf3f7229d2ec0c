"""`dequant_gather` against NumPy, on the jnp path and on a GPU."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pallas_kernels import dequant_gather
from tests.support.paths import both_paths
from tests.support.stored import table_case


@both_paths
@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("group_size", [2048, 256])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_dequant_gather_is_bit_equal_to_numpy(bits, group_size, dtype, implementation):
    packed, scales, table = table_case(1000, 2048, bits, group_size, dtype)
    for count in 1, 17, 4096:
        ids = np.random.default_rng(count).integers(0, 1000, count)
        rows = dequant_gather(ids, packed, scales, 2048, bits, implementation=implementation)
        assert rows.dtype == dtype
        assert np.asarray(rows).tobytes() == table[ids].tobytes()


@both_paths
@given(
    bits=st.sampled_from([2, 3, 4, 8]),
    group_size=st.sampled_from([3, 4, 16, 50, 64]),
    groups=st.integers(1, 9),
    dtype=st.sampled_from(["float32", "float16", "bfloat16"]),
)
def test_dequant_gather_with_any_shape_and_ids(bits, group_size, groups, dtype, implementation):
    hidden = group_size * groups
    packed, scales, table = table_case(10, hidden, bits, group_size, dtype)
    ids = np.array([[0, 9, -1, -10], [10, -11, 2**32, 2**31]])
    rows = np.asarray(
        dequant_gather(ids, packed, scales, hidden, bits, implementation=implementation)
    )
    assert rows[0].tobytes() == table[ids[0]].tobytes()
    assert np.isnan(rows[1].astype("f4")).all()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"num_bits": 5}, ValueError, "num_bits must be"),
        ({"hidden": 128}, ValueError, r"weight_packed must be \[vocab, 16\]"),
        ({"weight_packed": np.ones((10, 8), "f4")}, TypeError, "weight_packed must be int32"),
        ({"weight_scale": np.ones((10, 3), "f4")}, ValueError, "groups divides hidden=64"),
        ({"weight_scale": np.ones((9, 1), "f4")}, ValueError, r"weight_scale must be \[10, "),
        ({"ids": np.ones(2)}, TypeError, "ids must be integers"),
    ],
)
def test_dequant_gather_names_a_bad_argument(change, error, message):
    packed, scales, _ = table_case(10, 64, 4, 64, "float32")
    good = {
        "ids": [0],
        "weight_packed": packed,
        "weight_scale": scales,
        "hidden": 64,
        "num_bits": 4,
    }
    with pytest.raises(error, match=message):
        dequant_gather(**good | change)
