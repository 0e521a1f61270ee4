"""Each kind of constraint, in llguidance's form."""

import json
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from loadbalancer.text.formats import TOOL_FORMATS
from loadbalancer.text.lark import calls_or_answer, literal, thought_then_answer
from loadbalancer.text.parser import Thinking

# With free spacing, a model can write blanks until its tokens run out.
SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Or each mask would work out all the text that must follow: for `a{200000}`, 100 MB and 0.1 s an answer.
# The option holds for the grammars beside this one.
NO_FORCING = {"name": "options", "lark_grammar": '%llguidance {"no_forcing": true}\nstart: ""'}


def grammar_of(kind: str, value: Any, thinking: Thinking, special: dict[str, int]) -> str:
    """It binds only what follows a thought. No text matches the markers that are `special` tokens."""
    if kind == "auto":
        grammars = _calls_or_answer(thinking, special, **value)
    else:
        thought = [] if thinking == "never" else [_lark(thought_then_answer(thinking, special))]
        answer, *parts = _grammars(kind, value)
        grammars = [*thought, answer | {"name": "answer"}, *parts]
    return json.dumps({"grammars": [*grammars, NO_FORCING]})


def _grammars(kind: str, value: Any) -> list[dict[str, Any]]:
    match kind:
        case "json":
            return [_json(json.loads(value) if isinstance(value, str) else value)]
        case "regex":
            return [_lark(f"start: /{regex_to_lark(value, 'dw')}/")]
        case "choice":
            return [_lark(f"start: {' | '.join(map(literal, value))}")]
        case "grammar":
            try:
                return [_lark(any_to_lark(value))]
            except Exception as error:  # it raises nothing narrower
                raise ValueError(f"it is neither GBNF nor Lark: {error}") from None
    # Each tool's schema is a grammar of its own, so that its references stay its own.
    heads = (literal(f'{{"name": {literal(name)}, "arguments": ') for name in value)
    calls = " | ".join(f'{head} @tool{number} "}}"' for number, head in enumerate(heads))
    more = '(", " call)*' if kind == "calls" else ""
    tools = [_arguments(schema, f"tool{number}") for number, schema in enumerate(value.values())]
    return [_lark(f'start: "[" call {more} "]"\ncall: {calls}'), *tools]


def _calls_or_answer(
    thinking: Thinking,
    special: dict[str, int],
    *,
    tools: dict[str, Any],
    strict: list[str],
    several: bool,
    answer: Any,
    tool_format: str,
    markers: dict[str, int],
) -> list[dict[str, Any]]:
    """`tools` has the schemas of the `strict` ones. With no schema for the `answer`, that is free text."""
    own = {name: f"tool{number}" for number, name in enumerate(strict)}
    parts = [_arguments(tools[name], grammar) for name, grammar in own.items()]
    parts.append(_arguments({"type": "object"}, "loose"))
    if answer is not None:
        parts.append(_grammars("json", answer)[0] | {"name": "answer"})
    source = calls_or_answer(
        TOOL_FORMATS[tool_format],
        {name: own.get(name, "loose") for name in tools},
        thinking,
        special | markers,
        beside="text" if answer is None else "json",
        several=several,
    )
    return [_lark(source), *parts]


def _arguments(schema: Any, name: str) -> dict[str, Any]:
    schema = (schema or {"additionalProperties": False}) | {"type": "object"}
    if _takes_other_keys(schema):
        # llguidance would take "\u0063ity" for one of them, and leave the value of `city` free.
        schema = {"x-guidance": SPACING | {"json_allowed_escapes": 'nrbtf\\"'}} | schema
    return _json(schema) | {"name": name}


def _takes_other_keys(schema: Any) -> bool:
    """Whether any object in it names some keys and allows more."""
    if isinstance(schema, dict):
        named = schema.get("properties") or schema.get("patternProperties")
        if named and schema.get("additionalProperties") is not False:
            return True
        schema = list(schema.values())
    return isinstance(schema, list) and any(map(_takes_other_keys, schema))


def _json(schema: Any) -> dict[str, Any]:
    if not isinstance(schema, dict):
        raise ValueError("a schema must be a JSON object")
    return {"json_schema": {"x-guidance": SPACING} | schema}


def _lark(source: str) -> dict[str, Any]:
    return {"lark_grammar": source}
