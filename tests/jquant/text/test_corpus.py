import gzip
import json

import hypothesis
import hypothesis.strategies as st
import pytest

from jquant.text.assets import Assets
from jquant.text.corpus import join_documents, read_documents, read_gradually
from tests.support import tiny

TEXT = "Déjà vu,\nagain.\n"
RECORDS = ["one\u2028two", "thrée"]
LINES = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in RECORDS)
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}]


@pytest.fixture
def read(tmp_path):
    def read(name, content, field=None):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_documents(tmp_path / name, field)

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(read, encoding, newline):
    assert read("a.txt", TEXT.replace("\n", newline).encode(encoding)) == [TEXT]
    assert read("a.jsonl", LINES.replace("\n", newline).encode(encoding)) == RECORDS


def test_a_stray_nul_is_dropped(read):
    assert read("a.txt", TEXT + "\0") == [TEXT]


@pytest.mark.parametrize("text", [TEXT, "café", "Déjà vu: «CAFÉ» à Noël", "a\n" * 9000 + "5 €\n"])
def test_windows_1252_is_read_with_a_warning(read, text):
    """The bytes of É» are a character in UTF-8 too."""
    with pytest.warns(UserWarning, match="a.txt is not UTF-8.*Windows-1252"):
        assert read("a.txt", text.encode("cp1252")) == [text]


def test_a_file_cut_inside_a_character_is_still_utf8(read):
    assert read("a.txt", (TEXT + "é").encode()[:-1]) == [TEXT]


@hypothesis.settings(max_examples=100)
@hypothesis.given(
    text=st.text("a\n\x1b\x85<|é€\u200b요😊", min_size=1).filter(str.strip),
    encoding=st.sampled_from(["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]),
)
def test_unicode_is_read_however_odd_the_text(tmp_path_factory, text, encoding):
    path = tmp_path_factory.getbasetemp() / "odd.txt"
    path.write_bytes((text if encoding == "utf-8" else "\ufeff" + text).encode(encoding))
    assert read_documents(path) == [text]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", LINES),
        ("A.JSONL", "\n" + LINES.replace("\n", "\n\n") + '{"text": ""}\n{"text": null}'),
        ("a.json.gz", gzip.compress(LINES.encode(), mtime=0)),
        ("a.json", json.dumps([{"Text": text} for text in RECORDS], indent=2)),
        ("a.json", json.dumps(RECORDS)),
        ("a.jsonl", "\n".join(map(json.dumps, RECORDS))),
        ("a.jsonl", "\n".join(json.dumps({"body": text}) for text in RECORDS)),
    ],
)
def test_ways_to_save_records(read, name, content):
    assert read(name, content) == RECORDS


@pytest.mark.parametrize("text", ['"Hello," she said.', "[1] A note", '{"a": 1} is JSON', "12\n"])
def test_prose_that_starts_like_json_is_text(read, text):
    assert read("a.txt", text) == [text]


@hypothesis.given(texts=st.lists(st.text().filter(str.strip), min_size=1))
def test_any_records_come_back(tmp_path_factory, texts):
    path = tmp_path_factory.mktemp("corpus") / "a.jsonl"
    path.write_text("\n".join(json.dumps({"text": text}) for text in texts))
    assert read_documents(path) == texts


def test_fields(read):
    assert read("a.jsonl", '{"output": "c", "input": "", "instruction": "a"}') == ["a\nc"]
    assert read("a.jsonl", '{"prompt": "a", "completion": "b"}') == ["a\nb"]
    assert read("a.jsonl", '{"text": "a", "body": "b"}', "body") == ["b"]


def test_chats_go_through_the_template(read):
    share_gpt = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yo"}]
    records = [{"messages": CHAT}, {"conversations": share_gpt}, CHAT]
    documents = read("a.jsonl", "\n".join(map(json.dumps, records)))
    assets = Assets({}, tiny.tokenizer_files(chat_template=tiny.TEMPLATE))
    assert join_documents(documents, assets) == "\n\n".join(["<s>[user]Hi[assistant]Yo"] * 3)
    assert join_documents(documents[:1], Assets({}, tiny.tokenizer_files())) == "Hi\nYo"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", " \n", "holds no text"),
        ("a.jsonl", LINES + '{"text": "cut', "line 3 is not valid JSON"),
        ("a.jsonl", LINES + '{"title": "a", "body": "b"}', "line 3: .*'title', 'body'.*--field"),
        ("a.jsonl", '{"text": 7}', "line 1: expected text"),
        ("a.jsonl", '{"id": 7}', 'line 1: there is no field "text"'),
        pytest.param("a.jsonl", LINES + '{"text":' + "[" * 200_000, "line 3.*deeply", id="deep"),
        pytest.param("a.jsonl", "[" * 400 + "]" * 400, "expected text", id="nested"),
        ("a.txt", b"caf\x81\x8d", "unknown encoding"),
        ("a.parquet", b"PAR1\x15\x04", "is a Parquet file"),
        ("a.bin", b"\x93NUMPY\x01\x00v\x00", "is binary"),
        ("a.gz", gzip.compress(b"text", mtime=0)[:-5], "damaged gzip"),
    ],
)
def test_bad_files_are_named(read, name, content, message):
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read(name, content)


@pytest.mark.parametrize("name", ["~no-such-user/x", "loop"])
def test_a_path_that_leads_nowhere_is_named(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(FileNotFoundError, match=name):
        read_documents(name)


MANY = [f'é{i} 🦜\n"' for i in range(40)]
RECORD_LINES = "".join(json.dumps({"text": t, "n": [True, -1.5e9]}) + "\r\n" for t in MANY)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\n\n".join(MANY).encode()),
        ("a.txt", "\n\n".join(MANY).encode("utf-16")),
        ("a.txt", RECORD_LINES.encode()),
        ("a.jsonl.gz", gzip.compress(RECORD_LINES.encode(), mtime=0)),
        ("a.json", json.dumps([{"text": t} for t in MANY], indent=1, ensure_ascii=False).encode()),
    ],
    ids=["text", "utf-16", "lines", "gzip", "array"],
)
def test_a_file_may_be_cut_anywhere_and_gives_a_beginning_of_its_text(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    whole = "\n\n".join(MANY)
    for first_bytes in range(64, 128):
        texts = ["\n\n".join(d) for d in read_gradually(tmp_path / name, None, first_bytes)]
        assert texts[-1] == whole
        assert all(map(whole.startswith, texts))
        assert len(texts) > 2 or content.startswith(b"\xff")
