"""Open the debugger where a run crashed."""

import pdb

from odet.checks.tracebacks import describe, first_cause, up_to_users_frame
from odet.config.sections import Section
from odet.reporting.terminal import error_console


def load_in_main_process(root: Section) -> None:
    """A debugger cannot stop in a loader worker."""
    for data in root.sections("data"):
        data.set("workers_per_gpu", 0)


def post_mortem(error: BaseException) -> None:
    error_console.print(describe(first_cause(error)), style="bold red")
    pdb.post_mortem(up_to_users_frame(error))
