import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jquant
from tests.support.weights import random_activations, relative_error


@given(
    bits=st.sampled_from([2, 3, 4, 8]),
    group_size=st.sampled_from([None, 32, 128]),
    symmetric=st.booleans(),
    dtype=st.sampled_from(["float32", "float16", "bfloat16"]),
    spread=st.sampled_from([1e-6, 0.02, 300]),
    offset=st.sampled_from([0, 5]),
)
def test_each_weight_moves_by_at_most_half_a_step(
    bits, group_size, symmetric, dtype, spread, offset
):
    dense = ((random_activations(20, 200) + offset) * spread).astype(jnp.dtype(dtype))
    w = jquant.quantize(dense, bits=bits, group_size=group_size, symmetric=symmetric)
    assert w.dtype == ("bfloat16" if dtype == "bfloat16" else "float16")
    codes, scales, zeros, _ = (np.asarray(part, np.float64) for part in w.to_codes())
    dense, group = dense.astype(np.float64), np.arange(200) // (group_size or 200)
    error = (codes - zeros[:, group]) * scales[:, group] - dense
    assert (np.abs(error) <= 0.5001 * scales[:, group]).all()

    # The step is the least that covers the group, up to one 16-bit rounding.
    first = dense[:, group == 0]
    low, high = first.min(1).clip(max=0), first.max(1).clip(min=0)
    span = 2 * np.maximum(-low, high) if symmetric else high - low
    assert (scales[:, 0] <= span / (2**bits - 1) * (1 + 2**-7) + 2**-24).all()
    assert (zeros == 2 ** (bits - 1)).all() if symmetric else zeros.max() < 2**bits


@given(
    bits=st.sampled_from([2, 3, 4, 8]),
    symmetric=st.booleans(),
    dtype=st.sampled_from(["float32", "float16", "bfloat16"]),
    offset=st.sampled_from([0, 5]),
)
def test_rounding_again_and_again_changes_little(bits, symmetric, dtype, offset):
    rounds = [((random_activations(20, 200) + offset) * 0.02).astype(jnp.dtype(dtype))]
    for _ in range(11):
        w = jquant.quantize(rounds[-1], bits=bits, group_size=32, symmetric=symmetric)
        rounds.append(np.asarray(w.dequantize(dtype)))
    assert relative_error(rounds[-1], rounds[1]) < 0.01


@pytest.mark.parametrize("symmetric", [False, True])
def test_another_tools_grid_is_found(symmetric):
    """Its scales have any size, and its codes need not reach both ends."""
    rng = np.random.default_rng(0)
    zeros = np.full((20, 7), 8) if symmetric else rng.integers(4, 12, (20, 7))
    steps = np.round(rng.normal(0, 2, (20, 7, 32))).clip(-zeros[..., None], 15 - zeros[..., None])
    dense = (steps * rng.uniform(0.01, 0.02, (20, 7, 1)).astype("f2")).reshape(20, -1)[:, :200]
    w = jquant.quantize(np.float32(dense), group_size=32, symmetric=symmetric)
    np.testing.assert_allclose(w.dequantize("float32"), dense, rtol=2**-10)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_zero_stays_zero(dtype):
    dense = np.zeros((2, 64), jnp.dtype(dtype))
    dense[1, :3] = -1, 0.3, 2
    restored = np.asarray(jquant.quantize(dense, group_size=32).dequantize(jnp.float32))
    assert (restored[dense == 0] == 0).all()


def test_quantize_under_jit():
    dense = random_activations(20, 200)
    restored = jax.jit(lambda d: jquant.quantize(d, bits=8).dequantize(jnp.float32))(dense)
    np.testing.assert_allclose(restored, dense, atol=np.ptp(dense) / 255 / 2)


@pytest.mark.parametrize(
    ("dense", "error", "message"),
    [
        (np.float32([[1, np.nan]]), ValueError, "NaN or infinity"),
        (np.float32([[1, np.inf]]), ValueError, "NaN or infinity"),
        (np.float32([[1, 1e9]]), ValueError, "too large for float16 scales"),
        (np.ones(4, "f4"), ValueError, r"must be a matrix .* got \[4\]"),
        (np.ones((4, 4), "i4"), TypeError, "floating-point; got int32"),
    ],
)
def test_bad_weights_are_named(dense, error, message):
    with pytest.raises(error, match=message):
        jquant.quantize(dense)


def test_a_gradient_through_rounding_is_refused():
    def total(dense):
        return jquant.quantize(dense).dequantize(jnp.float32).sum()

    with pytest.raises(TypeError, match="have no gradient"):
        jax.grad(total)(random_activations(20, 200))
