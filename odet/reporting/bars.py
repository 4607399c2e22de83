"""Progress as a bar on a terminal, and as plain lines elsewhere."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from odet.cluster.launchers import rank
from odet.reporting.terminal import console, say

_SECONDS_A_FRAME, _SECONDS_A_LINE = 0.1, 5.0


def progress_bars() -> Progress:
    """Bars that draw on rank 0's terminal and nowhere else."""
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        console=console,
        transient=True,
        # Drawn by the working loop: a drawing thread could hold a lock while a worker forks.
        auto_refresh=False,
        disable=rank() != 0 or not console.is_terminal,
    )


@contextmanager
def counting(description: str, total: int) -> Iterator[Callable[[], None]]:
    """Shows a count, and gives the function that advances it."""
    with progress_bars() as bars:
        task = bars.add_task(description, total=total)
        done, shown_at = 0, time.monotonic()

        def advance() -> None:
            nonlocal done, shown_at
            done += 1
            if time.monotonic() - shown_at > (
                _SECONDS_A_LINE if bars.disable else _SECONDS_A_FRAME
            ):
                shown_at = time.monotonic()
                bars.update(task, completed=done, refresh=True)
                if bars.disable:
                    say(f"{description} {done}/{total}")

        yield advance
