"""From a Submit to a sequence, or to the reason why there can be none. No I/O."""

from typing import NamedTuple

from msgspec.structs import replace

from common.cache_key import CacheKey
from common.fingerprint import KVFingerprint
from common.messages import Job, Submit
from engine.scheduler.prompt import Prompt
from engine.scheduler.roster import Capacity, Role
from engine.scheduler.sequence import Sequence


class Identity(NamedTuple):
    worker: str
    fingerprint: str
    vocab_size: int
    page_bytes: int
    kv: KVFingerprint


class Intake:
    def __init__(self, identity: Identity, capacity: Capacity) -> None:
        self._identity, self._capacity = identity, capacity
        self.kept: dict[bytes, dict[str, Prompt]] = {}  # by link, and by the name that its owner gave it

    def keep(self, link: bytes, submit: Submit) -> None:
        """Also for a Submit that is refused, since those behind it count on its prompt."""
        if submit.prompt_name and submit.job.prompt:
            self.kept.setdefault(link, {})[submit.prompt_name] = self._prompt(submit.job)

    def drop(self, link: bytes, name: str) -> None:
        if self.kept.get(link, {}).pop(name, None) and not self.kept[link]:
            del self.kept[link]

    def accept(self, link: bytes, submit: Submit, role: Role) -> Sequence | str:
        self.keep(link, submit)
        if not submit.prompt_name:
            prompt = self._prompt(submit.job)
        elif kept := self.kept.get(link, {}).get(submit.prompt_name):
            prompt, submit = kept, replace(submit, job=replace(submit.job, prompt=kept.tokens))
        else:
            return "its prompt was dropped when the load balancer fell silent"
        job = submit.job
        if not job.prompt or len(submit.output) >= job.max_tokens:
            return "there is nothing to read or nothing to write"
        if not self._knows(prompt, [*submit.output, *job.sampling.logit_bias]):
            return "a token is outside the vocabulary"
        return role.refusal(submit, self._capacity) or Sequence(
            submit, prompt, link, self._identity.fingerprint
        )

    def _prompt(self, job: Job) -> Prompt:
        return Prompt(job.prompt, CacheKey(self._identity.kv, job.cache_salt))

    def _knows(self, prompt: Prompt, others: list[int]) -> bool:
        try:
            return (
                min(others, default=0) >= 0 and max([*others, *prompt.distinct]) < self._identity.vocab_size
            )
        except OverflowError:
            return False
