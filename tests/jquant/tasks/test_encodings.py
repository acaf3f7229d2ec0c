"""Whole models in the float encodings. Every matrix is 64 × 64, to share programs."""

import json

import jax
import numpy as np
import pytest

import jquant
from jquant import cli
from jquant.quantization.recipe import Recipe
from tests.support import reference_model, tiny
from tests.support.floats import FloatWeight
from tests.support.meshes import eight_devices

SIZES = {"intermediate_size": 64, "num_key_value_heads": 4, "num_hidden_layers": 1}
CONFIG = tiny.config(vocab_size=64, eos_token_id=63, **SIZES)
WEIGHTS = tiny.weights(CONFIG)
ATTENTION = [f"model.layers.0.self_attn.{name}_proj.weight" for name in "qkv"]
MLP = [f"model.layers.0.mlp.{name}_proj.weight" for name in ("gate", "up")]
DOWN = "model.layers.0.mlp.down_proj.weight"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.write(tmp_path_factory.mktemp("dense"), CONFIG)


@pytest.fixture(scope="module")
def rounded():
    return tiny.model(CONFIG, encoding="nvfp4").to_checkpoint()


@pytest.fixture
def run(capsys, monkeypatch):
    monkeypatch.setattr(cli, "keep_compiled_programs", lambda: None)  # It lasts for the process.
    return lambda *arguments: (cli.main(list(map(str, arguments))), *capsys.readouterr())


def exact(w):
    codes, scales, factor = jax.device_get(w.to_codes())
    return FloatWeight(w.encoding, codes, scales, w.group_size, factor).exact()


def global_scales(checkpoint, names):
    return {float(checkpoint[name].to_codes().global_scale) for name in names}


def test_weights_that_read_one_input_share_a_global_scale(rounded):
    for names in ATTENTION, MLP, [DOWN]:
        largest = max(float(np.abs(WEIGHTS[name]).max()) for name in names)
        assert [*global_scales(rounded, names)] == pytest.approx([largest / (6 * 448)], 3e-7)
        for name in names:
            assert np.linalg.norm(exact(rounded[name]) - WEIGHTS[name]) < 0.1 * 8  # Its norm is 8.


def test_the_command_saves_what_loading_gives(run, folder, tmp_path, rounded):
    status, _, err = run("quantize", folder, tmp_path, "--encoding", "nvfp4")
    assert status == 0 and "Saved NVFP4 weights as compressed-tensors" in err
    settings = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert settings["format"] == "nvfp4-pack-quantized"
    saved = jquant.load(tmp_path, cache=False)
    for name in *ATTENTION, *MLP, DOWN:
        np.testing.assert_array_equal(exact(saved[name]), exact(rounded[name]))
    with pytest.raises(ValueError, match=r"encoding='fp8' was given, .* already quantized"):
        jquant.LanguageModel.from_pretrained(tmp_path, encoding="fp8")


@eight_devices
def test_a_mesh_gets_the_same_weights(rounded):
    mesh = jax.make_mesh((2,), ("model",))
    w = tiny.model(CONFIG, encoding="nvfp4", mesh=mesh).to_checkpoint()[MLP[1]]
    assert w.sharding.spec[0] == "model"
    np.testing.assert_array_equal(exact(w), exact(rounded[MLP[1]]))


def test_calibration_refuses_groups_that_would_need_a_g_idx():
    with pytest.raises(ValueError, match='static_groups=False needs a g_idx, which encoding="nf4"'):
        jquant.quantize_model(tiny.model(CONFIG), [[1, 2]], encoding="nf4", static_groups=False)


def test_embeddings_stay_integers_with_their_own_groups():
    recipe = Recipe(None, 8, "auto", encoding="nvfp4").for_inputs([64, 128])
    assert recipe.scheme_for("embedding") == ("int", 8, 64)
    assert recipe.scheme_for("linear") == ("nvfp4", 4, 16)


def test_a_missing_sibling_is_named():
    tensors = {name: w for name, w in WEIGHTS.items() if name != ATTENTION[1]}
    with pytest.raises(ValueError, match=r"lacks model\.layers\.0\.self_attn\.k_proj\.weight, "):
        tiny.model(CONFIG, tensors, encoding="nvfp4")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("quantize {} {}/out --encoding fp8 --bits 4", "has 8 bits; got bits=4"),
        ("quantize {} {}/out --encoding nvfp4 --format gptq", "gptq format"),
        ("generate {} --prompt a --encoding mxfp4 --group-size 64", "groups of 32"),
        ("evaluate {} --text {}/config.json --field model_type --encoding nf4 --bits 8", "4 bits"),
    ],
)
def test_the_commands_name_a_contradiction(run, folder, command, message):
    status, out, err = run(*(word.format(folder) for word in command.split()))
    assert (status, out) == (1, "") and message in err
    assert not (folder / "out").exists()


def test_fp8_activations_move_a_long_prompts_logits_a_little():
    config = tiny.config(num_hidden_layers=1, max_position_embeddings=256)
    ids, model = tiny.token_ids(256)[None], tiny.model(config, encoding="fp8", activations="fp8")
    exact = reference_model.logits(config, tiny.dense_weights(model), ids[0].tolist())
    assert 1e-3 < reference_model.relative_error(model(ids)[0], exact) < 0.1


def test_activations_that_would_change_nothing_give_a_warning():
    with pytest.warns(UserWarning, match="has no effect on this model"):
        tiny.model(tiny.config(num_hidden_layers=1), activations="fp8")
