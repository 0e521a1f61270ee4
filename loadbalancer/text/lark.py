"""Thoughts and tool calls in llguidance's Lark, so that a grammar divides an answer just as the parser does.

The parser sees text, and cannot tell a special token from the same marker spelt out in pieces. So wherever a
marker ends free text, both do. Two rules of llguidance's lexer matter here: a lazy lexeme wins as soon as it
matches, and any other goes on for as long as it can, with no way back.
"""

import json

from loadbalancer.text.formats import ARGUMENT_KEYS, BARE_START, END_THINK, THINK, ToolFormat
from loadbalancer.text.parser import Beside, Thinking

COMMON = [
    "ANY: /(?s:.*)/",
    r"BLANK: /[\s\x1c-\x1f]/",  # as Python has them
    r"GAP: /[ \n]{1,2}/",
    r"NEWLINES: /\n{1,2}/",
]


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class _Rules:
    def __init__(self, special: dict[str, int]) -> None:
        self._special, self._lines = special, list(COMMON)

    def add(self, name: str, *choices: str) -> str:
        self._lines.append(f"{name}: {' | '.join(choices)}")
        return name

    def lazy(self, pattern: str) -> str:
        name = f"lazy{len(self._lines)}"
        self._lines.append(f"{name}[lazy]: {pattern}")
        return name

    def marker(self, text: str) -> str:
        return f"<[{self._special[text]}]>" if text in self._special else literal(text)

    def either(self, text: str) -> str:
        return f"({self.marker(text)} | {literal(text)})" if text in self._special else literal(text)

    def up_to(self, free: str, marker: str) -> str:
        """Text that matches the terminal `free`, and then the marker."""
        spelt = self.lazy(f"{free} {literal(marker)}")
        return f"({spelt} | {free}? {self.marker(marker)})" if marker in self._special else spelt

    def source(self) -> str:
        return "\n".join(self._lines)


def thought_then_answer(thinking: Thinking, special: dict[str, int]) -> str:
    rules = _Rules(special)
    rules.add("start", f"{_bound_thought(rules, thinking)} @answer")
    return rules.source()


def _bound_thought(rules: _Rules, thinking: Thinking) -> str:
    """Before an answer that is not free."""
    if thinking == "never":
        return ""
    rest = f"{rules.up_to('ANY', END_THINK)} NEWLINES?"
    return rest if thinking == "begun" else f"({rules.marker(THINK)} {rest})?"


def calls_or_answer(
    tools: ToolFormat,
    grammars: dict[str, str],
    thinking: Thinking,
    special: dict[str, int],
    *,
    beside: Beside,
    several: bool,
) -> str:
    """`grammars` names the grammar of each tool's arguments. That of a JSON answer is named `answer`."""
    rules = _Rules(special)
    rules.add("KEY", *(literal(f'"{key}": ') for key in ARGUMENT_KEYS))
    # In the pieces that a JSON answer has, so that the two part ways only at KEY, which is longer.
    named = (f'{literal(literal(name))} ", " KEY @{grammar}' for name, grammar in grammars.items())
    rules.add("fields", rf'"\"name\"" ": " {rules.add("named", *named)}')
    rules.add("object", '"{" fields "}"')
    opened = _OPENED[tools.name](rules, tools, grammars, several)
    if beside == "json":
        block = rules.add("block", *(f"{rules.either(opener)} {rest}" for opener, rest in opened.items()))
        first = "(block | object others)" if tools.bare else block
        more = "(NEWLINES? block)*" if several else ""
        rules.add("start", f"{_bound_thought(rules, thinking)} (@answer | {first} {more} NEWLINES?)")
        return rules.source()

    def blocks(free: str) -> list[str]:
        return [f"{rules.up_to(free, opener)} {rest}" for opener, rest in opened.items()]

    first_calls, no_call = blocks("ANY"), ["ANY?"]
    if tools.bare:
        # One lazy lexeme up to the name, since one for each of many tools is too much for the lexer.
        start = rules.lazy(rf'BLANK* /{BARE_START}/ "\""')
        names = {literal(literal(name)[1:]): grammar for name, grammar in grammars.items()}
        rules.add("OTHER", f"ANY & ~(({' | '.join(names)}) ANY)")
        rules.add("bare", *(f'{name} ", " KEY @{grammar}' for name, grammar in names.items()))
        first_calls += [f"{start} {rest}" for rest in ('bare "}" others', *blocks("OTHER"))]
        no_call.append(f"{start} OTHER?")
    after = "NEWLINES?"
    if several:
        # The parser would take an object that comes straight after a call for one more.
        glue = " | ".join(map(literal, tools.glue))
        rules.add("AFTER", f'ANY & ~((BLANK | {glue})* "{{" ANY)')
        after = f"{rules.add('later', *blocks('AFTER'))}* AFTER?"
    rules.add("answer", *no_call, f"{rules.add('first', *first_calls)} {after}")
    thought = "" if thinking == "never" else rules.up_to("ANY", END_THINK)
    if thinking == "maybe":
        rules.add("BLANKS", "BLANK*")
        thought = f"({rules.up_to('BLANKS', THINK)} {thought})?"
    rules.add("start", f"{thought} answer")
    return rules.source()


# For each format, what may follow each of its openers.


def _hermes(rules: _Rules, tools: ToolFormat, grammars: dict[str, str], several: bool) -> dict[str, str]:
    return {"<tool_call>": f"GAP? object GAP? {rules.either('</tool_call>')}"}


def _llama3(rules: _Rules, tools: ToolFormat, grammars: dict[str, str], several: bool) -> dict[str, str]:
    rules.add("others", "(/; ?/ object)*" if several else '""')
    return {"<|python_tag|>": 'GAP? "{" ("\\"type\\"" ": " "\\"function\\"" ", ")? fields "}" others'}


def _mistral(rules: _Rules, tools: ToolFormat, grammars: dict[str, str], several: bool) -> dict[str, str]:
    rules.add("ID", "/[a-zA-Z0-9]{1,32}/")
    rules.add("listed", r'"{" fields (", \"id\": \"" ID "\"")? "}"')
    rules.add("marks", f"({rules.either('[CALL_ID]')} ID)? {rules.either('[ARGS]')}?")
    rules.add("headed", *(f"{literal(name)} marks @{grammar}" for name, grammar in grammars.items()))
    more = '(", " listed)*' if several else ""
    return {"[TOOL_CALLS]": f'GAP? ("[" listed {more} "]" | headed)'}


def _deepseek(rules: _Rules, tools: ToolFormat, grammars: dict[str, str], several: bool) -> dict[str, str]:
    (begin_all, begin), (fence, end, end_all), [separator] = tools.openers, tools.glue, tools.markers
    separator, opening, closing = rules.either(separator), literal(f"\n{fence}json\n"), literal(f"\n{fence}")
    rules.add("fenced", *(f"{literal(name)} {opening} @{grammar}" for name, grammar in grammars.items()))
    rules.add("headed", *(f"{literal(name)} {separator} @{grammar}" for name, grammar in grammars.items()))
    rules.add("call", f'("function" {separator} fenced {closing} | headed) {rules.either(end)}')
    more = f"(GAP? {rules.either(begin)} call)*" if several else ""
    rules.add("calls", f"call {more} GAP? {rules.either(end_all)}")
    return {begin_all: f"GAP? {rules.either(begin)} calls", begin: "calls"}


_OPENED = {"hermes": _hermes, "llama3": _llama3, "mistral": _mistral, "deepseek": _deepseek}
