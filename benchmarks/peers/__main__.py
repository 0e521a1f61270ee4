"""Runs llama.cpp, vLLM and kvbaton in turn, and writes the comparison."""

import argparse
import os
import signal
import sys
from datetime import date
from pathlib import Path

import psutil

from benchmarks.peers import install, report, rows
from benchmarks.peers.launch import launch
from benchmarks.peers.record import Conditions, Measurement, Record, resume
from benchmarks.peers.setups import SERVERS, Bench, Setup
from common import hub
from common.errors import UserError
from common.flags import duration
from common.settings import DEFAULT_MODEL
from kvbaton.bench.serve.results import Slo


def parse() -> argparse.Namespace:
    allowed = sorted(os.sched_getaffinity(0))
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "kvbaton/peers")
    parser = argparse.ArgumentParser("make bench", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--servers", nargs="+", choices=SERVERS, default=list(SERVERS), help="which to run (default: all)")
    add("--rows", nargs="+", choices=rows.ROWS, default=list(rows.ROWS), help="which to run (default: all)")
    add("--add", action="store_true", help="keep the earlier figures that this run does not measure again")
    add("--cores", nargs="+", type=int, default=allowed[:2], help="the servers' (default: the first two)")
    add("--ttft-slo", type=duration, default=10.0, help="for goodput, in seconds (default: %(default)s)")
    add("--itl-slo", type=duration, default=0.5, help="for goodput, in seconds (default: %(default)s)")
    add("--cache", type=Path, default=cache, help="where the peers are kept (default: %(default)s)")
    add("--out", type=Path, default=Path(__file__).parent / "results", help="(default: %(default)s)")
    options = parser.parse_args()
    options.cores = sorted(set(options.cores))
    if len(options.cores) < 2 or not set(options.cores) <= set(allowed):
        parser.error(f"--cores needs two or more of {allowed}")
    return options


def measure(server: str, setup: Setup, wanted: list[str], bench: Bench, aim: rows.Aim) -> Measurement:
    result = Measurement(server, SERVERS[server].version, setup.name, str(date.today()), {})
    log = bench.cache / "logs" / f"{server} {setup.name}.log".replace(",", "").replace(" ", "-")

    def note(figures: rows.Figures) -> None:
        result.figures |= {name: float(f"{value:.4g}") for name, value in figures.items()}
        print("   ", *(f"{name} {result.figures[name]:g}" for name in figures), file=sys.stderr)

    print(f"{SERVERS[server].title}, {setup.name}", file=sys.stderr)
    try:
        with launch(setup, bench.cores, log) as running:
            note({"start_s": running.start_s})
            rows.warm(running.client)
            for row in wanted:
                note(rows.ROWS[row](running.client, aim))
            total, largest = running.memory()
            note({"memory_mb": total / 1e6, "process_mb": largest / 1e6})
    except (UserError, psutil.Error) as error:
        result.error = str(error)
        print(f"    failed: {error}. Its output is in {log}.", file=sys.stderr)
    return result


def run(options: argparse.Namespace) -> int:
    slo, saved = Slo(options.ttft_slo, options.itl_slo), options.out / "results.json"
    conditions = Conditions(DEFAULT_MODEL, install.processor("model name"), options.cores, slo)
    record = resume(saved, conditions) if options.add else Record(conditions=conditions, measurements=[])
    for folder in (options.cache / "logs", options.out):
        folder.mkdir(parents=True, exist_ok=True)
    model = hub.download(DEFAULT_MODEL, None, hub.SMALL_FILES + hub.WEIGHT_FILES)
    bench = Bench(model, options.cache.resolve(), options.cores)
    for server in options.servers:
        next(SERVERS[server].setups(bench))  # installs it now, so that a failure wastes no measurement
    # This process is the client. It keeps off the servers' cores if there are others.
    os.sched_setaffinity(0, os.sched_getaffinity(0) - set(bench.cores) or bench.cores)
    failed = False
    for server in options.servers:
        aim = rows.Aim(slo, 0)
        for setup in SERVERS[server].setups(bench):
            if wanted := [row for row in setup.rows if row in options.rows]:
                record.add(result := measure(server, setup, wanted, bench, aim), wanted)
                aim = aim._replace(to_beat=result.figures.get("goodput", aim.to_beat))
                record.save(saved)
                failed |= bool(result.error)
    (options.out / "table.md").write_text(table := report.table(record), encoding="utf-8")
    print(table)
    if any(each.figures for each in record.measurements):
        report.plot(record, options.out / "plot.png")
    return int(failed)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the running server is ended too
    try:
        sys.exit(run(parse()))
    except (UserError, OSError) as error:
        sys.exit(f"make bench: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
