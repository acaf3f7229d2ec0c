import dataclasses

import jax
import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

import jquant
from jquant.generation import batch_invariant, fixed_batch, scheduler, seeds, steps
from jquant.text.assets import Assets
from tests.jquant.generation.shared import (
    CONFIG,
    PROMPT,
    PROMPTS,
    WEIGHTS,
    as_text,
    greedy,
    logprobs_of,
    with_defaults,
)
from tests.support import tiny
from tests.support.compiling import compilations


def test_greedy_ids_match_float64_with_no_tokenizer():
    model, expected = tiny.model(CONFIG), greedy(PROMPT, 12)
    assert model.generate(PROMPT, max_new_tokens=12) == expected
    assert model.generate(np.array(PROMPT), max_new_tokens=12) == expected
    assert model.generate(jax.numpy.array([PROMPT]), max_new_tokens=12) == [expected]
    assert model.generate(PROMPT, max_new_tokens=0) == []
    with pytest.raises(ValueError, match=r"no tokenizer\.json"):
        model.generate("text", max_new_tokens=1)


def test_a_ragged_batch_has_lengths_and_stops_of_its_own(model):
    first, second, third = (greedy(prompt, 8) for prompt in PROMPTS)
    outputs = model.generate(PROMPTS, max_new_tokens=[8, 3, 8], stop=[[first[4]], None, []])
    assert outputs == [first[: first.index(first[4]) + 1], second[:3], third]


def test_the_accelerators_loop_gives_the_same_tokens(model, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert model.generate(PROMPT, max_new_tokens=12) == greedy(PROMPT, 12)


def test_an_accelerator_has_steps_queued_while_a_token_is_read(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    started = []

    def draws():
        for i in range(7):
            started.append(i)
            yield steps.Outcome(jax.numpy.array(i))

    seen = [(int(draw.tokens), started[-1]) for draw in scheduler._run_ahead(draws())]
    assert seen == [(0, 0), (1, 5), (2, 6), (3, 6), (4, 6), (5, 6), (6, 6)]


def test_steps_past_the_end_of_the_cache_do_no_harm(monkeypatch):
    model = tiny.model(CONFIG | {"max_position_embeddings": 256})
    options = {"max_new_tokens": 6, "stop": [], "temperature": 2.0, "return_logprobs": True}
    prompts = tiny.token_ids(2, 250).tolist()
    ids, logprobs = model.generate(prompts, **options)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    four_at_a_time = model.generate(prompts, **options)
    assert four_at_a_time[0] == ids
    np.testing.assert_allclose(four_at_a_time[1], logprobs, atol=1e-4)


def test_a_step_donates_its_cache(model):
    cache = model.init_cache(1, 256)
    one = jax.numpy.ones(1, np.float32)
    sampler = steps.Sampler(jquant.key([0]), one, one.astype(np.int32), one, one)
    draw = steps.Draw(one[None].astype(np.int32), None, jax.numpy.int32(1))
    steps.decode_step(model.decoder, cache, draw, sampler)
    assert all(array.is_deleted() for array in jax.tree.leaves(cache.layers))


def test_a_request_draws_the_same_alone_and_in_a_batch(model):
    columns = {
        "seed": [5, 2**40, 7],
        "temperature": [1.5, 3.0, 0.0],
        "top_k": [0, 20, 0],
        "top_p": [0.9, 1.0, 1.0],
        "min_p": [0.0, 0.01, 0.0],
    }
    options = {"max_new_tokens": 8, "return_logprobs": True}
    alone = [
        model.generate(prompt, **options, **{name: row[i] for name, row in columns.items()})
        for i, prompt in enumerate(PROMPTS)
    ]
    assert model.generate(PROMPTS, max_new_tokens=8, **columns) == [ids for ids, _ in alone]
    ids, logprobs = model.generate(PROMPTS, **options, **columns, batch_invariant=True)
    assert list(zip(ids, logprobs, strict=True)) == alone
    assert ids[0] != greedy(PROMPT, 8)
    assert ids[2] == greedy(PROMPTS[2], 8)


def test_an_accelerator_decodes_invariant_requests_in_groups(monkeypatch):
    config = CONFIG | {"max_position_embeddings": 512}
    model, widths = tiny.model(config), []
    prompts = [*PROMPTS, tiny.token_ids(260).tolist(), PROMPT, PROMPT[:4]]
    counts, step = [5, 3, 6, 2, 0, 4], steps.decode_steps
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(batch_invariant, "_MOST_SLOTS", 800)  # Three rows of 256, or one of 512.

    def spy(decoder, cache, *others):
        if isinstance(cache.lengths, jax.Array):  # Else it is only being compiled.
            widths.append(cache.batch)
        return step(decoder, cache, *others)

    def run(rows):
        columns = {"max_new_tokens": [counts[i] for i in rows], "seed": list(rows)}
        options = {"temperature": [2.0 * (i % 2) for i in rows], "return_logprobs": True}
        batch = [prompts[i] for i in rows]
        results = model.generate(batch, **columns, **options, stop=[], batch_invariant=True)
        return dict(zip(rows, zip(*results, strict=True), strict=True))

    monkeypatch.setattr(steps, "decode_steps", spy)
    together = run(range(6))
    assert widths == [3] * (2 + 1) + [1]  # 5, 3 and 1 steps, four to a call.
    assert together == run([5, 2, 4, 1, 3, 0]) == {i: run([i])[i] for i in range(6)}
    assert [len(together[i][0]) for i in range(6)] == counts
    assert together[2][0] == greedy(prompts[2], 6)


def test_seeds(model):
    def draw(prompts, seed):
        return model.generate(prompts, max_new_tokens=8, temperature=3.0, seed=seed)

    assert draw(PROMPT, 1) == draw(PROMPT, jquant.key(1)) != draw(PROMPT, 1 + 2**32)
    first, second, third = draw([PROMPT] * 3, 1)
    assert draw(PROMPT, 1) == first != second != third


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_a_request_draws_from_its_own_key_alone(impl):
    key, uniform = jax.random.key(7, impl=impl), np.zeros(5000, np.float32)
    keys = seeds.for_prompts(key, 70)
    for i in 0, 1, 69:
        own = jax.random.fold_in(key, i) if i else key
        assert jquant.sample(uniform, seeds.on_device([keys[i]])[0]) == jquant.sample(uniform, own)
    assert len({words.tobytes() for words in seeds.for_samples(keys, 3)}) == 3 * 70


def test_each_step_draws_afresh(model):
    ids = model.generate([PROMPT] * 3, max_new_tokens=110, temperature=1e6, stop=[])
    counts = np.bincount(np.ravel(ids) // 43, minlength=6)
    assert scipy.stats.chisquare(counts).pvalue > 1e-3


def test_logprobs_match_float64(model):
    ids, logprobs = model.generate(PROMPT, max_new_tokens=8, temperature=2.0, return_logprobs=True)
    np.testing.assert_allclose(logprobs, logprobs_of(PROMPT, ids, temperature=2), atol=1e-4)


def test_defaults_come_from_generation_config(model):
    def run(model, **options):
        return model.generate(PROMPT, max_new_tokens=8, **options)

    expected, settings = greedy(PROMPT, 8), {"temperature": 4.0, "top_k": 9}
    assert run(with_defaults(model, **settings)) == expected
    sampling = with_defaults(model, do_sample=True, **settings)
    assert run(sampling) == run(model, **settings) != expected
    assert run(sampling, temperature=0) == expected
    assert run(model, top_p=0.99) == run(model, top_p=0.99, temperature=1.0) != expected
    stopping = with_defaults(model, eos_token_id=[tiny.EOS, expected[0]])
    assert run(stopping) == run(stopping, stop="never seen") == expected[:1]
    assert run(stopping, stop=[]) == run(stopping, stop={tiny.EOS}) == expected


@pytest.mark.parametrize("key", ["do_sample", "temperature", "top_k", "min_p", "eos_token_id"])
@pytest.mark.parametrize("value", ["many", [[1]], {"a": 1}])
def test_a_stored_setting_of_the_wrong_type_is_named(model, key, value):
    with pytest.raises(ValueError, match=key):
        with_defaults(model, **{"do_sample": True, key: value}).stream(PROMPT, max_new_tokens=1)


def test_do_sample_means_what_it_says(model):
    def run(do_sample):
        stored = with_defaults(model, do_sample=do_sample, temperature=4.0, unknown_key=1)
        return stored.generate(PROMPT, max_new_tokens=8)

    assert run("false") == run(0) == greedy(PROMPT, 8) != run("true") == run(True)


def test_unapplied_settings_give_one_warning(model):
    stored = with_defaults(model, min_length=2, num_beams=4, typical_p=1.0, use_cache=0)
    with pytest.warns(jquant.CheckpointWarning) as caught:
        results = [stored.generate(PROMPT, max_new_tokens=4) for _ in range(2)]
    assert results == [greedy(PROMPT, 4)] * 2
    assert [str(warning.message).split(": ")[1] for warning in caught] == [
        "min_length=2, num_beams=4."
    ]


def test_no_prompts_give_no_results(model):
    assert model.generate([], max_new_tokens=4) == list(model.stream([], max_new_tokens=4)) == []
    assert model.generate(np.zeros((0, 3), int), max_new_tokens=4) == []
    assert model.generate([], max_new_tokens=4, return_logprobs=True) == ([], [])


@pytest.fixture
def scripted(model, monkeypatch):
    """Generates with other text files, from a stand-in for the device that draws `ids`."""

    def generate(files, ids, prompt="one", **options):
        draws = (steps.Outcome(jax.device_put(np.array([[i]]))) for i in ids)
        monkeypatch.setattr(fixed_batch, "draws", lambda *_: draws)
        other = dataclasses.replace(model, assets=Assets(tiny.config(), files))
        return other.generate(prompt, max_new_tokens=len(ids), **options)

    return generate


def test_a_continuation_keeps_its_first_space(scripted):
    """transformers 5.27 decodes the prompt and these ids together as "one two"."""
    vocab = {"▁": 0, "o": 1, "n": 2, "e": 3, "t": 4, "w": 5}
    tokenizer = {"version": "1.0", "model": {"type": "BPE", "vocab": vocab, "merges": []}}
    settings = {"tokenizer_class": "LlamaTokenizer"}
    files = tiny.as_files({"tokenizer.json": tokenizer, "tokenizer_config.json": settings})
    assert scripted(files, [0, 4, 5, 1]) == " two"
    assert scripted(files, [0, 4, 5, 1], stop=" two") == ""


def test_the_tokenizers_eos_token_stops_as_in_vllm(scripted):
    files, ids = tiny.tokenizer_files(eos_token="<s>"), [*b"ok", tiny.BOS, *b"on"]
    assert scripted(files, ids) == scripted(files, ids, stop="never") == "ok"
    assert scripted(files, ids, [1]) == ids[:3]
    assert scripted(files, ids, stop=[]) == "okon"
    assert scripted({"tokenizer.json": b"{}"}, ids, [1]) == ids


def test_a_stop_string_may_end_with_the_stop_token(scripted):
    ids = [*b"ok.", tiny.EOS, *b"on"]
    assert scripted(tiny.tokenizer_files(), ids, stop=".</s>") == "ok"


def test_text_goes_through_the_template_with_one_bos(model):
    templated = as_text(greedy([tiny.BOS, *b"[user]Hi[assistant]"], 10))
    assert model.generate("Hi", max_new_tokens=10) == templated
    assert model.generate([{"role": "user", "content": "Hi"}], max_new_tokens=10) == templated
    plain = as_text(greedy([tiny.BOS, *b"Hi"], 10))
    assert model.generate(["Hi"], max_new_tokens=10, chat=False) == [plain]


def test_tools_and_other_variables_reach_the_template(model):
    template = "{{ messages[0].content }}{{ tools | tojson if tools }}{{ enable_thinking }}"
    assets = Assets(CONFIG, tiny.tokenizer_files(chat_template=template))
    variables = {"tools": [[{"a": 1}], None], "chat_template_kwargs": {"enable_thinking": False}}
    other = dataclasses.replace(model, assets=assets)
    texts = other.generate(["Hi", "Ho"], max_new_tokens=6, **variables)
    assert texts == [as_text(greedy(list(p), 6)) for p in (b'Hi[{"a": 1}]False', b"HoFalse")]
    with pytest.warns(UserWarning, match="does not read tools"):
        model.stream("Hi", max_new_tokens=1, tools=[{"a": 1}])


def test_streaming_ends_at_a_stop_string(model):
    ids = greedy([tiny.BOS, *b"Hi"], 30)
    at = next(i for i in range(3, 29) if max(ids[i : i + 2]) < 128)
    stop, text = as_text(ids[at : at + 2]), as_text(ids)
    tokens = list(model.stream("Hi", max_new_tokens=30, chat=False, stop=stop))
    assert "".join(token.text for token in tokens) == text[: text.index(stop)]
    assert [token.id for token in tokens] == ids[: len(tokens)]
    assert [token.finish for token in tokens] == [None] * (len(tokens) - 1) + ["stop"]


def test_new_prompts_and_settings_compile_nothing(model):
    model.generate(PROMPT, max_new_tokens=3)
    with compilations() as events:
        model.generate(PROMPTS[2], max_new_tokens=20, seed=9, temperature=0.7, top_k=5, top_p=0.5)
        assert not events
        jax.jit(lambda x: x + 1)(1)
        assert events


@given(st.integers(1, 200_000))
def test_buckets_hold_their_length_and_waste_little(length):
    size = steps.bucket(length, 32)
    assert length <= size <= max(32, length * (2 if length < 512 else 1.5))
    assert steps.bucket(size, 32) == size


def test_generation_ends_at_the_context_limit(model):
    with pytest.warns(UserWarning, match="context limit of 128"):
        ids = model.generate(PROMPT, max_new_tokens=10**9, stop=[])
    assert len(ids) == 128 - len(PROMPT)


def test_nan_logits_are_an_error():
    broken = WEIGHTS | {"model.norm.weight": np.full(64, np.nan, np.float16)}
    with pytest.raises(ValueError, match="NaN logits"):
        tiny.model(CONFIG, broken).generate(PROMPT, max_new_tokens=4)


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ("", {}, "The prompt is empty"),
        (np.zeros(0, int), {}, "The prompt is empty"),
        ([[1], []], {}, "Prompt 1 is empty"),
        ([1] * 128, {}, "128 tokens.* context limit is 128"),
        ([1, 258], {}, "258, outside the vocabulary"),
        ([1.5], {}, "integer token ids; got 1.5"),
        (None, {}, "must be a string.* NoneType"),
        (b"text", {}, "must be a string.* bytes"),
        ("\udcff", {}, "cannot be tokenized"),
        ([1], {"chat": True}, "chat=True"),
        ([1], {"max_new_tokens": -1}, "max_new_tokens .* got -1"),
        ([1], {"top_p": 1.5}, "top_p"),
        ([1], {"temperature": -1}, "temperature"),
        ([1], {"top_k": 1.5}, "top_k"),
        ([1], {"temprature": 1}, "Unknown setting 'temprature'"),
        ([[1], [2]], {"top_k": [1, 2, 3]}, "top_k .* each of the 2 prompts"),
        ([[1], [2]], {"seed": [1, 2, 3]}, "seed .* each of the 2 prompts"),
        ([[1], [2]], {"stop": [[1]]}, "stop .* each of the 2 prompts"),
        ([[1], [2]], {"top_p": [1, 2]}, "Prompt 1: top_p"),
        ([[1], [2]], {"seed": [1, 2**64]}, "Prompt 1: A seed"),
        ([[1], [2]], {"stop": [None, [999]]}, "Prompt 1: stop holds"),
        ([[1], [2]], {"max_new_tokens": [1, 0.5]}, "Prompt 1: max_new_tokens"),
        (["a", [{"role": "user", "content": [{"type": "image"}]}]], {}, "Prompt 1: .* 'image'"),
        ([[1], [2] * 9], {"cache_tokens": 12}, "Prompt 1 .* 13 tokens, but cache_tokens is 12"),
        ([1], {"max_batch": 0}, "max_batch must be a positive"),
        ([1], {"progress": "yes"}, "progress must be"),
        ([1], {"prefix_cache": "no"}, "prefix_cache must be"),
        ([1], {"n": 2}, "Unknown setting 'n'"),
        ([1], {"repetition_penalty": 0}, "repetition_penalty must be finite and above 0"),
        ([1], {"presence_penalty": np.nan}, "presence_penalty must be finite"),
        ([1], {"frequency_penalty": "1"}, "frequency_penalty must be a number"),
        ([1], {"logit_bias": {258: 1}}, "logit_bias holds token id 258"),
        ([1], {"logit_bias": {"a": 1}}, "must be token ids; got 'a'"),
        ([1], {"logit_bias": {1: np.inf}}, "finite number or -inf"),
        ([1], {"logits_processor": lambda logits: logits}, r"\(ids, logits\) -> logits"),
        ([1], {"logits_processor": lambda ids, x: x[:5]}, r"of shape \[258\]"),
        ([1], {"logits_processor": lambda ids, x: x if ids[0] else -x}, "jittable"),
        ([1], {"tools": [{"name": "clock"}]}, "tools would have no effect"),
        ("a", {"tools": {"name": "clock"}}, "tools must be a list"),
        ([1], {"stop": ""}, "not empty"),
        ([1], {"stop": 999}, "stop holds token id 999"),
    ],
)
def test_bad_requests_are_named_at_once(model, prompts, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        model.stream(prompts, **{"max_new_tokens": 4, **options})
