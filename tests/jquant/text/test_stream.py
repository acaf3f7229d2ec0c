import pytest
import tokenizers
from hypothesis import example, given, settings
from hypothesis import strategies as st

from jquant.text.stream import TextStream
from jquant.text.tokenizer import Tokenizer
from tests.jquant.text import samples
from tests.support import tiny

BYTES = Tokenizer(tiny.tokenizer_files())
PIECES = Tokenizer(tiny.as_files({"tokenizer.json": samples.SENTENCEPIECE}))


def streamed(tokenizer, ids, stop=(), prompt=()):
    stream, pieces = TextStream(tokenizer, list(prompt), stop), []
    for token in ids:
        pieces.append(stream.push(token))
        if stream.stopped:
            break
    return [*pieces, stream.flush()]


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


WORDS = st.text("one tw\né🦜\ufffd", max_size=8)


@settings(max_examples=100)
@given(WORDS, WORDS)
@example("one", " two")
@example("\ufffd", " one")
def test_the_prompt_and_the_streamed_text_are_the_decoded_whole(before, after):
    library = tokenizers.Tokenizer.from_str(samples.as_json(samples.SENTENCEPIECE))
    library = library.compile() if hasattr(library, "compile") else library
    prompt = library.encode(before).ids
    new = library.encode("</s>" + after, add_special_tokens=False).ids
    text = "".join(streamed(PIECES, new, prompt=prompt))
    assert library.decode(prompt) + text == library.decode(prompt + new)


def test_an_invalid_byte_does_not_spoil_the_character_before_it():
    ids = [3 + byte for byte in b"\xc3\xa9\xff"] + PIECES.encode("two")[1:] + [3 + 0xC3]
    assert "".join(streamed(PIECES, ids)) == "é\ufffd two\ufffd"


@pytest.mark.parametrize(
    ("stop", "expected"),
    [
        ("b<s>c", "a"),
        ("<s>c", "ab"),
        ("b<s>", "a"),
        ("<s>", "ab"),
        ("cd</s>e", "ab"),
        ("bc", "a"),  # It matches the text that is shown, too.
        ("b<s>x", "abcde"),
        ("s", "abcde"),  # A part of a special token matches nothing.
    ],
)
def test_a_stop_string_may_hold_special_tokens(stop, expected):
    ids = BYTES.encode("ab<s>cd</s>e", add_special_tokens=False)
    assert "".join(streamed(BYTES, ids, [stop])) == expected
