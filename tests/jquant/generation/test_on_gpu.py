"""Pages, packed prompts and the prefix cache, through the kernels."""

import jax
import numpy as np
import pytest
import scipy.special

from jquant.layers.cache import Scores
from jquant.layers.contiguous_cache import ContiguousCache
from jquant.layers.rope import Positions
from tests.jquant.models.test_kernels import CONFIG, QUANTIZED, TOLERANCE
from tests.support import reference_model, tiny
from tests.support.repeats import repeats

WIDE = CONFIG | {"head_dim": 64}
# With the same limits, the tests share their decode programs.
OPTIONS = {"max_batch": 4, "cache_tokens": 1024, "temperature": 1.0, "stop": []}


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
    for turn in range(2):  # The second finds the system prompt kept.
        prompts = [system + tiny.token_ids(n, seed=turn).tolist() for n in (1, 9, 40)]
        found = model.complete(prompts, max_new_tokens=[repeats(70, 2), 3, 2], n=2, **OPTIONS)
        check(model, prompts, found)


@pytest.mark.gpu
def test_a_long_chunk_keeps_its_prompts_apart_and_the_batch_narrows(model):
    lengths = 700, 3, 129, 64, 500, 1, 250, 90
    prompts = [tiny.token_ids(n, seed=n).tolist() for n in lengths]
    options = OPTIONS | {"prefix_cache": False}
    check(
        model, prompts, model.complete(prompts, max_new_tokens=[3, 9, 2, 20, 9, 1, 2, 4], **options)
    )


@pytest.mark.gpu
def test_cudnn_keeps_packed_prompts_apart():
    """It reads a chunk where our kernel does not, as with these narrow heads."""
    q, k, v = np.random.default_rng(0).normal(size=(3, 1, 1024, 1, 32)).astype(np.float16)
    places, angles = np.arange(1024), np.zeros((1, 1024, 16), np.float32)
    first = (places // 300 * 300).astype(np.int32)
    positions = Positions(None, None, np.cos(angles), np.sin(angles), first[None])
    empty = ContiguousCache(*jax.numpy.zeros((2, 1, 1, 1024, 32), np.float16))
    found, _ = jax.jit(lambda *arrays: empty.attend(*arrays, Scores(0.2), None))(q, k, v, positions)
    q, k, v = (np.float64(x[0, :, 0]) for x in (q, k, v))
    is_seen = (first[:, None] <= places) & (places <= places[:, None])
    expected = scipy.special.softmax(np.where(is_seen, 0.2 * q @ k.T, -np.inf), axis=1) @ v
    assert reference_model.relative_error(found[0, :, 0], expected) < TOLERANCE["float16"]
