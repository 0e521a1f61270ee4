"""One rank's part in handoffs: it reads its own heads of pages, and lets peers read the pages on offer."""

import asyncio
import threading
from concurrent.futures import Future
from time import monotonic

from common.settings import WorkerSettings
from common.telemetry.timeline import trace
from engine.cache.layout import HeadRun
from engine.kernels.choose import choose_kernels
from engine.parallel.shard import Shard, divides_kv
from engine.runner.checksums import Checker
from engine.runner.loading import Loaded
from engine.worker.rank_messages import Carried, Exposed, Forget, Notice, RankRead, RankReadEnded
from engine.worker.transports import open_transport
from kvtransfer import Piece, TransferError, pieces
from kvtransfer.backend import Range

LATE_NEWS_S = 2.0  # a peer can hear of an offer from rank 0 before this rank does


class Mover:
    def __init__(self, settings: WorkerSettings, shard: Shard, loaded: Loaded, host: str) -> None:
        self._shard, self._layout = shard, loaded.layout
        self._page_bytes = loaded.layout.per_rank(shard.size).page_bytes
        self._holds = [0] * len(loaded.runner.pool)  # how many offer each page
        self._changed = threading.Condition()
        model, pool = loaded.runner.model, loaded.runner.pool
        # Without a team of threads, which would take the cores from the steps.
        kernels = choose_kernels(model.kernels.name, pool.device, model.dtype, threads=1)
        self._checker = Checker(kernels, pool, shard, loaded.layout.kv_heads)
        self.kv_heads = loaded.layout.kv_heads
        self.transport = open_transport(settings, shard.rank, loaded.buffer, host, self._on_offer)

    async def read(self, read: RankRead) -> RankReadEnded:
        """Returns only once no more bytes can land, even if one read fails early."""
        size = len(read.endpoints)
        if not divides_kv(self._layout.kv_heads, size):
            return RankReadEnded(read.id, [Carried(None, 0, f"a source cannot have {size} ranks")], [])
        copies = [(run, self._copy_heads(read, run)) for run in self._layout.head_runs(self._shard, size)]
        reads = [await self._carried(read, run, copy) for run, copy in copies]
        failed = any(each.error for each in reads)
        return RankReadEnded(read.id, reads, [] if failed else await self._checker.parts(read.local))

    def note(self, notice: Notice) -> None:
        if isinstance(notice, Exposed):
            with self._changed:
                for page in notice.pages:
                    self._holds[page] += notice.change
                self._changed.notify_all()
        else:
            act = self.transport.forget if isinstance(notice, Forget) else self.transport.report_corrupt
            for endpoint in notice.endpoints:
                act(endpoint)

    def _copy_heads(self, read: RankRead, run: HeadRun) -> Future[None]:
        theirs, ours = self._layout.per_rank(len(read.endpoints)).page_bytes, self._page_bytes
        if theirs == ours:
            wanted = pieces(read.remote, read.local, ours)
        else:
            pages = zip(read.remote, read.local, strict=True)
            wanted = [
                Piece(far * theirs + run.remote, near * ours + run.local, run.size) for far, near in pages
            ]
        started, copy = monotonic(), self.transport.read(read.endpoints[run.rank], wanted)
        copy.add_done_callback(lambda _: trace("copy", started, pieces=len(wanted)))
        return copy

    async def _carried(self, read: RankRead, run: HeadRun, copy: Future[None]) -> Carried:
        endpoint, failure = read.endpoints[run.rank], None
        try:
            await asyncio.wrap_future(copy)
        except TransferError as error:
            failure = str(error)
        return Carried(self.transport.path(endpoint), run.size * len(read.local), failure)

    def _on_offer(self, ranges: list[Range]) -> bool:
        """Called on the transport's threads."""
        page = self._page_bytes

        def offered() -> bool:
            return all(all(self._holds[at // page : -(-(at + size) // page)]) for at, size in ranges)

        with self._changed:
            return self._changed.wait_for(offered, LATE_NEWS_S if self._shard.rank else 0)
