"""Plays a range of seeds, or replays one with its trace. See docs/internals/simulator.md."""

import argparse
import sys
import traceback
from collections import Counter

from tests.simulator.scenario import play


def main(argv=None):
    parser = argparse.ArgumentParser(prog="make simulate", description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed (default: 0)")
    parser.add_argument("--seeds", type=int, default=100_000, help="how many to play (default: 100000)")
    parser.add_argument("--replay", type=int, metavar="SEED", help="play only this one, and print each event")
    arguments = parser.parse_args(argv)
    if not __debug__:
        parser.error("the checks are assertions, so run it without -O or PYTHONOPTIMIZE")
    if arguments.replay is not None:
        play(arguments.replay, print)
        return
    reached = Counter()
    for done, seed in enumerate(range(arguments.first, arguments.first + arguments.seeds), 1):
        try:
            reached.update(play(seed).keys())
        except Exception:
            traceback.print_exc()
            sys.exit(f"Seed {seed} fails. To see how: make simulate ARGS='--replay {seed}'")
        if done % 10_000 == 0:
            print(f"{done} of {arguments.seeds}", flush=True)
    print(f"{arguments.seeds} seeds pass. How many reached each state:")
    for state, seeds in sorted(reached.items()):
        print(f"{seeds:8} {state}")


if __name__ == "__main__":
    main()
