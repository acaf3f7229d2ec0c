import numpy as np
import pytest

import jquant
from tests.models import goldens
from tests.models.reference import relative_error


@pytest.mark.parametrize("folder", goldens.CASES)
def test_logits_match_transformers(folder):
    ids, expected = goldens.expected(folder)
    model = jquant.LanguageModel.from_pretrained(folder, dtype="float32", cache=False)
    assert relative_error(model(ids), expected) < 2e-3


@pytest.mark.parametrize(
    "name", ["ct_mistral_8bit_channel_ignore_sharded", "ct_llama3_4bit_g128_bf16_tied"]
)
def test_step_by_step_matches_transformers(name):
    if not (folder := goldens.FOLDER / name).exists():
        pytest.skip("../shared/checkpoints is absent")
    ids, expected = goldens.expected(folder)
    model = jquant.LanguageModel.from_pretrained(folder, dtype="float32", cache=False)
    cache, steps = model.init_cache(*ids.shape), []
    for t in range(ids.shape[1]):
        logits, cache = model.decode(ids[:, t : t + 1], cache)
        steps.append(logits)
    assert relative_error(np.concatenate(steps, axis=1), expected) < 2e-3
