import json

import pytest

from jquant.text.assets import Assets
from jquant.text.tokenizer import Tokenizer
from tests.jquant.text import samples
from tests.support import tiny

EXPECTED = json.loads((samples.DATA / "expected.json").read_bytes())


def load(files):
    return Assets(json.loads(files["config.json"]), files).tokenizer


def test_encoding_is_not_truncated_and_has_one_bos():
    tokenizer = Tokenizer(tiny.tokenizer_files())
    expected = [tiny.BOS, *"héllo".encode()]
    assert tokenizer.encode("héllo") == tokenizer.encode("<s>héllo") == expected
    assert tokenizer.encode("hi", add_special_tokens=False) == [104, 105]
    assert tokenizer.decode([tiny.BOS, 104, 105, tiny.EOS]) == "hi"


@pytest.mark.parametrize("name", samples.TOKENIZERS)
def test_ids_and_text_are_those_of_transformers(name):
    tokenizer = load(samples.TOKENIZERS[name])
    ids = [tokenizer.encode(text) for text in samples.TEXTS]
    texts = [tokenizer.decode(row) for row in ids]
    assert [ids, texts, tokenizer.special_tokens, tokenizer.eos_id] == EXPECTED[name]


def test_a_flag_in_quotes_means_what_it_says():
    settings = {"tokenizer_class": "LlamaTokenizer", "legacy": "false", "unknown_token": 1}
    tokenizer = load(samples.files(samples.OLD_SENTENCEPIECE, **settings))
    assert [tokenizer.encode(text) for text in samples.TEXTS] == EXPECTED["not legacy"][0]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("legacy", "maybe"),
        ("add_prefix_space", []),
        ("add_bos_token", "<s>"),
        ("split_special_tokens", 2),
        ("tokenizer_class", 1),
        ("eos_token", 2),
        ("additional_special_tokens", "<a>"),
        ("extra_special_tokens", [1]),
        ("added_tokens_decoder", ["<a>"]),
        ("added_tokens_decoder", {"a": {"content": "<a>"}}),
        ("added_tokens_decoder", {"259": {}}),
        ("chat_template", {"default": 1}),
    ],
)
def test_a_setting_of_the_wrong_type_is_named(key, value):
    with pytest.raises(ValueError, match=key):
        load(samples.files(samples.BYTE_LEVEL, **{key: value}))


@pytest.mark.parametrize(
    "name",
    ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"],
)
@pytest.mark.parametrize("content", [b"{", b'{"model":' + b"[" * 200_000], ids=["cut", "deep"])
def test_a_damaged_file_is_named(name, content):
    with pytest.raises(ValueError, match=name):
        Tokenizer(tiny.tokenizer_files() | {name: content})
