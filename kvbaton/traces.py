"""Reads recorded requests, with Mooncake's, Azure's or BurstGPT's columns, from JSON or CSV."""

import contextlib
import csv
import functools
import re
import reprlib
from datetime import UTC, datetime, timedelta, timezone
from pathlib import Path
from typing import NamedTuple

import dateutil.parser
import msgspec

from common.errors import UserError
from kvbaton import files

BLOCK_TOKENS = 512
MAX_TOKENS = 10**8
MAX_DATE_CHARACTERS = 64
# What each field may be called. Case, spaces, dashes and underscores do not count.
NAMES = {
    "time": ("timestamp",),
    "input": ("input_length", "ContextTokens", "Request tokens"),
    "output": ("output_length", "GeneratedTokens", "Response tokens"),
    "blocks": ("hash_ids",),
}
REQUIRED = "time", "input", "output"
IN_SECONDS = "Request tokens"  # BurstGPT counts seconds, and the others milliseconds
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
EXAMPLE = "2023-11-16 18:17:03"
GROUPED = re.compile(r"[1-9]\d{0,2}([,.'\s])\d{3}(\1\d{3}){0,4}")
ONE_MARK = re.compile(r"[1-9]\d{0,2}[,.]\d{3}")
ROUNDED_FROM = 1e11  # a spreadsheet saves a larger number as 1.70016E+12

_brief = reprlib.Repr()
_brief.maxstring = MAX_DATE_CHARACTERS


class TraceRow(NamedTuple):
    at: float  # seconds from the first request
    input_tokens: int
    output_tokens: int
    blocks: tuple[int, ...] = ()  # equal numbers name equal prefixes, each BLOCK_TOKENS longer than the last


class _Time(NamedTuple):
    clock: str  # only times of one clock can be compared
    microseconds: int


def read_trace(path: Path) -> list[TraceRow]:
    """The requests, earliest first."""
    text, rows, start = files.read_text(path), [], None
    for place, record in files.json_records(path, text) if files.is_json(text) else _csv_records(path, text):
        try:
            columns = _columns(tuple(record))
            fields = {field: record[name] for field, name in columns.items()}
            if missing := next((field for field in REQUIRED if fields.get(field) in (None, "")), None):
                raise ValueError(f"it has no {_either(missing)}")
            time = _time(str(fields["time"]).strip(), _plain(columns["input"]) == _plain(IN_SECONDS))
            start = start or time
            if time.clock != start.clock:
                raise ValueError(f"the timestamps mix {start.clock} with {time.clock}")
            at = (time.microseconds - start.microseconds) / 1e6
            tokens = _tokens(fields["input"]), _tokens(fields["output"])
            rows.append(TraceRow(at, *tokens, _blocks(fields.get("blocks"))))
        except ValueError as error:
            raise UserError(f"{path}, {place}: {error}. Correct it, or take it out.") from None
    if not rows:
        raise UserError(f"{path} has no requests. Give a trace with at least one.")
    rows.sort(key=lambda row: row.at)
    return [row._replace(at=round(row.at - rows[0].at, 6)) for row in rows]


def _csv_records(path: Path, text: str) -> files.Records:
    lines = text.split("\n")
    above, separator, header = _find_header(path, lines)
    # The extra line is a row of its own, unless a quote was left open and has swallowed it.
    reader = csv.reader([*lines[above:], ""], delimiter=separator, skipinitialspace=True)
    number, time_column = above + 1, _columns(tuple(header))["time"]
    # Where commas do not part the cells, a dot may part thousands, until a time such as 0.25 shows otherwise.
    dot_is_decimal, doubt = separator == ",", ""
    try:
        for row in reader:
            if row and above + reader.line_num > len(lines):
                raise csv.Error("it opens a quote that never closes")
            cells = [cell.strip() for cell in row]
            if any(cells[len(header) :]):
                raise csv.Error(f"it has {len(cells)} cells, and the header has {len(header)}")
            if any(cells) and cells != header:
                record = dict(zip(header, cells, strict=False))
                if not dot_is_decimal and "." in (time := record.get(time_column, "")):
                    dot_is_decimal = not GROUPED.fullmatch(time)
                    if not doubt and ONE_MARK.fullmatch(time):
                        doubt = f"line {number}: {_two_readings(time)}"
                yield f"line {number}", record
            number = above + reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}, line {number}: {error}. Correct it, or take it out.") from None
    if doubt and not dot_is_decimal:
        raise UserError(f"{path}, {doubt}, or part the columns with commas.")


def _find_header(path: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    """How many lines precede the first row, the separator, and the columns' names."""
    for number, line in enumerate(lines[:100], 1):
        for separator in ",;\t|":
            names = [name.strip().strip('"') for name in line.split(separator)]
            try:
                if _columns(tuple(names)).keys() >= set(REQUIRED):
                    return number, separator, names
            except ValueError as error:
                raise UserError(f"{path}, line {number}: {error}. Rename one.") from None
    raise UserError(
        f"{path} is not a trace. Give JSON objects, or CSV with a header, that have: "
        f"{'; '.join(map(_either, REQUIRED))}."
    )


@functools.lru_cache(16)
def _columns(names: tuple[str, ...]) -> dict[str, str]:
    """Which of these names each field has."""
    fields = {_plain(name): field for field, known in NAMES.items() for name in known}
    columns: dict[str, str] = {}
    for name in names:
        if field := fields.get(_plain(name)):
            if field in columns:
                raise ValueError(f"{_brief.repr(columns[field])} and {_brief.repr(name)} mean the same")
            columns[field] = name
    return columns


def _plain(name: str) -> str:
    return "".join(name.lower().replace("_", " ").replace("-", " ").split())


def _either(field: str) -> str:
    return " or ".join(", ".join(NAMES[field]).rsplit(", ", 1))


def _time(text: str, in_seconds: bool) -> _Time:
    if "," in text and ONE_MARK.fullmatch(text):
        raise ValueError(_two_readings(text))
    unit, microseconds = ("seconds", 10**6) if in_seconds else ("milliseconds", 1000)
    if (number := _number(text)) is not None:
        if "e" in text.lower() and number >= ROUNDED_FROM:
            raise ValueError(f"{text!r} has lost digits, as in a spreadsheet; write the number in full")
        return _Time(unit, round(number * microseconds))
    try:
        date = datetime.fromisoformat(text)
    except ValueError:
        date = _written_date(text, unit)
    date = date if date.tzinfo else date.replace(tzinfo=UTC)
    zone = date.tzname() or "UTC"
    clock = "dates" if zone.startswith("UTC") else f"dates in {zone}"
    return _Time(clock, (date - EPOCH) // timedelta(microseconds=1))


def _written_date(text: str, unit: str) -> datetime:
    """dateutil guesses what a date leaves open, so it is asked again with the other guesses."""
    # It would read GMT+1 as POSIX does, as an hour behind.
    spelled = re.sub(r"(GMT|UTC)(?=[+-])", "", text.upper())

    def parse(*, day_first: bool, gaps: int) -> datetime:
        default = datetime(2000 + 4 * gaps, 1 + 2 * gaps, 1 + gaps)
        return dateutil.parser.parse(spelled, default=default, dayfirst=day_first, tzinfos=_zone)

    try:
        if len(text) > MAX_DATE_CHARACTERS:
            raise ValueError
        date = parse(day_first=False, gaps=0)
        if date == parse(day_first=not re.match(r"\d{4}", text), gaps=1):
            return date
        whole = date == parse(day_first=False, gaps=1)
    except (ValueError, ArithmeticError):
        raise ValueError(f"{_brief.repr(text)} is neither a time such as {EXAMPLE} nor {unit}") from None
    doubt = "may have the day or the month first" if whole else "lacks a day, a month or a year"
    raise ValueError(f"{text!r} {doubt}; write it as {EXAMPLE}")


def _zone(name: str | None, offset: int | None) -> timezone:
    """A name such as CST stands for several offsets, so it becomes a clock of its own."""
    return (
        timezone(timedelta(), name) if name and offset is None else timezone(timedelta(seconds=offset or 0))
    )


def _tokens(value: object) -> int:
    text = str(value).strip()
    if ONE_MARK.fullmatch(text):
        if text.endswith(".000"):
            raise ValueError(_two_readings(text))
        return int(re.sub(r"\D", "", text))  # a count is whole, so the mark parts thousands
    if (count := _number(text)) is not None and count.is_integer() and count <= MAX_TOKENS:
        return int(count)
    raise ValueError(f"{_brief.repr(value)} is not a number of tokens from 0 to {MAX_TOKENS:,}")


def _number(text: str) -> float | None:
    """A lone dot or comma is taken for the decimal mark."""
    if GROUPED.fullmatch(text) and not ONE_MARK.fullmatch(text):
        text = re.sub(r"\D", "", text)
    with contextlib.suppress(ValueError):
        if 0 <= (number := float(text.replace(",", "."))) < 1e16:
            return number
    return None


def _two_readings(text: str) -> str:
    mark = "comma" if "," in text else "dot"
    return f"the {mark} in {text!r} may part thousands or decimals; write the number without it"


def _blocks(value: object) -> tuple[int, ...]:
    try:
        listed = msgspec.json.decode(value) if value and isinstance(value, str) else value
        return msgspec.convert(listed or (), tuple[int, ...], strict=False)
    except (msgspec.DecodeError, RecursionError):
        raise ValueError("hash_ids is not a list of whole numbers") from None
