"""What one request would cost on each worker. No I/O."""

from bisect import bisect_left
from itertools import islice
from typing import NamedTuple

from common.messages import Job
from loadbalancer.routing.fleet import Worker
from loadbalancer.routing.prefix_index import PrefixIndex

SOURCES = 3  # of one page, that are looked at
LATEST_PROMPTS = 16  # in a worker's queue, that are looked at for a shared prefix
HORIZON = 32  # steps of an answer, that are weighed against pulling its prompt
PAUSE_SHARE = 0.8  # of the target; the rest is for streams that join later, and for error
SHORT_SHARE = 0.25  # of a chunk: no more is short, whatever costs that were fitted on less may say
SLACK_SHARE = 0.01  # of the first token's target: a delay that nobody notices


class Targets(NamedTuple):
    ttft: float = 2.0
    itl: float = 0.2

    @property
    def slack(self) -> float:
        return SLACK_SHARE * self.ttft


class PrefillEstimate(NamedTuple):
    """How one worker would come by a prompt's KV."""

    cached: int  # tokens that it would not compute
    seconds: float  # of computing the rest
    wait: float  # until the first token
    fetch_from: Worker | None = None
    patience: float = 0.0  # how long the prefix fetch is worth waiting for

    @property
    def cost(self) -> float:
        """Computing counts twice, since it also delays whoever comes next."""
        return self.wait + self.seconds


class Estimates:
    def __init__(
        self,
        job: Job,
        generated: int,
        names: list[int],
        index: PrefixIndex,
        targets: Targets,
        *,
        page_size: int,
        among: int,
        turn: int,
        may_fetch: bool,
    ) -> None:
        """`among` are the workers whose caches count. `turn` spreads prefix fetches over their sources."""
        self._index, self._targets, self._page_size, self._turn = index, targets, page_size, turn
        self.tokens, self._steps = len(job.prompt) + generated, min(job.max_tokens - generated, HORIZON)
        reusable = (job.score_from if job.score_from and not generated else self.tokens) - 1
        self._names, self._pages = names, min(len(names), reusable // page_size)  # that could be reused
        self._deepest = index.deepest(names, among, self._pages)
        cached_on = self._cached_on(self._deepest, among) if may_fetch else []
        self._sources = [worker for worker in cached_on if not worker.silent]
        self._depths: dict[Worker, int] = {}
        self._prefills: dict[Worker, PrefillEstimate] = {}

    def best_cached(self, among: int) -> list[Worker]:
        """A few of those that have cached the most of the prompt."""
        return self._cached_on(self._index.deepest(self._names, among, self._pages), among)

    def prefill(self, worker: Worker) -> PrefillEstimate:
        if worker not in self._prefills:
            self._prefills[worker] = self._prefill(worker)
        return self._prefills[worker]

    def handoff_cost(self, decode: Worker) -> float:
        """The cost of a handoff to that worker, and of the answer there."""
        lacking = self.tokens - self.depth(decode) * self._page_size
        return decode.costs.of_pull(lacking) + self._backlog(decode) + self.decode_cost(decode)

    def decode_cost(self, decode: Worker) -> float:
        step, info = self._step(decode), decode.info
        streams = len(decode.requests) + decode.status.others.sequences + 1
        tokens = decode.load + decode.status.others.tokens + self.tokens
        crowding = max(tokens / info.pool_tokens, streams / info.max_running)
        # With no room it would wait for other answers to end, which no pull that it saves is worth.
        return self._steps * step + (crowding * self._targets.ttft if crowding > 1 else 0.0)

    def should_prefill(self, decode: Worker, elsewhere: PrefillEstimate) -> bool:
        """Whether it should compute the prompt itself, though a prefill worker could."""
        status, costs = decode.status, decode.costs
        # Until it has timed a step, nothing says what its streams can bear.
        if decode.silent or not status.costs.knows_streams:
            return False
        here = self.prefill(decode)
        if here.cached < elsewhere.cached or here.wait > max(self._targets.ttft, elsewhere.wait):
            return False
        if not (decode.requests or status.others.sequences):
            return True
        step, backlog = self._step(decode), self._backlog(decode)
        rest, work = self.tokens - here.cached, backlog + costs.of_prompt(here.cached, self.tokens)
        # Short: what is left of a page, or no more than a step and the handoff that it saves.
        quick = work <= step + costs.of_pull(rest) and rest <= SHORT_SHARE * decode.info.chunk_size
        short = rest <= self._page_size or quick
        return short and step + work <= PAUSE_SHARE * self._targets.itl

    def _prefill(self, worker: Worker) -> PrefillEstimate:
        costs, tokens, page = worker.costs, self.tokens, self._page_size
        cached, fetch_from, pull, saved = self._promised(worker, self.depth(worker)) * page, None, 0.0, 0.0
        if (fetchable := self._deepest * page) > cached:
            saved = costs.of_prompt(cached, fetchable)
            if costs.of_pull(fetchable - cached) < saved + self._targets.slack:
                for each in self._sources:
                    if worker.can_pull_from(each):
                        fetch_from, pull, cached = each, costs.of_pull(fetchable - cached), fetchable
                        break
        step, chunk = costs.step, None
        if worker.info.role == "decode":
            step = self._step(worker)
            chunk = costs.paced_tokens(step, PAUSE_SHARE * self._targets.itl, tokens)
        steps = -(-(tokens - cached) // min(chunk or tokens, worker.info.chunk_size))
        seconds = costs.of_prompt(cached, tokens) + steps * step
        return PrefillEstimate(cached, seconds, self._backlog(worker) + pull + seconds, fetch_from, saved)

    def _step(self, decode: Worker) -> float:
        others = decode.status.others
        streams = min(len(decode.requests) + others.sequences + 1, decode.info.max_running)
        context = min(decode.load + others.tokens + self.tokens, decode.info.pool_tokens)
        return decode.costs.of_streams(streams, context)

    def _backlog(self, worker: Worker) -> float:
        return worker.backlog_s + worker.status.others.backlog * worker.costs.prompt_token

    def depth(self, worker: Worker) -> int:
        if worker not in self._depths:
            self._depths[worker] = self._index.depth(self._names, worker, self._deepest)
        return self._depths[worker]

    def _promised(self, worker: Worker, depth: int) -> int:
        """With the pages that the prompts ahead of it will have filled."""
        names = self._names
        for _, theirs in islice(reversed(worker.pending.values()), LATEST_PROMPTS):
            if depth < (most := min(self._pages, len(theirs))) and names[depth] == theirs[depth]:
                depth = _shared(names, theirs, most)
        return depth

    def _cached_on(self, depth: int, among: int) -> list[Worker]:
        if not depth:
            return []
        return list(islice(self._index.cached_on(self._names[depth - 1], among, self._turn), SOURCES))


def _shared(ours: list[int], theirs: list[int], most: int) -> int:
    return bisect_left(range(most), True, key=lambda at: ours[at] != theirs[at])
