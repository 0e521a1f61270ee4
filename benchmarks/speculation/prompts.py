"""Prompts that other people wrote. None was chosen for how well it speculates, so leave them as they are."""

import hashlib
import re
from pathlib import Path
from pydoc_data.topics import topics

from benchmarks.peers import install

INSTRUCTIONS = "Repeat the following text word for word.", "Correct the grammar of this text:"
PASSAGE_WORDS = range(60, 91)
RUN_WORDS = 3


def edits(_: Path) -> list[str]:
    """Every paragraph of that length in Python's language reference, under the instructions in turn.

    The text is the Python Software Foundation's, and comes with Python.
    """
    prose = {
        " ".join(paragraph.split())
        for topic in topics.values()
        for paragraph in topic.split("\n\n")
        if paragraph[:1].isupper() and paragraph.endswith(".") and "\n " not in paragraph
    }
    # In the order of their hashes, so that the first few come from all over the text.
    passages = sorted((each for each in prose if len(each.split()) in PASSAGE_WORDS), key=digest)
    return [f"{INSTRUCTIONS[place % len(INSTRUCTIONS)]}\n\n{each}" for place, each in enumerate(passages)]


def questions(cache: Path) -> list[str]:
    """All that the simulated clients ask in llama.cpp's `parallel` example, by the ggml authors."""
    source = (install.llama_source(cache) / "examples/parallel/parallel.cpp").read_text("utf-8")
    return re.findall(r'"(.+)"', source.partition("k_prompts = {")[2].partition("};")[0])


def copied(prompt: str, answer: str) -> float:
    """The share of an answer's runs of words that its prompt has too. It shows that a row is what it says."""
    given, written = (
        list(zip(*(text.split()[skipped:] for skipped in range(RUN_WORDS)), strict=False))
        for text in (prompt, answer)
    )
    return sum(map(set(given).__contains__, written)) / max(1, len(written))


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
