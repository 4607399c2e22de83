"""Print lines, findings, tables and progress bars. A user's text is never read as markup."""

import errno
import os
import pdb
import re
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any, TextIO

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.text import Text

from odet.diagnostics.findings import Finding, Verdict, verdict_of
from odet.diagnostics.tracebacks import describe, first_cause, up_to_users_frame
from odet.distributed.launchers import rank
from odet.reporting.advice import Action, Advice, Weight

SEVERITY_STYLES = {"error": "bold red", "warning": "bold yellow", "note": "bold blue"}
VERDICT_STYLES: dict[Verdict, str] = {
    "pass": "bold green",
    "warn": "bold yellow",
    "fail": "bold red",
}
_ADVICE_STYLES: dict[Action, str] = {
    "queue": "bold green",
    "confirm": "bold yellow",
    "fix": "bold red",
}

# Long lines are left to the terminal, so that a path can be copied or searched for whole.
console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
error_console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)

_READER_IS_GONE = (errno.EPIPE, errno.EIO, errno.EINVAL)  # A pipe, a terminal, and on Windows.
_SECONDS_PER_FRAME, _SECONDS_PER_LINE = 0.1, 5.0
_SILENT_SECONDS = 7.0


class _Output:
    """A standard stream that goes to nowhere once its reader has gone."""

    last_written = 0.0

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        _Output.last_written = time.monotonic()
        with self._unless_closed():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._unless_closed():
            self._stream.flush()

    @contextmanager
    def _unless_closed(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in _READER_IS_GONE:
                raise
            with Path(os.devnull).open("wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())


@contextmanager
def surviving_a_closed_terminal() -> Iterator[None]:
    """`| head` or a dropped connection must not end a run, whoever prints next."""
    streams: Any = _Output(sys.stdout), _Output(sys.stderr)
    with redirect_stdout(streams[0]), redirect_stderr(streams[1]):
        try:
            yield
        finally:
            sys.stdout.flush()


@contextmanager
def signs_of_progress(activity: Callable[[], str]) -> Iterator[None]:
    """Whenever nothing has been printed for some seconds, say what is going on."""
    began, is_over = time.monotonic(), threading.Event()

    def watch() -> None:
        shown = began
        while not is_over.wait(1):
            if (now := time.monotonic()) - max(shown, _Output.last_written) > _SILENT_SECONDS:
                shown = now
                # Past Python's streams, whose locks a forked worker would inherit as held.
                with suppress(BrokenPipeError):
                    os.write(2, f"{activity()} ({now - began:.0f} s)\n".encode())

    thread = threading.Thread(target=watch, name="odet-progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()


def say(line: str, style: str | None = None) -> None:
    """Print a line once for the whole job."""
    if rank() == 0:
        console.print(line, style=style)


def finding_text(finding: Finding) -> Text:
    label = (f"{finding.severity} [{finding.code}]", SEVERITY_STYLES[finding.severity])
    body = "".join(f"\n  {line}" for line in finding.message.splitlines())
    remedy = f"\n  {finding.remedy}" if finding.remedy else ""
    cause = f"\n  Cause: {finding.cause}" if finding.cause != finding.code else ""
    return Text.assemble(
        label, " ", (finding.where, "bold"), body, (remedy, "green"), (cause, "dim")
    )


def show_finding(finding: Finding) -> None:
    # Every rank prints its errors, because the others may not have them.
    if finding.severity == "error" or rank() == 0:
        error_console.print(finding_text(finding))


def show_findings(findings: Iterable[Finding]) -> None:
    """What matters most is printed last, so that it stays on the screen."""
    for finding in sorted(findings, key=Weight.of, reverse=True):
        console.print()
        console.print(finding_text(finding))


def show_briefly(finding: Finding) -> None:
    """One line, with the first sentence of its message."""
    label = (f"{finding.severity} [{finding.code}]", SEVERITY_STYLES[finding.severity])
    gist = re.split(r"\n|(?<=\.) (?=[A-Z])", finding.message)[0]
    console.print(Text.assemble(label, f" {finding.where}  ", (gist, "dim")))


def show_outcome(
    findings: Sequence[Finding], verdict: Verdict, file: object, advice: Advice | None = None
) -> None:
    """The findings in full, then what to do about them, and the verdict as the last line."""
    show_findings(findings)
    console.print()
    if advice:
        headline = (advice.headline, _ADVICE_STYLES[advice.action])
        console.print(Text.assemble(headline, " ", advice.reason))
    why = "" if verdict == verdict_of(findings, strict=False) else ", because of --strict"
    line = (f"Verdict: {verdict}{why}", VERDICT_STYLES[verdict])
    console.print(Text.assemble(line, f"  ({file})"))


def show_list(title: str, lines: Iterable[str]) -> None:
    console.print(f"\n{title}", style="bold")
    for line in lines:
        console.print(f"  {line}")


def show_columns(header: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> None:
    """A table with each row on one line, however narrow the terminal, so that grep can read it."""
    titles = [Text(title, "bold") for title in header]
    table = [titles, *([Text.assemble(cell) for cell in row] for row in rows)]
    widths = [max(cell.cell_len for cell in column) for column in zip(*table, strict=True)]
    for row in table:
        for cell, width in zip(row[:-1], widths, strict=False):
            cell.align("left", width)
        console.print(Text("  ").join(row))


def metrics_text(metrics: dict[str, float]) -> str:
    return "  ".join(f"{name} {value:.4f}" for name, value in metrics.items()) or "no detections"


def progress_bars() -> Progress:
    """Bars that draw on rank 0's terminal and nowhere else."""
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        console=console,
        transient=True,
        # The caller refreshes them: a background thread could hold a lock while a worker forks.
        auto_refresh=False,
        disable=rank() != 0 or not console.is_terminal,
    )


@contextmanager
def progress_counter(description: str, total: int) -> Iterator[Callable[[], None]]:
    """Show progress as a bar, or as lines without a terminal. Yields the function that adds one."""
    with progress_bars() as bars:
        task = bars.add_task(description, total=total)
        interval = _SECONDS_PER_LINE if bars.disable else _SECONDS_PER_FRAME
        done, shown_at = 0, time.monotonic()

        def advance() -> None:
            nonlocal done, shown_at
            done += 1
            if time.monotonic() - shown_at > interval:
                shown_at = time.monotonic()
                bars.update(task, completed=done, refresh=True)
                if bars.disable:
                    say(f"{description} {done}/{total}")

        yield advance


def post_mortem(error: BaseException) -> None:
    error_console.print(describe(first_cause(error)), style="bold red")
    pdb.post_mortem(up_to_users_frame(error))
