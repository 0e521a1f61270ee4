"""How each family of models writes its tool calls and its reasoning."""

import re
from typing import NamedTuple

THINK, END_THINK = "<think>", "</think>"
NAME = r"(?P<name>[^\s<>\[\]{}]+)"

# How a call with no opener starts, up to its name. These read alike in Python and in llguidance.
_GAP = r"[ \t\r\n]*"
BARE_START = rf'\{{{_GAP}(?:"type"{_GAP}:{_GAP}"function"{_GAP},{_GAP})?"name"{_GAP}:{_GAP}'
ARGUMENT_KEYS = ("arguments", "parameters")


class ToolFormat(NamedTuple):
    """A call is an opener, a head and a JSON object.

    If the head has the name, the object is the arguments. Otherwise it has both.
    """

    name: str
    signs: tuple[str, ...]  # a template that has one of these uses it
    openers: tuple[str, ...]
    head: re.Pattern[str]
    glue: tuple[str, ...]  # what may follow a call, besides spaces, and means nothing
    markers: tuple[str, ...] = ()  # any others that may be special tokens
    bare: tuple[str, ...] = ()  # an answer that starts so may be a call with no opener

    @property
    def tokens(self) -> frozenset[str]:
        return frozenset(self.openers + self.glue + self.markers)


def _deepseek(*names: str) -> tuple[str, ...]:
    return tuple(f"<\uff5ctool\u2581{name.replace(' ', chr(0x2581))}\uff5c>" for name in names)


_BEGIN, _SEPARATOR = _deepseek("call begin", "sep")
IN_A_LIST = re.compile(r"\s*\[?\s*")

# In the order in which a template is searched for their signs.
TOOL_FORMATS = {
    "deepseek": ToolFormat(
        name="deepseek",
        signs=_deepseek("calls begin"),
        openers=_deepseek("calls begin", "call begin"),
        head=re.compile(rf"\s*(?:{_BEGIN})?(?:function{_SEPARATOR})?{NAME}(?:{_SEPARATOR}|\s+```json)\s*"),
        glue=("```", *_deepseek("call end", "calls end")),
        markers=(_SEPARATOR,),
    ),
    "mistral": ToolFormat(
        name="mistral",
        signs=("[TOOL_CALLS]",),
        openers=("[TOOL_CALLS]",),
        head=re.compile(rf"\s*(?:\[|{NAME}(?:\[CALL_ID\]\w+)?(?:\[ARGS\])?)?\s*"),
        glue=(",", "]"),
        markers=("[ARGS]", "[CALL_ID]"),
    ),
    "hermes": ToolFormat("hermes", ("<tool_call>",), ("<tool_call>",), IN_A_LIST, (",", "]", "</tool_call>")),
    "llama3": ToolFormat(
        "llama3", ("<|python_tag|>", "ipython"), ("<|python_tag|>",), IN_A_LIST, (";", ",", "]"), bare=("{",)
    ),
}
FORCED = ToolFormat("forced", (), (), IN_A_LIST, (",", "]"), bare=("[",))  # what our own grammar writes
