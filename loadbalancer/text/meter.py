"""What one chat's template may spend: time, and memory for the values that it makes."""

import re
import sys
import time
from collections.abc import Callable, ItemsView, KeysView, ValuesView
from typing import Any

# Some published templates search the whole chat again for each message.
LEAST_CPU_S, CPU_S_PER_MESSAGE, MAX_CPU_S = 2, 0.025, 60
CHECK_EVERY_S = 0.005
MAX_CHARACTERS = 32 << 20  # of the prompt, and of any text on the way to it
MAX_WRITTEN = 2 * MAX_CHARACTERS  # a macro's output counts again when its caller writes it
MAX_STORED = 4 * MAX_CHARACTERS  # all that is ever put in a list or a dict
MAX_HELD_BYTES = 256 << 20
MAX_INTEGER_BITS = 1 << 14
SMALL = 256  # a shorter value can pile up only where it is counted as written or stored
ITEM = 16  # the characters that an item of a list counts for, besides its own
SEQUENCES = (str, bytes, list, tuple)

Check = Callable[[], None]  # it is called every few milliseconds, and may raise to end the work

_PADDING = frozenset({"center", "ljust", "rjust", "zfill", "to_bytes", "round"})
_ITEM_BY_ITEM = frozenset({"list", "sort", "groupby", "unique", "batch", "slice", "fromkeys", "wordcount"})
_SPLITTING = frozenset({"split", "rsplit", "splitlines"})
_MULTIPLYING = frozenset({"wordwrap", "urlize", "translate", "expandtabs", "pprint", "sum"})
GROWING = (
    _PADDING
    | _ITEM_BY_ITEM
    | _SPLITTING
    | _MULTIPLYING
    | {"join", "replace", "indent", "format", "format_map"}
)


class Stopped(BaseException):
    """Carries `error` out of a template, past everything that forgives a template's own mistakes."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class TooMuch(Exception):
    pass


class Meter:
    def __init__(self, check: Check, messages: int) -> None:
        """Use it on the thread that made it."""
        self._check = check
        self._cpu_s = min(LEAST_CPU_S + CPU_S_PER_MESSAGE * messages, MAX_CPU_S)
        self._cpu_ends, self._due = time.thread_time() + self._cpu_s, 0.0
        self.restart()

    def restart(self) -> None:
        """For another rendering, which has the memory anew but not the time."""
        self._written = self._stored = self._held_bytes = 0
        self._held: dict[int, Any] = {}
        self._sweep_at = 1 << 20

    def tick(self) -> None:
        if (now := time.monotonic()) >= self._due:
            self._due = now + CHECK_EVERY_S
            try:
                self._check()
            except Exception as error:
                raise Stopped(error) from None
            if time.thread_time() > self._cpu_ends:
                raise Stopped(TooMuch(f"takes over {self._cpu_s:.0f} s of CPU time"))

    def allow(self, size: int, limit: int = MAX_CHARACTERS) -> None:
        if size > limit:
            raise Stopped(TooMuch(f"builds too much: a prompt may have {MAX_CHARACTERS:,} characters"))

    def write(self, text: str) -> str:
        self._written += len(text) + 1
        if self._written > MAX_WRITTEN:
            self.allow(self._written, MAX_WRITTEN)
        return text

    def store(self, value: Any, times: int = 1) -> Any:
        """Lists that share their items are small, but would take their whole weight to print or compare."""
        self._stored += self.weight(value) * max(times, 0)
        self.allow(self._stored, MAX_STORED)
        return value

    def made(self, value: Any) -> Any:
        """Counts a large value for as long as the template can reach it."""
        if isinstance(value, SEQUENCES) and len(value) >= SMALL and id(value) not in self._held:
            self.tick()
            self.allow(len(value))
            self._held[id(value)] = value
            self._held_bytes += _bytes(value)
            if self._held_bytes > self._sweep_at:
                self._sweep()
        return value

    def _sweep(self) -> None:
        held = self._held
        held[0] = object()
        only_ours = sys.getrefcount(held[0])
        self._held = {key: held[key] for key in held if sys.getrefcount(held[key]) > only_ours}
        self._held_bytes = sum(map(_bytes, self._held.values()))
        self._sweep_at = self._held_bytes + min(self._held_bytes + (1 << 20), MAX_HELD_BYTES // 8)
        self.allow(self._held_bytes, MAX_HELD_BYTES)

    def weight(self, value: Any) -> int:
        """About its length in print."""
        if isinstance(value, str | bytes):
            return len(value)
        if isinstance(value, int):
            return value.bit_length() // 3
        if isinstance(value, dict):
            value = (*value, *value.values())
        elif not isinstance(value, list | tuple | KeysView | ValuesView | ItemsView):
            return 0
        self.tick()
        self.allow(ITEM * len(value), MAX_STORED)
        return ITEM * len(value) + sum(map(self.weight, value))

    def foresee(self, name: str, subject: Any, arguments: list[Any]) -> None:
        """Before a filter or a method of `GROWING` runs, since nothing can stop it halfway."""
        texts = [each for each in arguments if isinstance(each, str | bytes)]
        number = max((abs(each) for each in arguments if isinstance(each, int)), default=0)
        size, text = self.weight(subject), isinstance(subject, str | bytes)
        if name in _PADDING:
            size += number
        elif name in _ITEM_BY_ITEM:
            items = len(subject) if hasattr(subject, "__len__") else 0
            size = items * (ITEM if text else 1) + number * (ITEM + self.weight(arguments))
        elif name in _SPLITTING:
            size = ITEM * sum(map(subject.count, texts or _blanks(subject))) if text else 0
        elif name == "join":
            size += len(subject) * (ITEM * text + sum(map(self.weight, arguments)))
        elif name == "replace" and text and len(texts) == 2:
            size += subject.count(texts[0]) * max(map(len, texts))
        elif name == "indent" and isinstance(subject, str):
            lines = 1 + sum(map(subject.count, "\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029"))
            size += lines * (ITEM + number + self.weight(texts))
        elif name.startswith("format") and text:
            pattern = subject if isinstance(subject, str) else subject.decode("latin-1")
            size += (pattern.count("%") + pattern.count("{")) * (
                self.weight(arguments) + _width(pattern, arguments)
            )
        else:
            size *= 1 + number + self.weight(arguments)
        self.allow(size)


def _bytes(value: Any) -> int:
    return sys.getsizeof(value) + (0 if isinstance(value, str | bytes) else 64 * len(value))


def _blanks(text: str | bytes) -> list[Any]:
    return list(" \t\r\n") if isinstance(text, str) else [b" ", b"\t", b"\r", b"\n"]


def _width(pattern: str, arguments: list[Any]) -> int:
    """The widest that a field of a format could be padded to."""
    if re.search(r"%[^%a-zA-Z]{0,8}\*|\{[^{}]*:[^{}]*\{", pattern):  # an argument gives it
        pattern += str(arguments)
    return max((int(found[0][:12]) for found in re.finditer(r"[1-9]\d*", pattern)), default=0)
