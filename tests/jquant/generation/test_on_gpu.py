"""Pages, packed prompts and the prefix cache, through the kernels."""

import numpy as np
import pytest
import scipy.special

from tests.jquant.models.test_kernels import CONFIG, QUANTIZED, TOLERANCE
from tests.support import reference_model, tiny
from tests.support.repeats import repeats

WIDE = CONFIG | {"head_dim": 64}


@pytest.fixture(scope="module")
def model():
    return tiny.model(WIDE, **QUANTIZED, dtype="float16", implementation="mosaic_gpu")


def check(model, prompts, found):
    weights = tiny.dense_weights(model)
    for prompt, samples in zip(prompts, found, strict=True):
        for ids, logprobs in ((sample.ids, sample.model_logprobs) for sample in samples):
            logits = reference_model.logits(WIDE, weights, prompt + ids[:-1])[-len(ids) :]
            expected = scipy.special.log_softmax(logits, axis=1)[np.arange(len(ids)), ids]
            bound = 4 * TOLERANCE["float16"] * logits.std()
            np.testing.assert_allclose(logprobs, expected, rtol=0, atol=bound)


@pytest.mark.gpu
def test_requests_that_share_pages_and_wait_for_them_follow_the_float64_model(model):
    system = tiny.token_ids(600).tolist()
    options = {"n": 2, "max_batch": 4, "cache_tokens": 1024, "temperature": 1.0, "stop": []}
    for turn in range(2):  # The second finds the system prompt kept.
        prompts = [system + tiny.token_ids(n, seed=turn).tolist() for n in (1, 9, 40)]
        found = model.complete(prompts, max_new_tokens=[repeats(70, 2), 3, 2], **options)
        check(model, prompts, found)


@pytest.mark.gpu
def test_a_long_chunk_keeps_its_prompts_apart_and_the_batch_narrows(model):
    lengths = 700, 3, 129, 64, 500, 1, 250, 90
    prompts = [tiny.token_ids(n, seed=n).tolist() for n in lengths]
    options = {"temperature": 1.0, "stop": [], "prefix_cache": False}
    check(
        model, prompts, model.complete(prompts, max_new_tokens=[3, 9, 2, 20, 9, 1, 2, 4], **options)
    )
