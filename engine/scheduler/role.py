"""What prefill/ and decode/ supply: a policy, and their half of a request's life."""

from abc import ABC, abstractmethod

from common.messages import RoleName, Token
from engine.scheduler.lifecycle import Lifecycle
from engine.scheduler.sequence import Sequence
from engine.scheduler.step import Kind, Samples
from kvtransfer.pulls import Commit

Work = dict[Sequence, int]  # how many tokens of each a step computes
Plan = tuple[list[Sequence], Work]  # with those that have just been given their pages


class Role(ABC):
    name: RoleName

    def __init__(self, life: Lifecycle) -> None:
        self.life, self.roster = life, life.roster

    @abstractmethod
    def refusal(self, sequence: Sequence) -> str | None:
        """Why this role could never finish it, if it could not."""

    @abstractmethod
    def plan(self, now: float) -> Work:
        """Called between steps, or during one of streams alone once all have room to go on."""

    @abstractmethod
    def stepped(self, sequence: Sequence, kind: Kind, samples: Samples, now: float) -> list[Token]:
        """One of its spans has been computed. Returns the tokens for its load balancer."""

    # Only decode has these in its half.

    def claim(self, sequence: Sequence, source: str, now: float) -> None:  # noqa: B027
        """It has arrived, and that source holds its KV."""

    def commit(self, sequence: Sequence, commit: Commit) -> None:  # noqa: B027
        """Its pull has ended well."""

    def migrate(self, sequence: Sequence) -> None:  # noqa: B027
        """Its load balancer wants it on another worker."""
