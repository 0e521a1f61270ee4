"""Lets llama.cpp, vLLM and kvbaton take turns on the same cores, and writes the comparison."""

import argparse
import contextlib
import sys
import time
from pathlib import Path

from benchmarks.peers import command, goodput, install, report
from benchmarks.peers.limits import Gauge, Work
from benchmarks.peers.record import Conditions, Record, resume
from benchmarks.peers.rows import ROWS
from benchmarks.peers.setups import OURS, PEERS, SERVERS, UNSPLIT, Bench
from benchmarks.peers.tuning import Tuning
from benchmarks.peers.turns import Turns
from common import hub
from common.flags import duration
from common.settings import DEFAULT_MODEL
from kvbaton.bench.serve.results import Slo

RESULTS = Path(__file__).parent / "results"
CLOSING_S = 20.0  # to end the servers and write the results


def parse(arguments: list[str]) -> argparse.Namespace:
    rows, parser = [*ROWS, "goodput"], command.parser("make bench", __doc__)
    add = parser.add_argument
    add("--model", default=DEFAULT_MODEL, help="a folder, or a name on the hub (default: %(default)s)")
    add(
        "--servers",
        nargs="+",
        choices=SERVERS,
        default=[*PEERS, UNSPLIT, OURS],
        help="(default: %(default)s)",
    )
    add("--rows", nargs="+", choices=rows, default=rows, help="which to run (default: all)")
    add("--rounds", type=int, help="turns of each server on each row (default: 3, and 2 for loop)")
    add(
        "--minutes", type=float, default=15.0, help="goodput gets what is left of them (default: %(default)g)"
    )
    add("--add", action="store_true", help="keep the earlier figures that this run does not measure again")
    add("--ttft-slo", type=duration, default=10.0, help="for goodput, in seconds (default: %(default)s)")
    add("--itl-slo", type=duration, default=0.5, help="for goodput, in seconds (default: %(default)s)")
    add("--out", type=Path, help=f"(default: {RESULTS}, or for another model a folder in it)")
    options = parser.parse_args(arguments)
    options.rows = [row for row in rows if row in options.rows]
    command.check_cores(parser, options)
    if not (options.minutes > 0 and (options.rounds is None or options.rounds > 0)):
        parser.error("--minutes and --rounds must be above 0")
    options.out = options.out or RESULTS / (
        "" if options.model == DEFAULT_MODEL else Path(options.model).name
    )
    return options


def run(options: argparse.Namespace) -> int:
    slo, saved = Slo(options.ttft_slo, options.itl_slo), options.out / "results.json"
    conditions = Conditions(options.model, install.processor("model name"), options.cores, slo)
    record = resume(saved, conditions) if options.add else Record(conditions=conditions, measurements=[])
    model = hub.download(options.model, None, hub.SMALL_FILES + hub.WEIGHT_FILES)
    bench = Bench(model, Work.of(model), options.cache.resolve(), options.cores)
    for folder in (bench.cache, options.out):
        folder.mkdir(parents=True, exist_ok=True)
    tunings = {server: Tuning(bench, server) for server in options.servers}
    plan = {server: tuning.choose(options.rows, slo) for server, tuning in tunings.items()}
    deadline = time.monotonic() + 60 * options.minutes - CLOSING_S
    command.keep_off(bench.cores)
    gauge, turns = Gauge(bench.cores), Turns(bench, plan)
    try:
        with contextlib.closing(turns):
            for row in options.rows:
                record.limits, record.work = gauge.measure(), bench.work
                if row in ROWS:
                    turns.measure(row, options.rounds or ROWS[row].rounds)
                else:
                    _find_goodput(
                        turns, tunings, goodput.target_rate(bench.work, gauge.limits), slo, deadline
                    )
    finally:  # an interrupted run keeps the rows that it finished
        if turns.results:
            record.add(list(turns.results.values()))
            _write(record, options.out)
    return int(any(each.error for each in turns.results.values()))


def _find_goodput(turns: Turns, tunings: dict[str, Tuning], unit: float, slo: Slo, deadline: float) -> None:
    searches = {
        server: goodput.Search.near(
            tuning.notes.goodput or goodput.estimate(turns.figures(server)) or unit, unit
        )
        for server, tuning in tunings.items()
    }
    turns.search(searches, slo, deadline)
    for server, search in searches.items():
        tunings[server].notes.goodput = search.rate
        tunings[server].save()


def _write(record: Record, out: Path) -> None:
    record.save(out / "results.json")
    (out / "table.md").write_text(table := report.table(record), encoding="utf-8")
    print(table)
    if any(each.figures for each in record.measurements):
        report.plot(record, out / "plot.png")


if __name__ == "__main__":
    command.main("make bench", lambda: run(parse(sys.argv[1:])))
