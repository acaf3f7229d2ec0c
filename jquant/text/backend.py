"""Builds a tokenizer with the tokenizers library, and hides how its 0.2x and 1.x differ."""

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

import tokenizers.decoders

from jquant.checkpoint.limits import parse_object
from jquant.formats import settings as read
from jquant.text.tokenizer_config import TOKEN_FLAGS, Token, TokenizerConfig

# From 1.0 on, a tokenizer is edited first and then compiled into the object that does the work.
_COMPILES = hasattr(tokenizers.Tokenizer, "compile")


class Backend:
    """tokenizer.json, with the changes that `config` asks for."""

    def __init__(self, description: bytes, config: TokenizerConfig) -> None:
        self._split = read.flag(config.settings, "split_special_tokens")
        description = _with_prefix_space(description, config)
        try:
            editable: Any = tokenizers.Tokenizer.from_str(description.decode("utf-8-sig"))
            self._tokenizer = self._finish(editable)
            if tokens := config.tokens_to_add(self.added_tokens()):
                editable.add_tokens([tokenizers.AddedToken(**token) for token in tokens])
                self._tokenizer = self._finish(editable)
        except Exception as error:  # tokenizers 0.2x raises the base class.
            raise ValueError(f"tokenizer.json cannot be read: {error}.") from None

    def _finish(self, editable: Any) -> Any:
        """Padding and truncation left in the file would change a prompt, so both are turned off."""
        if _COMPILES:
            editable.padding = editable.truncation = None
            return editable.compile()
        editable.no_padding()
        editable.no_truncation()
        editable.encode_special_tokens = self._split
        return editable

    def added_tokens(self) -> dict[int, Token]:
        tokenizer = self._tokenizer
        added = tokenizer.added_tokens if _COMPILES else tokenizer.get_added_tokens_decoder()
        fields = ("content", *TOKEN_FLAGS)
        return {i: {name: getattr(token, name) for name in fields} for i, token in added.items()}

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        options = {"encode_special_tokens": self._split} if _COMPILES else {}
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens, **options).ids

    def decode(self, ids: list[int], skip_special_tokens: bool) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=skip_special_tokens)

    def decode_stream(self, context: Sequence[int]) -> Callable[[int], str | None]:
        if _COMPILES:
            return self._tokenizer.decode_stream(context, skip_special_tokens=True).step
        stream: Any = tokenizers.decoders.DecodeStream
        return functools.partial(stream(context, skip_special_tokens=True).step, self._tokenizer)


def _with_prefix_space(description: bytes, config: TokenizerConfig) -> bytes:
    """Applies add_prefix_space and legacy. It edits the JSON, which both generations read."""
    legacy = read.flag(config.settings, "legacy")
    space = read.flag(config.settings, "add_prefix_space", config.kind == "Llama")
    # Qwen2's large file adds no space as it stands, so it is parsed only to turn that on.
    if config.kind not in ("Llama", "GPT2") and not (config.kind == "Qwen2" and space):
        return description
    parts = parse_object("tokenizer.json", description)
    if parts.get("version", "1.0") != "1.0":  # tokenizers 1.x wrote it, with other components.
        return description
    if config.kind == "Llama":
        parts |= _sentencepiece_parts(space, legacy)
    else:
        _set_byte_level_space(parts.get("pre_tokenizer"), space)
    return json.dumps(parts).encode()


def _sentencepiece_parts(space: bool, legacy: bool) -> dict[str, Any]:
    """`space` puts a space before the text, and with `legacy` after each added token too."""
    scheme = "never" if not space else "always" if legacy else "first"
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    decoders: list[dict[str, Any]] = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if space:
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    decoder = {"type": "Sequence", "decoders": decoders}
    return {"normalizer": None, "pre_tokenizer": metaspace, "decoder": decoder}


def _set_byte_level_space(part: Any, space: bool) -> None:
    match part:
        case {"type": "ByteLevel"}:
            part["add_prefix_space"] = space
        case {"pretokenizers": list(inner_parts)}:
            for inner in inner_parts:
                _set_byte_level_space(inner, space)
