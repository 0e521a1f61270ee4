"""Checks of host names and URLs that need no network."""

import contextlib
import ipaddress
import re
from urllib.parse import urlsplit


def is_host(text: str) -> bool:
    """A resolver would make an address of a number such as 8998 or 127.1, and of an empty name."""
    with contextlib.suppress(ValueError):
        ipaddress.ip_address(text)
        return True
    last_label = text.rstrip(".").rpartition(".")[2]
    return bool(re.fullmatch(r"[\w.-]+", text)) and not re.fullmatch(r"(?i)\d*|0x[\da-f]*", last_label)


def http_url(text: str) -> str:
    """Takes HOST:PORT too. Its ValueError never repeats the text, which may hold a password."""
    full = text if "://" in text else f"http://{text}"
    malformed = "a value is not a URL such as http://127.0.0.1:8000"
    if "@" in text:
        malformed += "; in a password, write / as %2F, a comma as %2C, and so on"
    try:
        parts = urlsplit(full)
        port = parts.port
    except ValueError:
        raise ValueError(malformed) from None
    cut_short = "@" in parts.path + parts.query + parts.fragment
    if cut_short or port == 0 or parts.scheme not in ("http", "https") or re.search(r'[\s"]', full):
        raise ValueError(malformed)
    if not (is_host(parts.hostname or "") and full.isprintable() and (port or full == text)):
        raise ValueError("a value is neither a URL nor HOST:PORT; write it as http://127.0.0.1:8000")
    if "?" in full or "#" in full:
        raise ValueError("a server's URL cannot have a ? or a #")
    return full
