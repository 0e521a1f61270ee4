"""A format's texts as patterns. They forgive a model that spaces its markers otherwise than its template."""

import functools
import re

import regex

from loadbalancer.text.formats import ID, INDEX, KEY, MARKER, NAME, TYPE, Calls, Pairs, atoms, shared_start
from loadbalancer.text.reading.reader import Pattern

# It never ends within a word.
A_NAME = r"(?P<name>(?:[\w-]++|[^\w\s<>\[\]{}-]){1,128}?)"
_HOLES = {TYPE: r"\w+", ID: r"[\w.:-]*?", INDEX: r"\d+", NAME: r"[^\s<>]+?", KEY: r"[^\n<>]+?"}
_GAP = r"[ \t\r\n]*"


def spaced(text: str) -> str:
    solid = (atom for atom in atoms(text) if not atom.isspace())
    return "".join(rf"\s*+{_HOLES.get(atom) or regex.escape(atom)}" for atom in solid)


@functools.lru_cache(256)
def pattern_of(text: str) -> Pattern:
    return regex.compile(spaced(text))


def bare_start(calls: Calls) -> str:
    """What a grammar takes for the start of a bare call, up to its name. It reads alike in llguidance."""
    if envelope := calls.envelope:
        kind = f'(?:"type"{_GAP}:{_GAP}"function"{_GAP},{_GAP})?'
        around = "".join(f"\\{each}{_GAP}" for each in envelope.opener if each in "[{(")
        return rf'{around}\{{{_GAP}{kind}"{envelope.name}"{_GAP}:{_GAP}"'
    return re.sub(r"[\[{(]", r"\\\g<0>", calls.opener.strip()).replace("\n", r"\n")


class Patterns:
    def __init__(self, calls: Calls) -> None:
        self.calls, self.envelope, self.bare = calls, calls.envelope, calls.bare
        opener, between, closer = calls.opener, calls.between, calls.closer
        if self.envelope:
            opener, between, closer = self.envelope[2:]
            head = r"\s*+\[?\s*+\{"
        else:
            middle = spaced(calls.middle)
            middle = f"(?:{middle}|{calls.other_middles})" if calls.other_middles else middle
            head = rf"\s*+{A_NAME}{middle}(?P<end>)(?:{self._arguments_start()})"
        self.first = regex.compile(spaced(opener) + head)
        self.later = None if between is None else regex.compile(spaced(between) + head)
        own_end = shared_start(between or "", closer)
        self._own_end = own_end if MARKER.search(own_end) else closer
        self.closers = [pattern_of(closer), pattern_of(self._own_end)]
        self.bound_starts = {
            "text": regex.compile(bare_start(calls) + A_NAME + regex.escape(calls.middle[:1])),
            "json": regex.compile(regex.escape(calls.opener.lstrip()) + A_NAME + regex.escape(calls.middle)),
        }
        if pairs := calls.pairs:
            self._next_pair = self._pair(pairs, pairs.next)
            self.first_pair, self.next_pair = map(
                regex.compile, (self._pair(pairs, pairs.first), self._next_pair)
            )
            self.last = pattern_of(pairs.last)
            self.no_more = regex.compile(spaced(pairs.last) + f"(?:{self._call_ends()})")
            # A model may write a separator after the last value, or leave out an inner closing tag.
            ends = "|".join([self._call_ends(), *map(spaced, MARKER.findall(closer))])
            self.loose_end = regex.compile(
                f"(?:{spaced(pairs.next)})?(?P<end>)(?:{spaced(pairs.last)})?(?:{ends})"
            )

    def _arguments_start(self) -> str:
        pairs = self.calls.pairs
        return f"{self._pair(pairs, pairs.first)}|{self._call_ends()}" if pairs else r"\s*+\{"

    def _call_ends(self) -> str:
        texts = (self.calls.between or "", self.calls.closer)
        starts = ("".join(atoms(each.strip())[: 2 if each.lstrip()[:1] == "<" else 1]) for each in texts)
        starts = (found[0] if (found := MARKER.match(each)) else each for each in starts)
        return "|".join(map(spaced, filter(None, starts))) or "(?!)"

    def _pair(self, pairs: Pairs, before: str) -> str:
        barred = (
            ' "' * (pairs.first.strip() == "<")
            if "<" in pairs.first
            else r"""{}()\[\],"'""" + " " * pairs.plainly_quoted
        )
        return rf"{spaced(before)}\s*+(?P<key>[^\s<>/{barred}][^\n<>{barred}]*?){spaced(pairs.assign)}"

    @functools.lru_cache(256)  # noqa: B019  (they are cached themselves)
    def endings(self, closer: str, nesting: tuple[str, ...]) -> tuple[Pattern, Pattern]:
        """What may follow a string with no escapes: first if more of the turn does, and then if none need.

        `nesting` is what closes the lists and objects around it, from the inside out.
        """
        pairs = self.calls.pairs
        assert pairs
        start, more = spaced(closer), []
        for bracket in nesting:
            item = r"[^\n:{}\[\],<>]+:" if bracket == "}" else r"(?:[\[{]|[\w.+-]++\s*+[,\]])"
            own = spaced(pairs.text[0]) if pairs.text and bracket == "]" else "(?!)"
            more.append(rf"{start}\s*+,\s*+(?:{item}|{own})")
            start += spaced(bracket)
        more.append(start + self._next_pair)
        start += spaced(pairs.last)
        more += [start + self.later.pattern] if self.later else []
        return regex.compile("|".join(more)), regex.compile(start + spaced(self._own_end))


patterns_of = functools.lru_cache(256)(Patterns)
