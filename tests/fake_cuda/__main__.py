"""Prints a case's faults, and what the named steps ask of the card."""

import sys
from collections import Counter

from tests.fake_cuda.cases import CASES
from tests.fake_cuda.gpu import starved
from tests.fake_cuda.worker import serve

name, *shown = sys.argv[1:]
record = serve({case.name: case for case in CASES}[name])
for step, runs in record.steps.items():
    for events in runs:
        print(f"{step}:", dict(Counter(event.did.name.lower() for event in events)))
        for event in events if step in shown else ():
            print(f"  {event}", *(f"    {each}" for each in event.recorded), sep="\n")
print(f"{len(record.variants)} variants on {len({each.path for each in record.variants})} paths")
for step, runs in record.steps.items():
    for event in dict.fromkeys(repr(each) for events in runs for each in starved(events, record.case.card)):
        print(f"starved in {step}: {event}")
print(*record.faults, sep="\n")
