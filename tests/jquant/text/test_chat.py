import concurrent.futures
import datetime
import json

import pytest

from jquant.text import budget
from jquant.text.tokenizer import Tokenizer
from tests.jquant.text import samples
from tests.support import tiny

EXPECTED = json.loads((samples.DATA / "expected.json").read_bytes())
HELLO = [{"role": "user", "content": "é<b>"}]
NAMED = Tokenizer(samples.CHAT_FILES)


def render(template, messages=HELLO, **variables):
    tokenizer = Tokenizer(tiny.tokenizer_files(chat_template=template))
    return tokenizer.apply_chat_template(messages, **variables)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (tiny.TEMPLATE, "<s>[user]é<b>[assistant]"),
        ("{{ messages[0] | tojson }}", '{"role": "user", "content": "é<b>"}'),
        ("{{ [1] | tojson(indent=1) }}", "[\n 1\n]"),
        ("{% for i in range(5) %}{% if i == 2 %}{% break %}{% endif %}{{ i }}{% endfor %}", "01"),
        ("  {% if true %}\n{{ eos_token }}\n  {% endif %}\n", "</s>\n"),
        ("{% generation %}a{% endgeneration %}", "a"),
        ("{{ tools is none }}", "True"),
        ([{"name": "tool_use", "template": "a"}, {"name": "default", "template": "b"}], "b"),
    ],
)
def test_templates_render_as_in_transformers(template, expected):
    assert render(template) == expected


def test_template_variables_and_the_date():
    assert render(tiny.TEMPLATE, add_generation_prompt=False) == "<s>[user]é<b>"
    assert render([{"name": "tool_use", "template": "{{ tools[0] }}"}], tools=["a"]) == "a"
    before = datetime.date.today()
    assert str(before) <= render("{{ strftime_now('%Y-%m-%d') }}") <= str(datetime.date.today())


def test_a_template_file_wins():
    files = tiny.tokenizer_files(chat_template="old") | {"chat_template.jinja": b"new"}
    assert Tokenizer(files).apply_chat_template(HELLO) == "new"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.pop() }}", "unsafe"),
        ("{% if %}", "chat template failed"),
        ([{"name": "rag", "template": "a"}], "rag"),
        (["a"], "'chat_template' must be"),
        (None, "has none"),
    ],
)
def test_template_failures_are_value_errors(template, message):
    with pytest.raises(ValueError, match=message):
        render(template)


@pytest.mark.parametrize("name", samples.CHATS)
def test_arguments_work_as_in_transformers(name):
    messages, options = samples.CHATS[name]
    assert NAMED.apply_chat_template(messages, **options) == EXPECTED[name]


def test_a_template_that_knows_only_strings_gets_text_parts_joined():
    parts = [{"type": "text", "text": "é"}, {"type": "text", "text": "<b>"}]
    assert render(tiny.TEMPLATE, [{"role": "user", "content": parts}]) == render(tiny.TEMPLATE)


@pytest.mark.parametrize("kind", ["image", "image_url", "input_audio", "audio", "video"])
def test_other_media_are_refused_by_name(kind):
    for part in {"type": kind}, {kind: "a.bin"}:
        messages = [*HELLO, {"role": "user", "content": [{"type": "text", "text": "a"}, part]}]
        with pytest.raises(ValueError, match=f"Message 1 has a part of the type '{kind}'"):
            render(tiny.TEMPLATE, messages)
    assert "a.bin" in render(tiny.TEMPLATE, [{"role": "tool", "content": [{kind: "a.bin"}]}])


def test_ids_as_an_array():
    ids = NAMED.apply_chat_template(samples.CHATS["ids"][0], tokenize=True, return_tensors="np")
    assert ids.tolist() == [EXPECTED["ids"]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"continue_final_message": True, "add_generation_prompt": True}, "not both"),
        ({"continue_final_message": True, "chat_template": "a"}, "leaves that text out"),
        ({"continue_final_message": "thinking"}, "text in 'thinking'"),
        ({"tokenize": True, "return_tensors": "pt"}, "return_tensors"),
        ({"tokenize": True, "truncation": True, "max_length": 0}, "max_length"),
        ({"padding": True}, "padding"),
        ({"return_assistant_tokens_mask": True}, "return_assistant_tokens_mask"),
        ({"tools": [len]}, "JSON schema"),
    ],
)
def test_no_argument_is_ignored(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        NAMED.apply_chat_template(HELLO, **options)


def loop(body, header="for i in range(100000)"):
    return f"{{% {header} %}}{body}{{% endfor %}}"


def grow(start, step):
    return f"{{% set n = namespace(x={start}) %}}" + loop(f"{{% set n.x = {step} %}}")


@pytest.mark.parametrize(
    "template",
    [
        loop(loop(loop(""))),
        loop(loop("", "for j in range(100000) if none")),
        "{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(40) }}",
        "{{ range(100000) | select('in', range(100000) | list) | list }}",
    ],
)
def test_time_is_limited_in_any_thread(template, monkeypatch):
    monkeypatch.setattr(budget, "SECONDS", 0.05)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        error = pool.submit(render, template).exception()
    assert isinstance(error, ValueError)
    assert "limit of 0.05 seconds" in str(error)


HUGE = [
    "'a' * 10**12",
    "10**12 * [1]",
    "2 ** (10**12)",
    "'a' | center(10**12)",
    "'a'.zfill(10**12)",
    "'\t'.expandtabs(10**9)",
    "'%999999999999d' % 1",
    "'%*d' | format(10**12, 1)",
    "'%999999999999d' is odd",
    "'{:>999999999999}'.format(1)",
    "'{:{}}'.format(1, 10**12)",
    "('a' * 10**6).replace('a', 'a' * 10**6)",
    "('a' * 10**6) | replace(new='a' * 10**6, old='a')",
    "('a' * 10**6).join('a' * 10**6)",
    "('a' * 10**6) | join('a' * 10**6)",
    "('a' * 10**6).rfind('ab' + 'a' * 10**5)",
    "'a' | indent(10**12)",
    "[1] | tojson(indent=10**12)",
    "[1] | batch(10**12, 1) | list",
    "5 | round(-(10**12))",
    "strftime_now('%999999999Y')",
]


@pytest.mark.parametrize(
    "template",
    [
        *(f"{{{{ {expression} }}}}" for expression in HUGE),
        grow("'a'", "n.x + n.x"),
        grow("'a'", "n.x ~ n.x"),
        grow("3", "n.x * n.x"),
        grow("1", "[n.x, n.x]"),
        grow("1", "(n.x,)"),
        grow("[1]", "n.x | select"),
        "{% set a = 'a' * 10**6 %}" + loop("{{ a }}"),
        "{% set a = 'a' * 10**6 %}{% set b %}{{ a }}{{ a }}{{ a }}{% endset %}",
        "{% macro f() %}{{ f(varargs, varargs) }}{% endmacro %}{{ f() }}",
        pytest.param("a" * 100_001, id="long"),
    ],
)
def test_size_is_limited(template):
    with pytest.raises(ValueError, match=r"the limit of [\d,]+ (characters|bytes|bits)"):
        render(template)


def test_endless_recursion_is_refused():
    with pytest.raises(ValueError, match="recursion"):
        render("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}")


def test_the_limits_grow_with_the_conversation():
    messages = [{"role": "user", "content": "a" * 30_000}] * 100
    template = (
        "{% set n = namespace(text='') %}"
        "{% for m in messages %}{% set n.text = n.text + m.content | trim %}{% endfor %}"
        "{{ n.text.replace('b', 'c') }}{{ '%3d|{:>3}'.format(1) % 2 }}"
    )
    assert render(template, messages) == "a" * 3_000_000 + "  2|  1"
