"""Quantized weights among plain parameters, under optax and Orbax."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jquant
from tests.support.weights import TOLERANCE, random_activations, random_weight, relative_error

WEIGHT = random_weight(72, 192, 4, 64, order="shuffled")
X = random_activations(192)


@pytest.fixture(scope="module")
def params():
    return {"layer": {"w": WEIGHT.pack(), "gain": jnp.ones(192)}, "absent": None}


def loss(params):
    return ((X * params["layer"]["gain"]) @ params["layer"]["w"].T).sum()


def test_partition_and_combine(params):
    dense, quantized = jquant.nn.partition(params)
    assert jquant.nn.combine(dense, quantized)["layer"]["w"] is params["layer"]["w"]
    grads = jax.grad(lambda dense: loss(jquant.nn.combine(dense, quantized)))(dense)
    assert grads["layer"]["w"] is None
    assert relative_error(grads["layer"]["gain"], X * WEIGHT.exact().sum(0)) < TOLERANCE["float32"]


def test_a_frozen_optimizer_leaves_codes_alone(params):
    optax = pytest.importorskip("optax")
    optimizer = jquant.nn.freeze(optax.adamw(0.1, weight_decay=0.5))
    state = optimizer.init(params)
    assert sum(leaf.size for leaf in jax.tree.leaves(state)) == 1 + 2 * 192

    def step(params):
        updates, _ = optimizer.update(jax.grad(loss, allow_int=True)(params), state, params)
        return optax.apply_updates(params, updates)["layer"]

    for new in step(params), jax.jit(step)(params):
        np.testing.assert_array_equal(new["w"].dequantize("float32"), WEIGHT.exact())
        first_adamw_step = 1 - 0.1 * (np.sign(X * WEIGHT.exact().sum(0)) + 0.5)
        np.testing.assert_allclose(new["gain"], first_adamw_step, rtol=1e-4)


def test_orbax_keeps_a_weight_whole(params, tmp_path):
    ocp = pytest.importorskip("orbax.checkpoint")
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "params", params)
        checkpointer.wait_until_finished()
        target = jax.tree.map(ocp.utils.to_shape_dtype_struct, params)
        w = checkpointer.restore(tmp_path / "params", target)["layer"]["w"]
        stored = checkpointer.restore(tmp_path / "params")["layer"]["w"]
    np.testing.assert_array_equal(w.dequantize("float32"), WEIGHT.exact())
    assert "_tiles_v1" in stored  # The checkpoint records the layout's version.


def test_no_framework_is_imported_unasked():
    code = "import sys, jquant; assert not {'flax', 'equinox', 'optax'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
