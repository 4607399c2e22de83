"""Run a project's own script, to its end or until a backend has got what it wants of it."""

import runpy
import sys
from contextlib import AbstractContextManager
from multiprocessing import spawn
from typing import Any
from unittest.mock import patch

from odet.diagnostics.findings import OdetError
from odet.engine.log import kept_off_the_terminal
from odet.framework import set_up_child
from odet.project.script import Script


class Interrupt(BaseException):
    """Leaves the script. It is no `Exception`, so that the script's handlers let it through."""

    def __init__(self, result: Any) -> None:
        self.result = result


def run_script(script: Script) -> None:
    """As `python SCRIPT ARGUMENTS` does."""
    stock_preparation = spawn.get_preparation_data

    def preparation(name: str) -> dict[str, Any]:
        # A spawned worker unpickles this before it imports the script, which needs the patches.
        return {"odet": _SetUpWhenUnpickled(), **stock_preparation(name)}

    folder = str(script.path.resolve().parent)
    if folder in sys.path:
        sys.path.remove(folder)
    sys.path.insert(0, folder)
    with (
        patch.object(sys, "argv", [str(script.path), *script.arguments]),
        patch.object(spawn, "get_preparation_data", preparation),
    ):
        runpy.run_path(str(script.path), run_name="__main__")


class _SetUpWhenUnpickled:
    def __reduce__(self) -> tuple[Any, ...]:
        return set_up_child, (sys.path,)


def run_until_interrupted(script: Script, patches: AbstractContextManager[Any], of: str) -> Any:
    """`patches` raise `Interrupt` with the result. `of` names the library that has the runners."""
    try:
        with patches, kept_off_the_terminal():
            run_script(script)
    except Interrupt as interrupt:
        interrupt.__traceback__ = None  # Its frames hold the model.
        return interrupt.result
    raise cannot_rehearse(script, f"it ends without starting one of {of}'s runners")


def cannot_rehearse(script: Script, reason: str) -> OdetError:
    return OdetError(
        f"odet cannot rehearse this script, because {reason}.",
        code="cannot-rehearse-script",
        where=str(script.path),
        remedy="Without --debug, `odet run` starts it as it is.",
    )
