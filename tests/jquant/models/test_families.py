"""Every family can do all that a model does."""

import dataclasses

import jax
import numpy as np
import pytest
import safetensors

import jquant
from jquant.layers.mlp import GatedMLP
from jquant.layers.norm import Norm
from jquant.models import families
from jquant.models.architectures import llama
from pallas_kernels.target import has_constant_weights
from tests.support import goldens, tiny
from tests.support.meshes import AUTO, EXPLICIT, eight_devices, make_mesh
from tests.support.reference_model import relative_error

# Between them, every kind of layer and of cache.
DISTINCT = ["gemma4_per_layer_dense", "gpt_oss_dense", "phi3_ct_4bit", "qwen3_5_moe_ct_4bit"]
TOLERANCE = 2e-5


def slow(*names):
    return [pytest.param(name, marks=pytest.mark.slow) for name in names]


def check_logits(model, name):
    ids, expected = goldens.expected(goldens.family(name))
    assert relative_error(model(ids), expected) < TOLERANCE


@pytest.mark.parametrize("name", goldens.FAMILIES)
def test_logits_match_transformers_also_after_saving(name, tmp_path):
    check_logits(model := goldens.model(name), name)
    model.save_pretrained(tmp_path)
    check_logits(jquant.LanguageModel.from_pretrained(tmp_path, dtype="float32"), name)
    stored, saved = (jquant.load(f, cache=False) for f in (goldens.family(name), tmp_path))
    used = {n: w.shape for n, w in stored.items() if model.config.naming.is_used(n)}
    assert {n: w.shape for n, w in saved.items()} == used


@pytest.mark.parametrize(
    "name", ["ministral_dense", *slow(*DISTINCT, "gemma3_ct_4bit", "gemma4_moe_ct_4bit")]
)
def test_step_by_step_and_generating(name):
    model, (ids, expected) = goldens.model(name), goldens.expected(goldens.family(name))
    assert relative_error(goldens.step_by_step(model, ids), expected) < TOLERANCE
    prompts = [ids[0, :30].tolist(), ids[1, :5].tolist()]
    outputs = model.generate(prompts, max_new_tokens=[11, 36], stop=[])
    assert [output[0] for output in outputs] == expected[[0, 1], [29, 4]].argmax(-1).tolist()
    likeliest = model(np.array([p + o[:-1] for p, o in zip(prompts, outputs, strict=True)]))
    assert [likeliest[0, 29:].argmax(-1).tolist(), likeliest[1, 4:].argmax(-1).tolist()] == outputs


def test_longrope_follows_each_rows_own_length():
    folder = goldens.family("phi3_ct_4bit")
    ids, expected = goldens.expected(folder)
    with safetensors.safe_open(folder / "expected.safetensors", "numpy") as file:
        short = file.get_tensor("short_logits")
    logits = goldens.model(folder.name)(ids, attention_mask=np.arange(40) < [[16], [40]])
    assert relative_error(logits[0, :16], short[0]) < TOLERANCE
    assert relative_error(logits[1], expected[1]) < TOLERANCE


@eight_devices
@pytest.mark.parametrize("name", ["granite_dense", *slow(*DISTINCT, "mixtral_ct_4bit")])
def test_it_shards(name):
    mesh = make_mesh(AUTO if name == "mixtral_ct_4bit" else EXPLICIT)
    folder = goldens.family(name)
    model = jquant.LanguageModel.from_pretrained(folder, dtype="float32", mesh=mesh, cache=False)
    block = model.decoder.blocks[0]
    down = block.down_proj if model.config.blocks[0].experts is None else block.experts_down_proj
    assert not down.weight.sharding.is_fully_replicated
    check_logits(model, name)
    assert model.to_checkpoint().keys() == goldens.model(name).to_checkpoint().keys()


@pytest.mark.parametrize(
    "name", ["granite_dense", *slow("granitemoe_dense", "gemma4_per_layer_dense")]
)
def test_calibration_beats_rounding(name):
    ids, expected = goldens.expected(goldens.family(name))
    calibrated = jquant.quantize_model(goldens.model(name), tiny.token_ids(32, 40) % 128, bits=3)
    rounded = jquant.LanguageModel.from_pretrained(goldens.family(name), dtype="float32", bits=3)
    assert relative_error(calibrated(ids), expected) < relative_error(rounded(ids), expected)


@pytest.mark.slow
def test_an_expert_that_sees_no_token_is_rounded():
    model, name = goldens.model("granitemoe_dense"), "model.layers.0.block_sparse_moe.experts"
    dense = np.asarray(model.decoder.blocks[0].experts_down_proj.weight)
    with pytest.warns(UserWarning, match="only 40 tokens"):  # One token has 3 of the 6 experts.
        saved = jquant.quantize_model(model, np.full((1, 40), 7), bits=3).to_checkpoint()
    for i, weight in enumerate(dense):
        error = np.linalg.norm(saved[f"{name}.{i}.down_proj.weight"].dequantize("float32") - weight)
        rounded = jquant.quantize(weight, bits=3, group_size=32).dequantize("float32")
        assert error < 1.1 * np.linalg.norm(rounded - weight)


@pytest.fixture
def own_families(monkeypatch):
    monkeypatch.setattr(families, "FAMILIES", dict(families.FAMILIES))


@dataclasses.dataclass(frozen=True)
class DoubledMLP(GatedMLP):
    def writer_input(self, *arguments):
        units, cache = super().writer_input(*arguments)
        return 2 * units, cache


def test_users_register_a_family_with_layers_of_their_own(own_families):
    def spec(config):
        block = llama.block(config)
        return llama.model(config, [block.replace(mlp=DoubledMLP(**vars(block.mlp)))] * 2)

    config, ids = tiny.config("doubled", architectures=["DoubledForCausalLM"]), tiny.token_ids(2, 9)
    with pytest.raises(ValueError, match="not implemented"):
        tiny.model(config)
    jquant.register_family("doubled", spec, architecture="DoubledForCausalLM")
    same = {n: w * (2 if "down_proj" in n else 1) for n, w in tiny.weights(config).items()}
    assert relative_error(tiny.model(config)(ids), tiny.model(tiny.config(), same)(ids)) < 1e-6
    with pytest.raises(ValueError, match="built in"):
        jquant.register_family("llama", spec, architecture="LlamaForCausalLM")


def test_a_users_layer_may_compute_its_weights_in_a_decode_step(own_families):
    """So no kernel may read them before the operation that computes them has ended."""
    promises = []

    @dataclasses.dataclass(frozen=True)
    class WatchedMLP(GatedMLP):
        def writer_input(self, *arguments):
            promises.append(has_constant_weights())
            return super().writer_input(*arguments)

    def spec(config):
        block = llama.block(config)
        return llama.model(config, [block, block.replace(mlp=WatchedMLP(**vars(block.mlp)))])

    jquant.register_family("watched", spec, architecture="WatchedForCausalLM")
    model = tiny.model(tiny.config("watched", architectures=["WatchedForCausalLM"]))
    model.generate([1, 2], max_new_tokens=2, stop=[])
    assert len(promises) >= 2 and not any(promises)  # The prompt, and a step.


def test_a_norm_of_the_users_own_counts_wherever_it_stands():
    class OwnNorm(Norm):
        pass

    spec, own = tiny.model(tiny.config()).config, OwnNorm("own", 1e-5)
    first = spec.blocks[0]
    blocks = (
        first.with_mixer(norm=own),
        first.with_mixer(post_norm=own),
        first.replace(sum_norm=own),
    )
    changes = [{"norm": own}, *({"blocks": (block,)} for block in blocks)]
    assert spec.is_built_in
    assert not any(dataclasses.replace(spec, **change).is_built_in for change in changes)


def test_gemma_never_defaults_to_float16(monkeypatch):
    stored = goldens.dense_checkpoint("gemma4_per_layer_dense")
    checkpoint = jquant.Checkpoint(stored, stored.config | {"dtype": "float16"})
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert jquant.LanguageModel.from_pretrained(checkpoint).dtype == "bfloat16"
