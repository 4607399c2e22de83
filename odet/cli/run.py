"""`odet run`"""

import argparse
import shlex
import time

from odet.cli import shared
from odet.config.files import check_syntax
from odet.diagnostics.findings import UsageError, path_remedy
from odet.distributed.launchers import world_size
from odet.project.script import Script
from odet.rehearsal import run_rehearsal
from odet.rehearsal.report import Outcome
from odet.runtime.options import Options
from odet.runtime.scripts import start_script

SUMMARY = "Start a project's own training script, or rehearse the run that it starts."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("script", type=shared.path, help="such as tools/train.py")
    parser.add_argument(
        "arguments", nargs=argparse.REMAINDER, help="the script's own; odet's flags come before it"
    )
    parser.add_argument(
        "--trust-checkpoint",
        action="store_true",
        help="load checkpoints that hold arbitrary objects, which can run code",
    )
    rehearsal = parser.add_argument_group("rehearsal")
    rehearsal.add_argument("--debug", action="store_true", help="rehearse instead of training")
    rehearsal.add_argument(
        "--report-dir",
        type=shared.path,
        metavar="FOLDER",
        help="where the report goes; default: debug/ in the script's work folder",
    )
    rehearsal.add_argument("--strict", action="store_true", help="count warnings as errors")
    shared.add_junit_argument(rehearsal)
    rehearsal.add_argument("--pdb", action="store_true", help="open the debugger at a crash")
    rehearsal.add_argument(
        "--no-virtual-gpu", action="store_true", help="without a GPU, rehearse on the bare CPU"
    )


def run(args: argparse.Namespace) -> int:
    if not args.script.is_file():
        raise UsageError("There is no such script.", where=str(args.script), remedy=path_remedy())
    check_syntax(args.script)
    script = Script(args.script, args.arguments)
    options = Options(
        report_dir=args.report_dir,
        strict=args.strict,
        pdb=args.pdb,
        trust_checkpoint=args.trust_checkpoint,
        virtual_gpu=not args.no_virtual_gpu,
    )
    if not args.debug:
        shared.refuse_rehearsal_flags(
            args, "report_dir", "strict", "junit", "pdb", "no_virtual_gpu"
        )
        start_script(script, options)
        return 0
    if world_size() > 1:
        message, remedy = "A script is rehearsed in one process.", "Start it without a launcher."
        raise UsageError(message, where="--debug", remedy=remedy)
    shared.withdraw_junit(args.junit)
    start, name = time.perf_counter(), shlex.join([str(args.script), *args.arguments])
    return shared.conclude([Outcome.of(name, run_rehearsal(script, options), start)], args.junit)
