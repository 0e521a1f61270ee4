"""Thoughts and tool calls in llguidance's Lark, so that a grammar divides an answer just as the parser does.

The parser sees text, and cannot tell a special token from the same marker spelt out in pieces. So wherever a
marker ends free text, both do. Two rules of llguidance's lexer matter here: a lazy lexeme wins as soon as it
matches, and any other goes on for as long as it can, with no way back.
"""

import json
import re
from collections.abc import Callable
from typing import Literal

from loadbalancer.text.formats import HOLES, INDEX, NAME, TYPE, Calls, Format
from loadbalancer.text.parser import Thinking
from loadbalancer.text.reading.patterns import bare_start

COMMON = [
    "ANY: /(?s:.*)/",
    r"BLANK: /[\s\x1c-\x1f]/",  # as Python has them
    "BLANKS: BLANK*",
    r"GAP: /[ \n]{1,3}/",
    r"NEWLINES: /\n{1,2}/",
    "ID: /[a-zA-Z0-9_]{1,32}/",
    "INDEX: /[0-9]{1,4}/",
    "TYPE: /number|integer|boolean|array|object|null/",
]
_TERMINALS = dict.fromkeys(HOLES, "ID") | {INDEX: "INDEX", TYPE: "TYPE"}
_LEXEME = re.compile(r"«\w+»|\w+|\s+|.")
_JSON_LEXEME = re.compile(r'"[^"]*"|[:,] ?|.', re.DOTALL)

Answer = Literal["text", "json", "none"]  # what there may be in place of calls


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class Rules:
    def __init__(self, special: dict[str, int]) -> None:
        """No text matches the markers that are `special` tokens."""
        self._special, self._names = special, dict[tuple[str, str], str]()
        self._recursive: list[str] = []
        longest_first = sorted(special, key=len, reverse=True)
        self._split = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})").split

    def rule(self, *choices: str, kind: str = "rule") -> str:
        """Its name. A rule that is asked for again is not written again."""
        return self._names.setdefault((kind, " | ".join(choices)), f"{kind}{len(self._names)}")

    def recursive(self, choices: Callable[[str], list[str]]) -> str:
        """`choices` is given the rule's own name."""
        name = f"recursive{len(self._recursive)}"
        self._recursive.append(f"{name}: {' | '.join(choices(name))}")
        return name

    def terminal(self, *choices: str) -> str:
        return self.rule(*choices, kind="TERMINAL")

    def text(self, text: str) -> str:
        """In small lexemes, so that two texts that start alike can part ways anywhere."""
        lexemes = []
        for piece in self._split(text):
            if piece in self._special:
                lexemes.append(f"<[{self._special[piece]}]>")
            else:
                lexemes += [_TERMINALS.get(atom) or literal(atom) for atom in _LEXEME.findall(piece)]
        return " ".join(lexemes) or '""'

    def after(self, free: str, text: str) -> str:
        """What matches the terminal `free`, and then the text."""
        before = re.split("|".join(HOLES), self._split(text)[0])[0]
        start = self.terminal(f"{free} {literal(before)}") if before else free
        return f"{start} {self.text(text[len(before) :])}"

    def up_to(self, free: str, text: str, trigger: str = "") -> str:
        """As `after`, but `free` ends at the first `trigger`, which by default is the whole text."""
        trigger = trigger or text
        spelt = f"{self.rule(f'{free} {literal(trigger)}', kind='lazy')} {self.text(text[len(trigger) :])}"
        before = self._split(text)[0]
        return self.rule(spelt, self.after(free, text)) if len(before) < len(trigger) else spelt

    def source(self, start: str) -> str:
        rules = (f"{name}{'[lazy]' * (kind == 'lazy')}: {body}" for (kind, body), name in self._names.items())
        return "\n".join([f"start: {start}", *COMMON, *self._recursive, *rules])


def _thought(rules: Rules, form: Format, thinking: Thinking, *, is_free: bool) -> str:
    """Before an answer that `is_free`, any text could open one."""
    if thinking == "never" or not form.thought:
        return ""
    opener, closer = (each.strip() for each in form.thought)
    rest = rules.up_to("ANY", closer) + ("" if is_free else " NEWLINES?")
    if thinking == "begun":
        return rest
    gap = "GAP? " * form.thought[0][0].isspace()
    return f"({rules.up_to('BLANKS', opener) if is_free else gap + rules.text(opener)} {rest})?"


def _wrapped(rules: Rules, form: Format, answer: str) -> str:
    if not form.answer_openers:
        return answer
    opener = rules.rule(*(rules.text(each.lstrip()) for each in form.answer_openers))
    return f"{opener}? {answer} ({rules.text(form.answer_closer.lstrip())})?"


def thought_then_answer(rules: Rules, form: Format, thinking: Thinking) -> str:
    return rules.source(
        f"{_thought(rules, form, thinking, is_free=False)} {_wrapped(rules, form, '@answer')}"
    )


def calls_or_answer(
    rules: Rules,
    form: Format,
    thinking: Thinking,
    arguments: Callable[[Calls], dict[str, str]],
    answer: Answer,
    *,
    several: bool,
) -> str:
    """`arguments` gives the rule of each tool's. The grammar of a JSON answer is named `answer`."""
    opened: list[tuple[Calls, str]] = []  # with all that follows the opener
    bare: list[tuple[Calls, dict[str, str], str]] = []  # with the arguments, and all that follows them
    for calls in form.calls:
        tools = arguments(calls)
        call = _named(rules, tools, calls.middle)
        more = f"({rules.text(calls.between)} {call})*" if several and calls.between is not None else ""
        rest = rules.rule(f"{more} {rules.text(calls.closer)}")
        if calls.bare:
            bare.append((calls, tools, rest))
        else:
            opened.append((calls, f"{call} {rest}"))
    thought = _thought(rules, form, thinking, is_free=answer == "text")
    if answer == "text":
        return rules.source(f"{thought} {_text_or_calls(rules, form, opened, bare)}")
    made = [f"{rules.text(calls.opener.lstrip())} {rest}" for calls, rest in opened]
    for calls, tools, rest in bare:
        heads = (
            f"{_as_json_starts(calls.opener.lstrip(), name, calls.middle)} {tools[name]}" for name in tools
        )
        made.append(f"{rules.rule(*heads)} {rest}")
    gap = "GAP? " * any(each.opener[:1].isspace() for each in form.calls)
    in_schema = [_wrapped(rules, form, "@answer")] * (answer == "json")
    return rules.source(f"{thought} {rules.rule(*in_schema, gap + rules.rule(*made))}")


def _named(rules: Rules, tools: dict[str, str], middle: str, joined: int = 0) -> str:
    """A name and its arguments. The name's lexeme has the first `joined` characters of the middle too."""
    start, rest = middle[:joined], middle[joined:]
    return rules.rule(
        *(f"{literal(name + start)} {rules.text(rest.replace(NAME, name))} {tools[name]}" for name in tools)
    )


def _text_or_calls(
    rules: Rules, form: Format, opened: list[tuple[Calls, str]], bare: list[tuple[Calls, dict[str, str], str]]
) -> str:
    def text_then_calls(free: str) -> str:
        later = (
            f"{rules.up_to(free, each.opener.lstrip(), form.trigger(each))} {rest}" for each, rest in opened
        )
        return rules.rule(free, *later)

    choices = [_wrapped(rules, form, text_then_calls("ANY"))]
    for calls, tools, rest in bare:
        names = " | ".join(literal(name + calls.middle[:1]) for name in tools)
        if pattern := bare_start(calls):
            # One lazy lexeme up to the name, since one for each of many tools is too much for the lexer.
            start, taken = rules.rule(f"BLANKS /{pattern}/", kind="lazy"), names
        else:
            start, taken, choices = "BLANKS", f"BLANK | {names}", choices[1:]
        other = text_then_calls(rules.terminal(f"ANY & ~(({taken}) ANY)"))
        choices.append(f"{start} ({_named(rules, tools, calls.middle, 1)} {rest} | {other})")
    return rules.rule(*choices)


def _as_json_starts(opener: str, name: str, middle: str) -> str:
    """In the lexemes of a JSON answer that starts alike, but for the last, which is longer and so wins."""
    lexemes = _JSON_LEXEME.findall(opener + name + middle) if '"' in opener else [*opener, name + middle, ""]
    return " ".join(map(literal, [*lexemes[:-2], "".join(lexemes[-2:])]))
