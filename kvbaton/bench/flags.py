"""The flags of `kvbaton bench serve`."""

import argparse
import re
from typing import Any

import msgspec

from common.flags import Flag, OneOf, Several, between, duration, fraction, key, positive, switch, url

DEFAULT_URL = "http://127.0.0.1:8000"
MAX_IN_FLIGHT = 10_000
MAX_LENGTH = 10**7


def length_range(text: str) -> tuple[int, int]:
    if found := re.fullmatch(r"([1-9]\d{0,7})(?:-(\d{1,8}))?", text):
        low, high = int(found[1]), int(found[2] or found[1])
        if low <= high <= MAX_LENGTH:
            return low, high
    raise argparse.ArgumentTypeError(f"{text!r} is not a length such as 128 or 64-256, up to {MAX_LENGTH}")


def json_object(text: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        raise argparse.ArgumentTypeError(
            f"""{text!r} is not a JSON object like '{{"top_p": 0.9}}'"""
        ) from None


lengths = Several(length_range, "N[-N]")

BENCH_SERVE = [
    Flag("--url", url, f"the server (default: {DEFAULT_URL}, or none with --compare)"),
    Flag("--api-key", key, "its bearer token"),
    Flag("--model", str, "the name to ask for (default: the first that it lists)"),
    Flag("--endpoint", OneOf("completions", "chat"), "the API (default: completions, or chat with --turns)"),
    Flag("--extra-body", json_object, "JSON to merge into each request; null takes a field out"),
    Flag("--timeout", duration, "the seconds after which a request has failed", 600.0),
    Flag("--input-tokens", lengths, "prompt lengths or ranges, in equal shares (default: 128)"),
    Flag("--output-tokens", lengths, "answer lengths or ranges, in equal shares (default: 64)"),
    Flag("--prefix-tokens", between(1, MAX_LENGTH), "put a shared prefix this long before each prompt"),
    Flag("--prefixes", between(1, 10**6), "how many different prefixes there are (default: 1)"),
    Flag("--turns", between(1, 1000), "requests in a chat, each with the answers before it (default: 1)"),
    Flag("--prompts", str, "send the prompts in this .txt, .jsonl or .json file"),
    Flag("--trace", str, "replay this Mooncake, Azure or BurstGPT trace"),
    Flag("--trace-scale", fraction, "multiply the trace's lengths by this (default: 1)"),
    Flag("--requests", between(1, 10**6), "requests in a run (default: 100, or all of a file)"),
    Flag("--seed", between(0, 2**63), "decides lengths and arrival times (default: 0)"),
    Flag("--rate", Several(positive, "R"), "a run at each of these mean requests a second"),
    Flag("--concurrency", Several(between(1, MAX_IN_FLIGHT), "N"), "a run with each number of clients"),
    Flag("--ttft-slo", duration, "the longest good wait for a first token: seconds, or as 500ms"),
    Flag("--itl-slo", duration, "the longest good pause between tokens: seconds, or as 50ms"),
    Flag("--label", str, "these runs' name in tables and plots (default: the server's address)"),
    Flag("--json", switch, "print the results as JSON", False),
    Flag("--compare", Several(str, "FILE"), "also show the results that --json printed into these files"),
    Flag("--plot", str, "draw all the results into this .png, .svg or .pdf file"),
]
