"""--quantization int4 beside bfloat16 and llama.cpp's Q4_0: one stream's speed, and perplexity, over HTTP."""

import contextlib
import math
import statistics
from collections.abc import Iterator
from functools import partial
from typing import Any

import httpx
from rich.console import Console
from rich.table import Table
from tokenizers import Tokenizer

from benchmarks.peers import command, rows
from benchmarks.peers.launch import Running
from benchmarks.peers.limits import Work
from benchmarks.peers.setups import NO_FLASH, UNSPLIT, Bench, Setup
from benchmarks.quality import WINDOW, reference_text, spread_windows
from common import hub

NAME = "python -m benchmarks.peers.four_bits"
MODEL, SPEED_UP = "HuggingFaceTB/SmolLM2-360M-Instruct", 2.2
WIDE, OURS, THEIRS = "bfloat16", "--quantization int4", "llama.cpp, Q4_0"
SETUPS = {
    WIDE: (UNSPLIT, Setup()),
    OURS: (UNSPLIT, Setup(int4=True)),
    THEIRS: ("llama.cpp", Setup("float16", int4=True)),
    f"{THEIRS}, {NO_FLASH}": ("llama.cpp", Setup("float16", (NO_FLASH,), int4=True)),
}


def our_logprobs(http: httpx.Client, tokens: list[int]) -> Iterator[float]:
    answer = _post(http, "/v1/completions", prompt=tokens, echo=True, logprobs=0, max_tokens=0)
    yield from answer["choices"][0]["logprobs"]["token_logprobs"][1:]


def their_logprobs(http: httpx.Client, tokens: list[int]) -> Iterator[float]:
    """It scores no prompt. But it can be made to sample each next token, and gives its unbiased chance."""
    ask = partial(_post, http, "/completion", n_predict=1, n_probs=1, temperature=0, id_slot=0)
    for at, token in enumerate(tokens[1:], 1):
        [sampled] = ask(prompt=tokens[:at], logit_bias=[[token, 1000]])["completion_probabilities"]
        assert sampled["id"] == token
        yield sampled["logprob"]


def _post(http: httpx.Client, route: str, **body: object) -> Any:
    return http.post(route, json=body).raise_for_status().json()


def perplexity(name: str, server: Running, windows: list[list[int]]) -> float:
    logprobs = their_logprobs if name == THEIRS else our_logprobs
    with server.turn(), httpx.Client(base_url=server.url, timeout=600, trust_env=False) as http:
        return math.exp(-statistics.fmean(each for tokens in windows for each in logprobs(http, tokens)))


def speed(server: Running) -> float:
    with server.turn():
        rows.wake(client := server.client())
        return rows.stream(client)["stream"]


def run() -> int:
    parser = command.parser(NAME, __doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=5, help="turns of each server; 0 times nothing")
    parser.add_argument("--windows", type=int, default=4, help=f"of {WINDOW} tokens; 0 scores nothing")
    options = parser.parse_args()
    command.check_cores(parser, options)
    model = hub.download(options.model, None, hub.SMALL_FILES + hub.WEIGHT_FILES)
    bench = Bench(model, Work.of(model), options.cache.resolve(), options.cores)
    bench.cache.mkdir(parents=True, exist_ok=True)
    # llama.cpp reports no token that is part of a character.
    text = reference_text().encode("ascii", "ignore").decode()
    tokens = Tokenizer.from_file(str(model / "tokenizer.json")).encode(text).ids
    windows = spread_windows(tokens, options.windows) if options.windows else []
    command.keep_off(bench.cores)
    with contextlib.ExitStack() as stack:
        servers = {name: Running(bench, *setup) for name, setup in SETUPS.items()}
        for server in servers.values():
            stack.enter_context(contextlib.closing(server)).start()
        rounds = [{name: speed(each) for name, each in servers.items()} for _ in range(options.rounds)]
        scores = {name: perplexity(name, servers[name], windows) for name in (WIDE, OURS, THEIRS) if windows}
    speeds = {name: sorted(each[name] for each in rounds) for name in SETUPS if rounds}
    medians = {name: statistics.median(each) for name, each in speeds.items()}

    table = Table(options.model, "perplexity", "tokens/s", "least to most")
    for name in SETUPS:
        times = (f"{medians[name]:.1f}", f"{speeds[name][0]:.1f} to {speeds[name][-1]:.1f}") if rounds else ()
        table.add_row(name, f"{scores[name]:.3f}" if name in scores else "", *times)
    Console().print(table)
    fast = not rounds or medians[OURS] >= max(SPEED_UP * medians[WIDE], *medians.values())
    return 0 if fast and (not scores or scores[OURS] <= scores[THEIRS]) else 1


if __name__ == "__main__":
    command.main(NAME, run)
