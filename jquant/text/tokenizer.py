"""Text to token ids and back, from a checkpoint's tokenizer.json and chat template."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import tokenizers.decoders

from jquant.checkpoint.limits import parse_object
from jquant.text import chat


class Tokenizer:
    """A model's tokenizer, on tokenizers 0.2x or 1.x.

    Attributes:
        special_tokens: The text of each named token, such as ``"bos_token"``.
        special_ids: The id of each token that `decode` leaves out, by its text.
        chat_templates: The model's templates by name; the usual one is ``"default"``.
    """

    def __init__(self, files: Mapping[str, bytes]) -> None:
        token_map, settings = (
            parse_object(name, files.get(name, b"{}"))
            for name in ("special_tokens_map.json", "tokenizer_config.json")
        )
        self._backend = _open_backend(_read_text(files, "tokenizer.json"))
        self.special_tokens = _named_tokens(token_map) | _named_tokens(settings)
        backend = self._backend
        added = getattr(backend, "added_tokens", None)
        added = backend.get_added_tokens_decoder() if added is None else added
        self.special_ids = {token.content: i for i, token in added.items() if token.special}
        self.chat_templates = _chat_templates(files, settings)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """The ids of `text`. If it begins with the BOS token already, none is added."""
        if not isinstance(text, str):
            raise TypeError(f"text must be a string; got {type(text).__name__}.")
        try:
            text.encode()
            ids = list(self._backend.encode(text, add_special_tokens=add_special_tokens).ids)
        except Exception as error:  # tokenizers 0.2x raises the base class.
            raise ValueError(f"The text cannot be tokenized: {error}.") from None
        bos = self.special_tokens.get("bos_token")
        if add_special_tokens and bos and text.startswith(bos):
            plain = self.encode(text, add_special_tokens=False)
            if ids[: len(plain) + 1] == plain[:1] + plain:
                return ids[1:]
        return ids

    def decode(self, ids: Iterable[int], *, skip_special_tokens: bool = True) -> str:
        """The text of `ids`. Bytes that make no whole character read as U+FFFD."""
        ids = [int(i) for i in ids]
        if ids and min(ids) < 0:
            raise ValueError(f"Token ids cannot be negative; got {min(ids)}.")
        return self._backend.decode(ids, skip_special_tokens=skip_special_tokens)

    def decode_stream(self, context: Sequence[int]) -> Callable[[int], str | None]:
        """A function from each id after `context` to its text, or None for half a character."""
        if hasattr(self._backend, "decode_stream"):
            return self._backend.decode_stream(context, skip_special_tokens=True).step
        stream_0_2x: Any = tokenizers.decoders.DecodeStream
        return functools.partial(stream_0_2x(context, skip_special_tokens=True).step, self._backend)

    def apply_chat_template(
        self, messages: chat.Conversation, *, add_generation_prompt: bool = True, **variables: Any
    ) -> str:
        """The text of a conversation: a list such as ``[{"role": "user", "content": "Hi"}]``.

        The template sees `variables` too, such as ``tools`` or ``enable_thinking``. The text
        holds its special tokens: encode it with ``add_special_tokens=False``.
        """
        templates = self.chat_templates
        with_tools = variables.get("tools") is not None and "tool_use" in templates
        name = "tool_use" if with_tools else "default"
        if name not in templates:
            found = f"only {sorted(templates)}, and none named 'default'" if templates else "none"
            raise ValueError(
                f"A chat template is needed, but this model has {found}. "
                "Pass plain text with chat=False (--no-chat)."
            )
        given = {"tools": None, "documents": None, **self.special_tokens, **variables}
        given["add_generation_prompt"] = add_generation_prompt
        return chat.render(templates[name], messages, given)


def _read_text(files: Mapping[str, bytes], name: str) -> str:
    try:
        return files[name].decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{name} is not UTF-8 text: {error}.") from None


def _open_backend(description: str) -> Any:
    """Padding and truncation left in the file would change a prompt, so both are turned off."""
    try:
        backend: Any = tokenizers.Tokenizer.from_str(description)
        if hasattr(backend, "compile"):  # From 1.0 on, only a compiled tokenizer encodes.
            backend.padding = backend.truncation = None
            return backend.compile()
    except Exception as error:  # tokenizers 0.2x raises the base class.
        raise ValueError(f"tokenizer.json cannot be read: {error}.") from None
    backend.no_padding()
    backend.no_truncation()
    return backend


def _named_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    tokens = {
        name: value.get("content") if isinstance(value, dict) else value
        for name, value in settings.items()
        if name.endswith("_token")
    }
    return {name: text for name, text in tokens.items() if isinstance(text, str)}


def _chat_templates(files: Mapping[str, bytes], settings: Mapping[str, Any]) -> dict[str, str]:
    if "chat_template.jinja" in files:
        return {"default": _read_text(files, "chat_template.jinja")}
    match settings.get("chat_template") or {}:
        case str(template):
            return {"default": template}
        case dict(by_name):
            return by_name
        case list(entries) if all(
            isinstance(entry, dict) and {"name", "template"} <= entry.keys() for entry in entries
        ):
            return {entry["name"]: entry["template"] for entry in entries}
        case other:
            raise ValueError(
                "tokenizer_config.json: chat_template must be a string or a list of "
                f"objects with a name and a template; got {other!r}."
            )
