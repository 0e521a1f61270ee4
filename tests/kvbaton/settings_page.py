"""Writes docs/reference/settings.md from the declarations of the flags. `make docs` runs it."""

from pathlib import Path

from common.flags import OneOf, Several, flags_of, switch
from kvbaton.cli.commands import COMMANDS, describe

PATH = Path(__file__).parents[2] / "docs/reference/settings.md"
HEAD = """\
# Settings

<!-- `make docs` writes this page from the declarations in the code. Edit those. -->

These are all the flags, under the commands that take them. Other spellings of a flag, such as SGLang's and
vLLM's, are in brackets. Each spelling is also a variable: `--max-model-len` is `KVBATON_MAX_MODEL_LEN`.
[Commands](commands.md) says how values are written, and what each command does.
"""


def code(words):
    return ", ".join(f"`{word}`" for word in words)


def row(flag):
    name, *aliases = flag.spellings
    meaning, _, default = describe(flag.description).partition(" (default: ")
    if isinstance(flag.parse, Several):
        name += f" {flag.parse.metavar}…"
    elif isinstance(flag.parse, OneOf):
        choices = []
        for choice in flag.parse.choices:
            others = code(alias for alias, meant in flag.parse.aliases.items() if meant == choice)
            choices.append(f"`{choice}`" + (f" [{others}]" if others else ""))
        meaning += f". One of {', '.join(choices)}"
    spelled = f"`{name}`" + (f" [{code(aliases)}]" if aliases else "")
    return f"| {spelled} | {'off' if flag.parse is switch else default.removesuffix(')')} | {meaning} |"


def render():
    takers, sections = {}, {}
    for name, command in COMMANDS.items():
        for kind in command.settings:
            takers.setdefault(kind, []).append(name)
    for kind, names in takers.items():
        sections.setdefault(code(names), []).extend(map(row, flags_of(kind).values()))
    tables = [
        "\n".join([f"## {title}", "", "| Flag | Default | Meaning |", "|---|---|---|", *rows, ""])
        for title, rows in sections.items()
    ]
    return "\n".join([HEAD, *tables])


if __name__ == "__main__":
    PATH.write_text(render())
