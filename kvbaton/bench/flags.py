"""The flags of `kvbaton bench serve` and `kvbaton bench transfer`."""

import re
from argparse import ArgumentTypeError
from functools import partial
from typing import Any, Literal

import msgspec

from common import flags
from common.flags import Several, between, flag, same_as
from common.settings import Dtype, EngineSettings

MAX_IN_FLIGHT = 10_000
MAX_LENGTH = 10**7
BENCH_PORT = 7799

Lengths = tuple[tuple[int, int], ...]  # ranges, each with both its ends


def length_range(text: str) -> tuple[int, int]:
    if found := re.fullmatch(r"([1-9]\d{0,7})(?:-(\d{1,8}))?", text):
        low, high = int(found[1]), int(found[2] or found[1])
        if low <= high <= MAX_LENGTH:
            return low, high
    raise ArgumentTypeError(f"{text!r} is not a length such as 128 or 64-256, up to {MAX_LENGTH}")


def json_object(text: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        raise ArgumentTypeError(f"""{text!r} is not a JSON object like '{{"top_p": 0.9}}'""") from None


def byte_count(text: str) -> int:
    match = re.fullmatch(r"(\d{1,15}) *(?:([kmg])i?)?b?", text.strip().lower())
    if not match or not int(match[1]):
        raise ArgumentTypeError(f"{text!r} is not a size such as 4096, 64KiB or 2MiB")
    return int(match[1]) << 10 * " kmg".index(match[2] or " ")


_lengths, _sizes = Several(length_range, "N[-N]"), Several(byte_count, "SIZE")
_rates, _clients = Several(flags.positive, "R"), Several(between(1, MAX_IN_FLIGHT), "N")
_address = partial(flags.host_and_port, default=BENCH_PORT)


class ServeSettings(msgspec.Struct, frozen=True, kw_only=True):
    url: str = flag("http://127.0.0.1:8000", "the server; --compare without it measures nothing", flags.url)
    api_key: str | None = flag(None, "its bearer token, which is never shown or saved", flags.key)
    model: str | None = flag(None, "the name to ask for (default: the first that the server lists)")
    endpoint: Literal["completions", "chat"] = flag("completions", "the API; --turns makes chat the default")
    extra_body: dict[str, Any] | None = flag(None, "merged into requests; null removes a field", json_object)
    timeout: float = flag(600.0, "the seconds after which a request has failed", flags.duration)
    input_tokens: Lengths = flag("128", "prompt lengths or ranges, in equal shares", _lengths)
    output_tokens: Lengths = flag("64", "answer lengths or ranges, in equal shares", _lengths)
    prefix_tokens: int = flag(0, "a shared prefix this long before each prompt", between(1, MAX_LENGTH))
    prefixes: int = flag(1, "how many different prefixes there are", between(1, 10**6))
    turns: int = flag(1, "requests in a chat, each with the answers before it", between(1, 1000))
    prompts: str | None = flag(None, "send the prompts in this .txt, .jsonl or .json file")
    trace: str | None = flag(None, "replay this Mooncake, Azure or BurstGPT trace")
    trace_scale: float = flag(1, "multiply the trace's lengths by this", flags.fraction)
    requests: int | None = flag(None, "requests in a run (default: 100, or all of a file)", between(1, 10**6))
    seed: int = flag(0, "decides lengths and arrival times", between(0, 2**63))
    rate: tuple[float, ...] = flag((), "a run at each of these mean requests a second", _rates)
    concurrency: tuple[int, ...] = flag((), "a run with each number of clients", _clients)
    ttft_slo: float | None = flag(None, "the longest good TTFT: seconds, or as 500ms", flags.duration)
    itl_slo: float | None = flag(None, "the longest good pause in a stream, likewise", flags.duration)
    label: str | None = flag(None, "these runs' name in tables and plots (default: the server's address)")
    json: bool = flag(False, "print the results as JSON")
    compare: tuple[str, ...] = flag((), "also show these results, saved from --json", Several(str, "FILE"))
    plot: str | None = flag(None, "draw the results into this .png, .svg or .pdf file")


class TransferSettings(msgspec.Struct, frozen=True, kw_only=True):
    backend: tuple[str, ...] = flag(
        (), "auto, {backends} (default: each that loads)", Several(str.lower, "NAME")
    )
    listen: tuple[str, int] | None = flag(None, f"be the source, at HOST[:{BENCH_PORT}]", _address)
    connect: tuple[str, int] | None = flag(None, "read from a source that listens there", _address)
    advertise_host: str | None = flag(None, "this side's address (default: the connection's)", flags.host)
    device: Literal["cpu", "cuda"] = flag("cpu", "where this side's memory is")
    ib_device: str | None = same_as(EngineSettings, "ib_device")
    require_rdma: bool = same_as(EngineSettings, "require_rdma")
    page_bytes: tuple[int, ...] = flag("64KiB 360KiB 2MiB", "page sizes to sweep", _sizes)
    total_bytes: tuple[int, ...] = flag("8MiB 64MiB", "sizes of one read to sweep", _sizes)
    concurrency: tuple[int, ...] = flag(
        "1 4", "reads at once to sweep; --model makes 1 the default", Several(between(1, 1024), "N")
    )
    rounds: int = flag(20, "the most timed rounds of a case; past the third, it stops after a second")
    model: str | None = flag(None, "take the sizes from a handoff of this model", also="--model-path")
    revision: str | None = same_as(EngineSettings, "revision")
    prompt_tokens: tuple[int, ...] = flag("1024", "with --model: prompt lengths", Several(flags.count, "N"))
    page_size: int = same_as(EngineSettings, "page_size")
    dtype: Dtype = same_as(EngineSettings, "dtype")
    json: bool = same_as(ServeSettings, "json")
    plot: str | None = same_as(ServeSettings, "plot")
