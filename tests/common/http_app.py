"""A small app behind the real HTTP server, as a process. Its one argument is JSON: see `main`."""

import asyncio
import json
import resource
import socket
import sys
import time

import uvloop
from fastapi import FastAPI, Request, Response
from starlette.requests import ClientDisconnect

from common.http import server
from common.http.connections import DIRECT_SEND
from common.tasks import race
from common.telemetry import logs

LARGE = bytes(range(256)) * (32 << 10)
app = FastAPI()
events = []
finish = {}
this_pass = []


class Held(Response):
    """Answers when told to. A stream writes meanwhile, as the relay does."""

    def __init__(self, name, stream):
        super().__init__()
        self.name, self.stream = name, stream

    async def __call__(self, scope, receive, send):
        async def left():
            while (await receive())["type"] != "http.disconnect":
                pass
            events.append(f"{self.name} left")

        async def answer():
            if not self.stream:
                await finish.setdefault(self.name, asyncio.Event()).wait()
            await send({"type": "http.response.start", "status": 200})
            while self.stream:
                chunk = {"type": "http.response.body", "body": bytes(4096), "more_body": True}
                await scope[DIRECT_SEND](chunk)
                await asyncio.sleep(0)
            return True

        events.append(f"{self.name} started")
        if await race(left(), answer()):
            await send({"type": "http.response.body", "body": b"finished"})


@app.api_route("/hold/{name}", methods=["GET", "POST"])
async def hold(name: str, stream: bool = False):
    return Held(name, stream)


@app.get("/finish/{name}")
async def finish_held(name: str):
    finish.setdefault(name, asyncio.Event()).set()


@app.get("/events")
async def all_events():
    return events


@app.get("/health")
async def health():
    return "ok"


@app.get("/costly")
async def costly():
    """Says how many of its kind have run in this pass of the event loop."""
    this_pass.append(time.sleep(0.02))
    asyncio.get_running_loop().call_soon(this_pass.clear)
    return len(this_pass)


@app.get("/large")
async def large():
    return Response(LARGE)


@app.post("/v1/completions")
async def echo(request: Request):
    try:
        return Response(await request.body())
    except ClientDisconnect:
        return Response(status_code=408)


def main(listener, loop, files, constants):
    logs.start("app")
    if files:
        resource.setrlimit(resource.RLIMIT_NOFILE, (files, files))
    for module in [module for name, module in sys.modules.items() if name.startswith("common.")]:
        for name in constants.keys() & vars(module).keys():
            setattr(module, name, constants[name])
    run = uvloop.run if loop == "uvloop" else asyncio.run
    run(server.serve_http(app, socket.socket(fileno=listener)))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
