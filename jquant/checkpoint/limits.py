"""Limits on what a checkpoint's small files may claim, and JSON parsing within them."""

import json
from typing import Any

CONFIG_BYTES = 16 * 2**20
HEADER_BYTES = 100 * 10**6  # A safetensors header, as in the safetensors library, or an index.
COMPANION_BYTES = 256 * 2**20
COMPANION_FILES = 128
JSON_DEPTH = 64
TENSOR_RANK = 32


def check_size(label: str, size: int, limit: int) -> None:
    if size > limit:
        raise ValueError(f"{label} is too large: {size:,} bytes, where the limit is {limit:,}.")


def parse_object(label: str, content: bytes) -> dict[str, Any]:
    """The JSON object in `content`: UTF-8, -16 or -32, with or without a byte-order mark."""
    too_deep = ValueError(f"{label} is nested too deeply: the limit is {JSON_DEPTH} levels.")
    try:
        value = json.loads(content)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        hint = " It is a Git LFS pointer: run `git lfs pull`." * is_lfs_pointer(content)
        raise ValueError(f"{label} is not valid JSON: {error}.{hint}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{label} must hold a JSON object; got {type(value).__name__}.")
    level: list[Any] = [value]
    for _ in range(JSON_DEPTH):
        level = [
            item
            for parent in level
            for item in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(item, (dict, list))
        ]
    if level:
        raise too_deep
    return value


def is_lfs_pointer(start: bytes) -> bool:
    return start.startswith(b"version ")
