"""Reads the text to calibrate or evaluate on: plain text, JSON Lines or JSON, perhaps gzipped."""

import codecs
import gzip
import json
import math
import os
import pathlib
import re
import reprlib
import warnings
import zlib
from collections.abc import Iterator
from typing import Any

import charset_normalizer

from jquant.text.assets import Assets

Document = str | list[dict[str, Any]]  # Text, or chat messages.

_JSON_SUFFIXES = {".jsonl", ".ndjson", ".json"}
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_OTHER_FILES = {b"PAR1": "Parquet", b"PK\x03\x04": "zip", b"%PDF-": "PDF", b"ARROW1": "Arrow"}
# The fields that hold a record's text. The first set whose first field is there is used.
_FIELDS = (
    ("text",),
    ("messages",),
    ("conversations",),
    ("content",),
    ("instruction", "context", "input", "output", "response"),
    ("prompt", "completion", "response"),
    ("question", "answer"),
    ("input", "output"),
)
_ROLES = {"human": "user", "gpt": "assistant"}  # ShareGPT's names.
_PLAIN_TEXT = "If this is plain text, name it .txt."
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff\x1e]*")


def read_documents(path: str | os.PathLike[str], field: str | None = None) -> list[Document]:
    """The file's text as one document, or one for each JSON record that is not blank."""
    return next(read_gradually(path, field, first_bytes=-1))


def read_gradually(
    path: str | os.PathLike[str], field: str | None = None, first_bytes: int = 2**16
) -> Iterator[list[Document]]:
    """The documents of ever longer beginnings of a file, and at last of the whole file."""
    path = pathlib.Path(os.path.expanduser(path))
    for content, is_whole in _read_bytes(path, first_bytes):
        text = _decode(path, content)
        if _is_json(path, text, is_whole):
            records = _records(path, text, is_whole)
            found = [_document(record, field, f"{path}, {place}") for place, record in records]
        elif field is not None:
            raise ValueError(
                f"The field {field!r} was asked for, but {path} is plain text, not JSON."
            )
        else:
            found = [text]
        if documents := [d for d in found if (d.strip() if isinstance(d, str) else d)]:
            yield documents
        elif is_whole:
            raise ValueError(f"{path} holds no text.")


def read_json_lines(path: str | os.PathLike[str]) -> list[tuple[str, Any]]:
    """Each value of a JSON Lines file, or each item of a JSON array, with its place in the file."""
    path = pathlib.Path(os.path.expanduser(path))
    content, _ = next(_read_bytes(path, -1))
    advice = "Each line must be a JSON value: put text in double quotes."
    return list(_records(path, _decode(path, content), True, advice))


def join_documents(documents: list[Document], assets: Assets) -> str:
    """One text, with a blank line between documents. Chats go through the model's template."""
    return "\n\n".join(d if isinstance(d, str) else _render(d, assets) for d in documents)


def _render(messages: list[dict[str, Any]], assets: Assets) -> str:
    if not assets.tokenizer.chat_templates:
        return "\n".join(message["content"] for message in messages)
    return assets.tokenizer.apply_chat_template(messages, add_generation_prompt=False)


def _read_bytes(path: pathlib.Path, size: int) -> Iterator[tuple[bytes, bool]]:
    """The first `size` bytes, then twice as many and so on, and whether they are the whole file."""
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder: give one text or JSON Lines file.")
    if not path.exists():
        raise FileNotFoundError(f"There is no file {path}.")
    try:
        with path.open("rb") as raw:
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
            content = file.read(size)
            while file.peek(1):
                if not _is_utf_16_or_32(content):  # These cannot be cut at just any byte.
                    yield content, False
                content += file.read(len(content))
            yield content, True
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ValueError(f"{path} is a damaged gzip file: {error}.") from None


def _decode(path: pathlib.Path, content: bytes) -> str:
    """The text, with ``\\n`` for every kind of line end."""
    advice = "Save it as UTF-8 text or JSON Lines."
    for magic, kind in _OTHER_FILES.items():
        if content.startswith(magic):
            raise ValueError(f"{path} is a {kind} file. {advice}")
    # Asks for the first encoding that fits the bytes. The library's usual test, of how natural a
    # text looks, would misjudge code and tables, so it is given one character and no threshold.
    match = charset_normalizer.from_bytes(
        _drop_cut_character(content),
        cp_isolation=_ENCODINGS,
        preemptive_behaviour=False,
        steps=1,
        chunk_size=1,
        threshold=math.inf,
    ).best()
    text = content.decode(match.encoding, "ignore").removeprefix("\ufeff") if match else ""
    if match is None or text.count("\0") > max(1, len(text) // 1000):
        raise ValueError(f"{path} is binary, damaged or in an unknown encoding. {advice}")
    if match.encoding == "cp1252":
        warnings.warn(f"{path} is not UTF-8, so it was read as Windows-1252.", stacklevel=2)
    return text.replace("\0", "").replace("\r\n", "\n").replace("\r", "\n")


def _drop_cut_character(content: bytes) -> bytes:
    """Leaves out the half character at the end of UTF-8 text that was cut short."""
    whole = content[: codecs.utf_8_decode(content, "ignore", False)[1]]
    return content if whole.isascii() or _is_utf_16_or_32(content) else whole


def _is_utf_16_or_32(content: bytes) -> bool:
    return b"\xff" in content[:4]  # Part of their byte order marks, and never found in UTF-8.


def _is_json(path: pathlib.Path, text: str, is_whole: bool) -> bool:
    """Whether the file has a JSON suffix, starts like a record or holds only JSON objects."""
    if pathlib.Path(path.name.lower().removesuffix(".gz")).suffix in _JSON_SUFFIXES:
        return True
    if not re.match(r'\s*(\[\s*)?\{\s*"', text):
        return False
    if re.match(r'\s*\{\s*"(text|messages)"\s*:', text):
        return True
    try:
        return all(isinstance(record, dict | list) for _, record in _records(path, text, is_whole))
    except ValueError:
        return False


def _records(
    path: pathlib.Path, text: str, is_whole: bool, advice: str = _PLAIN_TEXT
) -> Iterator[tuple[str, Any]]:
    """Each JSON value, or each item of a file that is one array, with its place in the file."""
    values = list(_values(path, text, is_whole, advice))
    if not values and (array := re.match(r"\s*\[", text)):  # It goes on past what was read.
        items = [item for _, item in _values(path, text, is_whole, advice, array.end())]
        values = [] if _is_chat(items) else [(1, items)]
    if len(values) == 1 and isinstance(items := values[0][1], list) and not _is_chat(items):
        return ((f"item {i}", item) for i, item in enumerate(items, 1))
    return ((f"line {line}", value) for line, value in values)


def _values(
    path: pathlib.Path, text: str, is_whole: bool, advice: str, end: int = 0
) -> Iterator[tuple[int, Any]]:
    """The JSON values from position `end` on. Unless `is_whole`, the last may be cut off."""
    decoder, line, start = json.JSONDecoder(strict=False), 1, 0
    while (gap := _BETWEEN_VALUES.match(text, end)) and gap.end() < len(text):
        line, start = line + text.count("\n", start, gap.end()), gap.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            if not is_whole and _is_cut_off(error):
                return
            problem = "nested too deeply" if isinstance(error, RecursionError) else error
            raise ValueError(
                f"{path}: the record that starts on line {line} is not valid JSON ({problem}). "
                + advice
            ) from None
        yield line, value


def _is_cut_off(error: Exception) -> bool:
    """Whether the text ended inside a string, or in the last few characters of another value."""
    return isinstance(error, json.JSONDecodeError) and (
        error.msg.startswith("Unterminated") or error.pos > len(error.doc) - 16
    )


def _document(record: Any, field: str | None, where: str) -> Document:
    values = _field_values(record, field, where) if isinstance(record, dict) else [record]
    values = [value for value in values if value not in (None, "", [])]
    if all(isinstance(value, str) for value in values):
        return "\n".join(values)
    if all(isinstance(value, str) or _is_chat(value) for value in values):
        chats = (v if _is_chat(v) else [{"role": "assistant", "content": v}] for v in values)
        return [_message(message, where) for chat in chats for message in chat]
    raise ValueError(f"{where}: expected text or chat messages; got {reprlib.repr(values[0])}.")


def _field_values(record: dict[str, Any], field: str | None, where: str) -> list[Any]:
    if field in record:
        return [record[field]]
    if field is not None:
        raise ValueError(f"{where}: there is no field {field!r}, only {list(record)}.")
    lowered = {key.strip().lower(): value for key, value in record.items()}
    for names in _FIELDS:
        if names[0] in lowered:
            return [lowered.get(name) for name in names]
    if len(record) <= 1 and all(isinstance(v, str) or _is_chat(v) for v in record.values()):
        return list(record.values())
    raise ValueError(
        f'{where}: there is no field "text" or "messages", only {list(record)}. '
        "Name the one to read with --field."
    )


def _is_chat(value: Any) -> bool:
    return (
        isinstance(value, list)
        and len(value) > 0
        and all(isinstance(item, dict) and ("role" in item or "from" in item) for item in value)
    )


def _message(message: dict[str, Any], where: str) -> dict[str, Any]:
    role = str(message.get("role", message.get("from")))
    content = message.get("content", message.get("value")) or ""
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        content = "".join(str(part.get("text", "")) for part in content)
    if not isinstance(content, str):
        raise ValueError(f"{where}: a message's content must be text; got {reprlib.repr(content)}.")
    return {**message, "role": _ROLES.get(role, role), "content": content}
