import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import jquant
from tests.support.weights import TOLERANCE, random_activations, random_weight, relative_error

nnx = pytest.importorskip("flax.nnx")
optax = pytest.importorskip("optax")

IDS = np.array([[1, 5, 69, 0], [7, 7, 2, 3]])


class Model(nnx.Module):
    def __init__(self, rngs):
        bias = nnx.initializers.normal(1)
        self.embed = nnx.Embed(70, 64, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(4, 64, decode=False, bias_init=bias, rngs=rngs)
        shared = nnx.Linear(64, 64, bias_init=bias, rngs=rngs)
        self.layers = nnx.Sequential(shared, jnp.tanh, shared)
        base = nnx.Linear(64, 64, use_bias=False, rngs=rngs)
        self.adapted = nnx.LoRA(64, 2, 64, base_module=base, rngs=rngs)

    def __call__(self, ids):
        return self.embed.attend(self.adapted(self.layers(self.attention(self.embed(ids)))))


@pytest.fixture(scope="module")
def dense():
    return Model(nnx.Rngs(0))


@pytest.fixture
def model(dense):
    return jquant.nn.quantize_model(dense, group_size=32, embedding_bits=4)


run = nnx.jit(lambda model, x: model(x))


def quantized_paths(model):
    found = nnx.to_flat_state(nnx.state(model, jquant.nn.flax.Quantized))
    return {".".join(map(str, path[:-1])) for path in found.paths}


def test_a_model_computes_what_flax_does_with_the_rounded_weights(dense, model):
    rounded = nnx.clone(dense)
    for (_, layer), (_, ours) in zip(*map(nnx.iter_modules, (rounded, model)), strict=True):
        if isinstance(layer, nnx.Embed):
            layer.embedding[...] = ours.weight.get_value().dequantize("float32")
        elif isinstance(layer, nnx.Linear | nnx.LinearGeneral):
            kernel = ours.weight.get_value().T.dequantize("float32")
            layer.kernel[...] = kernel.reshape(layer.kernel.shape)
    with jax.default_matmul_precision("highest"):
        got = run(model, IDS)
        assert relative_error(got, run(rounded, IDS)) < TOLERANCE["float32"]
        assert 0.01 < relative_error(got, run(dense, IDS)) < 0.3
    assert model.layers.layers[0] is model.layers.layers[2]
    assert type(dense.layers.layers[0]) is nnx.Linear


def test_layers_are_chosen_by_path(dense):
    model = jquant.nn.quantize_model(dense, group_size=32, where=lambda p, _: "attention" not in p)
    assert quantized_paths(model) == {"layers.layers.0", "adapted.base_module"}


def test_training_changes_the_parameters_and_not_the_codes(dense, model):
    optimizer = nnx.Optimizer(model, optax.adamw(1e-2, weight_decay=0.1), wrt=nnx.Param)

    def fixed():
        return nnx.state(model, jquant.nn.flax.Quantized), nnx.state(dense)

    before = jax.tree.map(np.array, fixed())

    @nnx.jit
    def step(model, optimizer):
        loss, grads = nnx.value_and_grad(lambda model: (model(IDS) ** 2).mean())(model)
        optimizer.update(model, grads)
        return loss

    losses = [step(model, optimizer) for _ in range(5)]
    assert losses[-1] < 0.9 * losses[0]
    jax.tree.map(np.testing.assert_array_equal, fixed(), before)


def test_stacked_layers_are_scanned():
    keys = jax.random.split(jax.random.key(0))
    stack = nnx.vmap(lambda key: nnx.Linear(64, 64, rngs=nnx.Rngs(key)))(keys)
    stack, x = jquant.nn.quantize_model(stack, group_size=32), random_activations(3, 64)
    scan = nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
    first, second = np.asarray(stack.weight.get_value().dequantize("float32"), "f8")
    assert relative_error(scan(x, stack), x @ first.T @ second.T) < TOLERANCE["float32"]


def test_layers_from_packed_weights():
    weight, x, bias = random_weight(70, 64), random_activations(3, 64, dtype="f2"), np.arange(70.0)
    y = jquant.nn.flax.Linear(weight.pack(), bias / 256)(x)
    assert y.dtype == jnp.float16
    assert relative_error(y, x @ weight.exact().T + bias / 256) < TOLERANCE["float16"]
    rows = jquant.nn.flax.Embed(weight.pack())(IDS)
    np.testing.assert_array_equal(rows, weight.exact()[IDS].astype("f2"), strict=True)


@pytest.mark.parametrize("options", [{}, {"dtype": jnp.float16}, {"param_dtype": jnp.bfloat16}])
def test_the_result_has_the_dense_layers_type_and_shape(options):
    layer = nnx.LinearGeneral((4, 16), (2, 32), axis=(0, 2), rngs=nnx.Rngs(0), **options)
    x = jax.ShapeDtypeStruct((4, 3, 16), jnp.bfloat16)
    ours = jax.eval_shape(lambda x: jquant.nn.quantize_model(layer, group_size=32)(x), x)
    assert ours == jax.eval_shape(lambda x: layer(x), x)


def test_orbax_restores_into_an_abstract_model(model, tmp_path):
    ocp = pytest.importorskip("orbax.checkpoint")
    graph, abstract = nnx.split(
        nnx.eval_shape(
            lambda: jquant.nn.quantize_model(Model(nnx.Rngs(1)), group_size=32, embedding_bits=4)
        )
    )
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "model", nnx.state(model))
        checkpointer.wait_until_finished()
        restored = nnx.merge(graph, checkpointer.restore(tmp_path / "model", abstract))
    np.testing.assert_array_equal(run(restored, IDS), run(model, IDS))


def test_a_model_or_its_state_is_quantized_as_a_function(dense):
    graph, state = nnx.split(nnx.eval_shape(lambda: dense))
    for fn, params in (
        (lambda s, ids: nnx.merge(graph, s)(ids), state),
        (Model.__call__, nnx.merge(graph, state)),
    ):
        apply, quantized = jquant.nn.quantize_function(
            fn, params, IDS, where=lambda path, _: "lora" not in path
        )
        assert "embed.embedding.value" in apply.report.quantized and apply.report.share > 0.98
        assert jax.eval_shape(apply, quantized, IDS[:1]).shape == (1, 4, 70)


def test_an_einsum_computes_what_flax_does():
    subscripts, x = "...ek,nkeh->...hen", random_activations(3, 2, 64)
    options = {"bias_init": nnx.initializers.normal(1), "rngs": nnx.Rngs(0)}
    dense = nnx.Einsum(subscripts, (8, 64, 2, 8), (8, 2, 8), **options)
    ours = jquant.nn.quantize_model(dense, group_size=32)
    rounded = np.asarray(ours.weight.get_value().dequantize("float32")).reshape(2, 8, 8, 64)
    kernel = rounded.transpose(1, 3, 0, 2)
    assert relative_error(kernel, dense.kernel[...]) < 0.12
    dense.kernel[...] = kernel
    with jax.default_matmul_precision("highest"):
        assert relative_error(run(ours, x), run(dense, x)) < TOLERANCE["float32"]
    with pytest.raises(ValueError, match="along other axes than it was packed for"):
        ours(x[..., :8], "beh,nkeh->bekn")


def test_a_lora_linear_keeps_its_adapter():
    options = {"b_initializer": nnx.initializers.normal(1), "rngs": nnx.Rngs(0)}
    dense, x = nnx.LoRALinear(64, 64, lora_rank=2, **options), random_activations(3, 64)
    ours = jquant.nn.quantize_model(dense, group_size=32)
    base = np.asarray(ours.weight.get_value().dequantize("float32"), "f8").T
    a, b = (np.asarray(factor, "f8") for factor in jax.tree.leaves(nnx.state(ours, nnx.LoRAParam)))
    with jax.default_matmul_precision("highest"):
        assert relative_error(run(ours, x), x @ (base + a @ b)) < TOLERANCE["float32"]


def test_an_abstract_model_keeps_its_partition_specs():
    if jax.device_count() < 4:
        pytest.skip("needs four devices")

    def make():
        specs = {"out_sharding": ("embed", "model", None), "sharding_rules": (("embed", "data"),)}
        return nnx.LinearGeneral(256, (2, 64), kernel_metadata=specs, rngs=nnx.Rngs(0))

    def quantize(model):
        return jquant.nn.quantize_model(model, group_size=32)

    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), (AxisType.Auto,) * 2)):
        models = quantize(nnx.eval_shape(make)), nnx.eval_shape(lambda: quantize(make()))
        real = quantize(make())
        assert real.weight.get_value().sharding.spec == P("model", "data")
        for model in models:
            assert nnx.get_partition_spec(nnx.state(model)).weight.get_value() == P("model", "data")
            assert jax.tree.structure(model.weight.get_value()) == jax.tree.structure(
                real.weight.get_value()
            )


def test_what_stays_dense_unasked_is_warned_of():
    class Wide(nnx.Linear):
        pass

    def make(kind):
        return nnx.Sequential(nnx.Linear(64, 64, rngs=nnx.Rngs(0)), kind(64, 128, rngs=nnx.Rngs(0)))

    with pytest.warns(UserWarning, match=r"stay dense: 8,384, against 4,096.*quantize_function"):
        jquant.nn.quantize_model(nnx.eval_shape(lambda: make(Wide)))
    with warnings.catch_warnings(action="error", category=UserWarning):
        model = nnx.eval_shape(lambda: make(nnx.Linear))
        jquant.nn.quantize_model(model, where=lambda path, _: path == "layers.0")


def test_qwix_adapters_are_not_lost_in_silence(dense, model):
    """qwix gives every module a `qwix_path`, and puts a kernel's adapter beside it."""
    model.embed.qwix_path = ("embed",)
    with pytest.warns(UserWarning, match="qwix cannot see jquant's layers"):
        jax.eval_shape(lambda: model.embed(IDS))
    adapted = nnx.clone(dense.attention.key)
    adapted.kernel_lora_a = nnx.LoRAParam(jnp.ones((64, 2)))
    with pytest.raises(ValueError, match="holds kernel_lora_a, which a quantized layer would drop"):
        jquant.nn.quantize_model(adapted, group_size=32)


def test_misuse_is_named(dense):
    w, broken = random_weight(70, 64).pack(), nnx.clone(dense)
    broken.attention.key.kernel[...] *= np.nan
    with pytest.raises(ValueError, match=r"attention\.key cannot be quantized.*NaN"):
        jquant.nn.quantize_model(broken, group_size=32)
    with pytest.raises(ValueError, match="no dense layer"):
        jquant.nn.quantize_model(dense, bits=None)
    with pytest.raises(TypeError, match="Flax NNX or Equinox module; got dict"):
        jquant.nn.quantize_model({"kernel": np.ones((4, 4))})
    with pytest.raises(TypeError, match="must be a QuantizedArray"):
        jquant.nn.flax.Linear(64, 70)
    with pytest.raises(ValueError, match=r"pass w, not w\.T"):
        jquant.nn.flax.Linear(w.T)
    with pytest.raises(ValueError, match=r"bias must be \[70\]"):
        jquant.nn.flax.Linear(w, np.ones(64))
