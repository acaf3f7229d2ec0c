"""The options of `matmul` that a decoder uses, and `concatenate`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jquant
from tests.support.fusion import TOLERANCE, exact, random_steps
from tests.support.weights import random_activations, random_weight, relative_error

ALL = "norm bias gated residual"
WEIGHT = random_weight(128, 128)


@pytest.fixture(params=[False, True], ids=["composed", "handed to the GEMM"])
def implementation(request):
    """Off a GPU, the second route ends in the GEMM's jnp path, but keeps its own rules."""
    return None if request.param else "xla"


@pytest.mark.parametrize(
    ("names", "leading", "n", "order", "dtype"),
    [
        ("norm", (), 70, None, "float32"),
        ("norm offset", (2,), 70, None, "bfloat16"),
        ("bias residual", (2, 3), 70, None, "float16"),
        ("gated", (9,), 70, None, "bfloat16"),
        ("bias gated=gelu", (2,), 70, None, "float32"),
        ("gated=clamped", (2,), 70, None, "float32"),
        (ALL, (1, 2), 128, "shuffled", "float32"),
    ],
)
def test_steps_match_float64(names, leading, n, order, dtype, implementation):
    weight = random_weight(n, 200, group_size=32, order=order)
    x, steps = (
        random_activations(*leading, 200, dtype=dtype),
        random_steps(names, leading, 200, n, dtype),
    )
    y = jquant.matmul(x, weight.pack().T, **steps, implementation=implementation)
    assert y.dtype == x.dtype
    assert relative_error(y, exact(x, weight.exact(), **steps)) < TOLERANCE[dtype]


def test_no_rows(implementation):
    steps = random_steps(ALL, (0,), 128, 128, "f4")
    y = jquant.matmul(np.ones((0, 128)), WEIGHT.pack().T, **steps, implementation=implementation)
    assert y.shape == (0, 64)


def test_gradients_reach_every_dense_operand(implementation):
    steps = random_steps(ALL, (2,), 128, 128, "f4")
    static = {name: steps.pop(name) for name in ("gated", "epsilon")}
    operands = steps | {"x": random_activations(2, 128)}

    def loss(operands, w):
        return jquant.matmul(w=w.T, **operands, **static, implementation=implementation).sum()

    gradients = jax.jit(jax.grad(loss))(operands, WEIGHT.pack())
    for name, value in operands.items():
        nudge = 1e-6 * random_activations(*value.shape, dtype="f4", seed=9).astype("f8")
        low, high = (
            exact(weight=WEIGHT.exact(), **operands | {name: value + side * nudge}, **static).sum()
            for side in (-1, 1)
        )
        assert np.vdot(gradients[name], nudge) == pytest.approx((high - low) / 2, rel=1e-4), name


def test_vmap_over_rows_and_biases(implementation):
    x, biases = random_activations(3, 128), random_activations(3, 128, seed=5)
    steps, w = random_steps("norm gated", (), 128, 128, "f4"), WEIGHT.pack()
    f = functools.partial(jquant.matmul, w=w.T, **steps, implementation=implementation)
    y = jax.vmap(lambda x, bias: f(x, bias=bias))(x, biases)
    assert relative_error(y, exact(x, WEIGHT.exact(), bias=biases, **steps)) < TOLERANCE["float32"]


@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
@pytest.mark.parametrize("spec", [jax.P("model"), jax.P(None, "model")], ids=str)
def test_steps_around_a_sharded_weight(spec, axis_type):
    kinds = (getattr(jax.sharding.AxisType, axis_type),)
    mesh = jax.make_mesh((2,), ("model",), kinds, devices=jax.devices("cpu")[:2])
    weight, x = random_weight(200, 256), random_activations(2, 256)
    steps = random_steps(ALL, (2,), 256, 200, "f4")
    y = jquant.matmul(x, weight.pack().shard(jax.NamedSharding(mesh, spec)).T, **steps)
    assert relative_error(y, exact(x, weight.exact(), **steps)) < TOLERANCE["float32"]


@pytest.mark.parametrize(
    ("implementation", "dtype"),
    [("xla", "float32"), pytest.param("mosaic_gpu", "float16", marks=pytest.mark.gpu)],
)
@pytest.mark.parametrize("k", [256, 1100])
def test_batch_invariance_covers_the_steps(k, implementation, dtype):
    weight, x = random_weight(128, k), random_activations(40, k, dtype=dtype)
    steps = random_steps(ALL, (40,), k, 128, dtype)
    options = {"batch_invariant": True, "implementation": implementation}

    def rows(at):
        own = steps | {"residual": steps["residual"][at]}
        return np.asarray(jquant.matmul(x[at], weight.pack().T, **own, **options))

    whole = rows(slice(None))
    assert relative_error(whole, exact(x, weight.exact(), **steps)) < TOLERANCE[dtype]
    for at in slice(17, 18), slice(5, 18):
        np.testing.assert_array_equal(rows(at), whole[at])


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ({"norm": np.ones(127)}, r"norm must be \[128\].*got \[127\]"),
        ({"bias": np.ones((1, 65))}, r"bias must be \[65\]"),
        ({"bias": np.ones(65, int)}, "bias must be floating-point"),
        ({"residual": np.ones(65)}, r"residual must be \[2, 65\]"),
        ({"gated": True}, "two halves, but w has 65"),
        ({"gated": "relu"}, "or a ClampedSwiGLU; got 'relu'"),
        ({"epsilon": -1.0}, "epsilon must be a Python number, 0 or more; got -1.0"),
        ({"norm_offset": np.ones(1)}, "norm_offset must be a finite Python number"),
        ({"epsilon": None}, "epsilon must be a Python number"),
    ],
)
def test_wrong_steps_are_named(steps, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jquant.matmul(np.ones((2, 128)), random_weight(65, 128).pack().T, **steps)


@given(
    sizes=st.sampled_from([(64,), (128, 64, 30), (30, 64)]),
    order=st.sampled_from([None, "shuffled"]),
    seed=st.integers(0, 99),
)
def test_concatenate_changes_no_value(sizes, order, seed):
    parts = [random_weight(n, 96, 3, 32, order=order, seed=seed + n) for n in sizes]
    for part in parts:
        part.g_idx = parts[0].g_idx
    joined = jquant.concatenate(part.pack() for part in parts)
    want = np.concatenate([part.exact() for part in parts]).astype("f4")
    np.testing.assert_array_equal(joined.dequantize(jnp.float32), want)


def test_what_cannot_be_concatenated_is_named():
    w, shuffled = WEIGHT.pack(), random_weight(128, 128, group_size=32, order="shuffled").pack()
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "model")
    for weights, message in (
        ([], "not empty"),
        (w, "takes a list of weights"),
        ([w, np.ones((2, 128))], "joins QuantizedArrays; got ndarray"),
        ([w, w.T], r"not w\.T"),
        ([w, shuffled], "groups of 128.*groups of 32.*differ"),
        ([shuffled, random_weight(128, 128, group_size=32).pack()], "different orders"),
        ([w.shard(jax.NamedSharding(mesh, jax.P("model")))] * 2, "shard the result"),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            jquant.concatenate(weights)
    with pytest.raises(ValueError, match="under jit"):
        jax.jit(jquant.concatenate)([shuffled, shuffled])
