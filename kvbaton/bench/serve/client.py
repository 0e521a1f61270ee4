"""Sends one streamed request, and notes when its tokens come.

It blocks on http.client, which costs a fraction of an async client's time for each chunk.
"""

import contextlib
import http.client
import re
import ssl
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote, urlsplit

import msgspec
from msgspec import Struct

from common.errors import UserError

MAX_LINE_BYTES = 1 << 24
MAX_ERROR_CHARACTERS = 300
FAULTS = OSError, ValueError, RecursionError, http.client.HTTPException, msgspec.DecodeError


class Delta(Struct):
    role: str | None = None
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class Choice(Struct):
    text: str | None = None
    delta: Delta | None = None
    finish_reason: str | None = None


class PromptDetails(Struct):
    cached_tokens: int | None = None


class Usage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: PromptDetails | None = None


class Event(Struct):
    choices: list[Choice] | None = None
    usage: Usage | None = None
    error: Any = None


class Model(Struct):
    id: str


class Models(Struct):
    data: list[Model]


_decode_event = msgspec.json.Decoder(Event).decode


@dataclass
class Timing:
    """One request, in perf_counter's seconds."""

    due: float
    sent: float = 0.0
    ended: float = 0.0
    chunks: list[float] = field(default_factory=list)
    usage: Usage = field(default_factory=Usage)
    error: str | None = None
    wanted: bool = True  # another thread clears this to hang up

    @property
    def ttft(self) -> float:
        return self.chunks[0] - self.due

    @property
    def gaps(self) -> list[float]:
        return [later - earlier for earlier, later in zip(self.chunks, self.chunks[1:], strict=False)]

    @property
    def output_tokens(self) -> int:
        return self.usage.completion_tokens or len(self.chunks)


class Failure(Exception):
    pass


class Client:
    def __init__(
        self,
        url: str,
        *,
        model: str | None = None,
        api_key: str | None = None,
        chat: bool = False,
        extra_body: dict[str, Any] | None = None,
        timeout: float = 600.0,
    ) -> None:
        self._url, self._chat, self._timeout = urlsplit(url.removesuffix("/v1")), chat, timeout
        self.address = self._url.netloc.rpartition("@")[2]
        self._tls = ssl.create_default_context() if self._url.scheme == "https" else None
        self._headers = {"Content-Type": "application/json"}
        self._headers |= {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._api_key = api_key
        self._extra_body = extra_body or {}
        self.model = model or self._first_model()

    def send(self, conversation: list[str], output_tokens: int, timing: Timing) -> str:
        """Fills in `timing`, and gives the answer. `conversation` is prompts and their answers in turn."""
        route, pieces = "chat/completions" if self._chat else "completions", list[str]()
        timing.sent = time.perf_counter()
        try:
            with self._request(route, self._body(conversation, output_tokens)) as response:
                self._read_stream(response, timing, pieces)
        except (Failure, *FAULTS) as error:
            timing.error = self._describe(error)
        timing.ended = time.perf_counter()
        return "".join(pieces)

    def _body(self, conversation: list[str], output_tokens: int) -> bytes:
        messages = [
            {"role": "assistant" if place % 2 else "user", "content": text}
            for place, text in enumerate(conversation)
        ]
        body = {
            "model": self.model,
            **({"messages": messages} if self._chat else {"prompt": "".join(conversation)}),
            "max_tokens": output_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
            **self._extra_body,
        }
        return msgspec.json.encode({name: value for name, value in body.items() if value is not None})

    def _read_stream(self, response: http.client.HTTPResponse, timing: Timing, pieces: list[str]) -> None:
        finished = False
        while timing.wanted and (line := response.readline(MAX_LINE_BYTES)):
            if (now := time.perf_counter()) - timing.sent > self._timeout:
                raise TimeoutError
            if not line.startswith(b"data:"):
                continue
            if (data := line[5:].strip()) == b"[DONE]":
                if finished:
                    return
                break
            event = _decode_event(data)
            if event.error is not None:
                raise Failure(f"an error event: {_message(event.error)}")
            timing.usage = event.usage or timing.usage
            for choice in event.choices or ():
                if choice.finish_reason in ("abort", "error"):
                    raise Failure(f"the answer ended with {choice.finish_reason!r}")
                finished |= bool(choice.finish_reason)
                delta = choice.delta or Delta()
                pieces.append(text := choice.text or delta.content or "")
                # A token may have no text, but a chunk that only opens or closes the answer is no token.
                frames = bool(timing.chunks) if choice.finish_reason else delta.role and not timing.chunks
                if text or delta.reasoning_content or delta.reasoning or not frames:
                    timing.chunks.append(now)
        raise Failure("the stream was cut off" if timing.chunks else "the reply had no streamed tokens")

    def _first_model(self) -> str:
        try:
            with self._request("models", None) as response:
                return msgspec.json.decode(response.read(MAX_LINE_BYTES), type=Models).data[0].id
        except (Failure, IndexError, *FAULTS) as error:
            cause = "it lists none" if isinstance(error, IndexError) else self._describe(error)
            raise UserError(
                f"cannot learn the model from {self.address} ({cause}). Check --url and --api-key, "
                "or give --model."
            ) from None

    @contextlib.contextmanager
    def _request(self, route: str, body: bytes | None) -> Iterator[http.client.HTTPResponse]:
        connection = (
            http.client.HTTPSConnection(self.address, timeout=self._timeout, context=self._tls)
            if self._tls
            else http.client.HTTPConnection(self.address, timeout=self._timeout)
        )
        with contextlib.closing(connection):
            path = f"{quote(self._url.path, safe='/%')}/v1/{route}"
            connection.request("POST" if body else "GET", path, body, self._headers)
            with connection.getresponse() as response:
                if response.status != 200:
                    said: Any = response.read(1 << 16).decode(errors="replace")
                    with contextlib.suppress(msgspec.DecodeError):
                        said = msgspec.json.decode(said)
                    raise Failure(f"HTTP {response.status}: {_message(said)}")
                yield response

    def _describe(self, error: BaseException) -> str:
        if isinstance(error, TimeoutError):
            return f"it took over {self._timeout:g} s"
        if isinstance(error, http.client.IncompleteRead):
            return "the stream was cut off"
        text = f"a malformed reply: {error}" if isinstance(error, msgspec.DecodeError) else str(error)
        if self._api_key:  # some servers repeat a key that they refuse
            text = re.sub(rf"(?<!\w){re.escape(self._api_key)}(?!\w)", "***", text)
        shown = "".join(each if each.isprintable() else " " for each in text[:MAX_ERROR_CHARACTERS])
        return shown.strip() or type(error).__name__


def _message(error: Any) -> str:
    while isinstance(error, dict) and (inner := error.get("error") or error.get("message")):
        error = inner
    return str(error)
