"""The small files that travel with a model's weights."""

import json
from collections.abc import Mapping
from typing import Any


def read_text(files: Mapping[str, bytes], name: str) -> str:
    """The file `name`, as Python's text mode would read it, less any byte-order mark."""
    try:
        return files[name].decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise ValueError(f"{name} is not UTF-8 text: {error}.") from None


def read_json(files: Mapping[str, bytes], name: str) -> dict[str, Any]:
    """The object in the file `name`; empty if there is no such file."""
    if name not in files:
        return {}
    try:
        value = json.loads(read_text(files, name))
    except json.JSONDecodeError as error:
        raise ValueError(f"{name} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise ValueError(f"{name} must hold a JSON object; got {type(value).__name__}.")
    return value
