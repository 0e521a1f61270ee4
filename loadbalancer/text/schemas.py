"""What a tool's schema says of its arguments, for formats that do not write their types."""

from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

Json = dict[str, Any]
MAX_BRANCHES = 256
TYPES = frozenset({"string", "number", "boolean", "null", "array", "object"})
COMBINATORS = ("anyOf", "oneOf", "allOf")
NOTES = frozenset(
    {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "nullable"}
    | {"$schema", "$comment", "$id", "$defs", "definitions", "x-guidance"}
)
# Tools in the wild also use Python's names.
_NAMES = {"integer": "number", "int": "number", "float": "number", "str": "string", "bool": "boolean"}
_NAMES |= {"list": "array", "dict": "object", "NoneType": "null"}


def target(reference: Any, root: Any) -> Any:
    """None if it leads nowhere."""
    if not (isinstance(reference, str) and reference.startswith("#")):
        return None
    for step in reference.split("/")[1:]:
        root = root.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(root, dict) else None
    return root


def resolved(schema: Any, root: Any) -> Any:
    """Past any references that add nothing but notes."""
    for _ in range(MAX_BRANCHES):
        if not (isinstance(schema, dict) and schema.keys() - NOTES == {"$ref"}):
            break
        schema = target(schema["$ref"], root) or schema
    return schema


def _branches(schema: Any, root: Any) -> Iterator[Json]:
    waiting = [schema]
    for each in islice(waiting, MAX_BRANCHES):
        if isinstance(each, dict):
            yield each
            waiting += [target(each["$ref"], root)] if "$ref" in each else []
            for key in COMBINATORS:
                waiting += each[key][:MAX_BRANCHES] if isinstance(each.get(key), list) else []


def argument(key: str, schema: Any, root: Any) -> Any:
    """Its schema, or None."""
    found = [
        each["properties"][key]
        for each in _branches(schema, root)
        if isinstance(each.get("properties"), dict) and key in each["properties"]
    ]
    if not found and isinstance(schema, dict) and isinstance(schema.get("additionalProperties"), dict):
        return schema["additionalProperties"]
    return {"anyOf": found} if len(found) > 1 else next(iter(found), None)


def types_of(schema: Any, root: Any) -> frozenset[str]:
    found: set[str] = set()
    for each in _branches(schema, root):
        named = each.get("type", [])
        values = [each["const"]] if "const" in each else each.get("enum")
        if isinstance(values, list):
            named = [type(value).__name__ for value in values[:MAX_BRANCHES]]
        for name in named[:MAX_BRANCHES] if isinstance(named, list) else [named]:
            found.add(_NAMES.get(str(name), str(name)))
        found |= {"null"} if found and each.get("nullable") is True else set()
    return frozenset(found) & TYPES or TYPES


class Plain(NamedTuple):
    """Strings that a grammar can bind with no quotes around them."""

    choices: list[str] | None
    shortest: int
    longest: int | None
    nullable: bool


def plain_strings(schema: Any, root: Any) -> Plain | None:
    """None if the schema asks for more, such as a pattern. A grammar then has the value written as JSON."""
    if not isinstance(schema := resolved(schema, root), dict):
        return None
    if schema.keys() - NOTES == {"anyOf"} and isinstance(options := schema["anyOf"], list):
        others = [each for each in options if each != {"type": "null"}]
        inner = resolved(others[0], root) if len(others) == 1 else None
        plain = plain_strings(inner, root) if isinstance(inner, dict) and "anyOf" not in inner else None
        return plain and plain._replace(nullable=plain.nullable or len(options) > 1)
    types = types_of(schema, root)
    if types - {"null"} != {"string"}:
        return None
    keys, shortest, longest = (
        schema.keys() - NOTES - {"type"},
        schema.get("minLength", 0),
        schema.get("maxLength"),
    )
    choices = [schema["const"]] if "const" in schema else schema.get("enum")
    if keys in ({"enum"}, {"const"}) and isinstance(choices, list):
        return Plain([each for each in choices if isinstance(each, str)], 0, None, "null" in types)
    if keys <= {"minLength", "maxLength"} and type(shortest) is int and type(longest) in (int, type(None)):
        return Plain(None, shortest, longest, "null" in types)
    return None
