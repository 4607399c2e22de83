"""The log file has everything. The terminal gets warnings, and what the user's own code logs."""

import io
import logging
import re
import sys
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stdout, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from odet.diagnostics.tracebacks import log_traceback
from odet.diagnostics.user_code import is_user_file
from odet.distributed.launchers import rank
from odet.framework import framework
from odet.reporting.terminal import say

_LOGGERS = ("mmdet", "mmcv", "mmengine", "odet")
_TERMINAL_WIDTH = 240
# MMCV warns that a pretrained backbone's classifier is unused, which is always so in a detector.
_SPARE_WEIGHTS = re.compile(r"The model and loaded state dict do not .*\s+unexpected key .*\s*")


_is_terminal_off = ContextVar("terminal off", default=False)


class _Terminal(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if _is_terminal_off.get():
            return
        if hasattr(record, "file_only") or _SPARE_WEIGHTS.fullmatch(record.getMessage()):
            return
        if record.levelno >= logging.WARNING:
            message = textwrap.shorten(record.getMessage(), _TERMINAL_WIDTH, placeholder=" ...")
            say(f"{record.levelname.lower()}: {message}", "yellow")
        elif is_user_file(record.pathname):
            say(record.getMessage())


class _LogFile(logging.FileHandler):
    """Python's own handler prints a traceback for each record that a full disk refuses."""

    _has_failed = False

    def handleError(self, record: logging.LogRecord) -> None:  # noqa: N802
        if not isinstance(error := sys.exception(), OSError):
            super().handleError(record)
        elif not self._has_failed:
            self._has_failed = True
            say(f"warning: {self.baseFilename} cannot be written: {error.strerror}.", "yellow")

    def close(self) -> None:
        with suppress(OSError) if self._has_failed else nullcontext():
            super().close()


@contextmanager
def logging_to(file: Path | None, level: str | int, mode: str = "a") -> Iterator[None]:
    """Route the frameworks' logs, and Python's warnings, for the length of a run."""
    with ExitStack() as undo:
        handlers: list[logging.Handler] = [_Terminal()]
        if file is not None and rank() == 0:
            handlers.append(_LogFile(file, mode, encoding="utf-8"))
            handlers[-1].setFormatter(
                logging.Formatter("%(asctime)s - %(name)s - %(levelname)s - %(message)s")
            )
            undo.callback(handlers[-1].close)
        for logger in map(logging.getLogger, _LOGGERS):
            undo.callback(setattr, logger, "handlers", logger.handlers)
            undo.callback(setattr, logger, "propagate", logger.propagate)
            undo.callback(logger.setLevel, logger.level)
            logger.handlers, logger.propagate = list(handlers), False
            logger.setLevel(level)
        undo.enter_context(framework().without_own_log_handlers(_LOGGERS))
        undo.enter_context(warnings.catch_warnings())
        warnings.showwarning = _log_warning
        try:
            yield
        except Exception:
            log_traceback()
            raise


def _log_warning(
    message: Warning | str, category: type[Warning], filename: str, lineno: int, *_: Any, **__: Any
) -> None:
    # The frameworks warn at length of their own deprecated calls.
    level = logging.WARNING if is_user_file(filename) else logging.INFO
    logging.getLogger("mmdet").log(
        level, "%s:%d: %s: %s", filename, lineno, category.__name__, message
    )


@contextmanager
def prints_logged() -> Iterator[None]:
    """Send what is printed inside to the log, and not to the terminal."""
    printed = io.StringIO()
    try:
        with redirect_stdout(printed):
            yield
    finally:
        if text := printed.getvalue().strip():
            framework().logger().info(text)


@contextmanager
def kept_off_the_terminal() -> Iterator[None]:
    """Only the log file gets what is logged or printed inside, such as a script's whole config."""
    token = _is_terminal_off.set(True)
    try:
        with prints_logged():
            yield
    finally:
        _is_terminal_off.reset(token)
