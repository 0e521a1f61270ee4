"""The connections to the workers that this one pulls from."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass

from common.links import Link
from common.messages import Peer
from common.tasks import Background
from engine.runner.checksums import join
from engine.worker.followers import Followers
from engine.worker.mover import Mover
from engine.worker.rank_messages import Carried, Distrust, Forget, RankRead
from kvtransfer.protocol import ToReceiver
from kvtransfer.pulls import Ask, Corrupted, Read

log = logging.getLogger(__name__)


@dataclass
class _Source:
    link: Link
    endpoints: list[bytes]
    receiving: asyncio.Task[None]
    breaking: asyncio.Task[None]
    sending: bool = False  # a message may not have left yet
    was_read: bool = False  # even in vain: the transport remembers which backends have failed


class SourceLinks:
    def __init__(
        self,
        mover: Mover,
        followers: Followers,
        secret: str | None,
        tasks: Background,
        deliver: Callable[[ToReceiver], None],
    ) -> None:
        self._mover, self._followers, self._secret = mover, followers, secret
        self._tasks, self._deliver = tasks, deliver
        self._sources: dict[str, _Source] = {}
        self.paths: dict[str, str] = {}

    def connect(self, peer: Peer) -> None:
        """Raises ConnectionError if the peer's address is of no use."""
        if peer.id not in self._sources:
            link = Link(peer.control, ToReceiver, self._secret)
            receiving, breaking = map(self._tasks.start, (link.serve(self._deliver), link.broken()))
            self._sources[peer.id] = _Source(link, peer.transports, receiving, breaking)

    def ask(self, ask: Ask) -> None:
        source = self._sources[ask.source]
        source.link.send(ask.message)
        source.sending = True

    async def read(self, read: Read) -> tuple[list[Carried], list[list[int]] | str]:
        """Returns once the read has ended on every rank, with an error or the checksums of what landed."""
        source = self._sources[read.source]
        order, source.was_read = RankRead(read.id, source.endpoints, read.remote, read.local), True
        theirs, ours = await asyncio.gather(self._followers.read(order), self._mover.read(order))
        reads = [each for rank in (ours, *theirs) for each in rank.reads]
        if error := next((each.error for each in reads if each.error), None):
            return reads, error
        path = ",".join(sorted({each.path for each in reads if each.path}))
        if path != self.paths.get(read.source):
            self.paths[read.source] = path
            log.info("KV from %s comes over %s", read.source, path)
        return reads, join([rank.checksums for rank in (ours, *theirs)], self._mover.kv_heads)

    def corrupted(self, news: Corrupted) -> None:
        endpoints = self._sources[news.source].endpoints
        self._mover.distrust(endpoints)
        self._followers.tell(Distrust(endpoints))
        log.error(
            "KV from %s over %s failed its checksum in %d pages, so it is computed again. "
            "If this repeats, check the cards, drivers and memory of both machines.",
            news.source, self.paths.get(news.source), news.pages,
        )  # fmt: skip

    def prune(self, in_use: Callable[[str], bool]) -> None:
        """Lets go of sources that are gone or were never read. A mapping would keep a dead pool alive."""
        for name, source in list(self._sources.items()):
            sending, source.sending = source.sending, False
            if not (sending or in_use(name)) and (source.breaking.done() or not source.was_read):
                del self._sources[name]
                self.paths.pop(name, None)
                source.receiving.cancel()
                source.breaking.cancel()
                source.link.close()
                self._mover.forget(source.endpoints)
                self._followers.tell(Forget(source.endpoints))
