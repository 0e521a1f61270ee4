"""What cannot be read never becomes a well-formed call with other arguments."""

import pytest

from loadbalancer.text.formats import Format
from loadbalancer.text.learning.known import CALLS
from loadbalancer.text.parser import Parser, Start, whole
from loadbalancer.text.reading.calls import Expected
from tests.loadbalancer.styles import RAW, go_on, pairs, template, template_of

ITEMS = "{% for x in v %}<item>{{ x }}</item>{% endfor %}"


@pytest.mark.parametrize(
    "value",
    [
        "{{ v | e if v is string else v | tojson }}",
        "{{ v | replace('&', '&amp;') if v is string else v | tojson }}",
        "{{ v | indent if v is string else v | tojson }}",
        "{{ v | urlencode if v is string else v | tojson }}",
        "{% if v is boolean %}{{ 'yes' if v else 'no' }}{% else %}" + RAW + "{% endif %}",
        "{% if v is iterable and v is not string %}" + ITEMS + "{% else %}{{ v }}{% endif %}",
    ],
)
def test_a_template_with_a_notation_of_its_own_has_no_known_format(value):
    def calls(value):
        source = template("<use>{{ f.name }}" + pairs("<k>{{ k }}</k><v>" + value + "</v>") + "</use>")
        return template_of(source).learnt(go_on).format.calls

    assert calls(RAW) and not calls(value)


TAGS = "<tool_call><function=f><parameter=a>[1]</parameter>"


@pytest.mark.parametrize(
    ("name", "said", "arguments", "is_over"),
    [
        ("pythonic", '[f(a="say "hi"", b=2)]', '{"a": "say "', False),
        ("pythonic", '[f(a="""x""")]', '{"a": ""', False),
        ("pythonic", "[f(a=1 + 2)]", '{"a": 1', False),
        ("pythonic", "[f(a=1, 2)]", '{"a": 1', False),
        ("pythonic", "[f(a=1,\n)]", '{"a": 1}', True),
        ("gemma4", "<|tool_call>call:f{a:len(x),b:2}<tool_call|>", '{"a": "len"', False),
        ("qwen3_coder", TAGS + "<param=b>2</param></function></tool_call>", '{"a": [1]', False),
        ("qwen3_coder", TAGS + "</tool_call>", '{"a": [1]}', True),
        ("hermes", '<tool_call>{"name": "f", "arguments": ["x"]}</tool_call>', '["x"]', True),
        ("hermes", '<tool_call>{"name": "f", "arguments": null}</tool_call>', "{}", True),
        ("hermes", '<tool_call>{"name": "f", "id": "1"}</tool_call>', "{}", True),
        ("hermes", '<tool_call>{"name": "f", "args": {"a": 1}}</tool_call>', "{", True),
        ("hermes", '<tool_call>{"name": "f", arguments: {"a": 1}}</tool_call>', "{", False),
    ],
)
def test_arguments_are_closed_only_if_all_of_them_were_read(name, said, arguments, is_over):
    for pieces in ([said], said):
        parser = Parser(
            Format(CALLS[name]), Start(), Expected({"f": {"properties": {"a": {"type": "array"}}}})
        )
        found = whole([part for each in pieces for part in parser.push(each)] + parser.push("", last=True))
        assert (found.calls, not found.content) == ([("f", arguments)], is_over)
