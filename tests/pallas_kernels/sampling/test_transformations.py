"""`sample` under JAX's transformations, on every path."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jquant
from tests.pallas_kernels.sampling import oracle

LOGITS = np.random.default_rng(0).standard_normal((2, 4, 24), np.float32)
SEEDS = np.arange(8).reshape(2, 4)
FILTERS = {"top_k": 9, "top_p": 0.9}


@pytest.fixture(scope="module")
def expected():
    return np.asarray(jquant.sample(LOGITS, SEEDS, **FILTERS, implementation="xla"))


def test_vmap_folds_into_the_batch(sample, expected):
    def one(logits, key, top_p):
        return sample(logits, key, top_k=9, top_p=top_p)

    mapped = jax.vmap(jax.vmap(one, (0, 0, None)), (1, 1, 0), out_axes=1)
    np.testing.assert_array_equal(mapped(LOGITS, jquant.key(SEEDS), jnp.full(4, 0.9)), expected)


def test_under_vmap_an_unmapped_seed_repeats(sample):
    flat = jnp.zeros((2, 4, 24))
    tokens = np.asarray(jax.vmap(lambda logits: sample(logits, 5))(flat))
    np.testing.assert_array_equal(tokens[0], tokens[1])
    assert len(set(tokens[0])) > 1


def test_vmap_over_seeds_alone(sample, expected):
    tokens = jax.vmap(lambda seeds: sample(LOGITS[1], seeds, **FILTERS))(SEEDS)
    np.testing.assert_array_equal(tokens[1], expected[1])
    assert (tokens[0] != tokens[1]).any()


def test_scan_and_checkpoint(sample, expected):
    @jax.checkpoint
    def step(total, inputs):
        tokens = sample(*inputs, **FILTERS)
        return total + inputs[0][jnp.arange(4), tokens].sum(), tokens

    gradient, tokens = jax.jit(
        jax.grad(lambda x: jax.lax.scan(step, 0.0, (x, SEEDS)), has_aux=True)
    )(LOGITS)
    np.testing.assert_array_equal(tokens, expected)
    np.testing.assert_array_equal(gradient, np.eye(24)[expected])


def test_the_gradient_of_a_log_probability(sample):
    logits = LOGITS[0].copy()
    logits[:, 3] = -np.inf

    def total(logits, temperature):
        tokens, logprobs = sample(logits, 3, temperature=temperature, return_logprobs=True, top_k=9)
        return logprobs.sum(), tokens

    (by_logit, by_temperature), tokens = jax.jit(jax.grad(total, (0, 1), has_aux=True))(logits, 0.5)
    p = np.array([oracle.probabilities(row, temperature=0.5, top_k=9) for row in logits])
    surprise = np.eye(24)[tokens] - p
    np.testing.assert_allclose(by_logit, surprise / 0.5, atol=1e-5)
    np.testing.assert_allclose(by_temperature, -(surprise * LOGITS[0]).sum() / 0.5**2, rtol=1e-4)


def test_x64_gives_the_same_tokens(sample):
    seeds = (SEEDS - 4) * 2**33
    with jax.enable_x64(True):
        jitted = jax.jit(lambda *args: sample(*args[:2], top_k=args[2], return_logprobs=True))
        tokens, logprobs = jitted(LOGITS.astype(np.float64), seeds, 2**32 + 1)
    assert (tokens.dtype, logprobs.dtype) == (np.int32, np.float32)
    np.testing.assert_array_equal(tokens, jquant.sample(LOGITS, seeds, implementation="xla"))


def test_eval_shape_and_export(sample, expected):
    def draw(logits, seeds):
        return sample(logits, seeds, **FILTERS)

    assert jax.eval_shape(draw, LOGITS, SEEDS) == jax.ShapeDtypeStruct((2, 4), np.int32)
    allow_kernel = [jax.export.DisabledSafetyCheck.custom_call("mosaic_gpu_v2")]
    exported = jax.export.export(jax.jit(draw), disabled_checks=allow_kernel)(LOGITS, SEEDS)
    np.testing.assert_array_equal(exported.call(LOGITS, SEEDS), expected)


def test_export_with_a_symbolic_batch():
    logits = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 24"), np.float32)
    exported = jax.export.export(jax.jit(lambda x: jquant.sample(x, 7, **FILTERS)))(logits)
    np.testing.assert_array_equal(exported.call(LOGITS[0]), jquant.sample(LOGITS[0], 7, **FILTERS))


def mesh_of(*axis_types):
    """2 x 2 where there are four devices."""
    side = 2 if jax.device_count() >= 4 else 1
    devices = np.array(jax.devices()[: side**2]).reshape(side, side)
    return jax.sharding.Mesh(devices, ("x", "y"), axis_types=axis_types)


@pytest.mark.parametrize(
    ("axis_types", "spec"),
    [
        ((AxisType.Auto, AxisType.Auto), P("x", "y")),
        ((AxisType.Explicit, AxisType.Explicit), P(None, ("x", "y"))),
        ((AxisType.Explicit, AxisType.Explicit), P()),
        ((AxisType.Explicit, AxisType.Auto), P("x", None, "y")),
    ],
    ids=["automatic", "explicit", "replicated", "mixed, vocabulary split"],
)
def test_meshes(sample, expected, axis_types, spec):
    mesh = mesh_of(*axis_types)
    logits = jax.device_put(LOGITS, NamedSharding(mesh, spec))
    with jax.set_mesh(mesh):
        tokens, logprobs = sample(logits, SEEDS, **FILTERS, return_logprobs=True)
    np.testing.assert_array_equal(tokens, expected)
    p = np.array([oracle.probabilities(row, **FILTERS) for row in LOGITS.reshape(8, 24)])
    np.testing.assert_allclose(np.exp(logprobs).ravel(), p[range(8), expected.ravel()], rtol=1e-5)


def test_a_shared_seed_gives_the_same_tokens_on_any_mesh(sample):
    mesh = mesh_of(AxisType.Explicit, AxisType.Explicit)
    logits = jax.device_put(LOGITS, NamedSharding(mesh, P("x", "y")))
    np.testing.assert_array_equal(sample(logits, 3), jquant.sample(LOGITS, 3, implementation="xla"))


@pytest.mark.parametrize("manual", [{"x", "y"}, {"x"}], ids=["all axes", "one axis"])
def test_inside_shard_map(sample, expected, manual):
    mapped = jax.shard_map(
        lambda logits, seeds: sample(logits, seeds, **FILTERS),
        mesh=mesh_of(AxisType.Auto, AxisType.Auto),
        in_specs=P("x"),
        out_specs=P("x"),
        axis_names=manual,
    )
    np.testing.assert_array_equal(jax.jit(mapped)(LOGITS, SEEDS), expected)


def test_vmap_over_an_explicitly_split_batch(sample, expected):
    mesh = mesh_of(AxisType.Explicit, AxisType.Explicit)
    logits, keys = jax.device_put((LOGITS, jquant.key(SEEDS)), NamedSharding(mesh, P("x")))
    with jax.set_mesh(mesh):
        tokens = jax.vmap(lambda logits, keys: sample(logits, keys, **FILTERS))(logits, keys)
    np.testing.assert_array_equal(tokens, expected)
