"""What a flag is, and the kinds of value that it can take."""

import argparse
import contextlib
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from common.host.urls import http_url, is_host

BENCH_PORT = 7799
MIN_SECRET = 16


def between(low: int, high: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.strip().isdecimal() and low <= int(text) <= high):
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {low} to {high}")
        return int(text)

    return parse


def fraction(text: str) -> float:
    try:
        if 0 < float(text) <= 1:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0 and at most 1")


def seconds(text: str) -> float:
    try:
        if 0 <= float(text) <= 86400:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds from 0 to 86400")


def positive(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 1e-4 <= float(text) <= 1e6:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0.0001 to 1000000")


def duration(text: str) -> float:
    """Other tools take a bare number for seconds or for milliseconds, so the help and the table say which."""
    with contextlib.suppress(argparse.ArgumentTypeError):
        return positive(text[:-2]) / 1000 if text.endswith("ms") else positive(text.removesuffix("s"))
    raise argparse.ArgumentTypeError(f"{text!r} is not a time such as 2.5 (seconds) or 200ms")


def key(text: str) -> str:
    """Its value is never shown. A Secret made from a file ends in a newline, which is no part of it."""
    if not re.fullmatch("[!-~]+", text.strip()):
        raise argparse.ArgumentTypeError("it must be ASCII letters, digits or punctuation, with no space")
    return text.strip()


def long_key(text: str) -> str:
    if len(key(text)) < MIN_SECRET:
        raise argparse.ArgumentTypeError(f"it is under {MIN_SECRET} characters; try `openssl rand -hex 32`")
    return key(text)


def url(text: str) -> str:
    try:
        return http_url(text.strip()).rstrip("/")
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def host(text: str) -> str:
    if not is_host(text):
        raise argparse.ArgumentTypeError("it must be a host name or an IP address, with no scheme or port")
    return text


def origin(text: str) -> str:
    """As a browser writes its Origin header: in lower case, with no path and no default port."""
    match = re.fullmatch(
        r"\*|[a-z][a-z0-9+.-]*://([a-z0-9_.-]+|\[[0-9a-f:]+\])(:[0-9]{1,5})?/?", text.lower()
    )
    if not match:
        raise argparse.ArgumentTypeError(
            f"{text!r} is neither * nor an origin such as https://chat.example.com"
        )
    found = match[0].removesuffix("/")
    return found.removesuffix({"http": ":80", "https": ":443"}.get(found.partition(":")[0], ""))


def byte_count(text: str) -> int:
    match = re.fullmatch(r"(\d{1,15}) *(?:([kmg])i?)?b?", text.strip().lower())
    if not match or not int(match[1]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 4096, 64KiB or 2MiB")
    return int(match[1]) << 10 * " kmg".index(match[2] or " ")


def host_and_port(text: str, default: int | None = BENCH_PORT) -> tuple[str, int]:
    with contextlib.suppress(ValueError):
        parts = urlsplit(f"//{text}")
        name, found = parts.hostname or "", default if parts.port is None else parts.port
        if is_host(name) and found is not None and "@" not in text:
            return name, found
    raise argparse.ArgumentTypeError(f"it must be an address such as node-7:{BENCH_PORT}")


@dataclass(frozen=True)
class Several:
    """A list, with spaces or commas between its values."""

    parse: Callable[[str], Any]
    metavar: str

    def __call__(self, text: str) -> list[Any]:
        return [self.parse(part) for part in self.split(text)]

    def split(self, text: str) -> list[str]:
        if not (parts := text.replace(",", " ").split()):
            raise argparse.ArgumentTypeError("it is empty")
        return parts


class SeveralOrJson(Several):
    """Also a JSON list of strings, as vLLM takes it."""

    def split(self, text: str) -> list[str]:
        if not text.lstrip().startswith("["):
            return super().split(text)
        try:
            return [str(part) for part in json.loads(text)]
        except (ValueError, RecursionError):
            raise argparse.ArgumentTypeError(f"{text!r} is not a JSON list; check its quotes") from None


class PrefillUrls(Several):
    """SGLang's router takes a bootstrap port, or `none`, after a URL. Our workers tell us that port."""

    def split(self, text: str) -> list[str]:
        parts = super().split(text)
        return parts[:1] + [
            part for before, part in pairwise(parts) if self._is_port(before) or not self._is_port(part)
        ]

    @staticmethod
    def _is_port(text: str) -> bool:
        return text.lower() == "none" or (text.isdecimal() and len(text) <= 5 and int(text) <= 65535)


class Extend(argparse.Action):
    """Reads all the words after a flag together, as it would read them from the environment."""

    def __init__(self, parse: Several, **options: Any) -> None:
        super().__init__(nargs="+", metavar=parse.metavar, **options)
        self._parse = parse

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        try:
            setattr(namespace, self.dest, getattr(namespace, self.dest, []) + self._parse(" ".join(values)))
        except argparse.ArgumentTypeError as error:
            raise argparse.ArgumentError(self, str(error)) from None


def switch(text: str) -> bool:
    if text.lower() not in ("1", "true", "yes", "0", "false", "no"):
        raise argparse.ArgumentTypeError(f"{text!r} is neither true nor false")
    return text.lower() in ("1", "true", "yes")


class OneOf:
    def __init__(self, *choices: str, aliases: dict[str, str] | None = None) -> None:
        self.choices, self._aliases = choices, aliases or {}

    def __call__(self, text: str) -> str:
        if (choice := self._aliases.get(text.lower(), text.lower())) not in self.choices:
            raise argparse.ArgumentTypeError(f"{text!r} is not one of: {', '.join(self.choices)}")
        return choice


class Flag(NamedTuple):
    spellings: str  # its name, then any aliases
    parse: Callable[[str], Any]
    help: str
    default: Any = None  # for a flag that is not a setting

    @property
    def field(self) -> str:
        return self.spellings.split()[0].removeprefix("--").replace("-", "_")

    @property
    def variables(self) -> list[str]:
        return [f"KVBATON_{name[2:].replace('-', '_').upper()}" for name in self.spellings.split()]


count, port, ranks = between(1, 2**31 - 1), between(0, 65535), between(1, 1024)
urls, sizes = Several(url, "URL"), Several(byte_count, "SIZE")
origins = SeveralOrJson(origin, "ORIGIN")
prefill_urls = PrefillUrls(url, "URL")
