import jax
import numpy as np
import pytest

import jquant
from tests.support.weights import TOLERANCE, relative_error

eqx = pytest.importorskip("equinox")
optax = pytest.importorskip("optax")

IDS = np.array([1, 5, 69, 0])


class Model(eqx.Module):
    embed: eqx.Module
    attention: eqx.Module
    mlp: eqx.Module
    head: eqx.Module

    def __init__(self, key):
        keys = jax.random.split(key, 4)
        self.embed = eqx.nn.Embedding(70, 64, key=keys[0])
        self.attention = eqx.nn.MultiheadAttention(4, 64, key=keys[1])
        self.mlp = eqx.nn.MLP(64, 64, 64, 1, key=keys[2])
        head = eqx.nn.Linear(64, 70, use_bias=False, key=keys[3])
        self.head = eqx.tree_at(lambda layer: layer.weight, head, self.embed.weight)

    def __call__(self, ids):
        x = jax.vmap(self.embed)(ids)
        return jax.vmap(lambda x: self.head(self.mlp(x)))(self.attention(x, x, x))


@pytest.fixture(scope="module")
def dense():
    return Model(jax.random.key(0))


@pytest.fixture(scope="module")
def model(dense):
    return jquant.nn.quantize_model(dense, group_size=32, embedding_bits=4)


run = eqx.filter_jit(lambda model: model(IDS))


def is_quantized(node):
    return isinstance(node, jquant.QuantizedArray)


def test_a_model_computes_what_equinox_does_with_the_rounded_weights(dense, model):
    leaves = jax.tree.leaves(model, is_leaf=is_quantized)
    assert sum(map(is_quantized, leaves)) == 8
    assert model.head.weight is model.embed.weight
    leaves = [leaf.dequantize("float32") if is_quantized(leaf) else leaf for leaf in leaves]
    with jax.default_matmul_precision("highest"):
        got, want = run(model), run(jax.tree.structure(dense).unflatten(leaves))
    assert relative_error(got, want) < TOLERANCE["float32"]
    assert 0.01 < relative_error(got, run(dense)) < 0.3


def test_layers_are_chosen_by_path(dense):
    model = jquant.nn.quantize_model(dense, group_size=32, where=lambda p, _: p == "mlp.layers.1")
    assert [is_quantized(layer.weight) for layer in model.mlp.layers] == [False, True]


def test_training_changes_the_biases_and_not_the_codes(model):
    optimizer = optax.adamw(1e-2, weight_decay=0.1)

    @eqx.filter_jit
    def step(model, state):
        loss, grads = eqx.filter_value_and_grad(lambda model: (model(IDS) ** 2).mean())(model)
        updates, state = optimizer.update(grads, state, eqx.filter(model, eqx.is_inexact_array))
        return eqx.apply_updates(model, updates), state, loss

    trained, state, first = step(model, optimizer.init(eqx.filter(model, eqx.is_inexact_array)))
    for _ in range(4):
        trained, state, last = step(trained, state)
    assert last < 0.9 * first
    assert eqx.tree_equal(*(jquant.nn.partition(m)[1] for m in (trained, model)))


def test_leaves_are_serialised(model, tmp_path):
    eqx.tree_serialise_leaves(tmp_path / "model.eqx", model)
    other = jquant.nn.quantize_model(Model(jax.random.key(1)), group_size=32, embedding_bits=4)
    restored = eqx.tree_deserialise_leaves(tmp_path / "model.eqx", other)
    np.testing.assert_array_equal(run(restored), run(model))


def test_an_encoding_reaches_the_linear_layers_but_not_a_table_tied_to_one(dense):
    def quantize():
        return jquant.nn.quantize_model(dense, encoding="fp8", embedding_bits=8, where=tied_pair)

    def tied_pair(path, _):
        return path in ("embed", "head")

    model = eqx.filter_eval_shape(quantize)
    assert (model.embed.weight.encoding, model.head.weight.encoding) == ("int", "fp8")


def test_an_abstract_model_gives_the_real_ones_shapes(model):
    abstract = eqx.filter_eval_shape(Model, jax.random.key(0))
    abstract = jquant.nn.quantize_model(abstract, group_size=32, embedding_bits=4)
    assert eqx.tree_equal(abstract, eqx.filter_eval_shape(lambda: model))
