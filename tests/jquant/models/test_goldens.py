import json

import pytest

import jquant
from tests.support import goldens
from tests.support.reference_model import relative_error


@pytest.mark.parametrize("folder", goldens.CASES)
def test_logits_match_transformers(folder):
    ids, expected = goldens.expected(folder)
    model = jquant.LanguageModel.from_pretrained(folder, dtype="float32", cache=False)
    assert relative_error(model(ids), expected) < 2e-3


@pytest.mark.parametrize(
    "name", ["ct_mistral_8bit_channel_ignore_sharded", "ct_llama3_4bit_g128_bf16_tied"]
)
def test_step_by_step_matches_transformers(name):
    folder = goldens.FOLDER / name
    ids, expected = goldens.expected(folder)
    model = jquant.LanguageModel.from_pretrained(folder, dtype="float32", cache=False)
    assert relative_error(goldens.step_by_step(model, ids), expected) < 2e-3


def test_a_prompt_past_the_unscaled_context_continues_as_in_transformers():
    case = json.loads((goldens.FOLDER.parent / "cases" / "linear_rope.json").read_text())
    stored = jquant.load(goldens.FOLDER / "gptq_llama_4bit_g128_oldname", cache=False)
    scaled = jquant.Checkpoint(stored, stored.config | case["config"])
    model = jquant.LanguageModel.from_pretrained(scaled, dtype="float32")
    assert model.generate(case["prompt"], max_new_tokens=8, stop=[]) == case["new"]


def test_tensors_may_be_named_without_model(tmp_path):
    folder = goldens.FOLDER / "ct_llama3_4bit_g128_bf16_tied"
    stored, (ids, expected) = jquant.load(folder, cache=False), goldens.expected(folder)
    bare = {name.removeprefix("model."): tensor for name, tensor in stored.items()}
    jquant.save(jquant.Checkpoint(bare, stored.config), tmp_path, format="compressed-tensors")
    model = jquant.LanguageModel.from_pretrained(tmp_path, dtype="float32", cache=False)
    assert relative_error(model(ids), expected) < 2e-3
    with pytest.raises(ValueError, match="twice"):
        jquant.LanguageModel.from_pretrained(jquant.Checkpoint({**stored, **bare}, stored.config))
