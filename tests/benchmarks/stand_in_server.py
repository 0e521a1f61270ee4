"""Stands in for a peer of `make bench`. It answers at once, and writes down who was running meanwhile."""

import json
import os
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil

NAME, FAILS_AT, DIARY, PORT = sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]), int(sys.argv[-1])


def state(process):
    """A signal takes effect only when its process next gets a core."""
    deadline = time.monotonic() + 5
    while (status := process.status()) != psutil.STATUS_STOPPED and time.monotonic() < deadline:
        time.sleep(0.01)
    return status


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        inputs, outputs = len(body["prompt"].split()), body["max_tokens"]
        if inputs == FAILS_AT:
            return self.send_error(500)
        pids = {json.loads(line)["pid"] for line in DIARY.read_text().splitlines()} - {os.getpid()}
        others = [state(psutil.Process(pid)) for pid in pids if psutil.pid_exists(pid)]
        entry = {"name": NAME, "pid": os.getpid(), "tokens": [inputs, outputs], "others": others}
        with DIARY.open("a") as diary:
            diary.write(json.dumps(entry) + "\n")
        usage = {"prompt_tokens": inputs, "completion_tokens": outputs}
        events = [{"choices": [{"text": " a"}]}] * outputs
        events.append({"choices": [{"text": "", "finish_reason": "length"}], "usage": usage})
        self.send_response(200)
        self.end_headers()
        self.wfile.write(
            "".join(f"data: {each}\n\n" for each in [*map(json.dumps, events), "[DONE]"]).encode()
        )


ThreadingHTTPServer.request_queue_size = 64
ThreadingHTTPServer(("127.0.0.1", PORT), Handler).serve_forever()
