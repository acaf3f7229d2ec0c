"""The delta net's step on its jnp path: results, transformations and errors."""

import jax
import numpy as np
import pytest

from pallas_kernels import KernelUnavailableError
from tests.support.delta_net import check_step, exact_step, random_step, step

SMALL = {"key_heads": 2, "value_heads": 4, "sizes": (8, 4)}
ROWS, WEIGHTS = random_step([True, False, True], **SMALL)


@pytest.mark.parametrize(("dtype", "taps"), [("float32", 4), ("bfloat16", 1)])
def test_a_step_matches_float64_and_padding_changes_nothing(dtype, taps):
    inputs = random_step([True, False, True], dtype=dtype, taps=taps, **SMALL)
    check_step(step(*inputs), *inputs)


@pytest.mark.parametrize("axes", [(0, None), (None, 0)], ids=["rows", "weights"])
def test_vmap(axes):
    other = random_step([False, True, True], seed=1, **SMALL)
    stacks = jax.tree.map(lambda *pair: np.stack(pair), (ROWS, WEIGHTS), other)
    mapped = [stacks[i] if axis == 0 else other[i] for i, axis in enumerate(axes)]
    results = jax.vmap(step, axes)(*mapped)
    first = (ROWS, other[1]) if axes[0] == 0 else (other[0], WEIGHTS)
    for i, inputs in enumerate([first, other]):
        check_step([np.asarray(each)[i] for each in results], *inputs)


def test_the_gradient_matches_a_difference_in_float64():
    (rows, weights), (way, _) = (random_step([True], seed=seed, **SMALL) for seed in (0, 1))
    gradient = jax.jit(jax.grad(lambda x: step(rows._replace(qkvz=x), weights)[0].sum()))(rows.qkvz)
    ends = (rows.qkvz + by * way.qkvz.astype(np.float64) for by in (1e-6, -1e-6))
    high, low = (exact_step(rows._replace(qkvz=x), weights)[0].sum() for x in ends)
    np.testing.assert_allclose(np.vdot(gradient, way.qkvz), (high - low) / 2e-6, rtol=1e-4)


def test_export_with_a_symbolic_batch():
    [batch] = jax.export.symbolic_shape("batch")
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct((batch, *x.shape[1:]), x.dtype), ROWS)
    exported = jax.export.export(jax.jit(step))(shapes, WEIGHTS)
    check_step(exported.call(ROWS, WEIGHTS), ROWS, WEIGHTS)


@pytest.mark.parametrize(
    ("rows", "weights", "error", "message"),
    [
        ({"state": ROWS.state[0]}, {}, ValueError, r"state must be \[batch, value_heads"),
        ({}, {"conv": WEIGHTS.conv[1:]}, ValueError, "where key_heads divides 4; got 47"),
        ({"recent": ROWS.recent[..., 1:]}, {}, ValueError, r"recent must be \[3, 48, 3\]"),
        ({"state": ROWS.state.astype("f2")}, {}, TypeError, "state must be float32"),
        ({"recent": ROWS.recent.astype("f2")}, {}, TypeError, "recent must be float32"),
        ({}, {}, KernelUnavailableError, "keys and values of 128, not 8 and 4"),
    ],
)
def test_errors(rows, weights, error, message):
    with pytest.raises(error, match=message):
        step(ROWS._replace(**rows), WEIGHTS._replace(**weights), implementation="mosaic_gpu")
