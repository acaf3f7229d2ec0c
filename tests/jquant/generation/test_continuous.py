import gc
import itertools
import types
from unittest import mock

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jquant.generation import limits, prefixes, rows, sizing, steps
from jquant.generation.prefill_plan import Place
from tests.jquant.generation.shared import (
    CONFIG,
    PAGED,
    PROMPT,
    PROMPTS,
    WEIGHTS,
    greedy,
    logprobs_of,
    paged_model,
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


def check_against_each_alone(model, config, requests, **options):
    columns = {name: [request[name] for request in requests] for name in requests[0]}
    tables = []

    def page_table(*args, make=rows.PageTable):
        tables.append(make(*args))
        return tables[-1]

    with mock.patch.object(rows, "PageTable", page_table):
        together = model.complete(**columns, **options)
    assert not any(table.held for table in tables)
    for request, [found] in zip(requests, together, strict=True):
        [alone] = model.complete(**request | {"stop": [request["stop"]]}, prefix_cache=False)
        assert found[:3] == alone[:3]
        np.testing.assert_allclose(found.logprobs, alone.logprobs, atol=1e-4)
        expected = logprobs_of(request["prompts"], found.ids, config=config)
        np.testing.assert_allclose(found.model_logprobs, expected, atol=1e-4)


@given(
    st.lists(REQUESTS, min_size=5, max_size=12),
    st.sampled_from([{"max_batch": 4}, {"cache_tokens": 4 * 256 + 9}, {"cache_tokens": 110}]),
)
def test_any_mix_gives_each_request_what_it_gets_alone(requests, options):
    check_against_each_alone(tiny_model(), CONFIG, requests, **options)


@given(
    st.lists(REQUESTS, min_size=5, max_size=12),
    st.lists(st.sampled_from([0, 0, 37, 60]), min_size=12, max_size=12),
    st.sampled_from([{"max_batch": 4}, {"max_batch": 4, "cache_tokens": 6 * 64}]),
)
def test_any_mix_of_pages_gives_each_request_what_it_gets_alone(requests, more, options):
    """Some answers are long enough to need another page."""
    for request, count in zip(requests, more, strict=False):
        request["max_new_tokens"] += count
    check_against_each_alone(paged_model(), PAGED, requests, **options)


def test_short_prompts_are_packed_after_their_prefix(paged, spy):
    endings = [tiny.token_ids(n, seed=n).tolist() for n in (30, 1, 12, 20)]
    prompts = [SYSTEM + ending for ending in endings] + endings
    found = paged.generate(prompts, max_new_tokens=2, max_batch=4)
    assert found == [greedy(prompt, 2, PAGED) for prompt in prompts]
    assert spy.read == [(59, 64), (70, 128), (59, 64)]


def test_samples_share_the_pages_of_their_prompt(paged, spy):
    """Four copies of 140 tokens would take 12 pages."""
    prompt = tiny.token_ids(140).tolist()
    found = paged.complete(prompt, n=4, max_new_tokens=3, cache_tokens=6 * 64, temperature=2.0)
    assert (spy.caches, spy.pools) == ([(4, 256)] * 3, [6] * 3)
    assert len({tuple(sample.ids) for sample in found}) == 4
    for sample in found:
        expected = logprobs_of(prompt, sample.ids, config=PAGED)
        np.testing.assert_allclose(sample.model_logprobs, expected, atol=1e-4)


def test_the_pool_grows_with_the_tokens_held(paged, spy, monkeypatch):
    monkeypatch.setattr(sizing, "choose", lambda *_: sizing.Size(4, 3, 6))
    prompts = [tiny.token_ids(n, seed=n).tolist() for n in (62, 5, 9)]
    found = paged.generate(prompts, max_new_tokens=6, stop=[])
    assert found == [greedy(prompt, 6, PAGED) for prompt in prompts]
    assert spy.pools == [3, 3, 3, 6, 6, 6]  # The first request's 65th token needs a fourth page.


def test_a_generous_max_new_tokens_takes_no_memory(paged, spy):
    paged.generate(PROMPTS * 5, max_new_tokens=450, stop=list(range(tiny.VOCAB)))
    assert spy.caches == [(16, 512)]
    assert spy.pools[0] * 64 <= 16 * 512 / 2


def test_requests_wait_for_a_row_and_the_last_one_runs_alone(model, spy):
    counts = [9, 1, 1, 1, 2, 2, 2]
    found = model.generate([PROMPT] * 7, max_new_tokens=counts, cache_tokens=4 * 64)
    assert found == [greedy(PROMPT, count) for count in counts]
    assert spy.caches == [(4, 256)] * 3 + [(1, 256)] * 6


@pytest.mark.slow
def test_a_long_request_pads_no_short_one(spy):
    config = CONFIG | {"max_position_embeddings": 512}
    prompts = [tiny.token_ids(n, seed=n).tolist() for n in (5, 257, 6, 7, 8)]
    found = tiny.model(config).generate(prompts, max_new_tokens=2, prefix_cache=False)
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


@pytest.mark.parametrize(("make", "first_calls"), [(tiny_model, [9]), (paged_model, [9, 20])])
def test_other_counts_and_lengths_compile_nothing(make, first_calls):
    """Packed prompts need a first call for each of the two sizes of chunk."""

    def run(count):
        prompts = [tiny.token_ids(1 + i * count % 33, seed=i).tolist() for i in range(count)]
        model.generate(prompts, max_new_tokens=[9] + [1 + i % 3 for i in range(count - 1)], **limit)

    model, limit = make(), {"max_batch": 4}
    for count in first_calls:
        run(count)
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


@pytest.mark.parametrize(("make", "config"), [(tiny_model, CONFIG), (paged_model, PAGED)])
def test_an_accelerator_has_a_call_queued_while_rows_change_hands(make, config, monkeypatch, spy):
    """With pages, the steps past the end of a 64-token text find none to write to."""
    model = make()
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    prompts, counts = [*PROMPTS * 3, SYSTEM[:60]], [9, 2, 5, 4, 1, 13, 6, 3, 8, 5]
    expected = [greedy(*request, config) for request in zip(prompts, counts, strict=True)]
    stops = [[expected[0][3]], *[[]] * 9]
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

    def fill(*args, fill=rows.Rows.fill):
        compiled.append("running")
        return fill(*args)

    monkeypatch.setattr(rows.Rows, "fill", fill)
    with compilations() as compiled:
        model.complete(prompts, max_new_tokens=[9] + [1] * 19, repetition_penalty=1.1)
    assert compiled.count("jit(decode_steps)") == 4  # For 32, 16, 4 and 1 rows.
    assert not {"jit(decode_steps)", "jit(_block)"} & set(compiled[compiled.index("running") :])


@pytest.mark.slow
def test_an_accelerator_compiles_few_programs_for_unequal_requests(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    config = PAGED | {"rope_theta": 78.0, "max_position_embeddings": 2048}
    model, lengths = tiny.model(config, WEIGHTS), [1400, 500, 400, *range(1, 62)]
    prompts = [tiny.token_ids(n, seed=n).tolist() for n in lengths]
    counts = [1 + 60 // (1 + i) for i in reversed(range(64))]
    with compilations() as compiled:
        found = model.generate(prompts, max_new_tokens=counts, stop=[])
    assert len(compiled) <= 12
    for i in 1, 30, 62, 63:
        assert found[i] == greedy(prompts[i], counts[i], config)
    with compilations() as compiled:  # These would fit in a smaller pool.
        found = model.generate([prompts[0], *prompts[3:36]], max_new_tokens=3, stop=[])
    assert found[9] == greedy(prompts[11], 3, config) and "jit(decode_steps)" not in compiled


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
    for fitting, count in (0, 1), (7, 4), (8, 8), (1000, 256):
        monkeypatch.setattr(limits, "_cache_bytes", lambda _, n=fitting: n * row_bytes)
        assert limits.Limits(None, None).rows(model.decoder, 256) == count


def test_by_default_the_pages_take_what_there_is_room_for(paged, monkeypatch):
    page_bytes = sum(array.nbytes for array in jax.tree.leaves(paged.init_cache(1, 64).layers))
    for fitting, expected in (0, (1, 1)), (15, (14, 14)), (1100, (256, 1024)):
        monkeypatch.setattr(limits, "_cache_bytes", lambda _, n=fitting: n * page_bytes)
        assert limits.Limits(None, None).rows_and_pages(paged.decoder, 256) == expected


@given(st.integers(1, 2000), st.integers(1, 300))
def test_there_are_few_widths(count, most):
    request = types.SimpleNamespace(ids=[1], max_new_tokens=1, length=2)
    places = [Place([i], prefixes.NOTHING, 0, 0) for i in range(count)]
    first = sizing.choose([request] * count, places, most, most_pages=most).rows
    assert min(count, most) <= first <= min(2 * count, most)
    assert sizing.narrower(first) == [n for n in (256, 64, 16, 4, 1) if 2 * n <= first]
