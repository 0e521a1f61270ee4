"""What each 8-bit mode costs in perplexity, and gains in the speed of one stream, on one core."""

import argparse
import math
import operator
import os
import statistics
import time
from array import array
from pathlib import Path
from pydoc_data.topics import topics

import torch
from msgspec.structs import replace
from rich.console import Console
from rich.table import Table
from tokenizers import Tokenizer

from common.errors import UserError
from common.messages import Sampling
from common.settings import DEFAULT_MODEL, WorkerSettings
from engine.runner.loading import load
from engine.runner.runner import Runner
from engine.scheduler.step import Draw, Kind, Scoring, Span

WINDOW = 1024
PAGES = array("i", range(WINDOW // 16))
MODES = {
    "bfloat16": {},
    "--quantization int8": {"quantization": "int8"},
    "--quantization fp8": {"quantization": "fp8"},
    "--quantization fp8 --activation-dtype fp8": {"quantization": "fp8", "activation_dtype": "fp8"},
    "--kv-cache-dtype fp8": {"kv_cache_dtype": "fp8"},
}
MOST_LOSS, INT8_SPEED_UP = 0.02, 1.5
ROUNDS, STEPS = 9, 8


def perplexity(runner: Runner, windows: list[list[int]]) -> float:
    logprobs: list[float] = []
    for tokens in windows:
        [result] = runner.run([Span(Kind.CHUNK, tokens[:-1], 0, PAGES, scoring=Scoring(0, tokens[1:], 0))])
        logprobs += (score.logprob for score in result.scores)
    return math.exp(-statistics.fmean(logprobs))


def tokens_a_second(runner: Runner) -> float:
    start = time.perf_counter()
    for position in range(64, 64 + STEPS):
        runner.run([Span(Kind.STREAM, [position], position, PAGES, [Draw(Sampling(), 0, 0)])])
    return STEPS / (time.perf_counter() - start)


def reference_text() -> str:
    return "\n".join(dict.fromkeys(topics.values()))


def spread_windows(tokens: list[int], count: int) -> list[list[int]]:
    if not 0 < count <= len(tokens) // WINDOW:
        raise UserError(f"the text has {len(tokens) // WINDOW} windows of {WINDOW} tokens. Change --windows.")
    return [tokens[index * (len(tokens) // count) :][:WINDOW] for index in range(count)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--text", type=Path, help="a UTF-8 file (default: Python's language reference)")
    parser.add_argument("--windows", type=int, default=4, help=f"of {WINDOW} tokens, spread over the text")
    options = parser.parse_args()
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    torch.set_num_threads(1)

    text = options.text.read_text("utf-8-sig") if options.text else reference_text()
    settings = WorkerSettings(
        model=options.model, dtype="bfloat16", device="cpu", max_model_len=WINDOW, kv_cache_tokens=WINDOW
    )
    loaded = [load(replace(settings, **changes)) for changes in MODES.values()]
    if loaded[0].text.tokenizer is None:
        raise UserError(f"{options.model} has no tokenizer.json. Choose another --model.")
    windows = spread_windows(Tokenizer.from_str(loaded[0].text.tokenizer).encode(text).ids, options.windows)
    perplexities = [perplexity(each.runner, windows) for each in loaded]
    # The modes take turns, so that a noisy moment hits them all.
    rounds = [[tokens_a_second(each.runner) for each in loaded] for _ in range(ROUNDS)]
    speeds = [statistics.median(each) for each in zip(*rounds, strict=True)]

    table = Table(loaded[0].runner.model.kernels.name, "perplexity", "change", "tokens/s", "speed-up")
    for mode, found, speed in zip(MODES, perplexities, speeds, strict=True):
        change = found / perplexities[0] - 1
        table.add_row(mode, f"{found:.3f}", f"{change:+.2%}", f"{speed:.1f}", f"{speed / speeds[0]:.2f}x")
    Console().print(table)
    # Each flag rounds one more thing, and may cost that much.
    limits = [perplexities[0] * (1 + MOST_LOSS) ** len(changes) for changes in MODES.values()]
    met = all(map(operator.le, perplexities, limits)) and speeds[1] >= speeds[0] * INT8_SPEED_UP
    return 0 if met else 1


if __name__ == "__main__":
    try:
        raise SystemExit(main())
    except (UserError, OSError, UnicodeError) as error:
        raise SystemExit(str(error)) from None
