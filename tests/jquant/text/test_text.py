import datetime
import json

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from jquant.text.stream import TextStream
from jquant.text.tokenizer import Tokenizer
from tests.support import tiny

HELLO = [{"role": "user", "content": "é<b>"}]
BYTES = Tokenizer(tiny.tokenizer_files())


def render(template, **variables):
    tokenizer = Tokenizer(tiny.tokenizer_files(chat_template=template))
    return tokenizer.apply_chat_template(HELLO, **variables)


def streamed(tokenizer, ids, stop=()):
    stream, pieces = TextStream(tokenizer, stop), []
    for token in ids:
        pieces.append(stream.push(token))
        if stream.stopped:
            break
    return [*pieces, stream.flush()]


def test_encoding_is_not_truncated_and_has_one_bos():
    assert BYTES.encode("héllo") == BYTES.encode("<s>héllo") == [tiny.BOS, *"héllo".encode()]
    assert BYTES.encode("hi", add_special_tokens=False) == [104, 105]
    assert BYTES.decode([tiny.BOS, 104, 105, tiny.EOS]) == "hi"


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (tiny.TEMPLATE, "<s>[user]é<b>[assistant]"),
        ("{{ messages[0] | tojson }}", '{"role": "user", "content": "é<b>"}'),
        ("{{ [1] | tojson(indent=1) }}", "[\n 1\n]"),
        ("{% for i in range(5) %}{% if i == 2 %}{% break %}{% endif %}{{ i }}{% endfor %}", "01"),
        ("  {% if true %}\n{{ eos_token }}\n  {% endif %}\n", "</s>\n"),
        ("{% generation %}a{% endgeneration %}", "a"),
        ("{{ tools is none }}", "True"),
        ([{"name": "tool_use", "template": "a"}, {"name": "default", "template": "b"}], "b"),
    ],
)
def test_templates_render_as_in_transformers(template, expected):
    assert render(template) == expected


def test_template_variables_and_the_date():
    assert render(tiny.TEMPLATE, add_generation_prompt=False) == "<s>[user]é<b>"
    assert render([{"name": "tool_use", "template": "{{ tools[0] }}"}], tools=["a"]) == "a"
    before = datetime.date.today()
    assert str(before) <= render("{{ strftime_now('%Y-%m-%d') }}") <= str(datetime.date.today())


def test_a_template_file_wins():
    files = tiny.tokenizer_files(chat_template="old") | {"chat_template.jinja": b"new"}
    assert Tokenizer(files).apply_chat_template(HELLO) == "new"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.pop() }}", "unsafe"),
        ("{% if %}", "chat template failed"),
        ([{"name": "rag", "template": "a"}], "rag"),
        (["a"], "chat_template must be"),
        (None, "has none"),
    ],
)
def test_template_failures_are_value_errors(template, message):
    with pytest.raises(ValueError, match=message):
        render(template)


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json"])
def test_a_damaged_file_is_named(name):
    with pytest.raises(ValueError, match=name):
        Tokenizer(tiny.tokenizer_files() | {name: b"{"})


@settings(max_examples=200)
@given(
    st.text("ab é🦜", max_size=12), st.lists(st.text("ab🦜", min_size=1, max_size=3), max_size=2)
)
@example("aaab", ["aab"])
def test_streamed_text_has_whole_characters_and_ends_before_a_stop_string(text, stop):
    read = next((text[:n] for n in range(len(text)) if any(s in text[:n] for s in stop)), text)
    end = min((read.index(s) for s in stop if s in read), default=len(text))
    assert "".join(streamed(BYTES, text.encode(), stop)) == text[:end]


@settings(max_examples=200)
@given(st.lists(st.sampled_from([97, 0xC3, 0xA9, 0xF0, 0x9F, 0xFF, tiny.BOS]), max_size=10))
def test_streaming_broken_bytes_equals_decoding_at_once(ids):
    expected = bytes(i for i in ids if i < 256).decode(errors="replace")
    assert "".join(streamed(BYTES, ids)) == expected


def test_text_is_released_as_soon_as_it_is_final():
    assert streamed(BYTES, "aé#b#".encode(), ["##"]) == ["a", "", "é", "", "#b", "", "#"]


def test_streaming_keeps_sentencepiece_spaces():
    pieces = ["<s>", "▁one", "▁two", "<0xC3>", "<0xA9>", "▁", "<0xFF>"]
    description = json.loads(tiny.tokenizer_files()["tokenizer.json"])
    decoders = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    description = {
        "version": "1.0",
        "added_tokens": [description["added_tokens"][0] | {"id": 0}],
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {"type": "BPE", "vocab": {p: i for i, p in enumerate(pieces)}, "merges": []},
    }
    tokenizer = Tokenizer(tiny.as_files({"tokenizer.json": description}))
    assert "".join(streamed(tokenizer, [1, 0, 2, 5, 3, 4, 5, 1])) == "one two é  one"
    assert "".join(streamed(tokenizer, [1, 3, 4, 6, 2, 1, 3])) == "oneé\ufffd two one\ufffd"
