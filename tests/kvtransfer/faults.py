"""Ways to break a transport whose processes a test has started."""

import contextlib
import os
import socket
import time
from types import SimpleNamespace

import psutil

from kvtransfer import TransferError, peer, registry


def cut_connections(pid):
    """Cuts each TCP connection between this process and that one, and says how many there were."""
    theirs = {
        (each.raddr.port, each.laddr.port) for each in psutil.Process(pid).net_connections() if each.raddr
    }
    ours = [
        each.fd
        for each in psutil.Process().net_connections()
        if each.raddr and (each.laddr.port, each.raddr.port) in theirs
    ]
    for descriptor in ours:
        with contextlib.suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as connection:
            connection.shutdown(socket.SHUT_RDWR)
    return len(ours)


class Clock:
    """Lets a backend's rest pass at once."""

    def __init__(self, monkeypatch):
        self._skipped = 0
        monkeypatch.setattr(peer, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + self._skipped))

    def skip(self, seconds):
        self._skipped += seconds
        return self._skipped


class Faults:
    """While `failing`, each read on that real backend fails half way, until `most` have."""

    def __init__(self, monkeypatch, name, most=None):
        self.failing, self.failed, self._most = False, 0, most
        factory = registry._factory
        monkeypatch.setattr(
            registry,
            "_factory",
            lambda wanted: self._wrap(factory(wanted)) if wanted == name else factory(wanted),
        )

    def _wrap(self, make):
        def read(connection, pieces):
            connection.read(pieces[: len(pieces) // 2] if self.failing else pieces)
            if self.failing:
                self.failed += 1
                self.failing = self.failed != self._most
                raise TransferError("a fault")

        def open_backend(buffer, options):
            backend = make(buffer, options)

            def connect(address):
                real = backend.connect(address)
                return SimpleNamespace(
                    path=real.path, close=real.close, read=lambda pieces: read(real, pieces)
                )

            facts = {name: getattr(backend, name) for name in ("path", "network", "address", "close")}
            return SimpleNamespace(**facts, connect=connect)

        return open_backend
