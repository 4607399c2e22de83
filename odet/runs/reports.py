"""Write the page on one run, or on several."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from odet.cluster.mount import retried
from odet.findings import UsageError, path_remedy
from odet.reporting.run_files import read_analysis, read_history
from odet.reporting.run_page import Run, run_page
from odet.runs.files import staged, write_text
from odet.runs.result_file import read_result

PAGE_FILE = "report.html"
_LOGS = "*.log.json"


def write_report(places: Sequence[Path], out: Path | None = None) -> Path:
    """Each place is a run folder, or one JSON log."""
    short = [place.resolve().name for place in places]
    names = [
        name if Counter(short)[name] == 1 else str(place)
        for name, place in zip(short, places, strict=True)
    ]
    page = run_page([_read(place, name) for place, name in zip(places, names, strict=True)])
    if out is None:
        is_one_folder = len(places) == 1 and places[0].is_dir()
        out = places[0] / PAGE_FILE if is_one_folder else Path(PAGE_FILE)
    with staged(out) as file:
        write_text(file, page)
    return out


def _read(place: Path, name: str) -> Run:
    if not place.exists():
        raise UsageError("There is no such file or folder.", where=str(place), remedy=path_remedy())
    is_folder = place.is_dir()
    logs = sorted(place.glob(_LOGS)) if is_folder else [place]
    result, analysis = (read_result(place), read_analysis(place)) if is_folder else ({}, {})
    history = retried(lambda: read_history(logs, result.get("progress")), place)
    if not (result or history.config or history.training or history.scores):
        message = "It holds no run's log." if is_folder else "It is no JSON log of a run."
        raise UsageError(
            message, where=str(place), remedy="Give a run folder, or a .log.json file."
        )
    return Run(name, history, result, analysis)
