"""What the dispatcher keeps for a client's request, for each of its prompts, and for each choice."""

from dataclasses import dataclass, field

from common.messages import Job, Token, WorkerInfo
from loadbalancer.errors import ApiError
from loadbalancer.routing.fleet import Worker
from loadbalancer.routing.placement import Duplicate


class WeightsChanged(ApiError):
    """Only other weights serve the model now. Start the whole reply over, from its text."""

    def __init__(self) -> None:
        message = "the last worker with this request's weights is gone, and others serve. Send it again."
        super().__init__(503, message, code="weights_changed")


@dataclass(eq=False, slots=True)
class ReplyState:
    """All of it comes from one fingerprint, which may change until the first token."""

    fingerprint: str
    asked: WorkerInfo  # whose model was asked for, and whose tokenizer made the prompts
    buffered: bool  # its client sees nothing before the end, so it could be started over at any time
    begun: bool = False


@dataclass(eq=False, slots=True)
class SharedPrompt:
    """Its choices share it, and a worker is sent it only once."""

    name: str  # under which workers keep it; empty if it has one choice
    unfinished: int  # choices
    names: list[int]  # of its pages, if the policy goes by them
    named_for: str  # a fingerprint
    sent_to: dict[Worker, bool] = field(default_factory=dict)  # and whether each surely has it


@dataclass(eq=False)
class Flight:
    job: Job
    reply: ReplyState
    prompt: SharedPrompt
    output: list[int] = field(default_factory=list)
    cached_tokens: int | None = None
    failures: int = 0  # in a row without progress
    failed_at: int = 0  # how long the output was at the last of them
    # The rest belongs to the current attempt.
    attempt: int = 0
    fingerprint: str = ""
    flushed: bool = False  # the caches, since it began
    first_position: int = 0
    choices: list["Flight"] = field(default_factory=list)  # its prompt's choices, if they share this attempt
    prefill: Worker | None = None  # or the decode worker that it migrates from; until the KV is committed
    decode: Worker | None = None
    target: Worker | None = None  # where a place is kept for it, from a Migrate until its answer
    duplicate: Duplicate | None = None
    early: dict[int, Token] = field(default_factory=dict)  # decode's second token can beat prefill's first
    loads: dict[Worker, int] = field(default_factory=dict)
    # Who was sent it, and the `heard` that shows it was alive to get it: one more, if it was silent then.
    sent: dict[Worker, int] = field(default_factory=dict)

    @property
    def workers(self) -> list[Worker]:
        return [worker for worker in (self.prefill, self.decode, self.target) if worker]

    def names(self, fingerprint: str) -> list[int]:
        """Empty for other weights: to hash a long prompt again would stall every stream."""
        return self.prompt.names if fingerprint == self.prompt.named_for else []

    def may_have_killed(self, worker: Worker) -> bool:
        return worker in self.sent and worker.heard >= self.sent[worker]

    def assign(self, worker: Worker) -> None:
        tokens = worker.queued[self.job.id] = len(self.job.prompt) + len(self.output)
        worker.requests[self.job.id] = None
        self.set_load(worker, tokens)

    def set_load(self, worker: Worker, tokens: int) -> None:
        worker.load += tokens - self.loads.get(worker, 0)
        self.loads[worker] = tokens

    def leave_workers(self) -> None:
        for worker in self.workers:
            self.set_load(worker, 0)
            worker.queued.pop(self.job.id, None)
            worker.requests.pop(self.job.id, None)
            worker.prefill_done(self.job.id)
        self.prefill = self.decode = self.target = None
        self.sent.clear()
        self.early.clear()
        self.loads.clear()
