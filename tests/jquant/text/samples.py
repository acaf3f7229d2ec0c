"""Tokenizer files and chats, and what transformers makes of them.

To write expected.json again, run this file with a Python that has transformers.
"""

import json
import pathlib
import tempfile

DATA = pathlib.Path(__file__).parents[2] / "data" / "text"
SENTENCEPIECE = json.loads((DATA / "sentencepiece.json").read_bytes())  # Ids 0 to 310.
BYTE_LEVEL = json.loads((DATA / "byte_level.json").read_bytes())  # Ids 0 to 258.
_SPACES = [
    {"type": "Prepend", "prepend": "▁"},
    {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
]
# As Llama 2's file has it: a space goes before every stretch of text.
OLD_SENTENCEPIECE = SENTENCEPIECE | {
    "pre_tokenizer": None,
    "normalizer": {"type": "Sequence", "normalizers": _SPACES},
}

TEXTS = ["one two", " one", "one</s>two <a> one<b>two<|im_end|>one"]


def as_json(value):
    return json.dumps(value, ensure_ascii=False)


def files(tokenizer, model_type="llama", others=None, **settings):
    named = {"tokenizer.json": tokenizer, "tokenizer_config.json": settings, **(others or {})}
    named["config.json"] = {"model_type": model_type}
    return {
        name: (value if isinstance(value, str) else as_json(value)).encode()
        for name, value in named.items()
    }


def _llama(model_type="llama", **settings):
    return files(OLD_SENTENCEPIECE, model_type, tokenizer_class="LlamaTokenizer", **settings)


_LISTED = {
    "260": {"content": "<a>", "special": True, "lstrip": True},
    "259": {"content": "<b>", "special": False},
}
_OLDER = {
    "added_tokens.json": {"<b>": 259, "<a>": 260},
    "special_tokens_map.json": {"eos_token": {"content": "<a>"}, "pad_token": "</s>"},
}
_MAP = {"special_tokens_map.json": {"additional_special_tokens": ["<b>"]}}
TOKENIZERS = {
    "added_tokens_decoder": files(BYTE_LEVEL, added_tokens_decoder=_LISTED),
    "older files": files(BYTE_LEVEL, others=_OLDER, eos_token="<|im_end|>"),
    "older files unread": files(BYTE_LEVEL, others=_OLDER, added_tokens_decoder={}),
    "additional in the map": files(BYTE_LEVEL, others=_MAP),
    "named": files(BYTE_LEVEL, pad_token="<a>", eos_token="<b>", image_token="</s>"),
    "empty and null": files(BYTE_LEVEL, bos_token="", pad_token=None, eos_token="<a>"),
    "additional": files(BYTE_LEVEL, additional_special_tokens=["<b>", "<a>"]),
    "extra by name": files(BYTE_LEVEL, extra_special_tokens={"boi_token": "<b>"}),
    "split_special_tokens": files(BYTE_LEVEL, split_special_tokens=True),
    "gpt2 space": files(BYTE_LEVEL, tokenizer_class="GPT2Tokenizer", add_prefix_space=True),
    "qwen2 defaults": files(BYTE_LEVEL, "qwen2"),
    "mislabelled": files(BYTE_LEVEL, tokenizer_class="LlamaTokenizerFast", legacy=True),
    "legacy": _llama(legacy=True),
    "not legacy": _llama(legacy=False),
    "no prefix space": _llama(add_prefix_space=False),
    "bos and eos": _llama(add_bos_token=False, add_eos_token=True),
    "mistral": _llama("mistral", legacy=False),
}

_TURNS = (
    "{% for m in messages %}[{{ m.role }}]{{ m.thinking }}{{ m.content | FILTER }}<|im_end|>"
    "{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)
_PARTS = "{% for part in messages[-1].content %}{{ part.text }};{% endfor %}"
CHAT_FILES = files(
    BYTE_LEVEL,
    others={
        "chat_template.jinja": _TURNS.replace("FILTER", "string"),
        "additional_chat_templates/tool_use.jinja": "{{ tools | tojson }}",
        "additional_chat_templates/trim.jinja": _TURNS.replace("FILTER", "trim"),
    },
    chat_template="outdated",
    truncation_side="left",
    model_max_length=4,
)
_CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "It is "}]
_LISTED_PARTS = [{"role": "user", "content": [{"text": "a"}, {"text": "b"}, {"type": "pause"}]}]
_REASONING = [{"role": "assistant", "reasoning_content": "Hm", "content": "Yes"}]
# What the templates of Qwen3.5, gpt-oss, Gemma and Phi are built from.
_ELABORATE = """
{%- macro text_of(content, strip=false) -%}
    {%- if content is string -%}
        {{- content | trim if strip else content -}}
    {%- elif content is iterable and content is not mapping -%}
        {%- for part in content if 'text' in part %}{{ text_of(part['text'], strip=true) }}{% endfor -%}
    {%- elif content is not none and content is not undefined -%}
        {{- raise_exception('Unexpected content') -}}
    {%- endif -%}
{%- endmacro -%}
{%- macro type_of(schema) -%}
    {%- if schema.enum %}"{{ schema.enum | join('" | "') }}"
    {%- elif schema.type == 'array' %}{{ type_of(schema['items']) }}[]
    {%- elif schema.properties is defined -%}
        ({% for key, value in schema.properties | dictsort -%}
            {{ key }}{{ '?' if key not in (schema.required or []) }}: {{ type_of(value) }}
            {{- ', ' if not loop.last }}
        {%- endfor %})
    {%- else %}{{ schema.get('type', 'any') | upper }}{% endif -%}
{%- endmacro -%}
{%- set state = namespace(question=-1, calls=[], ids={}) -%}
{%- for message in messages[::-1] -%}
    {%- if message.role != 'user' %}{% continue %}{% endif -%}
    {%- set state.question = messages | length - 1 - loop.index0 %}{% break -%}
{%- endfor -%}
{%- set header -%}
    {{ strftime_now('%Y') | length }} {{ reasoning_effort | default('medium') }}
    {{- ' ' ~ messages | selectattr('role', 'equalto', 'tool') | map(attribute='role') | list }}
{%- endset -%}
{{- header | replace("'", '') ~ '\\n' -}}
{%- for tool in tools or [] -%}
    {{- tool.function.name + type_of(tool.function.parameters) }} {{ tool | tojson(indent=2) -}}
{%- endfor -%}
{%- for message in messages -%}
    {%- set content = text_of(message.content) -%}
    {%- if '</think>' in content and loop.index0 < state.question -%}
        {%- set content = content.split('</think>')[-1].lstrip('\\n') -%}
    {%- endif -%}
    {%- if not loop.previtem or loop.previtem.role != message.role %}<{{ message.role }}>{% endif -%}
    {%- filter trim %} {{ content }} {% endfilter -%}
    {%- for call in message.get('tool_calls', []) -%}
        {%- set state.calls = state.calls + [call.function.name] -%}
        {%- for key, value in call.function.arguments | items -%}
            {{- key }}={{ value | tojson | safe if value is sequence else value | string }};
            {{- 'flag' if value is boolean else 'number' if value is number -}}
        {%- endfor -%}
    {%- endfor -%}
    {%- if loop.nextitem is defined and content.startswith(('4', '5')) %}({{ state.calls[-1] }}){% endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}
    {{- '<think></think>' if enable_thinking is defined and enable_thinking is false else '<think>' -}}
{%- endif -%}
"""  # noqa: E501
_SCHEMA = {
    "properties": {"unit": {"enum": ["°C", "°F"]}, "at": {"type": "array", "items": {}}},
    "required": ["at"],
}
_CALL = {"name": "weather", "arguments": {"at": ["<Oslo>"], "days": 2, "wind": True}}
_WITH_A_TOOL = [
    {
        "role": "user",
        "content": [{"type": "text", "text": " Warm"}, {"type": "text", "text": "? "}],
    },
    {"role": "assistant", "content": None, "tool_calls": [{"function": _CALL}]},
    {"role": "tool", "content": "4"},
    {"role": "tool", "content": "5"},
    {"role": "assistant", "content": "<think>Hm</think>\nNo."},
    {"role": "user", "content": "Thanks"},
]
_TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": _SCHEMA}}]
_KEYWORDS = {"enable_thinking": False, "reasoning_effort": "high"}
CHATS = {
    "elaborate": (_WITH_A_TOOL, {"chat_template": _ELABORATE, "tools": _TOOLS}),
    "elaborate, with keywords": (_WITH_A_TOOL, {"chat_template": _ELABORATE, **_KEYWORDS}),
    "tools": (_CHAT, {"tools": [{"name": "clock"}]}),
    "by name": (_CHAT, {"chat_template": "trim"}),
    "by source": (_CHAT, {"chat_template": "{{ documents[0].a }}", "documents": [{"a": "b"}]}),
    "continued": (_CHAT, {"continue_final_message": True}),
    "continued, trimmed": (_CHAT, {"continue_final_message": True, "chat_template": "trim"}),
    "continued part": (_LISTED_PARTS, {"continue_final_message": True, "chat_template": _PARTS}),
    "reasoning": (_REASONING, {}),
    "continued field": ([{"role": "a", "thinking": "Hm"}], {"continue_final_message": "thinking"}),
    "batch": ([_CHAT, _CHAT[:1]], {}),
    "ids": (_CHAT, {"tokenize": True}),
    "max_length": (_CHAT, {"tokenize": True, "truncation": True, "max_length": 6}),
    "dict": ([_CHAT], {"tokenize": True, "truncation": True, "return_dict": True}),
}


def _write_expected():
    import transformers

    def load(contents):
        with tempfile.TemporaryDirectory() as folder:
            pathlib.Path(folder, "additional_chat_templates").mkdir()
            for name, content in contents.items():
                pathlib.Path(folder, name).write_bytes(content)
            return transformers.AutoTokenizer.from_pretrained(folder)

    expected = {"source": f"transformers {transformers.__version__}"}
    for name, contents in TOKENIZERS.items():
        tokenizer = load(contents)
        ids = [tokenizer.encode(text) for text in TEXTS]
        texts = [tokenizer.decode(row, skip_special_tokens=True) for row in ids]
        expected[name] = [ids, texts, tokenizer.special_tokens_map, tokenizer.eos_token_id]
    for name, (messages, options) in CHATS.items():
        usual = {"tokenize": False, "return_dict": False}
        usual["add_generation_prompt"] = "continue_final_message" not in options
        result = load(CHAT_FILES).apply_chat_template(messages, **usual | options)
        expected[name] = getattr(result, "data", result)
    lines = ",\n".join(f" {as_json(key)}: {as_json(value)}" for key, value in expected.items())
    (DATA / "expected.json").write_text(f"{{\n{lines}\n}}\n", encoding="utf-8")


if __name__ == "__main__":
    _write_expected()
