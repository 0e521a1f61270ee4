"""What is sent: made-up prompts, a file of them, or a trace."""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import cycle, islice
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

from common.errors import UserError
from kvbaton import files, traces

# After a space, each is one token in the usual vocabularies, so that lengths need no tokenizer.
WORDS = """
air area art back bank base bed bill black blue board body book box boy call car care case child city class
cold color cost court cut data day deal deep door early end event eye face fact field file fire fish food form
free game girl good green ground group hand hard head heart help high home hour house idea job key kind land
large law level life light line list long love man map mind money month music name new night note number old
open order page paper park part place plan play point power price rate red right river road rock room rule run
school sea ship short side sign small sound space star state story table team time town tree water word year
""".split()  # noqa: SIM905
_WORD_FOR_BYTE = [f" {word}" for word in islice(cycle(WORDS), 256)]

Lengths = Sequence[tuple[int, int]]


class Turn(NamedTuple):
    text: str
    output_tokens: int


Chat = list[Turn]  # a lone request is a chat of one turn


class Workload(NamedTuple):
    # Each call gives the same lengths in new words, so that no run finds an earlier one in the cache.
    chats: Callable[[], Iterator[Chat]]
    requests: int
    starts: Iterable[float]  # of each chat, in seconds, at a mean of one request a second
    recorded_rate: float | None = None


class SavedPrompt(msgspec.Struct):
    prompt: Annotated[str, msgspec.Meta(min_length=1)]
    max_tokens: Annotated[int, msgspec.Meta(ge=1)] | None = None


def words(count: int, name: str | None = None) -> str:
    """Equal names give equal words."""
    return "".join(map(_WORD_FOR_BYTE.__getitem__, random.Random(name).randbytes(count)))


def made_up(
    requests: int,
    inputs: Lengths,
    outputs: Lengths,
    *,
    prefix_tokens: int = 0,
    prefixes: int = 1,
    turns: int = 1,
    seed: int = 0,
) -> Workload:
    rng = random.Random(seed)
    sizes = list(zip(_draw(inputs, requests, rng), _draw(outputs, requests, rng), strict=True))
    firsts = range(0, requests, turns)
    groups = _draw([(group, group) for group in range(prefixes)], len(firsts), rng)

    def chats() -> Iterator[Chat]:
        run = words(16)
        for first, group in zip(firsts, groups, strict=True):
            opening, *rest = (Turn(words(size), output) for size, output in sizes[first : first + turns])
            yield [opening._replace(text=words(prefix_tokens, f"{run} {group}") + opening.text), *rest]

    return Workload(chats, requests, _poisson(len(firsts), requests, rng))


def from_prompts(path: Path, requests: int | None, outputs: Lengths, seed: int = 0) -> Workload:
    prompts, rng = _read_prompts(path)[:requests], random.Random(seed)
    drawn = _draw(outputs, len(prompts), rng)
    chats = [[Turn(each.prompt, each.max_tokens or size)] for each, size in zip(prompts, drawn, strict=True)]
    return Workload(lambda: iter(chats), len(chats), _poisson(len(chats), len(chats), rng))


def from_trace(path: Path, requests: int | None, scale: float) -> Workload:
    rows = traces.read_trace(path)[:requests]

    def scaled(tokens: int) -> int:
        return max(1, round(tokens * scale))

    def chats() -> Iterator[Chat]:
        run = words(16)
        for row in rows:
            text, done = "", 0
            for place, block in enumerate(row.blocks, 1):
                end = scaled(min(place * traces.BLOCK_TOKENS, row.input_tokens))
                text, done = text + words(end - done, f"{run} {block}"), end
            yield [Turn(text + words(scaled(row.input_tokens) - done), scaled(row.output_tokens))]

    # Requests that were all recorded at one instant are sent at once, whatever the rate.
    rate = (len(rows) - 1) / rows[-1].at if rows[-1].at else 1
    return Workload(chats, len(rows), [row.at * rate for row in rows], rate)


def _draw(lengths: Lengths, count: int, rng: random.Random) -> list[int]:
    drawn = [rng.randint(*bounds) for bounds in islice(cycle(lengths), count)]
    rng.shuffle(drawn)
    return drawn


def _poisson(count: int, seconds: float, rng: random.Random) -> list[float]:
    """Given how many arrive in a span, a Poisson process spreads them uniformly. So the rate is exact."""
    last = seconds * (count - 1) / count
    return sorted([0, last, *(rng.uniform(0, last) for _ in range(count - 2))])[:count]


def _read_prompts(path: Path) -> list[SavedPrompt]:
    if (kind := path.suffix.lower()) not in (".txt", ".jsonl", ".json"):
        raise UserError(
            f"--prompts {path}: give a .txt file of one prompt a line, or a .jsonl or .json file."
        )
    text, prompts = files.read_text(path), []
    if kind == ".txt":
        prompts = [SavedPrompt(line.strip()) for line in text.split("\n") if line.strip()]
    else:
        for place, record in files.json_records(path, text):
            try:
                fields = {name.strip().lower(): value for name, value in record.items()}
                prompts.append(msgspec.convert(fields, SavedPrompt, strict=False))
            except msgspec.ValidationError as error:
                example = '{"prompt": "Hello", "max_tokens": 64}'
                raise UserError(f"{path}, {place}: {error}. Write it like {example}.") from None
    if not prompts:
        raise UserError(f"{path} has no prompts. Put one on each line.")
    return prompts
