"""The `odet` command. Each command's module has `add_arguments` and `run`."""

import argparse
import io
import signal
import sys
from collections.abc import Sequence

from odet.cli import test, train
from odet.findings import OdetError
from odet.flags import environment_restored
from odet.reporting.terminal import error_console, show_finding
from odet.version import __version__

_COMMANDS = {"train": train, "test": test}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="odet",
        description="Rehearse an MMDetection 2.x experiment in seconds, then train it for real.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"odet {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, module in _COMMANDS.items():
        module.add_arguments(
            commands.add_parser(
                name, help=module.SUMMARY, description=module.SUMMARY, allow_abbrev=False
            )
        )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name must not crash a run in an ASCII locale.
        sys.stdout.reconfigure(errors="backslashreplace")
    args = build_parser().parse_args(argv)
    try:
        with environment_restored():
            return _COMMANDS[args.command].run(args)
    except OdetError as error:
        show_finding(error.finding)
        return error.exit_status
    except KeyboardInterrupt:
        error_console.print("Interrupted.")
        return 128 + signal.SIGINT
