import shutil
import socket
import subprocess

import pytest

from tests.support.processes import eventually, free_port

PASSWORD = "hunter2"


class RedisServer:
    """A real Redis on loopback, which keeps nothing on disk."""

    def __init__(self):
        if shutil.which("redis-server") is None:
            pytest.skip("Redis is not installed (Debian: redis-server)")
        self.port = free_port()
        self.url = f"redis://:{PASSWORD}@127.0.0.1:{self.port}/1"

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        flags = "--bind", "127.0.0.1", "--port", str(self.port), "--requirepass", PASSWORD, "--save", ""
        self.process = subprocess.Popen(["redis-server", *flags], stdout=subprocess.DEVNULL)
        eventually(self._listens)

    def stop(self):
        self.process.kill()
        self.process.wait()

    def _listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0
