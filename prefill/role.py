"""The prefill role: read prompts in order of arrival, a chunk at a time, and sample one token of each."""

from common.messages import Decode, Prefill, RoleName, Submit
from engine.scheduler.roster import Capacity, Plan, Roster


class PrefillRole:
    name: RoleName = "prefill"

    def refusal(self, submit: Submit, capacity: Capacity) -> str | None:
        tokens = len(submit.job.prompt) + len(submit.output)
        if isinstance(submit.task, Decode) or not (
            isinstance(submit.task, Prefill) or submit.job.max_tokens == len(submit.output) + 1
        ):
            return "a prefill worker samples only one token"
        if tokens > capacity.max_tokens:
            return f"{tokens} tokens do not fit in this worker's {capacity.max_tokens}"
        return None

    def plan(self, roster: Roster) -> Plan:
        plan, budget = Plan([], {}), roster.capacity.chunk_size
        started = iter(list(roster.running))
        # A prompt is admitted only when a step has room for it: by then its forerunners' pages may be hits.
        while budget and len(plan.work) < roster.capacity.max_running:
            sequence = next(started, None)
            if sequence is None:
                sequence = roster.next_waiting()
                # The whole prompt at once, so that decode never holds pages for one that cannot finish.
                if sequence is None or not roster.admit(sequence, sequence.length):
                    break
                plan.admitted.append(sequence)
            plan.work[sequence] = min(sequence.pending, budget)
            budget -= plan.work[sequence]
        return plan
