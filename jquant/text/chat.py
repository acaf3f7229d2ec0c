"""Chat templates: reading them, choosing one, and rendering it as transformers does."""

import datetime
import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser

from jquant.formats import settings as read
from jquant.text import sandbox

Conversation = Sequence[Mapping[str, Any]]

_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")  # Three names for one thing.
_MEDIA = ("image", "audio", "video")
_READS_PARTS = re.compile(r"""\.text\b|["']text["']""")
_END_MARK = "END_OF_THE_FINAL_MESSAGE"


def read_templates(files: Mapping[str, bytes], settings: Mapping[str, Any]) -> dict[str, str]:
    """The templates by name. Their own files win over tokenizer_config.json's `settings`."""
    if "chat_template.jinja" in files:
        templates = {"default": _read_text(files, "chat_template.jinja")}
    else:
        templates = _stored_templates(settings.get("chat_template") or {})
    for path in files:
        if match := re.fullmatch(r"additional_chat_templates/(.+)\.jinja", path):
            templates[match[1]] = _read_text(files, path)
    return templates


def _read_text(files: Mapping[str, bytes], name: str) -> str:
    try:
        return files[name].decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{name} is not UTF-8 text: {error}.") from None


def _stored_templates(stored: Any) -> dict[str, str]:
    if isinstance(stored, list) and all(isinstance(entry, dict) for entry in stored):
        pairs = [(entry.get("name"), entry.get("template")) for entry in stored]
    else:
        pairs = list(stored.items()) if isinstance(stored, dict) else [("default", stored)]
    if not all(isinstance(text, str) for pair in pairs for text in pair):
        wanted = "a string, or a list of objects with a name and a template"
        raise read.malformed("chat_template", wanted, stored)
    return dict(pairs)


def choose_template(templates: Mapping[str, str], given: str | None, tools: Any) -> str:
    """The source of the template to use. `given` is a name, or else a source itself."""
    if given is not None:
        return templates.get(given, given)
    name = "tool_use" if tools is not None and "tool_use" in templates else "default"
    if name not in templates:
        found = f"only {sorted(templates)}, and none named 'default'" if templates else "none"
        raise ValueError(
            f"A chat template is needed, but this model has {found}. "
            "Pass plain text with chat=False (--no-chat)."
        )
    return templates[name]


def render(
    template: str, messages: Conversation, variables: Mapping[str, Any], continued: bool | str
) -> str:
    """The text of `messages`; if `continued`, only up to the end of the final message's text."""
    if any(map(callable, variables.get("tools") or ())):
        raise TypeError("Give each of the tools as a JSON schema, not as a function.")
    reads_parts = bool(_READS_PARTS.search(template))
    messages = [_check_parts(message, i, reads_parts) for i, message in enumerate(messages)]
    if continued:
        field = continued if isinstance(continued, str) else "content"
        messages = [*messages[:-1], _mark_end(messages[-1] if messages else {}, field)]
    messages = [_alias_reasoning(message) for message in messages]
    try:
        text = sandbox.run(_compile(template), {**variables, "messages": messages})
    except Exception as error:
        raise ValueError(
            f"The chat template failed: {error}. To go without it, pass chat=False (--no-chat)."
        ) from error
    if not continued:
        return text
    before, mark, after = text.rpartition(_END_MARK)
    if not mark:
        raise ValueError("continue_final_message is set, but the template leaves that text out.")
    # If the space after the mark is gone, the template trims messages, so this one is trimmed too.
    return before if after.startswith(" ") else before.rstrip()


def _check_parts(message: Any, index: int, reads_parts: bool) -> Any:
    """Refuses all but text. A template that knows only strings gets the parts joined into one."""
    parts = message.get("content") if isinstance(message, Mapping) else None
    if not isinstance(parts, list | tuple) or not all(isinstance(p, Mapping) for p in parts):
        return message
    for part in parts:
        # A tool's result is free to have such keys.
        names = [part["type"]] if "type" in part else [] if message.get("role") == "tool" else part
        for name in map(str, names):
            if name.removeprefix("input_").split("_")[0] in _MEDIA:
                raise ValueError(
                    f"Message {index} has a part of the type {name!r}, but jquant reads only text."
                )
    if reads_parts or not all(isinstance(part.get("text"), str) for part in parts):
        return message
    return {**message, "content": "".join(part["text"] for part in parts)}


def _mark_end(message: Mapping[str, Any], field: str) -> dict[str, Any]:
    """A copy of `message` with a mark and a space after its text, or after its last part's."""
    value = message.get(field)
    if isinstance(value, str):
        aliases = _REASONING_FIELDS if field in _REASONING_FIELDS else [field]
        fields = [name for name in aliases if message.get(name) == value]
        return {**message, **dict.fromkeys(fields, f"{value}{_END_MARK} ")}
    parts = list(value) if isinstance(value, list | tuple) else []
    for i, part in reversed(list(enumerate(parts))):
        if isinstance(part, Mapping) and "text" in part:
            return {**message, field: [*parts[:i], _mark_end(part, "text"), *parts[i + 1 :]]}
    raise ValueError(f"continue_final_message needs a final message with text in {field!r}.")


def _alias_reasoning(message: Any) -> Any:
    """Templates differ in which field they read the assistant's reasoning from."""
    for field in _REASONING_FIELDS if isinstance(message, Mapping) else ():
        if (reasoning := message.get(field)) is not None:
            return {"thinking": reasoning, **message, "reasoning_content": reasoning}
    return message


@functools.lru_cache(maxsize=8)
def _compile(template: str) -> jinja2.Template:
    environment = sandbox.Sandbox(
        {"tojson": _to_json},
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=[jinja2.ext.loopcontrols, _GenerationTag],
    )
    environment.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now)
    return environment.load(template)


class _GenerationTag(jinja2.ext.Extension):
    """``{% generation %}`` marks the assistant's text for training, and changes no output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=line)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Unlike jinja's own filter, this escapes no HTML and keeps the order of keys."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(pattern: str) -> str:
    return datetime.datetime.now().strftime(pattern)
