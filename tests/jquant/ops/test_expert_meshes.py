"""`ragged_dot` and `moe` with stacks that are split over a mesh."""

import functools

import jax
import numpy as np
import pytest
from jax import P
from jax.sharding import NamedSharding

from jquant.array import QuantizedArray, concatenate
from jquant.ops.experts import moe, ragged_dot
from tests.support.experts import (
    Layer,
    assert_is_gradient,
    exact_moe,
    exact_ragged_dot,
    routed_tokens,
)
from tests.support.meshes import AUTO, EXPLICIT, eight_devices, make_mesh, traffic
from tests.support.weights import TOLERANCE, random_activations, relative_error

pytestmark = eight_devices

EXPERTS, HIDDEN, WIDTH, TOKENS = 4, 128, 128, 14
BY_EXPERT, OUTPUTS, INPUTS = P("model"), P(None, "model"), P(None, None, "model")
SPLITS = {  # The specs of the first stacks, and of down.
    "expert": (BY_EXPERT, BY_EXPERT),
    "width": (OUTPUTS, INPUTS),
    "both": (P("data", "model"), P("data", None, "model")),
    "hidden": (INPUTS, OUTPUTS),
    "down whole": (OUTPUTS, P()),
}
KINDS = {"auto": AUTO, "explicit": EXPLICIT}


@functools.cache
def layer_of(form):
    order = "shuffled" if form == "act-order" else None
    return Layer.random(EXPERTS, HIDDEN, WIDTH, group_size=32, order=order)


def placed(w, mesh, spec):
    place = QuantizedArray.shard if isinstance(w, QuantizedArray) else jax.device_put
    return place(w, NamedSharding(mesh, spec))


def stacks_on(mesh, split, form):
    layer = layer_of("act-order" if form == "act-order" else "pair")
    *first, down = layer.dense() if "dense" in form else (layer.gate, layer.up, layer.down)
    first = concatenate(first) if form == "joined" else tuple(first)
    down = layer.dense()[-1] if form == "mixed" else down
    is_stack = lambda w: isinstance(w, QuantizedArray)  # noqa: E731
    first = jax.tree.map(lambda w: placed(w, mesh, SPLITS[split][0]), first, is_leaf=is_stack)
    return layer, (first, placed(down, mesh, SPLITS[split][1]))


def run_moving_no_weight(f, *args):
    """No array that crosses devices is packed, or as large as one device's share of a stack."""
    compiled = jax.jit(f).lower(*args).compile()
    for dtype, shape in traffic(compiled):
        assert dtype != "u32" and np.prod(shape) < EXPERTS * HIDDEN * WIDTH // 8, (dtype, shape)
    return compiled(*args)


def cases(every, quick):
    return [pytest.param(*case, marks=() if case in quick else pytest.mark.slow) for case in every]


@pytest.mark.parametrize(
    ("kind", "split", "form"),
    cases(
        [
            (kind, split, form)
            for kind in KINDS
            for split in SPLITS
            for form in ("pair", "joined", "act-order", "mixed", "dense")
            if split != "hidden" or form not in ("mixed", "dense")
            if split != "down whole" or form != "dense"
        ],
        quick=[("explicit", "width", "act-order"), ("auto", "expert", "dense")],
    ),
)
def test_moe(kind, split, form):
    layer, stacks = stacks_on(make_mesh(KINDS[kind]), split, form)
    x, ids, weights = routed_tokens(TOKENS, HIDDEN, EXPERTS)
    spec = SPLITS[split][1] if (kind, form) == ("auto", "dense") else None
    f = functools.partial(moe, down_spec=spec, **layer.biases)
    y = run_moving_no_weight(f, x, *stacks, ids, weights)
    want = exact_moe(x, *layer.exact, ids, weights, **layer.biases)
    assert relative_error(y, want) < 2 * TOLERANCE["float32"]


@pytest.mark.parametrize(
    ("split", "form"),
    cases(
        [(split, form) for split in ("expert", "width") for form in ("pair", "joined", "act-order")]
        + [("width", "dense")],
        quick=[("expert", "pair")],
    ),
)
def test_gradients_with_explicit_axes_made_automatic(split, form):
    mesh = make_mesh(EXPLICIT)
    layer, stacks = stacks_on(mesh, split, form)
    x, ids, weights = routed_tokens(TOKENS, HIDDEN, EXPERTS)
    direction = random_activations(*x.shape, seed=5)

    def loss(x, weights, biases, stacks):
        f = jax.sharding.auto_axes(
            lambda x, weights, biases, stacks: moe(x, *stacks, ids, weights, **biases),
            out_sharding=P("data"),
        )
        return (f(x, weights, biases, stacks) * direction).sum()

    def exact_loss(x, weights, biases):
        return (exact_moe(x, *layer.exact, ids, weights, **biases) * direction).sum()

    with jax.set_mesh(mesh):
        arguments = placed(x, mesh, P("data")), weights, layer.biases
        gradients = run_moving_no_weight(jax.grad(loss, range(3)), *arguments, stacks)
    assert_is_gradient(gradients, exact_loss, (x, weights, layer.biases))


@pytest.mark.parametrize(
    ("kind", "spec"),
    cases(
        [
            (kind, spec)
            for kind in KINDS
            for spec in (BY_EXPERT, OUTPUTS, INPUTS, SPLITS["both"][1])
        ],
        quick=[("auto", BY_EXPERT)],
    ),
    ids=str,
)
def test_ragged_dot(kind, spec):
    layer, x, sizes = layer_of("act-order"), random_activations(14, WIDTH), np.array([2, 0, 8, 3])
    w = placed(layer.down, make_mesh(KINDS[kind]), spec)
    y = run_moving_no_weight(ragged_dot, x, w.mT, sizes)
    assert relative_error(y, exact_ragged_dot(x, layer.exact[1], sizes)) < TOLERANCE["float32"]


def test_a_stack_that_is_split_by_expert_is_dequantized_where_it_lies():
    layer = layer_of("pair")
    dense = run_moving_no_weight(
        lambda w: w.dequantize("f4"), placed(layer.down, make_mesh(), BY_EXPERT)
    )
    np.testing.assert_array_equal(dense, layer.exact[1])


def test_stacks_that_are_split_in_two_ways_are_refused():
    mesh = make_mesh()
    layer, (first, _) = stacks_on(mesh, "expert", "pair")
    x, ids, weights = routed_tokens(TOKENS, HIDDEN, EXPERTS)
    with pytest.raises(ValueError, match="Split all by expert, or all by width"):
        moe(x, first, placed(layer.down, mesh, INPUTS), ids, weights)


def test_vmap_over_an_explicit_axis_is_refused():
    x, w = placed(random_activations(2, 3, WIDTH), make_mesh(EXPLICIT), P("data")), layer_of("pair")
    with pytest.raises(ValueError, match="Reshape the batch into rows"):
        jax.vmap(lambda x: ragged_dot(x, w.down.mT, [1, 0, 1, 1]))(x)
