"""No message shows a password or a key."""

import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from kvbaton.cli.main import build_parser
from tests.support.processes import KVBATON, Server, eventually, free_port

HIDDEN = "hunter2"


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("lb --api_key {0}", "--api_key"),
        ("lb --apikey={0}", "--apikey"),
        ("lb -api-key {0}", "-api-key"),
        ("lb --api-key{0}", "1 other"),
        ("lb --admin_key -x{0}", "--admin_key"),
        ("lb --etcd-password two {0}", "1 other"),
        ("status --cluster-secret {0}", "--cluster-secret"),
        ("--api-key {0} lb", "choose from"),
        ("bench --api-key {0} serve", "choose from"),
        ("lb --no-cluster-secret={0}", "--no-cluster-secret"),
        ("lb --etcd ftp://me:{0}@127.0.0.1", "--etcd"),
        ("lb --etcd http://me:{0},more@127.0.0.1:1", "--etcd"),
        ("lb --etcd http://me:1/{0}@127.0.0.1:1", "%2F"),
        ("lb --decode me:{0}@127.0.0.1:99999", "--decode"),
        ("lb --otlp-endpoint http://127.0.0.1:1?token={0}", "--otlp-endpoint"),
        ("lb --allowed-origins https://me:{0}@a.example", "--allowed-origins"),
        ("bench transfer --connect me:{0}@127.0.0.1", "--connect"),
    ],
)
def test_a_mistyped_command_line_is_not_repeated(line, named, capsys):
    with pytest.raises(SystemExit, match="2"):
        build_parser().parse_args(line.format(HIDDEN).split())
    message = capsys.readouterr().err
    assert named in message
    assert HIDDEN[1:] not in message


class Refuser(BaseHTTPRequestHandler):
    """It repeats the key that it was given, as some hosted APIs do."""

    def do_GET(self):
        self.rfile.read(int(self.headers.get("content-length", 0)))
        self.send_response(403)
        self.end_headers()
        self.wfile.write(json.dumps({"error": f"bad key: {self.headers['authorization']}"}).encode())

    do_POST = do_GET


@pytest.fixture(scope="module")
def refuser():
    with ThreadingHTTPServer(("127.0.0.1", 0), Refuser) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize(
    "line",
    [
        "status --url http://me:{0}@{1}",
        "bench serve --url http://me:{0}@{1} --api-key {0}",
        "lb --port 0 --etcd http://me:a@{0}@{1}",
    ],
)
def test_a_command_that_is_refused_names_the_server_and_no_secret(line, refuser):
    command = [*KVBATON, *line.format(HIDDEN, refuser).split()]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 1
    assert refuser in result.stderr
    assert HIDDEN not in result.stdout + result.stderr
    assert "Basic " not in result.stderr


def test_a_load_balancers_log_and_status_show_no_password(refuser):
    closed = f"127.0.0.1:{free_port()}"
    flags = "--decode", f"http://me:{HIDDEN}@{refuser}", "--etcd", f"http://me:{HIDDEN}@{closed}"
    with Server("lb", *flags, "--log-level", "debug") as lb:
        lb.ready("/health")
        eventually(lambda: refuser in lb.output() and closed in lb.output())
        shown = [
            subprocess.check_output([*KVBATON, "status", "--url", lb.url, *form], text=True)
            for form in ([], ["--json"])
        ]
        assert all(refuser in each for each in shown)
        assert json.loads(shown[1])["unreachable"]
        assert HIDDEN not in "".join([lb.output(), lb.http.get("/cluster").text, *shown])


LIBRARIES = """
import logging, sys, httpx
from kvbaton.launch import process

def body():
    logging.getLogger("httpx").setLevel("INFO")
    logging.getLogger("huggingface_hub").addHandler(logging.StreamHandler())
    logging.getLogger("huggingface_hub").warning("retrying %s", sys.argv[1])
    try:
        httpx.get(sys.argv[1], trust_env=False).raise_for_status()
    except httpx.HTTPError:
        logging.exception("failed")
        raise RuntimeError(sys.argv[1])

process.run("test", body)
"""


def test_libraries_logs_and_tracebacks_show_no_password(refuser):
    command = [sys.executable, "-c", LIBRARIES, f"http://me:{HIDDEN}@{refuser}"]
    output = subprocess.run(command, capture_output=True, text=True).stderr
    assert all(part in output for part in ("retrying", "HTTP Request", "failed", "RuntimeError", refuser))
    assert HIDDEN not in output
