"""The grammar of a tool's arguments: JSON, or keys and values in a model's own way."""

import json
from typing import Any

from llguidance import LLMatcher

from loadbalancer.text.formats import KEY, Pairs, Wrap
from loadbalancer.text.lark import Rules, literal
from loadbalancer.text.schemas import NOTES, Json, Plain, plain_strings, resolved, types_of

# With free spacing, a model can write blanks until its tokens run out.
SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
ANY_OBJECT = {"type": "object"}
ANY_KEY, ANY_STRING = "/[a-zA-Z0-9_]{1,64}/", Plain(None, 0, None, nullable=False)
MAX_DEPTH = 8  # of lists and objects in a model's own notation. Deeper ones are JSON
_OF_AN_OBJECT = frozenset({"type", "properties", "required", "additionalProperties"})


def json_grammar(schema: Any) -> Json:
    if not isinstance(schema, dict):
        raise ValueError("a schema must be a JSON object")
    return {"json_schema": {"x-guidance": SPACING} | schema}


def relaxed(schema: Json) -> Json:
    """For a tool that is not strict: as much of its schema as llguidance can enforce."""

    def compiles(schema: Json) -> bool:
        source = json.dumps({"grammars": [json_grammar(schema)]})
        return not LLMatcher.validate_grammar_with_warnings(source)[0]

    def without_bad_patterns(value: Any) -> Any:
        if not isinstance(value, dict):
            return list(map(without_bad_patterns, value)) if isinstance(value, list) else value
        is_bad = isinstance(pattern := value.get("pattern"), str) and not compiles({"pattern": pattern})
        return {
            key: without_bad_patterns(each) for key, each in value.items() if key != "pattern" or not is_bad
        }

    if compiles(schema):
        return schema
    lenient = {"x-guidance": SPACING | {"lenient": True, "coerce_one_of": True}}
    schema = {**without_bad_patterns(schema), **lenient}
    if compiles(schema):
        return schema
    kept: Json = {
        key: schema[key] for key in ("$defs", "definitions", "required", "x-guidance") if key in schema
    }
    if isinstance(properties := schema.get("properties"), dict):
        alone = {
            key: kept | {"properties": {key: each}, "required": [key]} for key, each in properties.items()
        }
        kept["properties"] = {key: each if compiles(alone[key]) else {} for key, each in properties.items()}
    return ANY_OBJECT | kept if compiles(ANY_OBJECT | kept) else ANY_OBJECT


class Arguments:
    def __init__(self, rules: Rules) -> None:
        self._rules, self._names = rules, dict[str, str]()
        self._any_values: dict[Pairs, str] = {}

    @property
    def grammars(self) -> list[Json]:
        """Each JSON value's is its own, and so are its references."""
        return [json_grammar(json.loads(schema)) | {"name": name} for schema, name in self._names.items()]

    def rule(self, schema: Json, pairs: Pairs | None, *, strict: bool) -> str:
        if not pairs:
            return self._json(schema, schema)
        shape = resolved({key: each for key, each in schema.items() if key != "type"}, schema)
        options = shape.get("anyOf") if shape.keys() - NOTES == {"anyOf"} else [shape]
        options = [resolved(each, schema) for each in options] if isinstance(options, list) else [None]
        if not options or not all(map(_is_simple_object, options)):
            if strict:
                raise ValueError(
                    "this model writes arguments one by one, so a strict tool's schema can have only "
                    f"{', '.join(sorted(_OF_AN_OBJECT))} or anyOf at its top"
                )
            options = [shape if isinstance(shape.get("properties"), dict) else {}]
        return self._rules.rule(*(self._pairs(each, schema, pairs, 0) for each in options))

    def _json(self, schema: Any, root: Json) -> str:
        if not isinstance(schema, dict):
            schema = {} if schema else {"enum": []}
        if schema is not root and '"$ref"' in json.dumps(schema):
            schema = _moved(schema) | {"$defs": {"root": _moved(root)}}
        options = root.get("x-guidance", SPACING)
        if _takes_other_keys(schema):
            # llguidance would take "\u0063ity" for one of them, and leave the value of `city` free.
            options = {"json_allowed_escapes": 'nrbtf\\"'} | options
        source = json.dumps(schema | {"x-guidance": options})
        return "@" + self._names.setdefault(source, f"json{len(self._names)}")

    def _pairs(self, schema: Json, root: Json, pairs: Pairs, depth: int) -> str:
        """In the schema's order. Other keys may come only if it names none."""
        rules, required = self._rules, schema.get("required")
        required = [each for each in required if isinstance(each, str)] if isinstance(required, list) else []
        others = schema.get("additionalProperties", {})
        properties = dict(schema.get("properties") or {})
        properties |= {key: others for key in required if key not in properties}
        first, more, last = map(rules.text, (pairs.first, pairs.next, pairs.last))

        def pair(key: str, value: Any) -> str:
            start = ANY_KEY if key == KEY else literal(key)
            return rules.rule(f"{start} {self._value(value, root, pairs, pairs.assign, key, depth)}")

        if not properties:
            any_pair = others is not False and pair(KEY, others)
            return rules.rule(f"({first} {any_pair} ({more} {any_pair})* {last})?") if any_pair else '""'
        starts: list[str] = []
        rest = '""'
        for key, value in reversed(properties.items()):
            if value is not False:
                starts = [f"{pair(key, value)} {rest}", *([] if key in required else starts)]
                rest = rules.rule(f"({more} {pair(key, value)}){'?' * (key not in required)} {rest}")
        return (
            rules.rule(f"({first} ({' | '.join(starts)}) {last}){'?' * (not required)}") if starts else '""'
        )

    def _value(self, schema: Any, root: Json, pairs: Pairs, assign: str, key: str, depth: int) -> str:
        rules, schema = self._rules, resolved(schema, root)
        is_free = schema is True or (isinstance(schema, dict) and not schema.keys() - NOTES)
        before, after = (each.replace(KEY, key) for each in pairs.other)
        true, false, null = map(literal, pairs.words)
        strings, others = [], []
        plain = ANY_STRING if is_free else plain_strings(schema, root)
        if pairs.text and plain:
            wrap, guard = (assign + pairs.text[0], pairs.text[1].replace(KEY, key)), pairs.guard
            strings = [self._string(plain, wrap, guard[0] if guard else "")]
            strings += [self._string(plain, (wrap[0] + guard[0], guard[1] + wrap[1]))] if guard else []
            others = [self._anything(pairs)] if is_free and not pairs.untyped else [null] * plain.nullable
        elif isinstance(schema, dict) and schema.keys() - NOTES == {"type"} and schema["type"] == "boolean":
            others = [true, false]
        elif pairs.nested and depth < MAX_DEPTH and (own := self._nested(schema, root, pairs, depth + 1)):
            others = [own]
        else:
            others = [self._json(schema, root)]
        if strings and pairs.untyped and plain and plain.choices is None and not plain.shortest:
            others = []  # any string covers them
        wrapped = (f"{rules.text(assign + before)} {each} {rules.text(after)}" for each in others)
        return rules.rule(*strings, *wrapped)

    def _anything(self, pairs: Pairs) -> str:
        if not (pairs.nested and (wrap := pairs.text)):
            return self._rules.rule(self._json({}, {}), *map(literal, pairs.words))
        comma, number = self._rules.text(pairs.next), self._json({"type": "number"}, {})

        def choices(value: str) -> list[str]:
            pair = f'{ANY_KEY} ":" {value}'
            nests = [f'"[" ({value} ({comma} {value})*)? "]"', f'"{{" ({pair} ({comma} {pair})*)? "}}"']
            return [*nests, self._string(ANY_STRING, wrap), number, *map(literal, pairs.words)]

        if pairs not in self._any_values:
            self._any_values[pairs] = self._rules.recursive(choices)
        return self._any_values[pairs]

    def _nested(self, schema: Any, root: Json, pairs: Pairs, depth: int) -> str | None:
        types = types_of(schema, root)
        if types == {"object"} and _is_simple_object(schema):
            return f'"{{" {self._pairs(schema, root, pairs, depth)} "}}"'
        if types == {"array"} and schema.keys() - NOTES <= {"type", "items"}:
            item = self._value(schema.get("items", {}), root, pairs, "", KEY, depth)
            return f'"[" ({item} ({self._rules.text(pairs.next)} {item})*)? "]"'
        return None

    def _string(self, plain: Plain, wrap: Wrap, barred_start: str = "") -> str:
        """It cannot hold its own closer."""
        rules, closer = self._rules, wrap[1].strip().partition(KEY)[0]
        if plain.choices is not None:
            if not (choices := [literal(each) for each in plain.choices if closer not in each]):
                raise ValueError(f"this model cannot write a value that holds {closer}")
            body = " | ".join(choices)
        else:
            lengths = f"{{{plain.shortest},{'' if plain.longest is None else plain.longest}}}"
            body = f"/(?s:.{lengths})/ & ~(ANY {literal(closer)} ANY)"
            body += f" & ~({literal(barred_start)} ANY)" if barred_start else ""
        return f"{rules.text(wrap[0])} {rules.after(rules.terminal(body), wrap[1])}"


def _is_simple_object(schema: Any) -> bool:
    is_simple = isinstance(schema, dict) and schema.keys() - NOTES <= _OF_AN_OBJECT
    return is_simple and isinstance(schema.get("properties", {}), dict)


def _moved(schema: Any) -> Any:
    """With its references leading to `#/$defs/root`."""
    if not isinstance(schema, dict):
        return list(map(_moved, schema)) if isinstance(schema, list) else schema
    moved = {key: _moved(each) for key, each in schema.items() if key != "$id"}
    if isinstance(reference := schema.get("$ref"), str) and reference.startswith("#"):
        moved["$ref"] = f"#/$defs/root{reference[1:]}"
    return moved


def _takes_other_keys(schema: Any) -> bool:
    """Whether any object in it names some keys and allows more."""
    if isinstance(schema, dict):
        named = schema.get("properties") or schema.get("patternProperties")
        if named and schema.get("additionalProperties") is not False:
            return True
        schema = list(schema.values())
    return isinstance(schema, list) and any(map(_takes_other_keys, schema))
