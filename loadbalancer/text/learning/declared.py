"""The format that a tokenizer declares, in the `response_template` that transformers parses replies by.

That is a set of regular expressions. A grammar and an example need plain text, so each is read for the
simplest text that it matches.
"""

import json
import re
from importlib import import_module
from typing import Any

from loadbalancer.text.formats import ID, Calls, Format, Pairs, Wrap

Json = dict[str, Any]
_parse = import_module("re._parser").parse
_NAME, _KEY, _VALUE = (f"\0{group}\0" for group in ("name", "key", "value"))


def declared(spec: str) -> Format:
    """It leaves out any field that a format cannot describe."""
    fields = _tried(lambda: dict(json.loads(spec)["fields"])) or {}
    thought = fields.get("reasoning_content") or fields.get("thinking") or fields.get("reasoning") or {}
    wrap = _tried(lambda: _wrap(thought))
    calls = _tried(lambda: _calls(fields["tool_calls"]))
    opener = _tried(lambda: _wrap(fields["content"])[0].strip())
    return Format(
        (calls,) if calls else (),
        wrap if wrap and all(each.strip() for each in wrap) else None,
        (opener,) if opener else (),
    )


def _tried(read: Any) -> Any:
    try:
        return read()
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError, re.error):
        return None


def _wrap(field: Json) -> Wrap:
    def edge(name: str) -> str:
        if f"{name}_pattern" in field:
            return _example(field[f"{name}_pattern"])
        literal = field.get(name, "")
        return literal if isinstance(literal, str) else "" + literal[0]

    return edge("open"), edge("close")


def _example(pattern: str) -> str:
    """A named group stands as its name between two nulls."""
    tree = _parse(pattern, re.DOTALL)
    names = {number: name for name, number in tree.state.groupdict.items()}

    def text(nodes: Any) -> str:
        return "".join(node(str(kind), value) for kind, value in nodes)

    def node(kind: str, value: Any) -> str:
        match kind:
            case "LITERAL":
                return chr(value)
            case "SUBPATTERN":
                return f"\0{names[value[0]]}\0" if value[0] in names else text(value[3])
            case "BRANCH":
                return max(map(text, value[1]), key=bool)
            case "MAX_REPEAT" | "MIN_REPEAT" | "POSSESSIVE_REPEAT":
                return text(value[2]) if value[0] else ""
            case "IN" if "CATEGORY_SPACE" in str(value) and "NEGATE" not in str(value):
                return " "
            case "IN" | "ANY" | "NOT_LITERAL":
                return ID
        return ""

    return text(tree)


def _calls(field: Json) -> Calls:
    opener, closer = _wrap(field)
    kind, options = field.get("content"), field.get("content_args", {})
    opener, named, middle = (
        re.sub("\0\\w+\0", ID, each) if each != _NAME else each for each in opener.partition(_NAME)
    )
    pairs, listed = None, bool(field.get("transform_each"))
    if kind == "python-call-list":
        return Calls(
            f"{opener}[", "(", "), ", f")]{closer}", Pairs("", "=", ", ", words=("True", "False", "None"))
        )
    if kind == "xml-inline" and named:
        first, assign, after = re.split(f"{_KEY}|{_VALUE}", _example(options["tag_pattern"]))
        if "\0" in first + assign + after:
            raise ValueError("another group says how to read the value")
        # Unless the pattern leaves a value's blanks in, a newline at either end is padding.
        pad = "\n" * bool(re.search(r"(\\s\*|\\n\??)\(\?P<value>", options["tag_pattern"]))
        wrap = pad, pad + after.strip()
        pairs = Pairs(first, assign.rstrip(), pad + first, pad, wrap, wrap)
    elif kind == "json" and named and options.get("string_delims"):
        before, after = options["string_delims"][0]
        middle, closer, pairs = (
            middle + "{",
            "}" + closer,
            Pairs("", ":", ",", "", (before, after), nested=True),
        )
    elif kind == "json" and not named:
        function = field.get("transform", {}).get("function")
        keys = function if isinstance(function, dict) else {"name": "name", "arguments": "arguments"}
        name, arguments = (keys[key].strip("{}").rpartition(".")[2] for key in ("name", "arguments"))
        head, middle = f'{{"{name}": "', f'", "{arguments}": '
        if listed:
            return Calls(f"{opener}[{head}", middle, f"}}, {head}", f"}}]{closer}", anywhere=bool(opener))
        opener, closer = opener + head, "}" + closer
    elif kind != "json":
        raise ValueError(f"{kind} is not known")
    between = closer + opener if field.get("repeats") else None
    return Calls(opener, middle, between, closer, pairs, anywhere=bool(opener.strip()))
