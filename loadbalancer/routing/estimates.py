"""What one request would cost on each worker. No I/O."""

from bisect import bisect_left
from itertools import islice
from typing import NamedTuple

from common.messages import Job
from loadbalancer.routing.fleet import Worker
from loadbalancer.routing.prefix_index import PageIndex

HOLDERS = 3  # of one page, that are looked at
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


class Reading(NamedTuple):
    """How one worker would come by a prompt's KV."""

    cached: int  # tokens that it would not compute
    seconds: float  # of computing the rest
    wait: float  # until the first token
    lender: Worker | None = None
    patience: float = 0.0  # how long the loan is worth waiting for

    @property
    def cost(self) -> float:
        """Computing counts twice, since it also delays whoever comes next."""
        return self.wait + self.seconds


class Forecast:
    def __init__(
        self,
        job: Job,
        generated: int,
        names: list[int],
        index: PageIndex,
        targets: Targets,
        *,
        page_size: int,
        among: int,
        turn: int,
        may_borrow: bool,
    ) -> None:
        """`among` are the workers whose caches count. `turn` spreads loans over those that could lend."""
        self._index, self._targets, self._page_size, self._turn = index, targets, page_size, turn
        self.tokens, self._steps = len(job.prompt) + generated, min(job.max_tokens - generated, HORIZON)
        reusable = (job.score_from if job.score_from and not generated else self.tokens) - 1
        self._names, self._pages = names, min(len(names), reusable // page_size)  # that could be reused
        self._deepest = index.deepest(names, among, self._pages)
        holders = self._holders(self._deepest, among) if may_borrow else []
        self._lenders = [worker for worker in holders if not worker.silent]
        self._depths: dict[Worker, int] = {}
        self._readings: dict[Worker, Reading] = {}

    def best_cached(self, among: int) -> list[Worker]:
        """A few of those that hold the most of the prompt."""
        return self._holders(self._index.deepest(self._names, among, self._pages), among)

    def reading(self, worker: Worker) -> Reading:
        if worker not in self._readings:
            self._readings[worker] = self._reading(worker)
        return self._readings[worker]

    def pulling(self, decode: Worker) -> float:
        """The cost of a handoff to that worker, and of the answer there."""
        lacking = self.tokens - self.depth(decode) * self._page_size
        return decode.costs.of_pull(lacking) + self._backlog(decode) + self.writing(decode)

    def writing(self, decode: Worker) -> float:
        step, info = self._step(decode), decode.info
        streams = len(decode.requests) + decode.status.others.sequences + 1
        tokens = decode.load + decode.status.others.tokens + self.tokens
        crowding = max(tokens / info.pool_tokens, streams / info.max_running)
        # With no room it would wait for other answers to end, which no pull that it saves is worth.
        return self._steps * step + (crowding * self._targets.ttft if crowding > 1 else 0.0)

    def keeps(self, decode: Worker, elsewhere: Reading) -> bool:
        """Whether it should compute the prompt itself, though a prefill worker could."""
        status, costs = decode.status, decode.costs
        # Until it has timed a step, nothing says what its streams can bear.
        if decode.silent or not status.costs.knows_streams:
            return False
        here = self.reading(decode)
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

    def _reading(self, worker: Worker) -> Reading:
        costs, tokens, page = worker.costs, self.tokens, self._page_size
        cached, lender, pull, saved = self._promised(worker, self.depth(worker)) * page, None, 0.0, 0.0
        if (lent := self._deepest * page) > cached:
            saved = costs.of_prompt(cached, lent)
            if costs.of_pull(lent - cached) < saved + self._targets.slack:
                for each in self._lenders:
                    if worker.can_pull_from(each):
                        lender, pull, cached = each, costs.of_pull(lent - cached), lent
                        break
        step, chunk = costs.step, None
        if worker.info.role == "decode":
            step = self._step(worker)
            chunk = costs.paced_tokens(step, PAUSE_SHARE * self._targets.itl, tokens)
        steps = -(-(tokens - cached) // min(chunk or tokens, worker.info.chunk_size))
        seconds = costs.of_prompt(cached, tokens) + steps * step
        return Reading(cached, seconds, self._backlog(worker) + pull + seconds, lender, saved)

    def _step(self, decode: Worker) -> float:
        others = decode.status.others
        streams = min(len(decode.requests) + others.sequences + 1, decode.info.max_running)
        context = min(decode.load + others.tokens + self.tokens, decode.info.pool_tokens)
        return decode.costs.of_streams(streams, context)

    def _backlog(self, worker: Worker) -> float:
        return worker.unread_s + worker.status.others.backlog * worker.costs.prompt_token

    def depth(self, worker: Worker) -> int:
        if worker not in self._depths:
            self._depths[worker] = self._index.depth(self._names, worker, self._deepest)
        return self._depths[worker]

    def _promised(self, worker: Worker, depth: int) -> int:
        """With the pages that the prompts ahead of it will have filled."""
        names = self._names
        for _, theirs in islice(reversed(worker.unread.values()), LATEST_PROMPTS):
            if depth < (most := min(self._pages, len(theirs))) and names[depth] == theirs[depth]:
                depth = _shared(names, theirs, most)
        return depth

    def _holders(self, depth: int, among: int) -> list[Worker]:
        if not depth:
            return []
        return list(islice(self._index.holders(self._names[depth - 1], among, self._turn), HOLDERS))


def _shared(ours: list[int], theirs: list[int], most: int) -> int:
    return bisect_left(range(most), True, key=lambda at: ours[at] != theirs[at])
