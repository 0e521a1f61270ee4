"""Divides an answer into reasoning, content and tool calls as it arrives, alike however it is cut."""

from collections.abc import Iterable
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import Literal, NamedTuple

from loadbalancer.text.detokenizer import StopStrings
from loadbalancer.text.formats import MARKER, Format, Wrap, padding
from loadbalancer.text.reading.calls import CallReader, Expected, Kind
from loadbalancer.text.reading.reader import Reader, Reading, discard

Thinking = Literal["never", "maybe", "begun"]  # the last if the prompt ends inside a thought


class Start(NamedTuple):
    """Where the prompt leaves off."""

    thinking: Thinking = "never"
    continues: bool = False  # in the middle of a text, so that the first blanks count
    lead: str = ""  # in the middle of a call, which began with this


class Part(NamedTuple):
    kind: Kind  # a call's arguments come in pieces, and then its end, unless the answer ends first
    text: str = ""  # of a call, its name


class Whole(NamedTuple):
    reasoning: str
    content: str
    calls: list[tuple[str, str]]  # each one's name and arguments


def whole(parts: Iterable[Part]) -> Whole:
    texts: dict[str, list[str]] = {"reasoning": [], "content": [], "end": []}
    calls: list[tuple[str, list[str]]] = []
    for kind, text in parts:
        if kind == "call":
            texts["arguments"] = []
            calls.append((text, texts["arguments"]))
        else:
            texts[kind].append(text)
    joined = [(name, "".join(pieces)) for name, pieces in calls]
    return Whole("".join(texts["reasoning"]), "".join(texts["content"]), joined)


class Parser:
    """What only looks like the start of a call is content. No character is read more than a few times."""

    def __init__(
        self,
        form: Format,
        start: Start,
        expected: Expected | None = None,
        separate: bool = True,
        stops: StopStrings | None = None,
    ) -> None:
        """With nothing `expected`, calls are content. So is a thought that is not `separate`."""
        self._form, self._separate, self._stops = form, separate, stops or StopStrings([])
        self._reader, self._found = Reader(), list[tuple[Kind, str]]()
        self._calls = CallReader(self._reader, form, expected, self._give) if expected else None
        self._bound = bool(expected and expected.beside)
        self._in_thought, self._lead = False, len(start.lead)
        self.calls = self.reasoning_tokens = 0
        self.was_reasoning = False  # the last token, which may have been a marker
        self._reading = self._answer(start)
        self._reader.feed(start.lead, last=False)
        next(self._reading)

    def push(self, text: str, *, last: bool = False, stoppable: bool = True) -> list[Part]:
        """Takes a token's text. Stop strings bind content only, and nothing follows one."""
        self._reader.feed(text, last)
        was_in_thought = self._in_thought
        next(self._reading, None)
        self.was_reasoning = was_in_thought or self._in_thought
        self.reasoning_tokens += self.was_reasoning
        found, self._found, parts, stops = self._found, [], list[Part](), self._stops
        for kind, pieces in groupby(found, itemgetter(0)):
            said = "".join([piece for _, piece in pieces])
            if kind == "content":
                parts.append(Part(kind, stops.push(said) if stoppable else said))
                if stops.matched:
                    break
                continue
            self.calls += kind == "call"
            shown: Kind = "content" if kind == "reasoning" and not self._separate else kind
            parts += [Part("content", stops.flush()), Part(shown, said)]
        if last:
            parts.append(Part("content", stops.flush()))
        return [part for part in parts if part.text or part.kind == "end"]

    def _give(self, kind: Kind, text: str) -> None:
        if self._lead:  # the client has it already, if it is content after all
            text, self._lead = (
                (text[self._lead :], max(0, self._lead - len(text))) if kind == "content" else (text, 0)
            )
        if text or kind == "end":
            self._found.append((kind, text))

    def _answer(self, start: Start) -> Reading[None]:
        reader, form, thinking = self._reader, self._form, start.thinking
        held, midway = "", start.continues
        if form.thought and thinking == "begun":
            yield from self._thought(form.thought, midway)
            # Where an answer has an opener of its own, a second thought cannot be mistaken for it.
            thinking, midway = "maybe" if form.answer_openers else "never", False
        while form.thought and thinking == "maybe":
            held = yield from reader.run()
            if not (opener := (yield from reader.skip(form.thought[0].strip()))):
                break
            self._give("reasoning", "" if self._separate else held + opener)
            yield from self._thought(form.thought, midway=False)
            held, thinking, midway = "", "maybe" if form.answer_openers else "never", False
        if (self._calls or form.answer_openers) and (self._bound or not midway):
            held += yield from reader.run()
            if (yield from reader.skip(*(each.lstrip() for each in form.answer_openers))):
                held = ""
            elif self._calls and (head := (yield from self._calls.head(at_start=True))):
                yield from self._run_of_calls(self._calls, self._calls.read(head, held, at_start=True))
                held = ""
        self._give("content", held)
        yield from self._content()

    def _thought(self, wrap: Wrap, midway: bool) -> Reading[None]:
        reader, give, calls = self._reader, partial(self._give, "reasoning"), self._calls
        edge = discard if self._separate else give
        closers = (wrap[1].rstrip(), wrap[1].strip())
        triggers = calls.triggers if calls and not self._bound else ()
        triggers = tuple(each for each in triggers if not each.lstrip().startswith(closers[1]))
        self._in_thought = True
        if not midway:
            edge((yield from reader.run()))
        while (found := (yield from reader.until(closers + triggers, give))) and found not in closers:
            # Models draft calls in a thought, and also forget to close one. Only what follows tells which.
            if calls and (head := (yield from calls.head())):
                reader.mark()
                closed = yield from reader.until(closers, discard)
                rest = reader.unmark()
                ends = MARKER.findall(head[0].calls.closer)
                if not closed and any(rest.rstrip().endswith(end) for end in ends):
                    reader.feed(rest, last=True)
                    break
                give(rest)
            else:
                give(reader.take(len(found)))
        else:
            edge(reader.take(len(found)))
        self._in_thought = False
        edge((yield from reader.run()))

    def _content(self) -> Reading[None]:
        reader, calls, form, give = self._reader, self._calls, self._form, partial(self._give, "content")
        silent = tuple(each.strip() for each in form.answer_openers if MARKER.search(each))
        if form.answer_closer:
            silent += (form.answer_closer, form.answer_closer.lstrip())
        triggers = calls.triggers if calls else ()
        after_calls = (*form.turn_closers, *MARKER.findall("".join(each.closer for each in form.calls)))
        while found := (
            yield from reader.until(triggers + silent + after_calls * bool(calls and calls.count), give)
        ):
            if calls and found in triggers and (head := (yield from calls.head())):
                yield from self._run_of_calls(calls, calls.read(head))
            elif found in silent or (calls and calls.count and found in after_calls):
                reader.take(len(found))
                yield from reader.run()
            else:
                give(reader.take(len(padding(found)) or len(found)))

    def _run_of_calls(self, calls: CallReader, reading: Reading[bool]) -> Reading[None]:
        while (yield from reading):
            yield from self._reader.run()
            if not (head := (yield from calls.head(at_start=True))):
                break
            reading = calls.read(head, at_start=True)
