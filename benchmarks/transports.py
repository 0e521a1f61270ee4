"""Times each backend beside its yardstick, in turns, on the handoff of a 1,024-token prompt."""

import argparse
import secrets
import statistics
import time
from collections.abc import Callable

import msgspec
import numpy as np
from rich.console import Console
from rich.table import Table

from kvtransfer import Buffer, Options, Piece, pieces
from kvtransfer.backends import mooncake, nixl
from kvtransfer.bench.reader import Reader, local_source
from kvtransfer.bench.session import Side
from kvtransfer.endpoint import decode_endpoint

PAGES = 64
PAGE_BYTES = {"SmolLM2-135M": 368_640, "Llama 3 8B": 2 << 20}
TARGETS = {"tcp": 0.9, "shm": 0.85, "mooncake": 0.95, "nixl": 0.95}
Move = Callable[[], object]


def options() -> Options:
    host = "127.0.0.1"
    return Options(
        instance=secrets.token_hex(16), host=host, advertise_host=host, port=0, cards=(), timeout=10
    )


def bare_mooncake(buffer: Buffer, address: bytes, read: list[Piece]) -> Move:
    """One blocking call for the whole read."""
    peer, (engine, _) = (
        msgspec.msgpack.decode(address, type=mooncake.Address),
        mooncake.start_engine(buffer, options()),
    )
    ours, theirs = (
        [buffer.address + piece.local for piece in read],
        [peer.base + piece.remote for piece in read],
    )
    sizes = [piece.size for piece in read]
    return lambda: engine.batch_transfer_sync_read(f"{peer.host}:{peer.port}", ours, theirs, sizes)


def bare_nixl(buffer: Buffer, address: bytes, read: list[Piece]) -> Move:
    """Descriptors prepared once, and a spinning wait."""
    peer, (library, agent, _) = (
        msgspec.msgpack.decode(address, type=nixl.Address),
        nixl.start_agent(buffer, options()),
    )
    name, kind, indices = agent.loadRemoteMD(peer.metadata).decode(), library.DRAM_SEG, list(range(len(read)))
    ours = library.nixlXferDList(kind, [(buffer.address + piece.local, piece.size, 0) for piece in read])
    theirs = library.nixlXferDList(kind, [(peer.base + piece.remote, piece.size, 0) for piece in read])
    sides = agent.prepXferDlist(library.NIXL_INIT_AGENT, ours), agent.prepXferDlist(name, theirs)

    def move() -> None:
        request = agent.makeXferReq(library.NIXL_READ, sides[0], indices, sides[1], indices)
        status = agent.postXferReq(request)
        while status == library.NIXL_IN_PROG:
            status = agent.getXferStatus(request)
        agent.releaseXferReq(request)

    return move


def compare(backend: str, page_bytes: int, rounds: int) -> tuple[str, str, float, float]:
    """The path and the yardstick, and their GB/s."""
    size, rng = PAGES * page_bytes, np.random.default_rng(0)
    read = pieces(rng.permutation(PAGES).tolist(), rng.permutation(PAGES).tolist(), page_bytes)
    with local_source(Side()) as connection:
        reader = Reader(connection, Side(), backend, size)
        reader.transport.read(reader.peer, read).result()
        buffer, expected = reader.buffer, reader.buffer.array.copy()
        path = reader.transport.path(reader.peer) or backend

        def timed(move: Move) -> float:
            buffer.array[:] = 0
            start = time.perf_counter()
            move()
            seconds = time.perf_counter() - start
            assert np.array_equal(buffer.array, expected)
            return seconds

        if backend in ("mooncake", "nixl"):
            [address] = decode_endpoint(reader.peer).addresses.values()
            bare = (bare_mooncake if backend == "mooncake" else bare_nixl)(buffer, address, read)
            name, yardstick = "bare library", lambda: timed(bare)
        else:
            name, yardstick = reader.limit(path, size)
        turns = [
            (timed(lambda: reader.transport.read(reader.peer, read).result()), yardstick())
            for _ in range(rounds + 1)
        ]
    ours, theirs = (size / statistics.median(times) / 1e9 for times in zip(*turns[1:], strict=True))
    return path, name, ours, theirs


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", nargs="+", default=list(TARGETS), choices=TARGETS)
    parser.add_argument("--rounds", type=int, default=61)
    given = parser.parse_args()
    table, met = Table("pages of", "path", "GB/s", "yardstick", "GB/s", "ratio", "target"), True
    for backend in given.backend:
        for model, page_bytes in PAGE_BYTES.items():
            path, name, ours, theirs = compare(backend, page_bytes, given.rounds)
            ratio, target = ours / theirs, TARGETS[backend]
            table.add_row(model, path, f"{ours:.2f}", name, f"{theirs:.2f}", f"{ratio:.0%}", f"{target:.0%}")
            met &= ratio >= target
    Console().print(table)
    return 0 if met else 1


if __name__ == "__main__":
    raise SystemExit(main())
