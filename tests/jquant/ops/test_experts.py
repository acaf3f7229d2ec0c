"""`ragged_dot` and `moe` on one device, on the jnp path."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from jquant.ops.experts import moe, ragged_dot
from tests.support.compiling import compilations
from tests.support.experts import (
    CLAMPED,
    Layer,
    assert_is_gradient,
    exact_moe,
    exact_ragged_dot,
    random_stack,
    routed_tokens,
)
from tests.support.floats import FLOAT_ENCODINGS
from tests.support.weights import TOLERANCE, random_activations

EXPERTS, HIDDEN, WIDTH, ROWS = 4, 96, 40, 60


@pytest.fixture(scope="module")
def layer():
    """Each expert has an act-order of its own."""
    return Layer.random(EXPERTS, HIDDEN, WIDTH, group_size=32, order="shuffled")


def assert_close(got, want, products=1):
    assert np.linalg.norm(got - want) <= products * TOLERANCE[got.dtype.name] * np.linalg.norm(want)


@given(st.lists(st.integers(0, ROWS), min_size=EXPERTS, max_size=EXPERTS))
@example([0, 0, 0, 0])
@example([0, 0, ROWS, ROWS])
@example([0, 0, 0, ROWS])
def test_ragged_dot_with_any_sizes(layer, ends):
    sizes, x = np.diff(sorted(ends), prepend=0), random_activations(ROWS, HIDDEN)
    y = ragged_dot(x, layer.gate.mT, sizes)
    assert_close(y, exact_ragged_dot(x, layer.exact[0][:, :WIDTH], sizes))


def test_other_sizes_compile_nothing(layer):
    x = random_activations(ROWS, HIDDEN)
    ragged_dot(x, layer.gate.mT, [1, 2, 3, 4])
    with compilations() as names:
        ragged_dot(x, layer.gate.mT, [50, 0, 0, 10])
    assert not names


def test_traced_sizes_are_cut_off_at_the_rows(layer):
    x, product = random_activations(ROWS, HIDDEN), jax.jit(ragged_dot)
    for sizes, meant in ([9, -5, 70, 3], [9, 0, 51, 0]), ([2**31 - 1] * 4, [ROWS, 0, 0, 0]):
        y = product(x, layer.gate.mT, np.array(sizes))
        assert_close(y, exact_ragged_dot(x, layer.exact[0][:, :WIDTH], meant))


@pytest.mark.parametrize(
    ("encoding", "options", "n", "k", "rows", "dtype"),
    [
        ("fp8", {}, 70, 200, 5, "float16"),
        ("nvfp4", {}, 70, 160, 40, "float32"),
        ("mxfp4", {}, 64, 2880, 5, "bfloat16"),
        ("int", {"bits": 3, "group_size": 64}, 704, 64, 40, "bfloat16"),
        *(
            pytest.param(encoding, {}, n, k, rows, "float32", marks=pytest.mark.slow)
            for encoding in ("int", *FLOAT_ENCODINGS)
            for n, k, rows in ((2880, 704, 5), (704, 2880, 90))
        ),
    ],
)
def test_encodings_and_widths(encoding, options, n, k, rows, dtype):
    w, exact = random_stack(3, n, k, encoding, **options)
    x, sizes = random_activations(rows, k, dtype=dtype), [rows - 3, 0, 2]
    y = ragged_dot(x, w.mT, sizes)
    assert y.dtype == dtype
    assert_close(y, exact_ragged_dot(x, exact, sizes))


def run(layer, x, ids, weights, **options):
    return moe(x, (layer.gate, layer.up), layer.down, ids, weights, **options)


def test_moe_with_biases_and_any_routing(layer):
    x, ids, weights = routed_tokens(30, HIDDEN, EXPERTS)
    options = {"activation": CLAMPED, **layer.biases}
    traced = jax.jit(functools.partial(run, layer, **options))
    strays = np.resize([0, -1, 4, 3, 2**31 - 1, -(2**31), 1], ids.shape)
    results = [traced(x, routing, weights) for routing in (ids, np.full_like(ids, 2), strays)]
    for y, routing in zip(results, (ids, np.full_like(ids, 2), strays), strict=True):
        assert_close(y, exact_moe(x, *layer.exact, routing, weights, **options), products=2)

    # Other tokens move this one's rows to other places in other tiles, and may be NaN.
    others = np.full_like(x, np.nan), np.broadcast_to(ids[20], ids.shape).copy(), weights.copy()
    for array, mine in zip(others, (x, ids, weights), strict=True):
        array[27] = mine[20]
    np.testing.assert_array_equal(traced(*others)[27], results[0][20])


@pytest.mark.parametrize(("dtype", "tokens"), [("float32", 30), ("bfloat16", 2)])
def test_dense_stacks(layer, dtype, tokens):
    x, ids, weights = routed_tokens(tokens, HIDDEN, EXPERTS)
    gate_up, down = (w.astype(jnp.dtype(dtype)) for w in layer.exact)
    want = exact_moe(x, gate_up.astype("f8"), down.astype("f8"), ids, weights, "gelu")
    assert_close(moe(x, gate_up, down, ids, weights, activation="gelu"), want, products=2)


def test_batch_invariance(layer):
    x, ids, weights = routed_tokens(30, HIDDEN, EXPERTS)
    stacks = layer.exact[0].astype("f4"), layer.down
    many, one = (
        moe(x[some], *stacks, ids[some], weights[some], batch_invariant=True)
        for some in (slice(None), slice(7, 8))
    )
    assert_close(many, exact_moe(x, *layer.exact, ids, weights), products=2)
    np.testing.assert_array_equal(many[7:8], one)


def test_no_tokens(layer):
    x, ids, weights = routed_tokens(0, HIDDEN, EXPERTS)
    assert run(layer, x, ids, weights).shape == (0, HIDDEN)
    assert ragged_dot(x, layer.gate.mT, [0] * EXPERTS).shape == (0, WIDTH)


def test_gradients(layer):
    x, ids, weights = routed_tokens(5, HIDDEN, EXPERTS)
    ids[0, 1], direction = -1, random_activations(*x.shape, seed=5)
    gate, up, _ = layer.dense()

    def loss(x, weights, up, biases):
        y = moe(x, (layer.gate, up), layer.down, jnp.asarray(ids) + 0, weights, **biases)
        return (y * direction).sum()

    def exact_loss(x, weights, up, biases):
        stacks = np.concatenate([gate, up], axis=1), layer.exact[1]
        return (exact_moe(x, *stacks, ids, weights, **biases) * direction).sum()

    arguments = x, weights, up, layer.biases
    gradients = jax.jit(jax.grad(jax.checkpoint(loss), range(4)))(*arguments)
    assert_is_gradient(gradients, exact_loss, arguments)


def test_no_dense_stack_is_made_in_either_direction(layer):
    def with_experts(count):
        stacks = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct((count, *leaf.shape[1:]), leaf.dtype),
            ((layer.gate, layer.up), layer.down),
        )
        x, ids, weights = routed_tokens(16, HIDDEN, count)
        gradient = jax.grad(lambda x, stacks: moe(x, *stacks, ids, weights).sum())
        return jax.jit(gradient).lower(x, stacks).as_text()

    text = with_experts(200)
    shapes = re.findall(r"tensor<([\dx]+)xf32>", text)
    largest = max(np.prod(list(map(int, shape.split("x")))) for shape in shapes)
    assert largest < 8 * HIDDEN * WIDTH


def test_vmap_and_scan(layer):
    x, sizes = random_activations(2, 6, HIDDEN), np.array([[1, 0, 3, 2], [0, 5, 0, 0]])
    both = jax.tree.map(lambda *leaves: np.stack(leaves), layer.gate, layer.up)

    @jax.jit
    def mapped_and_scanned(x, w, sizes):
        scanned = jax.lax.map(lambda each: ragged_dot(*each), (x, w, sizes))
        return jax.vmap(ragged_dot)(x, w, sizes), scanned

    want = np.stack(list(map(exact_ragged_dot, x, np.split(layer.exact[0], 2, axis=1), sizes)))
    for y in mapped_and_scanned(x, both.mT, sizes):
        assert_close(y, want)


def test_ragged_dot_names_what_is_wrong(layer):
    x, w, sizes = random_activations(6, HIDDEN), layer.gate, [1, 2, 3, 0]
    for arguments, error, message in [
        ((x, w.mT, [3, 3, 1, 0]), ValueError, "add up to 7, but x has only 6"),
        ((x, w.mT, [3, -1, 1, 0]), ValueError, r"group_sizes must lie in 0\.\.6"),
        ((x, w.mT, [2**32, 0, 0, 0]), ValueError, r"group_sizes must lie in 0\.\.6"),
        ((x, w.mT, [3, 3]), ValueError, "one for each expert"),
        ((x, w.mT, [1.0] * 4), TypeError, "must be integers"),
        ((x, w, sizes), ValueError, r"write ragged_dot\(x, w\.mT"),
        ((x, w[0].T, sizes), ValueError, "must be a stack"),
        ((x[:, 1:], w.mT, sizes), ValueError, "96 features"),
        ((x, layer.exact[1], sizes), TypeError, r"jax\.lax\.ragged_dot"),
    ]:
        with pytest.raises(error, match=message):
            ragged_dot(*arguments)
    any_rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"rows, {HIDDEN}"), x.dtype)
    with pytest.raises(ValueError, match="needs a fixed size"):
        jax.eval_shape(lambda x: ragged_dot(x, w.mT, sizes), any_rows)


def test_moe_names_what_is_wrong(layer):
    x, ids, weights = routed_tokens(3, HIDDEN, EXPERTS)
    good = {"x": x, "gate_up": (layer.gate, layer.up), "down": layer.down}
    good |= {"expert_ids": ids, "expert_weights": weights}
    for change, error, message in [
        ({"expert_ids": ids + 3}, ValueError, r"expert_ids must lie in 0\.\.3"),
        ({"expert_ids": ids[:2]}, ValueError, "a row for each token"),
        ({"expert_weights": weights[:, :1]}, ValueError, "as expert_ids"),
        ({"gate_up": layer.gate}, ValueError, r"gate_up must be \[4, 80, 96\]"),
        ({"gate_up": [layer.gate] * 3}, ValueError, "or a pair"),
        ({"down": layer.down.mT}, ValueError, r"pass down, not down\.mT"),
        ({"down_bias": np.ones(HIDDEN)}, ValueError, r"down_bias must be \[4, 96\]"),
        ({"activation": "relu"}, ValueError, "got 'relu'"),
        ({"down_spec": "model"}, TypeError, "PartitionSpec"),
        ({"implementation": "cuda"}, ValueError, "implementation must be"),
        ({"x": ids}, TypeError, "x must be floating-point"),
    ]:
        with pytest.raises(error, match=message):
            moe(**good | change)
