"""Runs a chat template as transformers does, but under a meter.

Jinja's own sandbox keeps a template from Python's insides, and bounds neither its time nor its memory. Here
each turn of a loop, each call and each value that is made passes the meter.
"""

import functools
import json
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Cycler, Namespace
from jinja2.visitor import NodeTransformer

from loadbalancer.text.meter import GROWING, MAX_INTEGER_BITS, SEQUENCES, SMALL, Meter

CACHED = 16
_OF_A_DICT = frozenset(dir(dict))
_meter = ContextVar[Meter]("meter")


@functools.lru_cache(CACHED)
def compiled(source: str) -> jinja2.Template:
    tree = _Metered().visit(_ENVIRONMENT.parse(source))
    return _ENVIRONMENT.from_string(tree.set_environment(_ENVIRONMENT))


def run(source: str, variables: dict[str, Any], meter: Meter) -> str:
    """Raises Stopped, or whatever the template does."""
    template = compiled(source)
    meter.restart()
    token = _meter.set(meter)
    try:
        meter.tick()
        text = template.render(variables)
    finally:
        _meter.reset(token)
    meter.allow(len(text))
    return text


def _through(name: str, node: nodes.Expr, *arguments: nodes.Expr) -> nodes.Filter:
    return nodes.Filter(node, name, list(arguments), [], None, None, lineno=node.lineno)


class _Metered(NodeTransformer):
    """Sends through the filters below whatever the environment has no hook for."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        match node := super().generic_visit(node):
            case nodes.For():
                node.body.insert(0, nodes.ExprStmt(_through("_tick", nodes.Const(None, lineno=node.lineno))))
                node.test = node.test and _through("_tick", node.test)  # type: ignore[arg-type]
            case nodes.Block():
                node.body.insert(0, nodes.ExprStmt(_through("_tick", nodes.Const(None, lineno=node.lineno))))
            case nodes.Output():
                node.nodes = [_through("_write", each) for each in node.nodes]
            case nodes.Concat():
                return _through("_concat", *node.nodes)
            case nodes.Add():
                return _through("_add", node.left, node.right)
            case nodes.List() | nodes.Dict() | nodes.Tuple(ctx="load") if not _constant(node):
                return _through("_store", node)
            case nodes.Getitem(arg=nodes.Slice()):
                return _through("_made", node)
        return node


def _constant(node: nodes.Node) -> bool:
    return all(isinstance(each, nodes.Const) for each in node.iter_child_nodes())


def _tick(value: Any) -> Any:
    _meter.get().tick()
    return value


def _concat(*values: Any) -> Any:
    meter, texts, size = _meter.get(), [], 0
    for value in values:
        texts.append(text := str(value))
        meter.allow(size := size + len(text))
    return meter.made("".join(texts))


def _add(left: Any, right: Any) -> Any:
    if type(left) is type(right) is str and len(left) + len(right) < SMALL:
        return left + right
    meter = _meter.get()
    if isinstance(left, SEQUENCES) and isinstance(right, SEQUENCES):
        meter.allow(len(left) + len(right))
        if isinstance(left, list | tuple):
            meter.store(min(left, right, key=len))
    return meter.made(left + right)


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Unlike Jinja's, it leaves HTML's characters and the order of keys alone."""
    meter = _meter.get()
    meter.allow(max(indent if isinstance(indent, int) else 0, meter.weight(indent)), SMALL)
    encoder = json.JSONEncoder(
        ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
    if indent is None and max(map(len, separators or [""])) <= 2:
        return encoder.encode(value)
    # Deep nesting makes this far longer than the value.
    pieces, size = [], 0
    for piece in encoder.iterencode(value):
        pieces.append(piece)
        meter.allow(size := size + len(piece) + 1)
        meter.tick()
    return "".join(pieces)


def _metered(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    first = int(hasattr(function, "jinja_pass_arg"))  # Jinja passes some filters its own state first

    @functools.wraps(function)
    def metered(*args: Any, **kwargs: Any) -> Any:
        (meter := _meter.get()).tick()
        if name in GROWING:
            subject = _listed(args[first]) if name in ("join", "sum") else args[first]
            args = (*args[:first], subject, *args[first + 1 :])
            meter.foresee(name, subject, [*args[first + 1 :], *kwargs.values()])
        return meter.made(function(*args, **kwargs))

    return metered


def _listed(items: Any) -> Any:
    """So that they can be weighed first."""
    return list(items) if isinstance(items, Iterator) else items


class _Namespace(Namespace):
    def __repr__(self) -> str:
        return "<Namespace>"  # what it holds is not weighed


class _Generation(Extension):
    """`{% generation %}` marks what training learns from, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**", "%"})

    def getattr(self, obj: Any, attribute: str) -> Any:
        # Jinja gets to `message.role` by way of an exception. Sparing that pays for the meter.
        if type(obj) is dict and attribute not in _OF_A_DICT:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if type(obj) is _Namespace and not attribute.startswith("_") and hasattr(obj, attribute):
            value = getattr(obj, attribute)
            if not callable(value):
                return value
        return super().getattr(obj, attribute)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        meter = _meter.get()
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            meter.allow(bits, MAX_INTEGER_BITS)
        elif operator == "%":
            meter.foresee("format", left, [right])
        elif operator == "*":
            items, times = (right, left) if isinstance(left, int) else (left, right)
            if isinstance(items, SEQUENCES) and isinstance(times, int):
                meter.allow(len(items) * times)
                if isinstance(items, list | tuple):
                    meter.store(items, times)
        return meter.made(super().call_binop(context, operator, left, right))

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        (meter := _meter.get()).tick()
        method = getattr(function, "__wrapped__", function)  # the sandbox wraps str.format
        if (name := getattr(method, "__name__", None)) in GROWING and hasattr(method, "__self__"):
            # Jinja adds keywords of its own.
            given = [*args, *(value for key, value in kwargs.items() if not key.startswith("_"))]
            if name in ("join", "fromkeys") and args:
                args = (_listed(args[0]), *args[1:])
                meter.foresee(name, args[0], [method.__self__, *args[1:]])
            else:
                meter.foresee(name, method.__self__, given)
        if function is Cycler or (
            isinstance(function, Macro) and (function.catch_varargs or function.catch_kwargs)
        ):
            meter.store([*args, *(value for key, value in kwargs.items() if not key.startswith("_"))])
        result = super().call(context, function, *args, **kwargs)
        if function is dict or name == "fromkeys":
            meter.store(result)
        return meter.made(result)


def _raise(message: Any) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(pattern: str) -> str:
    _meter.get().allow(len(pattern), SMALL)
    return datetime.now().strftime(pattern)


_ENVIRONMENT = _Environment(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols])
_ENVIRONMENT.filters = {
    name: _metered(name, each) for name, each in (_ENVIRONMENT.filters | {"tojson": _tojson}).items()
}
_HOOKS: dict[str, Any] = {
    "_tick": _tick,
    "_concat": _concat,
    "_add": _add,
    "_write": lambda value: _meter.get().write(str(value)),
    "_store": lambda value: _meter.get().store(value),
    "_made": lambda value: _meter.get().made(value),
}
_ENVIRONMENT.filters.update(_HOOKS)
_ENVIRONMENT.globals.update(raise_exception=_raise, strftime_now=_strftime_now, namespace=_Namespace)
del _ENVIRONMENT.globals["lipsum"]
