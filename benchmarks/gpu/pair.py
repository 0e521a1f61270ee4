"""A prefill worker and a decode worker on one card, as a client sees them through HTTP."""

import asyncio
import random
import statistics
import time
from collections.abc import Iterator
from itertools import pairwise

from benchmarks.gpu.cases import LLAMA_3_8B, PAGE_SIZE, Figure, Sizes, Work
from benchmarks.running import Up, stream, up, workers
from engine.scheduler.core import TICK_S


def pair(sizes: Sizes) -> Iterator[Figure]:
    streams = sizes.streams // 2  # the card has the weights and the pool twice
    with sizes.settings(LLAMA_3_8B) as settings:
        settings |= {"kv_cache_tokens": streams * (sizes.context + 4 * sizes.answer + PAGE_SIZE)}
        flags = (f"--{name.replace('_', '-')}={value}" for name, value in settings.items())
        with up("--disaggregate=always", "--log-level=warning", *flags) as cluster:
            yield from asyncio.run(_measure(cluster, sizes, streams))


async def _measure(cluster: Up, sizes: Sizes, streams: int) -> list[Figure]:
    rng, work = random.Random(0), Work.of(sizes, LLAMA_3_8B)
    async with cluster.client() as http:

        async def ask(tokens: int) -> list[float]:
            """When it asked, and when each token came. No two prompts share a page."""
            prompt, times = rng.choices(range(work.config.vocab_size), k=sizes.context), [time.perf_counter()]
            async for _ in stream(http, prompt=prompt, max_tokens=tokens, temperature=0):
                times.append(time.perf_counter())
            if len(times) != tokens + 1:
                raise RuntimeError(f"an answer has {len(times) - 1} tokens, and not {tokens}")
            return times

        _, *alone = [await ask(sizes.answer) for _ in range(4)]
        together = await asyncio.gather(*(ask(4 * sizes.answer) for _ in range(streams)))
        await asyncio.sleep(2 * TICK_S)  # a worker reports its counters at each tick
        [decode] = [row for row in await workers(http) if row["role"] == "decode"]
    if not decode["kv_bytes_received"] or decode["prompt_tokens_computed"]:
        raise RuntimeError(f"the decode worker did not get every prompt's KV from its peer: {decode}")

    def gap(answers: list[list[float]]) -> float:
        return statistics.median(late - early for times in answers for early, late in pairwise(times[2:]))

    first, second = (statistics.median(times[at + 1] - times[at] for times in alone) for at in (0, 1))
    span = max(times[-1] for times in together) - min(times[0] for times in together)
    rate, context = streams * 4 * sizes.answer / span, sizes.context
    return [
        Figure(f"first token of {context}", first, operations=work.prefill_operations(context)),
        Figure("second token", second, note=f"after a handoff over {', '.join(decode['paths'].values())}"),
        Figure(f"each token of 1 x {context}", gap(alone), moved=work.decode_bytes([context])),
        Figure(
            f"each token of {streams} x {context}", gap(together), note=f"{rate:.0f} tokens/s, with prefill"
        ),
    ]
