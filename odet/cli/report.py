"""`odet report`"""

import argparse

from odet.api import report
from odet.cli import shared
from odet.reporting.terminal import say

SUMMARY = "Write an HTML report on one run, or one that compares several."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs", nargs="+", metavar="RUN", help="a run folder, or a .log.json or scalars.json file"
    )
    parser.add_argument(
        "--out",
        type=shared.path,
        metavar="FILE.html",
        help="default: report.html, in the run folder; for several runs or a log, in "
        "this directory",
    )


def run(args: argparse.Namespace) -> int:
    say(f"Wrote {report([shared.path(name) for name in args.runs], out=args.out)}.", "bold green")
    return 0
