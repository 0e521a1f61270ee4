"""Which prompts a step prefills: in order of arrival, a chunk at a time."""

from engine.scheduler.role import Plan, Work
from engine.scheduler.roster import Roster


def plan(roster: Roster) -> Plan:
    admitted, work = [], Work()
    started, budget = iter(list(roster.running)), roster.info.chunk_size
    # A prompt is admitted only when a step has room for it: by then its forerunners' pages may be hits.
    while budget and len(work) < roster.info.max_running:
        sequence = next(started, None)
        if sequence is None:
            sequence = roster.next_waiting()
            # The whole prompt at once, so that decode never reserves pages for one that cannot finish.
            if sequence is None or not roster.admit(sequence, sequence.length):
                break
            admitted.append(sequence)
        work[sequence] = min(sequence.pending, budget)
        budget -= work[sequence]
    return admitted, work
