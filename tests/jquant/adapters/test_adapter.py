import json
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy

import jquant
from tests.jquant.models.test_kernels import TOLERANCE
from tests.support import goldens, reference_model, tiny
from tests.support.compiling import compilations
from tests.support.reference_model import relative_error

PEFT = goldens.FOLDER.parent / "adapters" / "lora_llama3_r8_all"
CONFIG, IDS = tiny.config(), tiny.token_ids(2, 9)
WIDE = {"hidden_size": 128, "head_dim": 64}
ON_KERNELS = {"bits": 4, "dtype": "float16", "implementation": "mosaic_gpu"}


@pytest.fixture(scope="module")
def model():
    return tiny.model(CONFIG)


def trained(model, seed=0, **options):
    rng, adapter = np.random.default_rng(seed), jquant.Adapter.create(model, 0, **options)
    return jax.tree.map(lambda x: jax.device_put(np.float32(rng.normal(0, 0.1, x.shape))), adapter)


def with_settings(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes), encoding="utf-8-sig")
    return folder


def test_pefts_adapter_gives_pefts_logits_and_is_saved_as_it_was(tmp_path):
    base = goldens.FOLDER / "ct_llama3_4bit_g128_bf16_tied"
    model = jquant.LanguageModel.from_pretrained(base, dtype="float32", cache=False)
    expected = safetensors.numpy.load_file(PEFT / "expected.safetensors")["logits"]
    assert relative_error(model.with_adapter(PEFT)(goldens.expected(base)[0]), expected) < 1e-5
    jquant.Adapter.load(PEFT).save(tmp_path)
    files = (folder / "adapter_model.safetensors" for folder in (PEFT, tmp_path))
    jax.tree.map(np.testing.assert_array_equal, *map(safetensors.numpy.load_file, files))
    with pytest.raises(ValueError, match="dense weights only"):
        model.merge_adapter(PEFT)


def test_rslora_and_patterns_follow_float64_merged_or_not(model, tmp_path):
    trained(model, rank=4, targets=["v_proj", "up_proj", "1.self_attn.o_proj"]).save(tmp_path)
    changes = {"use_rslora": True, "r": 9, "rank_pattern": {".*_proj": 4}}
    adapter = jquant.Adapter.load(with_settings(tmp_path, **changes, alpha_pattern={"v_proj": 3}))
    weights = {name: w.astype(np.float64) for name, w in tiny.weights(CONFIG).items()}
    assert len(adapter.factors) == 5
    for path, (a, b) in adapter.factors.items():
        weights[f"{path}.weight"] += (
            (3 if "v_proj" in path else 16) / 2 * np.float64(b) @ np.float64(a)
        )
    expected = reference_model.logits(CONFIG, weights, IDS[0].tolist())
    assert relative_error(model.with_adapter(adapter)(IDS)[0], expected) < 1e-5
    assert relative_error(model.merge_adapter(adapter)(IDS)[0], expected) < 1e-5


def merged_in_float64(model, adapter):
    weights = {name: np.float64(w) for name, w in tiny.dense_weights(model).items()}
    for path, (a, b) in adapter.factors.items():
        weights[f"{path}.weight"] += 2 * np.float64(b) @ np.float64(a)
    return weights


@pytest.mark.parametrize(
    ("changes", "options", "bound"),
    [
        ({}, {}, 1e-5),
        pytest.param(WIDE, ON_KERNELS, TOLERANCE["float16"], marks=pytest.mark.gpu),
    ],
)
def test_one_token_at_a_time_follows_float64(changes, options, bound):
    """The adapter's change is then added to each layer's bias."""
    config = CONFIG | changes | {"attention_bias": True}
    model = tiny.model(config, **options)
    adapter = trained(model)
    expected = reference_model.logits(config, merged_in_float64(model, adapter), IDS[0].tolist())
    found = goldens.step_by_step(model.with_adapter(adapter), IDS[:1])
    assert relative_error(found[0], expected) < bound


def test_a_new_one_changes_nothing_and_a_swap_compiles_nothing(model):
    adapted = model.with_adapter(jquant.Adapter.create(model, jax.random.key(0)))
    assert relative_error(adapted(IDS), model(IDS)) < 1e-6
    other = trained(model, alpha=3)
    with compilations() as compiled:
        logits = adapted.with_adapter(other)(IDS)
    assert not compiled
    assert relative_error(logits, model.merge_adapter(other)(IDS)) < 1e-5
    np.testing.assert_array_equal(adapted.with_adapter(None)(IDS), model(IDS))
    with pytest.raises(ValueError, match=r"adapter\.save"):
        adapted.to_checkpoint()


@pytest.mark.parametrize(
    ("config", "options", "bound"),
    [
        pytest.param(CONFIG, {"bits": 4}, 1e-3, marks=pytest.mark.slow),
        pytest.param(CONFIG | WIDE, ON_KERNELS, 3e-2, marks=pytest.mark.gpu),
    ],
)
def test_its_gradient_through_quantized_weights_is_the_float64_slope(config, options, bound):
    model = tiny.model(config, **options)
    adapter, direction = trained(model), trained(model, 1)

    def loss(step):
        moved = jax.tree.map(lambda x, d: np.float64(x) + step * np.float64(d), adapter, direction)
        logits = reference_model.logits(config, merged_in_float64(model, moved), IDS[0].tolist())[
            :-1
        ]
        return np.mean(np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(8), IDS[0, 1:]])

    gradient = jax.jit(jax.grad(lambda a, m: m.with_adapter(a).loss(IDS[:1], remat=True)))
    slope = sum(jax.tree.leaves(jax.tree.map(np.vdot, gradient(adapter, model), direction)))
    assert slope == pytest.approx((loss(1e-6) - loss(-1e-6)) / 2e-6, rel=bound)


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("phi3_ct_4bit", "model.layers.0.self_attn.qkv_proj"),
        ("gemma3_ct_4bit", "model.language_model.layers.0.mlp.up_proj"),
        ("qwen3_5_moe_ct_4bit", "model.language_model.layers.0.mlp.shared_expert.up_proj"),
    ],
)
def test_each_familys_modules_have_the_paths_of_transformers(name, path):
    stored = goldens.dense_checkpoint(name)
    model = jquant.LanguageModel.from_pretrained(stored, dtype="float32")
    adapter, tensor = trained(model), model.config.naming.write(model.config.naming.read(path))
    a, b = adapter.factors[path]
    merged = model.merge_adapter(adapter).to_checkpoint()[f"{tensor}.weight"]
    np.testing.assert_allclose(merged, stored[f"{tensor}.weight"] + 2 * b @ a, atol=1e-6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"bias": "all"}, "bias 'all'"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"init_lora_weights": "pissa_niter_4"}, "base model's weights"),
        ({"r": 4}, "the rank 4"),
        ({"lora_alpha": "16"}, "lora_alpha"),
        ({"alpha_pattern": {"(": 2}}, "regular expression"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(changes, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        jquant.Adapter.load(with_settings(shutil.copytree(PEFT, tmp_path / "a"), **changes))


def test_mistakes_are_named(model, tmp_path):
    with pytest.raises(ValueError, match="another model's"):
        model.with_adapter(PEFT)
    with pytest.raises(ValueError, match="'lm_head', which is none of this model's q_proj"):
        jquant.Adapter.create(model, 0, targets=["q_proj", "lm_head"])
    with pytest.raises(FileNotFoundError, match=r"no adapter_config\.json"):
        model.with_adapter(tmp_path)
