"""What a decode step runs: one token for every stream, and prompts in the time that is left."""

from common.messages import Pace
from engine.scheduler.role import Plan
from engine.scheduler.roster import Roster
from engine.scheduler.sequence import Sequence


def plan(roster: Roster, pace: Pace | None) -> Plan:
    _make_room(roster)
    admitted = _admit(roster)
    # Single tokens go first, where kernels expect them, and no prompt can crowd them out.
    work = {each: 1 for each in roster.running if each.length - each.computed == 1}
    if len(work) < len(roster.running):
        prompts = [each for each in roster.running if each not in work]
        budget = roster.info.chunk_size
        if work and pace:
            step = pace.costs.of_streams(len(work), sum(each.length for each in work))
            context = max(min(each.length, each.computed + budget) for each in prompts)
            pause = (pace.pause - roster.handicap.waited) / roster.handicap.slowdown
            budget = min(budget, pace.costs.paced_tokens(step, pause, context))
        for sequence in prompts:
            if budget:
                work[sequence] = min(sequence.pending, budget)
                budget -= work[sequence]
    return admitted, work


def _make_room(roster: Roster) -> None:
    """When pages run out the newest stream gives way, so the oldest always finishes."""
    page = roster.page_size
    for sequence in [each for each in roster.running if each.length > len(each.pages) * page]:
        while sequence in roster.running and not roster.grow(sequence):
            roster.preempt(next(reversed(roster.running)))


def _admit(roster: Roster) -> list[Sequence]:
    """Strictly in order, so that short requests cannot starve a long one."""
    admitted: list[Sequence] = []
    if not roster.waiting:
        return admitted
    backlog = sum(sequence.pending for sequence in roster.running if sequence.pending > 1)
    while (active := len(roster.running) + len(roster.pulling)) < roster.info.max_running and (
        sequence := roster.next_waiting()
    ):
        if not sequence.needs_pull and backlog >= roster.info.chunk_size:
            break
        # Room for its first token, and a page more for each stream that is here already.
        if not roster.admit(sequence, sequence.length + 1, spare=active):
            break
        admitted.append(sequence)
        backlog += 0 if sequence.needs_pull else sequence.pending
    return admitted
