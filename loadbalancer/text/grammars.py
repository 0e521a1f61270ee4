"""Each kind of constraint, in llguidance's form."""

import json
from typing import Any

import msgspec
from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from loadbalancer.text.arguments import ANY_OBJECT, Arguments, json_grammar, relaxed
from loadbalancer.text.formats import Calls, Format
from loadbalancer.text.lark import Rules, calls_or_answer, literal, thought_then_answer
from loadbalancer.text.parser import Thinking
from loadbalancer.text.schemas import Json

# Or each mask would work out all the text that must follow: for `a{200000}`, 100 MB and 0.1 s an answer.
# The option holds for the grammars beside this one.
NO_FORCING = {"name": "options", "lark_grammar": '%llguidance {"no_forcing": true}\nstart: ""'}


def grammar_of(kind: str, value: Any, described: Json, thinking: Thinking, special: dict[str, int]) -> str:
    """It binds only what follows a thought. `described` is the model's format."""
    form, rules = msgspec.convert(described, Format), Rules(special)
    if kind == "calls":
        grammars = _calls(rules, form, thinking, **value)
    else:
        grammars = [_answer(kind, value)]
        if thinking != "never" or form.answer_openers:
            grammars.insert(0, _lark(thought_then_answer(rules, form, thinking)))
    return json.dumps({"grammars": [*grammars, NO_FORCING]})


def _answer(kind: str, value: Any) -> Json:
    match kind:
        case "json":
            grammar = json_grammar(json.loads(value) if isinstance(value, str) else value)
        case "regex":
            grammar = _lark(f"start: /{regex_to_lark(value, 'dw')}/")
        case "choice":
            grammar = _lark(f"start: {' | '.join(map(literal, value))}")
        case _:
            try:
                grammar = _lark(any_to_lark(value))
            except Exception as error:  # it raises nothing narrower
                raise ValueError(f"it is neither GBNF nor Lark: {error}") from None
    return grammar | {"name": "answer"}


def _calls(
    rules: Rules,
    form: Format,
    thinking: Thinking,
    *,
    tools: Json,
    strict: list[str],
    several: bool,
    required: bool,
    answer: Any,
) -> list[Json]:
    """`tools` has the schemas that bind. With no schema for the `answer`, that is free text."""
    arguments, schemas = Arguments(rules), {}
    for name, schema in tools.items():
        schema = (schema or {"additionalProperties": False}) | ANY_OBJECT
        schemas[name] = schema if name in strict else relaxed(schema)

    def rules_of(calls: Calls) -> dict[str, str]:
        return {name: arguments.rule(schemas[name], calls.pairs, strict=name in strict) for name in tools}

    source = calls_or_answer(
        rules,
        form,
        thinking,
        rules_of,
        "none" if required else "text" if answer is None else "json",
        several=several,
    )
    return [_lark(source), *arguments.grammars, *([] if answer is None else [_answer("json", answer)])]


def _lark(source: str) -> Json:
    return {"lark_grammar": source}
