"""What the files beside tokenizer.json change about it, by the rules of transformers 5."""

from collections.abc import Mapping
from typing import Any

from jquant.checkpoint.limits import parse_object
from jquant.formats import settings as read

Token = dict[str, Any]  # The arguments of `tokenizers.AddedToken`.

TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_NAMES = [f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_EXTRA, _ADDITIONAL = "extra_special_tokens", "additional_special_tokens"

# The tokenizer classes of transformers that have rules of their own, and their default tokens.
_CLASSES = {
    "Llama": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "GPT2": dict.fromkeys(["bos_token", "eos_token", "unk_token"], "<|endoftext|>"),
    "Qwen2": dict.fromkeys(["eos_token", "unk_token", "pad_token"], "<|endoftext|>"),
    "Gemma": {f"{name}_token": f"<{name}>" for name in ("bos", "eos", "unk", "pad", "mask")},
}
# For these model types, transformers disregards the class that the files name.
_PLAIN_TYPES = ("mistral", "ministral", "mixtral", "phi3", "granite")
_QWEN2_TYPES = ("qwen2", "qwen3_5")


class TokenizerConfig:
    """tokenizer_config.json, special_tokens_map.json and added_tokens.json, merged and checked.

    Attributes:
        settings: The keys of the first two files.
        kind: A key of `_CLASSES`, or None if tokenizer.json decides everything.
        named: The special tokens that have a name, such as ``"bos_token"``.
    """

    def __init__(self, files: Mapping[str, bytes], config: Mapping[str, Any]) -> None:
        def load(name: str) -> dict[str, Any]:
            return parse_object(name, files.get(name, b"{}"))

        self.settings = settings = load("tokenizer_config.json")
        self.kind = _tokenizer_class(settings, config, files["tokenizer.json"])
        for key in "add_bos_token", "add_eos_token":  # Only checked: tokenizer.json decides these.
            read.flag(settings, key)
        if _ADDITIONAL in settings and not settings.get(_EXTRA):
            settings[_EXTRA] = settings.pop(_ADDITIONAL)

        # The two older files count only if tokenizer_config.json does not list the added tokens.
        self._lists_tokens = settings.get("added_tokens_decoder") is not None
        token_map = {} if self._lists_tokens else load("special_tokens_map.json")
        extra = _token_list(settings, _EXTRA) + _token_list(token_map, _EXTRA)
        self.named = _named_tokens(_CLASSES.get(self.kind or "", {}), settings, token_map)
        if self._lists_tokens:
            self._added = _listed_tokens(settings)
        else:
            usual = [token for name, token in self.named.items() if name in _NAMES]
            special = {token["content"] for token in usual + extra}
            self._added = _numbered_tokens(load("added_tokens.json"), special)
        if not extra and not isinstance(settings.get(_EXTRA), list):
            extra = _token_list(settings | token_map, _ADDITIONAL)
        self._extra = extra

    def tokens_to_add(self, present: Mapping[int, Token]) -> list[Token]:
        """The tokens that are new or differ from `present`, which are tokenizer.json's added ones.

        They come in the order in which they take the free ids.
        """
        declared = self._added if self._lists_tokens else {**self._added, **present}
        before = {token["content"]: token for token in present.values()}
        tokens = {token["content"]: token for _, token in sorted(declared.items())}
        special = {token["content"]: token for token in (*self.named.values(), *self._extra)}
        named = {token["content"] for token in self.named.values()}
        for text, token in special.items():
            if self.kind == "Qwen2":  # This class resets the flags of its special tokens.
                tokens[text] = _token(text, text)
            elif text not in tokens and text not in before:
                tokens[text] = token
            elif text in tokens and text in named:
                tokens[text] = tokens[text] | {"special": True}
        return [token for text, token in tokens.items() if token != before.get(text)]


def _tokenizer_class(
    settings: Mapping[str, Any], config: Mapping[str, Any], description: bytes
) -> str | None:
    model_type = read.word(config, "model_type")
    if model_type.startswith(_PLAIN_TYPES):
        return None
    if model_type.startswith(_QWEN2_TYPES):
        return "Qwen2"
    declared = read.word(settings, "tokenizer_class") or read.word(config, "tokenizer_class")
    usual = {"qwen3": "qwen2", "gemma": "gemma"}.get(model_type[:5], "")
    name = declared.removesuffix("fast").removesuffix("tokenizer") or usual
    if name == "llama" and b'"ByteLevel"' in description:  # A mislabelled byte-level tokenizer.
        return None
    return next((kind for kind in _CLASSES if kind.lower() == name), None)


def _named_tokens(*sources: Mapping[str, Any]) -> dict[str, Token]:
    """Later sources win. The seven usual names come first, since the order decides new ids."""
    values: dict[str, Any] = dict.fromkeys(_NAMES)
    for source in sources:
        for name, value in source.items():
            is_custom = name.endswith("_token") and not name.startswith("add_") and _is_token(value)
            if name in _NAMES or is_custom:
                values[name] = value
        if isinstance(source.get(_EXTRA), dict):
            values |= source[_EXTRA]
    return {
        name: _token(name, value) | {"special": True}
        for name, value in values.items()
        if value is not None
    }


def _token_list(settings: Mapping[str, Any], key: str) -> list[Token]:
    values = settings.get(key) or []
    label = f"{_EXTRA} (or {_ADDITIONAL})"
    if not isinstance(values, list | dict):
        raise read.malformed(label, "a list of tokens", values)
    return [_token(label, value) for value in values] if isinstance(values, list) else []


def _listed_tokens(settings: Mapping[str, Any]) -> dict[int, Token]:
    key = "added_tokens_decoder"
    entries = read.table(settings, key)
    if wrong := [number for number in entries if not number.isdecimal()]:
        raise read.malformed(key, "an object whose keys are token ids", wrong[0])
    return {int(number): _token(key, value, special=False) for number, value in entries.items()}


def _numbered_tokens(ids: Mapping[str, Any], special: set[str]) -> dict[int, Token]:
    if wrong := [text for text, number in ids.items() if type(number) is not int]:
        raise ValueError(f"added_tokens.json must give each token an id; {wrong[0]!r} has none.")
    return {number: _token(text, text, special=text in special) for text, number in ids.items()}


def _is_token(value: Any) -> bool:
    return isinstance(value.get("content") if isinstance(value, dict) else value, str)


def _token(key: str, value: Any, special: bool = True) -> Token:
    """A token with all its flags, from a string or from an object with some of them."""
    if not _is_token(value):
        raise read.malformed(key, "a token: a string, or an object with a content", value)
    given = {"content": value} if isinstance(value, str) else value
    special = read.flag(given, "special", special)
    defaults = {"special": special, "normalized": not special}
    flags = {flag: read.flag(given, flag, defaults.get(flag, False)) for flag in TOKEN_FLAGS}
    return {"content": given["content"], **flags}
