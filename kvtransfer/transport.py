"""Lets peers read one buffer, and reads theirs into it. Nothing here writes to a peer."""

import logging
import secrets
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Self

from kvtransfer import cuda, hardware
from kvtransfer.backend import Options, Piece, TransferError
from kvtransfer.buffers import Buffer
from kvtransfer.doubts import Doubts
from kvtransfer.endpoint import VERSION, Endpoint, decode_endpoint
from kvtransfer.peer import Peer
from kvtransfer.registry import open_backends

log = logging.getLogger(__name__)


class Transport:
    """Call it from one thread. Reads run on threads of its own."""

    def __init__(
        self,
        buffer: Buffer,
        backend: str = "auto",
        *,
        host: str = "127.0.0.1",
        advertise_host: str | None = None,
        port: int = 0,
        ib_device: str | None = None,
        require_rdma: bool = False,
        timeout: float = 10.0,
        secret: bytes = b"",
        may_serve: Callable[[list[tuple[int, int]]], bool] | None = None,
    ) -> None:
        if buffer.gpu is not None:
            cuda.use(buffer.gpu)  # the libraries register memory on this thread
        self.cards = hardware.choose_cards(ib_device, None if buffer.gpu is None else cuda.bus_id(buffer.gpu))
        options = Options(
            instance=secrets.token_hex(16),
            host=host,
            advertise_host=advertise_host or host,
            port=port,
            cards=tuple(card.name for card in self.cards),
            timeout=timeout,
            secret=secret,
            may_serve=may_serve,
        )
        opened = open_backends(
            backend, buffer, options, require_rdma=require_rdma, expect_rdma=bool(ib_device)
        )
        self._buffer, self._timeout, self._doubts = buffer, timeout, Doubts(buffer.gpu)
        self._backends = {f"{name} {each.network}".strip(): each for name, each in opened.items()}
        self._peers: dict[bytes, Peer] = {}
        self._unfinished: set[Future[None]] = set()
        self.paths = [each.path for each in opened.values()]
        self.networks = frozenset(self._backends)
        addresses = {network: each.address for network, each in self._backends.items()}
        self.endpoint = Endpoint(VERSION, options.instance, buffer.size, addresses).encode()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def read(self, peer: bytes, pieces: list[Piece]) -> Future[None]:
        """Starts a read, and returns at once.

        The future ends, with or without a TransferError, only when no more bytes can land. Until then the
        pieces' memory is not yours to reuse, however long that takes. It cannot be cancelled.
        """
        future: Future[None] = Future()
        future.set_running_or_notify_cancel()
        try:
            if peer not in self._peers:
                self._peers[peer] = Peer(
                    decode_endpoint(peer), self._backends, self._doubts, self._timeout, self._buffer.gpu
                )
            sizes = self._peers[peer].endpoint.size, self._buffer.size
            for remote, local, size in pieces:
                if remote < 0 or local < 0 or size < 0 or remote + size > sizes[0] or local + size > sizes[1]:
                    raise TransferError(f"{Piece(remote, local, size)} lies outside buffers of {sizes} bytes")
        except TransferError as error:
            future.set_exception(error)
            return future
        self._unfinished.add(future)
        future.add_done_callback(self._unfinished.discard)
        self._peers[peer].submit([piece for piece in pieces if piece.size], future)
        return future

    def path(self, peer: bytes) -> str | None:
        """What carried this peer's latest good read. None until the first has connected."""
        return self._peers[peer].path if peer in self._peers else None

    def report_corrupt(self, peer: bytes) -> None:
        """Says that a finished read brought wrong bytes. It counts as a failed read on `path(peer)`."""
        if peer in self._peers:
            self._peers[peer].report_corrupt()

    def forget(self, peer: bytes) -> None:
        """Frees what is kept for a peer, once its reads have ended."""
        if peer in self._peers:
            self._peers.pop(peer).close()

    def close(self) -> None:
        """Stops serving. If a read has not ended within the time-out, all that it needs stays in place."""
        peers, self._peers = self._peers, {}
        for peer in peers.values():
            peer.close()
        if wait(list(self._unfinished), self._timeout).not_done:
            log.warning("closed with reads unfinished, so the buffer stays registered")
            _never_freed.append(self)
            return
        for peer in peers.values():
            peer.join()
        while self._backends:
            self._backends.popitem()[1].close()


_never_freed: list[Transport] = []
