"""A family that is one file in `architectures` can do all that a model does."""

import json

import numpy as np
import pytest

import jquant
from jquant.models.families import read_spec
from tests.support import goldens, tiny
from tests.support.meshes import EXPLICIT, eight_devices, make_mesh
from tests.support.reference_model import relative_error

FOLDER = goldens.FOLDER.parent / "architectures"


@pytest.fixture(scope="module", params=["granite_dense", "ministral_dense", "smollm3_dense"])
def folder(request):
    return FOLDER / request.param


@pytest.fixture(scope="module")
def model(folder):
    return jquant.LanguageModel.from_pretrained(folder, dtype="float32")


def check_logits(model, folder):
    ids, expected = goldens.expected(folder)
    assert relative_error(model(ids), expected) < 1e-5


def test_logits_match_transformers_at_once_and_step_by_step(model, folder):
    check_logits(model, folder)
    ids, expected = goldens.expected(folder)
    assert relative_error(goldens.step_by_step(model, ids), expected) < 1e-5


def test_it_generates(model, folder):
    ids, expected = goldens.expected(folder)
    outputs = model.generate(ids[:, :30].tolist(), max_new_tokens=11, stop=[])
    assert [output[0] for output in outputs] == expected[:, 29].argmax(-1).tolist()
    whole = np.concatenate([ids[:, :30], outputs], axis=1)
    assert model(whole[:, :-1])[:, 29:].argmax(-1).tolist() == outputs


def test_it_saves(model, folder, tmp_path):
    model.save_pretrained(tmp_path)
    check_logits(jquant.LanguageModel.from_pretrained(tmp_path, dtype="float32"), folder)


@eight_devices
def test_it_shards(folder):
    mesh = make_mesh(EXPLICIT)
    model = jquant.LanguageModel.from_pretrained(folder, dtype="float32", mesh=mesh)
    assert not model.to_checkpoint()["model.layers.0.mlp.up_proj.weight"].is_fully_replicated
    check_logits(model, folder)


def test_calibration_beats_rounding(model, folder):
    ids, expected = goldens.expected(folder)
    calibrated = jquant.quantize_model(model, tiny.token_ids(32, 40) % 128, bits=3)
    rounded = jquant.LanguageModel.from_pretrained(folder, dtype="float32", bits=3)
    assert relative_error(calibrated(ids), expected) < relative_error(rounded(ids), expected)


def test_smollm3_defaults_follow_transformers():
    config = json.loads((FOLDER / "smollm3_dense" / "config.json").read_text())
    for key in "no_rope_layers", "layer_types", "tie_word_embeddings":
        del config[key]
    changes = {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 8}
    spec = read_spec(config | changes)
    assert [any(block.mixer.frequencies) for block in spec.blocks] == [True, False, True, False]
    assert (spec.windows, spec.tied) == ((None, 8, None, 8), True)
