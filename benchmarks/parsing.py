"""What it costs to parse a token of an answer, at a usual length and at ten times that."""

import argparse
import sys
import time
from collections.abc import Callable

from loadbalancer.text.formats import Format
from loadbalancer.text.learning.known import CALLS, THOUGHTS, with_habits
from loadbalancer.text.parser import Parser, Start
from loadbalancer.text.reading.calls import Expected

TOKEN_CHARACTERS = 4
MAX_GROWTH = 1.5  # of a token's cost, at ten times the length
LINE = '    if len(rows) < 3: print("too few", rows[0])\n'
SCHEMA = {"properties": {"text": {"type": "string"}, "rows": {"type": "array"}}}


def answers(form: Format) -> dict[str, Callable[[int], str]]:
    """Each makes an answer that holds so many lines."""
    calls = form.calls[0]
    ending = calls.written([("write", {"text": "\a"})]).partition("\a")[2]
    return {
        "prose": lambda lines: f"<think>{LINE * (lines // 2)}</think>{LINE * (lines // 2)}",
        "a long string": lambda lines: calls.written([("write", {"text": LINE * lines})]),
        "a long list": lambda lines: calls.written([("write", {"rows": [{"a": 1, "b": LINE}] * lines})]),
        "many calls": lambda lines: calls.written([("write", {"text": LINE})] * lines),
        "false endings": lambda lines: calls.written([("write", {"text": f"{LINE}{ending}" * lines})]),
    }


def microseconds_a_token(form: Format, answer: str) -> float:
    tokens = [answer[at : at + TOKEN_CHARACTERS] for at in range(0, len(answer), TOKEN_CHARACTERS)]
    parser, began = Parser(form, Start("maybe"), Expected({"write": SCHEMA})), time.process_time()
    for token in tokens:
        parser.push(token)
    parser.push("", last=True)
    return (time.process_time() - began) / len(tokens) * 1e6


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--lines", type=int, default=170, help="in a usual answer; 170 are 2,000 tokens")
    lines, worst = options.parse_args().lines, 0.0
    for name in ("hermes", "qwen3_coder", "pythonic", "gemma4"):
        form = with_habits(Format(CALLS[name], THOUGHTS["think"]))
        for kind, answer in answers(form).items():
            runs = [
                [microseconds_a_token(form, answer(each)) for each in (lines, 10 * lines)] for _ in range(3)
            ]
            usual, long = map(min, zip(*runs, strict=True))
            print(f"{name:12} {kind:14} {usual:5.1f} µs a token, and {long:5.1f} at ten times the length")
            worst = max(worst, long / usual)
    sys.exit(worst > MAX_GROWTH)


if __name__ == "__main__":
    main()
