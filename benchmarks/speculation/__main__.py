"""Measures kvbaton with and without speculation, and its peers with theirs, on real text."""

import argparse
import sys
from pathlib import Path

from benchmarks.peers import command
from benchmarks.peers.limits import Work
from benchmarks.peers.setups import PEERS, Bench
from benchmarks.speculation import report
from benchmarks.speculation.measure import measure
from benchmarks.speculation.ratios import LEAST_SAMPLES
from benchmarks.speculation.record import Record, resume
from benchmarks.speculation.rows import ROWS, Row, weights

NAME = "make bench-speculation"
RESULTS = Path(__file__).parent / "results"
MOST_SAMPLES = 2000


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = command.parser(NAME, __doc__)
    parser.epilog = "Other flags go to the `kvbaton up` that speculates."
    add = parser.add_argument
    add("--rows", nargs="+", choices=ROWS, default=list(ROWS), help="which to run (default: all)")
    add("--peers", nargs="*", choices=PEERS, default=PEERS, help="name none to leave them out (default: all)")
    add("--every-setup", action="store_true", help="run all of a peer's setups, and not only its best")
    add("--samples", type=int, help="turns of each server on each row (default: the row's own)")
    add("--add", action="store_true", help="keep the earlier rows that this run does not measure again")
    add("--out", type=Path, default=RESULTS, help="(default: %(default)s)")
    options, flags = parser.parse_known_args(arguments)
    options.flags = flags
    command.check_cores(parser, options)
    if options.samples is not None and not LEAST_SAMPLES <= options.samples <= MOST_SAMPLES:
        parser.error(f"--samples must be from {LEAST_SAMPLES} to {MOST_SAMPLES}")
    return options


def run(options: argparse.Namespace) -> int:
    saved = options.out / "results.json"
    record = resume(saved) if options.add else Record()
    for folder in (options.cache, options.out):
        folder.mkdir(parents=True, exist_ok=True)
    command.keep_off(options.cores)
    failed = False
    for name in dict.fromkeys(options.rows):
        row = as_asked(ROWS[name], options)
        model = weights(row.model)
        bench = Bench(model, Work.of(model), options.cache.resolve(), options.cores)
        record.rows[name] = result = measure(bench, row)
        failed |= result.failed
        record.save(saved)  # an interrupted run keeps the rows that it finished
        (options.out / "table.md").write_text(report.table(record), encoding="utf-8")
    print(report.table(record))
    return int(failed)


def as_asked(row: Row, options: argparse.Namespace) -> Row:
    best = dict(reversed(row.peers))
    return row._replace(
        samples=options.samples or row.samples,
        flags=(*row.flags, *options.flags),
        peers=tuple(
            (server, setup)
            for server, setup in row.peers
            if server in options.peers and (options.every_setup or setup is best[server])
        ),
    )


if __name__ == "__main__":
    command.main(NAME, lambda: run(parse(sys.argv[1:])))
