"""Open the debugger where a run crashed."""

import pdb

from odet.checks.tracebacks import describe, first_cause, up_to_users_frame
from odet.reporting.terminal import error_console


def post_mortem(error: BaseException) -> None:
    error_console.print(describe(first_cause(error)), style="bold red")
    pdb.post_mortem(up_to_users_frame(error))
