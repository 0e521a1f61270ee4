"""What a client makes of a model's words: reasoning, tool calls and stops, however they are cut."""

import asyncio
import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from tokenizers import Tokenizer

from common.errors import UserError
from common.settings import BalancerSettings
from common.tokenizer import read_text_files
from loadbalancer.budget import Budget
from loadbalancer.dispatch.dispatcher import Deliver, GiveUp
from loadbalancer.errors import ApiError
from loadbalancer.events import Events
from loadbalancer.http.dialects.chat import Chat
from loadbalancer.http.dialects.completions import Completions
from loadbalancer.http.dialects.generate import Generate
from loadbalancer.http.generation.answers import Answer, Served, next_pieces
from loadbalancer.http.generation.jobs import batch_of
from loadbalancer.text.formats import TOOL_FORMATS
from loadbalancer.text.parser import Parser
from loadbalancer.text.template import Style
from loadbalancer.text.tokenizer import Text

TOOLS = [{"type": "function", "function": {"name": name}} for name in ("time", "note")]
NOTE = {"text": 'a "}" \\ 🙂 </tool_call>', "more": {"n": [1, {}]}}
CALLS = [("note", NOTE), ("time", {})]
ARGUMENTS = json.dumps(NOTE, ensure_ascii=False)
FIRST, SECOND = (json.dumps({"name": name, "arguments": value}, ensure_ascii=False) for name, value in CALLS)
LLAMA = f"{FIRST}; {SECOND}".replace('"arguments"', '"parameters"')
OPEN_ALL, OPEN, SEPARATE, CLOSE, CLOSE_ALL = (
    f"<\uff5ctool {name}\uff5c>".replace(" ", "\u2581")
    for name in ("calls begin", "call begin", "sep", "call end", "calls end")
)
WRITTEN = [
    ("hermes", f"<tool_call>\n{FIRST}\n</tool_call>\n<tool_call>\n{SECOND}\n</tool_call>"),
    ("llama3", f"<|python_tag|>{LLAMA}"),
    ("mistral", f"[TOOL_CALLS] [{FIRST}, {SECOND}]"),
    ("mistral", f"[TOOL_CALLS]note[ARGS]{ARGUMENTS}[TOOL_CALLS]time[CALL_ID]abc123def[ARGS]{{}}"),
    (
        "deepseek",
        f"{OPEN_ALL}{OPEN}note{SEPARATE}{ARGUMENTS}{CLOSE}{OPEN}time{SEPARATE}{{}}{CLOSE}{CLOSE_ALL}",
    ),
    (
        "deepseek",
        f"{OPEN_ALL}{OPEN}function{SEPARATE}note\n```json\n{ARGUMENTS}\n```{CLOSE}\n"
        f"{OPEN}function{SEPARATE}time\n```json\n{{}}\n```{CLOSE}{CLOSE_ALL}",
    ),
]
THINKING = "{# tools, tool_call, </think> #}{{ messages[-1].content }}{{ opening }}"


@pytest.fixture(scope="module")
def text(smollm):
    """Its markers are special tokens, as in the models that write them."""
    files = read_text_files(smollm)
    tokenizer = Tokenizer.from_str(files.tokenizer)
    markers = "<think> </think> <tool_call> <|python_tag|> [TOOL_CALLS] [ARGS] [CALL_ID]"
    tokenizer.add_special_tokens([*markers.split(), OPEN_ALL, OPEN, SEPARATE, CLOSE, CLOSE_ALL])
    return Text(replace(files, tokenizer=tokenizer.to_str()))


def order_of(text, style, **fields):
    chat = Chat(json.dumps({"messages": [{"role": "user", "content": "Hi"}]} | fields).encode(), "name")
    served = Served("model", "", text, style, 10**6, 8192, Budget())
    return chat, served, *chat.orders(served)


def replies(text, style, tokens, finish, fields):
    chat, served, order = order_of(text, style, **fields)
    answer, pieces = Answer(0, 0, order, text), []
    for at, token in enumerate(tokens, 1):
        pieces.append(answer.take(Deliver("name", token, finish if at == len(tokens) else None, 0)))
        if pieces[-1].finish:
            break
    body = b"".join(part for piece in pieces for part in chat.take(piece, served))
    lines = (body + b"".join(chat.end(served))).splitlines()
    return [json.loads(line.removeprefix(b"data: "))["choices"][0] for line in lines if b"{" in line]


def heard(text, parts, parser="auto", finish="stop", template=THINKING, **fields):
    """Reasoning, content, calls and the finish reason. A stream must give the same."""
    tokens = [token for part in parts for token in text.encode(part, 10**6, "prompt")]
    tokens += text.files.end_tokens[:1] * (finish == "stop")
    found = []
    for stream in (False, True):
        choices = replies(text, Style(template, parser), tokens, finish, fields | {"stream": stream})
        said = [choice["delta" if stream else "message"] for choice in choices]
        calls = [call for each in said for call in each.get("tool_calls", ())]
        assert [call["index"] for call in calls] == list(range(len({call["id"] for call in calls})))
        found.append(
            (
                *("".join(each.get(key) or "" for each in said) for key in ("reasoning_content", "content")),
                [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in calls],
                choices[-1]["finish_reason"],
            )
        )
    assert found[0] == found[1]
    return found[0]


def cut(whole, places):
    edges = sorted({0, len(whole), *(place % (len(whole) + 1) for place in places)})
    return [whole[start:end] for start, end in pairwise(edges)]


PLACES = st.lists(st.integers(0, 999), max_size=30)


@settings(max_examples=40)
@given(st.sampled_from(WRITTEN), PLACES)
def test_reasoning_and_calls_are_the_same_however_they_are_tokenized(text, written, places):
    parts = cut(f"<think>\nGrüße, < 🙂</think>\n\nOne moment.{written[1]}", places)
    assert heard(text, parts, written[0], tools=TOOLS) == ("Grüße, < 🙂", "One moment.", CALLS, "tool_calls")


def parsed(parts, thinking, name):
    parser, found = Parser(thinking, TOOL_FORMATS[name], {"time", "note"}), []
    for part in [*(each for text in parts for each in parser.push(text)), *parser.push("", last=True)]:
        if found and part.kind == found[-1].kind:
            part = part._replace(text=found.pop().text + part.text)
        found.append(part)
    return found


SCRAPS = [
    *sorted(set().union(*(each.tokens for each in TOOL_FORMATS.values()))),
    *("<think>", "</think>", SECOND, "time", "{}", *'{}["\\ \n<a'),
]


@settings(max_examples=300)
@given(
    st.lists(st.sampled_from(SCRAPS), max_size=12).map("".join),
    st.sampled_from(["never", "maybe", "begun"]),
    st.sampled_from(list(TOOL_FORMATS)),
    PLACES,
)
def test_any_jumble_of_markers_parses_alike_however_it_is_cut(whole, thinking, name, places):
    at_once = parsed([whole], thinking, name)
    assert parsed(cut(whole, places), thinking, name) == parsed(whole, thinking, name) == at_once
    if thinking == "never" and all(part.kind != "call" for part in at_once):
        assert "".join(part.text for part in at_once) == whole


@settings(max_examples=30)
@given(PLACES)
def test_no_part_of_a_stop_string_is_sent_however_it_is_tokenized(text, places):
    parts = cut("süß 🙂 süß 🙃 never", places)
    assert heard(text, parts, stop="ß 🙃") == ("", "süß 🙂 sü", [], "stop")


def test_a_call_that_is_cut_short_is_no_call(text):
    half = f"<tool_call>{FIRST[:-1]}"
    assert heard(text, [half], "hermes", "length", tools=TOOLS) == ("", half, [], "length")
    both = [f"<tool_call>{SECOND}</tool_call>", half]
    assert heard(text, both, "hermes", "length", tools=TOOLS) == ("", half, CALLS[1:], "length")


def test_llama_calls_with_no_opener_and_other_json_is_content(text):
    assert heard(text, [LLAMA], "llama3", tools=TOOLS)[1:3] == ("", CALLS)
    assert heard(text, ['{"name": "Ada"}'], "llama3", tools=TOOLS)[1:] == ('{"name": "Ada"}', [], "stop")


def test_a_request_can_turn_calls_and_reasoning_off(text):
    assert heard(text, [WRITTEN[0][1]], "hermes", tools=TOOLS, parallel_tool_calls=False)[2] == CALLS[:1]
    assert heard(text, [LLAMA], "llama3", tools=TOOLS, tool_choice="none")[1:] == (LLAMA, [], "stop")
    assert heard(text, ["<think>a</think>b"], separate_reasoning=False)[:2] == ("", "<think>a</think>b")


def test_the_template_says_where_a_thought_stands(text):
    for opening, expected in [("<think>\n", ("a", "b")), ("<think></think>", ("", "a</think>b"))]:
        assert heard(text, ["a</think>b"], chat_template_kwargs={"opening": opening})[:2] == expected


@pytest.mark.parametrize(("name", "written"), WRITTEN)
def test_the_template_says_which_format_it_is(text, name, written):
    template = f"{{# tools {TOOL_FORMATS[name].openers[0]} #}}{{{{ messages }}}}"
    assert heard(text, [written], template=template, tools=TOOLS)[2] == CALLS


def test_an_unknown_format_is_refused(text):
    with pytest.raises(ApiError, match="--tool-call-parser"):
        order_of(text, Style("{{ tools }}"), tools=TOOLS)


@pytest.mark.parametrize(
    ("opening", "answer", "allowed"),
    [
        ("", "<think>hm {</think>\n\nyes", True),
        ("", "yes", True),
        ("", "<think>hm</think>maybe", False),
        ("<think>", "hm</think>yes", True),
        ("<think>", "yes", False),
    ],
)
def test_a_grammar_binds_only_what_follows_the_thought(text, opening, answer, allowed):
    *_, order = order_of(
        text, Style(THINKING), guided_choice=["yes"], chat_template_kwargs={"opening": opening}
    )
    matcher = text.grammars.compile(order.grammar.source).deep_copy()
    assert (matcher.consume_tokens(text.encode(answer, 99, "prompt")) and matcher.is_accepting()) == allowed


def test_calls_and_results_reach_any_template(text):
    call = {"id": "1", "function": {"name": "note", "arguments": '{"text": "milk"}'}}
    messages = [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "noted"},
    ]
    knowing = (
        "{{ tools[1].function.name }} {{ messages[0].tool_calls[0].function.arguments.text }} <tool_call>"
    )
    for template, words in [(knowing, ["note milk"]), (None, ['"time"', '{"text": "milk"}', "noted"])]:
        *_, order = order_of(text, Style(template), messages=messages, tools=TOOLS)
        assert all(word in text.decode(order.prompt) for word in words)


@pytest.mark.parametrize("source", ["{% for message in messages %}", "chatml", "messages \udcff"])
def test_a_bad_template_file_is_refused_at_start(tmp_path, source):
    (path := tmp_path / "own.jinja").write_text(source, errors="surrogateescape")
    with pytest.raises(UserError, match="--chat-template"):
        Style.of(BalancerSettings(chat_template=str(path)))


def test_tokens_that_came_before_a_failure_are_still_given(text):
    *_, order = order_of(text, Style())
    unfinished, events = {"name": Answer(0, 0, order, text)}, Events()
    token = Deliver("name", 1000, None, 0)
    for event in [token, token, GiveUp("name", ApiError(503, "lost")), token]:
        events.put(event)
    assert [piece.token for piece in asyncio.run(next_pieces(unfinished, events, None))] == [1000, 1000]
    with pytest.raises(ApiError, match="lost"):
        asyncio.run(next_pieces(unfinished, events, None))


@pytest.mark.parametrize(
    ("dialect", "fields"),
    [
        (Chat, {"messages": [{"role": "user", "content": "Hi"}]}),
        (Completions, {"prompt": "Hi", "echo": True}),
        (Generate, {"text": "Hi"}),
    ],
)
def test_a_backlog_of_tokens_gives_the_same_events(text, dialect, fields):
    def events(gather):
        options = {"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}
        request, served = dialect(json.dumps(fields | options).encode(), "name"), order_of(text, Style())[1]
        answer = Answer(0, 0, *request.orders(served), text)
        pieces = gather(answer.take(Deliver("name", token, None, 0)) for token in range(1000, 1003))
        return [json.loads(b"".join(request.take(piece, served))[6:]) | {"created": 0} for piece in pieces]

    assert events(list) == events(iter)


def test_a_reader_of_generate_that_lags_gets_few_events_and_misses_nothing(text):
    request, served = Generate(b'{"text": "Hi", "stream": true}', "name"), order_of(text, Style())[1]
    answer = Answer(0, 0, *request.orders(served), text)
    pieces = [answer.take(Deliver("name", token, None, 0)) for token in range(1000, 3000)]
    events = list(filter(None, (b"".join(request.take(piece, served)) for piece in pieces)))
    assert len(events) < 200
    assert json.loads(events[-1][6:])["output_ids"] == list(range(1000, 3000))


def test_a_batch_for_reinforcement_learning_is_within_the_budget_and_a_far_larger_one_is_not(text):
    def batch(length):
        fields = {"text": ["a"] * 64, "return_logprob": True, "top_logprobs_num": 1}
        body = json.dumps(fields | {"sampling_params": {"n": 16, "max_new_tokens": length}})
        request, served = Generate(body.encode(), "name"), order_of(text, Style())[1]._replace(longest=2**17)
        return batch_of(request.orders(served), request.request, served, lambda *_: [], "")

    assert len(batch(32_000).entries) == 64
    with pytest.raises(ApiError, match="max_tokens"):
        batch(100_000)
