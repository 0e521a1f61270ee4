"""Under `auto`, a schema binds calls in the model's own format, and leaves free what it should."""

import json
import random
import re

import numpy as np
import pytest
from msgspec.structs import replace
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from common.tokenizer import TextFiles
from loadbalancer.errors import ApiError
from loadbalancer.text.formats import END_THINK, THINK, TOOL_FORMATS
from loadbalancer.text.parser import Parser
from loadbalancer.text.template import Style
from loadbalancer.text.tokenizer import Text
from tests.loadbalancer.test_chat import (
    CLOSE,
    CLOSE_ALL,
    OPEN,
    OPEN_ALL,
    SEPARATE,
    THINKING,
    order_of,
    replies,
)

CITY = {"properties": {"city": {"enum": ["Lima", "Quito"]}}, "required": ["city"]}
TOOLS = [
    {"function": {"name": "weather", "parameters": CITY, "strict": True}},
    {"function": {"name": "weather_note", "parameters": {"uniqueItems": True, "required": ["unbound"]}}},
]
SCHEMA = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
IN_SCHEMA = {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}}
LIMA, OSLO, NOTE = (
    ("weather", {"city": "Lima"}),
    ("weather", {"city": "Oslo"}),
    ("weather_note", {"a": [1, "}"]}),
)
MARKERS = sorted(
    {THINK, END_THINK, *(each for tools in TOOL_FORMATS.values() for each in tools.tokens)} - {*",;]", "```"}
)


def objects(calls, key="arguments", **more):
    return [json.dumps({"name": name, key: value} | more) for name, value in calls]


def each(calls, pattern, between=""):
    return between.join(pattern.format(name, json.dumps(value)) for name, value in calls)


STYLES = {
    "hermes": lambda calls: "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in objects(calls)),
    "llama3": lambda calls: "<|python_tag|>" + "; ".join(objects(calls, "parameters")),
    "llama3 bare": lambda calls: "; ".join(objects(calls, "parameters")),
    "mistral list": lambda calls: f"[TOOL_CALLS] [{', '.join(objects(calls, id='abc123def'))}]",
    "mistral": lambda calls: each(calls, "[TOOL_CALLS]{}[ARGS]{}"),
    "mistral id": lambda calls: each(calls, "[TOOL_CALLS]{}[CALL_ID]abc123def[ARGS]{}"),
    "deepseek": lambda calls: OPEN_ALL + each(calls, f"{OPEN}{{}}{SEPARATE}{{}}{CLOSE}") + CLOSE_ALL,
    "deepseek fenced": lambda calls: (
        OPEN_ALL + each(calls, f"{OPEN}function{SEPARATE}{{}}\n```json\n{{}}\n```{CLOSE}", "\n") + CLOSE_ALL
    ),
}


@pytest.fixture(scope="module")
def plain():
    """A token for each byte."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: number for number, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>", "<pad>"])
    return Text(TextFiles(tokenizer.to_str(), None, {}, [256]))


@pytest.fixture(scope="module", params=["special", "plain"])
def text(request, plain):
    tokenizer = Tokenizer.from_str(plain.files.tokenizer)
    if request.param == "special":
        tokenizer.add_tokens([each for each in MARKERS if "tool_call" in each])  # as Qwen has them
        tokenizer.add_special_tokens([each for each in MARKERS if "tool_call" not in each])
    return Text(replace(plain.files, tokenizer=tokenizer.to_str()))


class Model:
    """Writes only what a worker's masks would let it, and is heard as a client would hear it."""

    def __init__(self, text, style, opening="", **fields):
        self.text, self._style = text, Style(THINKING, style.split()[0])
        self._fields = {"tools": TOOLS, "chat_template_kwargs": {"opening": opening}} | fields
        self.start = text.grammars.compile(order_of(text, self._style, **self._fields)[2].grammar.source)

    def says(self, answer, encoder=None):
        tokens = (encoder or self.text).encode(answer, 10**6, "prompt") + self.text.files.end_tokens
        matcher = self.start.deep_copy()
        return self.heard(tokens) if all(step(matcher, [token]) for token in tokens) else None

    def heard(self, tokens):
        found = []
        for stream in (False, True):
            choices = replies(self.text, self._style, tokens, "stop", self._fields | {"stream": stream})
            said = [choice["delta" if stream else "message"] for choice in choices]
            calls = [call["function"] for part in said for call in part.get("tool_calls", ())]
            texts = (
                "".join(part.get(key) or "" for part in said) for key in ("reasoning_content", "content")
            )
            found.append((*texts, [(call["name"], json.loads(call["arguments"])) for call in calls]))
        assert found[0] == found[1]
        return found[0]


def allowed(matcher):
    mask = np.frombuffer(matcher.compute_bitmask(), np.uint8)
    assert not matcher.is_error(), matcher.get_error()
    return np.unpackbits(mask, bitorder="little")


def step(matcher, tokens):
    return all(allowed(matcher)[token] and matcher.consume_token(token) for token in tokens)


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("fields", [{}, IN_SCHEMA], ids=["text", "json"])
def test_a_strict_tool_is_held_to_its_schema_and_another_is_not(text, plain, style, fields):
    write = STYLES[style]
    for opening, thought, calls, broken in [
        ("", "", [NOTE, LIMA, NOTE], [OSLO]),
        ("", "<think>hm {</think>\n\n", [LIMA], [NOTE, OSLO]),
        ("<think>", "hm {</think>", [NOTE, LIMA], [OSLO]),
        (END_THINK, "", [LIMA], [NOTE, OSLO]),
    ]:
        model, reasoning = Model(text, style, opening, **fields), "hm {" if thought else ""
        assert model.says(thought + write(calls)) == (reasoning, "", calls)
        for encoder in (text, plain):  # a model can spell a special token out
            assert model.says(thought + write(broken), encoder) is None
    single = Model(text, style, parallel_tool_calls=False, **fields)
    assert single.says(write([LIMA])) == ("", "", [LIMA])
    assert single.says(write([LIMA, NOTE])) is None


@pytest.mark.parametrize("style", ["hermes", "llama3", "mistral", "deepseek"])
def test_free_text_stays_free(text, style):
    model, call = Model(text, style), STYLES[style]([LIMA])
    for answer in ["", " Grüße 🙂\n", "<tool <thin [TOOL", '{"name": "Ada"}', '{"city":1} or {', "[1]"]:
        assert model.says(answer) == ("", answer, [])
        assert model.says(f"<think>a</think>{answer}") == ("a", answer.lstrip(), [])
    assert model.says(f"One moment. {call}\nAnd {{}}.{call}\n") == ("", "One moment. And {}.", [LIMA, LIMA])


@pytest.mark.parametrize("style", ["hermes", "llama3", "mistral", "deepseek"])
def test_an_answer_beside_tools_is_in_its_schema_and_is_never_taken_for_a_call(text, plain, style):
    loose = [{"function": {"name": "weather"}}]
    for model in (Model(text, style, **IN_SCHEMA), Model(text, style, tools=loose, **IN_SCHEMA)):
        for name in ("Ada", "weather", "[TOOL_CALLS]weather{}", f"{OPEN}weather{SEPARATE}{{}}"):
            answer = json.dumps({"name": name, "age": 3}, ensure_ascii=False)
            assert model.says(answer, plain) == ("", answer, [])
        assert model.says(STYLES[style]([LIMA]))[2] == [LIMA]
        assert model.says("Hello") is model.says('{"name": 3}') is model.says("") is None
    listed = Model(text, style, guided_json={"type": "array"})
    assert listed.says("[true]") == ("", "[true]", [])


def test_a_call_in_a_thought_is_no_call_even_if_thoughts_are_content(text, plain):
    thought = f"<think>\n{STYLES['hermes']([OSLO])}</think>\n"
    model = Model(text, "hermes", separate_reasoning=False)
    assert model.says(thought + STYLES["hermes"]([LIMA]), plain) == ("", thought, [LIMA])


def test_a_thought_that_is_spelt_to_its_end_frees_no_answer(text, plain):
    model = Model(text, "hermes", "<think>", tools=[], guided_choice=["yes"])
    assert model.says("hm</think>yes", plain) == ("hm", "yes", [])
    assert not step(model.start.deep_copy(), plain.encode("hm</think>no", 99, "prompt"))


SCRAPS = [
    *MARKERS,
    *objects([OSLO, LIMA]),
    *(write([call]) for write in STYLES.values() for call in (LIMA, NOTE, OSLO)),
    *('{"name":"weather"}', '{"parameters": {}, "name": "weather"}', '{"name": "w\\u0065ather"}'),
    *('{"name": "weather", "parameters": {"city": "Lima", "\\u0063ity": "Oslo"}}', '{"name": "'),
    *("weather", "{}", "<pad>", "```", '"}', "\x1c", "\u00a0", *'{}[],;" \n'),
]


@pytest.mark.parametrize("style", ["hermes", "llama3", "mistral", "deepseek"])
@pytest.mark.parametrize("fields", [{}, IN_SCHEMA], ids=["text", "json"])
def test_no_jumble_that_the_grammar_allows_gives_a_call_outside_the_schema(text, plain, style, fields):
    chance, model, calls = random.Random(0), Model(text, style, **fields), []
    scraps = [encoder.encode(scrap, 999, "prompt") for scrap in SCRAPS for encoder in (text, plain)]
    for _ in range(25):
        matcher, tokens = model.start.deep_copy(), []
        for scrap in chance.choices(scraps, k=60):
            if matcher.validate_tokens(scrap) == len(scrap) and matcher.consume_tokens(scrap):
                tokens += scrap
            if len(tokens) > 150:
                break
        calls += model.heard(tokens + text.files.end_tokens)[2]
    assert calls
    assert {value.get("city") for name, value in calls if name == "weather"} <= {"Lima"}


def test_llama_may_start_a_call_in_its_own_way(text):
    model = Model(text, "llama3")
    for start in ('{"type": "function", "name": ', '\n{\n "name":'):
        assert model.says(start + '"weather", "parameters": {"city": "Lima"}}')[2] == [LIMA]
        assert model.says(start + '"weather", "parameters": {"city": "Oslo"}}') is None
        assert model.says(start + '"Ada"} ' + STYLES["llama3"]([LIMA]))[2] == [LIMA]
        assert model.says(start + '"Ada"} ' + STYLES["llama3"]([OSLO])) is None


def test_hundreds_of_tools_are_not_too_much_for_a_real_vocabulary(smollm):
    text = Text(TextFiles((smollm / "tokenizer.json").read_text(), None, {}, [2]))
    more = [{"function": {"name": f"tool_{at}", "parameters": CITY, "strict": True}} for at in range(510)]
    for style in ("hermes", "llama3 bare", "mistral", "deepseek"):
        model = Model(text, style, tools=TOOLS + more)
        assert model.says(STYLES[style]([LIMA, NOTE]))[2] == [LIMA, NOTE]
        assert model.says('{"name": "tool_"}')[1:] == ('{"name": "tool_"}', [])


def test_only_a_schema_that_binds_makes_a_grammar(plain):
    style = Style(THINKING, "hermes")
    assert not order_of(plain, style, tools=TOOLS[1:])[2].grammar.source
    assert not order_of(plain, style, tools=TOOLS, tool_choice="none")[2].grammar.source
    unknown = {
        "function": {"name": "a", "strict": True, "parameters": {"properties": {"b": {"format": "binary"}}}}
    }
    with pytest.raises(ApiError, match=r"tools cannot be used.*binary"):
        order_of(plain, style, tools=[unknown])


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_an_answer_is_not_read_again_and_again(name):
    """At these sizes a parser that did would take many minutes."""
    tools, blank = TOOL_FORMATS[name], " " * 1000
    answer = tools.openers[-1] * 20_000 + "a" * 50_000_000
    assert sum(len(part.text) for part in Parser("maybe", tools).push(answer, last=True)) == len(answer)
    parser = Parser("maybe", tools)
    assert not any(parser.push(blank) for _ in range(30_000))
    assert re.fullmatch(" {30000000}a", parser.push("a", last=True)[0].text)
