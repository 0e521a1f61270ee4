"""The files that users name to the commands."""

import importlib.util
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from common.errors import UserError

MAX_BYTES = 256 << 20
PLOT_FORMATS = (".png", ".svg", ".pdf")
JSON_ARRAY = re.compile(r"\s*\[\s*[{\]]")

Record = dict[str, Any]
Records = Iterator[tuple[str, Record]]  # each with its place in the file, such as "line 3"


def read_text(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeError:
        raise UserError(f"{path} is not UTF-8 text. Unpack it, or save it as UTF-8.") from None
    if len(text) > MAX_BYTES:
        raise UserError(f"{path} is over the limit of {MAX_BYTES >> 20} MiB. Cut it down, as `head` does.")
    return text


def is_json(text: str) -> bool:
    return bool(JSON_ARRAY.match(text)) or any(line.lstrip().startswith("{") for line in text.split("\n"))


def json_records(path: Path, text: str) -> Records:
    """From one array of objects, or an object on each line."""
    place = "as an array"
    try:
        if JSON_ARRAY.match(text):
            for number, item in enumerate(msgspec.json.decode(text, type=list[msgspec.Raw]), 1):
                place = f"item {number}"
                yield place, msgspec.json.decode(item, type=Record)
        else:
            for number, line in enumerate(text.split("\n"), 1):
                if line.strip():
                    place = f"line {number}"
                    yield place, msgspec.json.decode(line, type=Record)
    except (msgspec.DecodeError, RecursionError) as error:
        raise UserError(
            f"{path}, {place}: {error}. Put one JSON object on each line, or all in one array."
        ) from None


def check_plot(path: str) -> None:
    """Before the run, whose results would otherwise be lost to a slip."""
    if Path(path).suffix.lower() not in PLOT_FORMATS or not Path(path).parent.is_dir():
        raise UserError(
            f"--plot {path}: give a file ending in {', '.join(PLOT_FORMATS)}, in a folder that exists."
        )
    if importlib.util.find_spec("matplotlib") is None:
        raise UserError("--plot needs matplotlib. Install kvbaton's plot extra.")


def save_plot(figure: Any, path: str) -> None:
    try:
        figure.savefig(path, dpi=120)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}. Give --plot another file.") from None
