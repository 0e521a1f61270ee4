"""The `kvbaton` command."""

import argparse
import os
import re
import sys
from importlib.metadata import version
from typing import Any, NoReturn

import msgspec

from common.errors import UserError
from common.flags import OneOf
from common.host import network
from common.settings import BalancerSettings, Settings, WorkerSettings
from common.telemetry import logs
from kvbaton.cli import commands as flags
from kvbaton.launch import process

GROUPS = {"bench": "run a benchmark"}
FLAG_NAME = re.compile(r"(--?[a-z][a-z_-]{0,60})(=| |$)")
STRAY_WORD = re.compile(
    r"(invalid choice|ignored explicit argument):? .*?(?= \(choose from |$)"
)  # argparse's


class Parser(argparse.ArgumentParser):
    """It never repeats a word that no flag has claimed, which may be the value of a mistyped --api-key."""

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        given, unknown = self.parse_known_args(args, namespace)
        if unknown:
            names = [match[1] for word in unknown if (match := FLAG_NAME.match(word))]
            if hidden := len(unknown) - len(names):
                names.append(f"({hidden} other word{'s' * (hidden > 1)}, not shown)")
            self.error(f"unrecognized arguments: {' '.join(names)}")
        return given

    def error(self, message: str) -> NoReturn:
        message = logs.redact(STRAY_WORD.sub(r"\1", message))
        self.exit(2, f"{self.prog}: error: {message}. See `{self.prog} --help`.\n")


class ShowVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        print(version("kvbaton"))
        parser.exit()


def build_parser() -> argparse.ArgumentParser:
    parser = Parser("kvbaton", description="Serve a language model from a prefill fleet and a decode fleet.")
    parser.add_argument("--version", action=ShowVersion, nargs=0, help="print the version")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    epilog = "Each flag can also be set in the environment: --log-level is KVBATON_LOG_LEVEL."
    groups = {"": commands}
    for name, (summary, command_flags, defaults) in flags.COMMANDS.items():
        group, _, word = name.rpartition(" ")
        if group not in groups:
            groups[group] = commands.add_parser(group, help=GROUPS[group]).add_subparsers(required=True)
        # No abbreviations: a flag added later would break the scripts that used one.
        command = groups[group].add_parser(
            word, help=summary, description=summary, epilog=epilog, allow_abbrev=False
        )
        command.set_defaults(command=name)
        for flag in command_flags:
            flags.add_flag(command, flag, defaults)
    return parser


def with_command(arguments: list[str]) -> list[str]:
    """SGLang's launcher has no command, and is told its role by a flag."""
    finder = Parser("kvbaton", add_help=False, allow_abbrev=False)
    finder.add_argument(
        "--disaggregation-mode",
        type=OneOf("prefill", "decode"),
        default=os.environ.get("KVBATON_DISAGGREGATION_MODE") or None,
    )
    if arguments and (not arguments[0].startswith("-") or arguments[0] in ("-h", "--help", "--version")):
        return arguments
    mode = finder.parse_known_args(arguments)[0].disaggregation_mode
    return [mode, *arguments] if mode else arguments


def main() -> None:
    given = build_parser().parse_args(with_command(sys.argv[1:]))
    process.run(
        given.command, lambda: dispatch(given.command, flags.resolve(flags.COMMANDS[given.command][1], given))
    )


def dispatch(command: str, values: dict[str, Any]) -> None:
    # Each command imports only what it needs: `lb` and `status` must not load torch.
    if command == "status":
        from kvbaton.launch.status import show_status

        show_status(
            values["url"],
            values.get("admin_key") or values.get("api_key"),
            watch=values["watch"],
            as_json=values["json"],
        )
    elif command == "plan":
        from kvbaton.plan.command import plan

        plan(values)
    elif command == "doctor":
        from kvbaton.cli.doctor import examine

        examine(msgspec.convert(values, Settings))
    elif command == "bench transfer":
        from kvbaton.bench.transfer import BenchSettings, bench_transfer

        bench_transfer(msgspec.convert(values, BenchSettings))
    elif command == "bench serve":
        from kvbaton.bench.serve.command import bench_serve

        bench_serve(values)
    elif command == "up":
        from kvbaton.launch.up import run_cluster

        worker = msgspec.convert(values, WorkerSettings)
        fleet = [
            (role, msgspec.structs.replace(worker, tp=values.get(f"{role}_tp", worker.tp)))
            for role in ("prefill", "decode")
            for _ in range(values.pop(role))
        ]
        run_cluster(fleet, msgspec.convert(values, BalancerSettings))
    else:
        settings = msgspec.convert(values, BalancerSettings if command == "lb" else WorkerSettings)
        if (mode := values.get("disaggregation_mode", command)) != command:
            raise UserError(f"--disaggregation-mode {mode} contradicts the command. Run `kvbaton {mode}`.")
        if command != "lb" and "model" not in values:
            raise UserError("a worker needs a model. Give --model a name on the hub, or a folder.")
        from kvbaton.launch.serve import serve

        serve(command, settings, network.listen(settings.host, settings.port, "--port"))
