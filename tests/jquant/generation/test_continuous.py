import gc
import itertools
import types

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jquant.generation import continuous, limits, prefill, prefixes, steps
from tests.jquant.generation.shared import (
    CONFIG,
    PROMPT,
    PROMPTS,
    WEIGHTS,
    greedy,
    logprobs_of,
    tiny_model,
)
from tests.support import goldens, reference_model, tiny
from tests.support.compiling import compilations
from tests.support.meshes import both_meshes, make_mesh

SYSTEM = tiny.token_ids(70, seed=70).tolist()
REQUESTS = st.fixed_dictionaries(
    {
        "prompts": st.builds(
            lambda system, length: system + tiny.token_ids(length, seed=length).tolist(),
            st.sampled_from([[], [], SYSTEM]),
            st.integers(1, 26),
        ),
        "max_new_tokens": st.integers(0, 9),
        "seed": st.integers(0, 2**64 - 1),
        "temperature": st.sampled_from([0.0, 2.0]),
        "stop": st.sampled_from([None, [], list(range(0, 258, 4))]),
    }
)


def check_against_each_alone(model, requests, **options):
    columns = {name: [request[name] for request in requests] for name in requests[0]}
    together = model.complete(**columns, **options)
    for request, [found] in zip(requests, together, strict=True):
        [alone] = model.complete(**request | {"stop": [request["stop"]]})
        assert found[:3] == alone[:3]
        np.testing.assert_allclose(found.logprobs, alone.logprobs, atol=1e-4)
        expected = logprobs_of(request["prompts"], found.ids)
        np.testing.assert_allclose(found.model_logprobs, expected, atol=1e-4)


@given(
    st.lists(REQUESTS, min_size=5, max_size=12),
    st.sampled_from([{"max_batch": 4}, {"cache_tokens": 4 * 256 + 9}, {"cache_tokens": 110}]),
)
def test_any_mix_gives_each_request_what_it_gets_alone(requests, options):
    check_against_each_alone(tiny_model(), requests, **options)


@pytest.fixture
def spy(monkeypatch):
    """The shape of the cache in each call of decode steps, and the tokens of each prefill."""
    seen = types.SimpleNamespace(caches=[], read=[])

    def advance(decoder, cache, *others, advance=steps.advance):
        if isinstance(cache.lengths, jax.Array):  # Else it is only being compiled.
            seen.caches.append((cache.batch, cache.max_length))
        return advance(decoder, cache, *others)

    def ids_and_mask(rows, size, ids_and_mask=steps.ids_and_mask):
        seen.read.append((sum(map(len, rows)), len(rows) * size))
        return ids_and_mask(rows, size)

    monkeypatch.setattr(steps, "advance", advance)
    monkeypatch.setattr(steps, "ids_and_mask", ids_and_mask)
    return seen


def test_requests_wait_for_a_row_and_the_last_one_runs_alone(model, spy):
    counts = [9, 1, 1, 1, 2, 2, 2]
    found = model.generate([PROMPT] * 7, max_new_tokens=counts, cache_tokens=1024)
    assert found == [greedy(PROMPT, count) for count in counts]
    assert spy.caches == [(4, 256)] * 3 + [(1, 256)] * 6


@pytest.mark.slow
def test_a_long_request_pads_no_short_one(spy):
    config = CONFIG | {"max_position_embeddings": 512}
    prompts = [tiny.token_ids(n, seed=n).tolist() for n in (5, 257, 6, 7, 8)]
    found = tiny.model(config).generate(prompts, max_new_tokens=2)
    assert found == [reference_model.greedy(config, WEIGHTS, prompt, 2) for prompt in prompts]
    assert spy.read == [(4 + 5 + 6 + 7, 4 * 32), (257, 512)]
    assert spy.caches == [(4, 256)] * 2 + [(1, 512)]


def test_samples_and_a_common_prefix_are_read_once(model, spy):
    prompts = [SYSTEM + [i] * (i + 1) for i in range(4)]
    found = model.complete(prompts, n=3, max_new_tokens=3, max_batch=4)
    assert [[sample.ids for sample in row] for row in found] == [
        [greedy(p, 3)] * 3 for p in prompts
    ]
    assert [tokens for tokens, _ in spy.read] == [0 + 1 + 2 + 3, 70]


def test_other_counts_and_lengths_compile_nothing(model):
    def run(count):
        prompts = [tiny.token_ids(1 + i * count % 33, seed=i).tolist() for i in range(count)]
        model.generate(prompts, max_new_tokens=[9] + [1 + i % 3 for i in range(count - 1)], **limit)

    limit = {"max_batch": 4}
    run(9)
    with compilations() as compiled:
        for count in 3, 7, 70:
            run(count)
    assert not compiled


def test_an_abandoned_stream_leaves_nothing_on_the_device(model):
    def abandon():
        stream = model.stream(PROMPTS * 3, max_new_tokens=5, max_batch=4)
        assert len(list(itertools.islice(stream, 6))) == 6
        return len(jax.live_arrays())

    gc.collect()
    gc.disable()  # Memory must not wait for a collection.
    try:
        before = len(jax.live_arrays())
        assert abandon() > before == len(jax.live_arrays())
    finally:
        gc.enable()


def test_an_accelerator_has_a_call_queued_while_rows_change_hands(model, monkeypatch, spy):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    prompts, counts = PROMPTS * 3, [9, 2, 5, 4, 1, 13, 6, 3, 8]
    expected = [greedy(prompt, count) for prompt, count in zip(prompts, counts, strict=True)]
    stops = [[expected[0][3]], *[[]] * 8]
    expected[0] = expected[0][:4]
    found, calls = [[] for _ in prompts], []
    for token in model.stream(prompts, max_new_tokens=counts, stop=stops, max_batch=4):
        found[token.request].append(token.id)
        calls.append(len(spy.caches))
    assert found == expected
    assert calls[0] == 2


@pytest.mark.slow
def test_an_accelerator_compiles_the_large_programs_first(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    model = tiny.model(CONFIG | {"rope_theta": 77.0, "intermediate_size": 32})
    prompts = [SYSTEM + PROMPT, SYSTEM + PROMPTS[2], *PROMPTS * 6]

    def join(*args, join=continuous.Rows.join):
        compiled.append("running")
        return join(*args)

    monkeypatch.setattr(continuous.Rows, "join", join)
    with compilations() as compiled:
        model.complete(prompts, max_new_tokens=[9] + [1] * 19, repetition_penalty=1.1)
    assert compiled.count("jit(decode_steps)") == 2  # For 32 rows, and for 16.
    assert not {"jit(decode_steps)", "jit(_block)"} & set(compiled[compiled.index("running") :])


@pytest.mark.slow
@both_meshes
def test_a_mesh_runs_fixed_batches_within_the_limits(model, kind, spy):
    sharded = tiny.model(CONFIG, mesh=make_mesh(kind))
    options = {"n": 2, "max_new_tokens": 3, "max_batch": 2, "temperature": 1.0, "stop": []}
    options |= {"frequency_penalty": -2.0, "logits_processor": lambda ids, x: x.at[54].set(-9)}
    found = sharded.complete(PROMPTS, **options)
    assert set(spy.caches) == {(2, 256)}
    for prompt, ours, whole in zip(PROMPTS, found, model.complete(PROMPTS, **options), strict=True):
        assert [sample.ids for sample in ours] == [sample.ids for sample in whole]
        expected = logprobs_of(prompt, ours[0].ids)
        np.testing.assert_allclose(ours[0].model_logprobs, expected, atol=1e-4)
    scores = sharded.score(PROMPTS, [[1, 2]] * 3)
    np.testing.assert_allclose(scores, [logprobs_of(p, [1, 2]) for p in PROMPTS], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["gemma4_per_layer_dense", "gpt_oss_dense", "phi3_ct_4bit", "qwen3_5_moe_ct_4bit"]
)
def test_every_kind_of_cache_can_join_share_and_leave(name):
    """Layers with a window, a recurrent state or no cache, and a rope that follows the length."""
    model, system = goldens.model(name), [i % 64 for i in SYSTEM]
    prompts = [[*system, 1], [*system, 2, 3, 4], [5], system[:9], system[:9], system[:20], [6, 7]]
    counts = [7, 5, 3, 4, 40, 2, 9]
    options = {"max_new_tokens": counts, "max_batch": 4, "temperature": 1.0, "stop": []}
    samples = [sample for [sample] in model.complete(prompts, **options)]
    scores = model.score(prompts, [sample.ids for sample in samples])
    ids = steps.pad([p + sample.ids for p, sample in zip(prompts, samples, strict=True)], 80)
    logprobs = np.asarray(jax.nn.log_softmax(model(ids, attention_mask=ids >= 0)))
    for prompt, sample, row, scored in zip(prompts, samples, logprobs, scores, strict=True):
        expected = row[len(prompt) - 1 + np.arange(len(sample.ids)), sample.ids]
        np.testing.assert_allclose(sample.model_logprobs, expected, atol=1e-4)
        np.testing.assert_allclose(scored, expected, atol=1e-4)


def test_by_default_the_cache_takes_what_there_is_room_for(model, monkeypatch):
    row_bytes = sum(array.nbytes for array in jax.tree.leaves(model.init_cache(1, 256).layers))
    for fitting, rows in (0, 1), (7, 4), (8, 8), (1000, 256):
        monkeypatch.setattr(limits, "_cache_bytes", lambda _, n=fitting: n * row_bytes)
        assert limits.Limits(None, None).rows(model.decoder, 256) == rows


@given(st.integers(1, 2000), st.integers(1, 300))
def test_there_are_few_widths(count, most):
    first, *narrower = continuous.widths(count, most)
    assert min(count, most) <= first <= min(2 * count, most)
    assert narrower == [width for width in (256, 64, 16, 4, 1) if 2 * width <= first]


@given(st.lists(st.integers(0, 3000), max_size=200), st.integers(1, 20))
def test_batches_hold_each_row_once_with_little_padding(lengths, most):
    batches = list(prefill.batches(lengths, most))
    assert sorted(i for batch in batches for i in batch.members) == list(range(len(lengths)))
    for members, rows, size in batches:
        assert 0.75 * rows <= len(members) <= rows <= most
        assert {steps.bucket(lengths[i], 32) for i in members} == {size}


@given(st.sets(st.lists(st.integers(0, 1), max_size=6).map(tuple), min_size=4))
def test_a_family_shares_its_prefix(patterns):
    prompts = [tuple(np.repeat(pattern, 40).tolist()) for pattern in patterns]
    families = list(prefixes.families(prompts))
    assert sorted(i for _, members in families for i in members) == list(range(len(prompts)))
    for shared, members in families:
        assert shared == 0 or (shared >= 64 and len(members) > 1)
        assert [len(prefix) for prefix in {prompts[i][:shared] for i in members}] == [shared]


def test_each_document_after_a_system_prompt_is_a_family():
    prompts = [(0,) * 70 + (document,) * 500 + (i,) for document in (1, 2) for i in range(3)]
    found = list(prefixes.families([(0,) * 71, *prompts, (9,)]))
    assert found == [(570, [1, 2, 3]), (570, [4, 5, 6]), (0, [0, 7])]
