"""A cluster for a benchmark to measure, and a client for it."""

import contextlib
import json
import subprocess
import sys
from collections.abc import AsyncIterator, Iterator
from typing import IO, Any, NamedTuple

import httpx
import psutil

# A random prompt with ignore_eos sends a model into a loop, which any drafter guesses.
NO_SPECULATION = "--speculative-algorithm=off"


class Up(NamedTuple):
    url: str
    process: psutil.Process

    def client(self) -> httpx.AsyncClient:
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        return httpx.AsyncClient(base_url=self.url, timeout=300, limits=limits, trust_env=False)


@contextlib.contextmanager
def up(*flags: object, log: IO[str] | None = None, speculate: bool = False) -> Iterator[Up]:
    flags = flags if speculate else (NO_SPECULATION, *flags)
    command = [sys.executable, "-P", "-m", "kvbaton", "up", "--port=0", "--drain-timeout=5", *map(str, flags)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as process:
        try:
            line = next((line for line in process.stdout or () if "is ready at" in line), None)
            if line is None:
                sys.exit("the cluster did not start")
            yield Up(line.split()[4].rstrip("."), psutil.Process(process.pid))
        finally:
            process.terminate()


async def stream(http: httpx.AsyncClient, **body: Any) -> AsyncIterator[int]:
    """The tokens of one completion. Raises RuntimeError at an error event."""
    body |= {"stream": True, "ignore_eos": True, "return_token_ids": True}
    async with http.stream("POST", "/v1/completions", json=body) as response:
        async for line in response.raise_for_status().aiter_lines():
            if line.startswith("data: {"):
                event = json.loads(line.removeprefix("data: "))
                if "error" in event:
                    raise RuntimeError(event["error"]["message"])
                for token in event["choices"][0]["token_ids"]:
                    yield token


async def workers(http: httpx.AsyncClient) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = (await http.get("/cluster")).json()["workers"]
    return rows
