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
