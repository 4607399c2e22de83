"""Read and write `train_result.json`, through which another program can follow a run."""

import json
import re
import sys
from functools import cache
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from odet.diagnostics.findings import OdetError
from odet.distributed.signals import is_stop
from odet.storage.files import require_known_version, write_json
from odet.storage.odps import on_bucket

RESULT_FILE = "train_result.json"
LABELS_FILE = "label_dict.txt"
BEST_FILE = "best.pth"
FORMAT_VERSION = 1


class _Model(Struct):
    weights: str
    score: float | None = None
    threshold: float | None = None


class _Progress(Struct):
    iter: int
    max_iters: int
    max_epochs: int | None


class _Result(Struct):
    """The parts that odet relies on."""

    models: dict[str, _Model] = {}
    progress: _Progress | None = None
    config: str | None = None
    label_dict: str | None = None
    working_dir: str | None = None
    project_folders: list[str] = []


def read_result(folder: Path) -> dict[str, Any]:
    """The content of the folder's result file. It is empty if there is none, or it is damaged."""
    file = folder / RESULT_FILE
    try:
        content = file.read_bytes()
    except OSError:
        return {}
    try:
        if isinstance(result := json.loads(content), dict):
            require_known_version(result, FORMAT_VERSION, file)
        msgspec.convert(result, _Result)
    except (ValueError, msgspec.ValidationError, RecursionError) as error:
        if content:  # A bucket shows an empty file while it is being written.
            _warn_once(f"warning: {file} is damaged, and is not used: {error}.")
        return {}
    return result


@cache
def _warn_once(line: str) -> None:
    print(line, file=sys.stderr)


def write_result(folder: Path, content: dict[str, Any]) -> None:
    try:
        write_json(folder / RESULT_FILE, content)
    except OdetError:
        if content["state"] != "failed":
            raise
        # On a full disk there is no room for a second file, but this one's own room can be used.
        with (folder / RESULT_FILE).open("r+b") as file:
            file.write(json.dumps(content, default=str, separators=(",", ":")).encode())
            file.truncate()


def amend_result(folder: Path, **changes: Any) -> None:
    if result := read_result(folder):
        write_json(folder / RESULT_FILE, result | changes)


def record_early_failure(folder: Path, name: str, error: Exception, message: str) -> None:
    """Record a failure before the first step. The models of an earlier attempt stay listed."""
    unknown = dict.fromkeys(("config", "label_dict", "train_log", "progress", "metric"))
    empty: dict[str, Any] = {"version": FORMAT_VERSION, "model_name": name, **unknown, "models": {}}
    write_json(
        folder / RESULT_FILE, (read_result(folder) or empty) | failure_entries(error, message)
    )


def failure_entries(error: BaseException, message: str) -> dict[str, Any]:
    state = "interrupted" if is_stop(error) else "failed"
    return {**state_entries(state), "err_type": type(error).__name__, "err_msg": message}


def state_entries(state: str, stop_reason: str | None = None) -> dict[str, Any]:
    return {"state": state, "done_flag": state == "finished", "stop_reason": stop_reason}


def find_checkpoint(name: str) -> str:
    """Find a checkpoint that the user named. The result file resolves `latest.pth` and `best.pth`.

    A bucket has no link for the first. The second may be absent, or cut short by a kill.
    """
    path = on_bucket(Path(name))
    if key := {"latest.pth": "last_1", BEST_FILE: "best"}.get(path.name):
        result = read_result(path.parent)
        listed = result.get("models", {}).get(key)
        may_resolve = result.get("best_copy") == path.name or not path.exists()
        if listed and may_resolve and (file := path.parent / listed["weights"]).exists():
            path = file
    return str(path) if path != Path(name) and path.exists() else name


def best_checkpoint(folder: Path) -> str:
    """The best or else the newest checkpoint: by the result file, or failing that by name."""
    models = read_result(folder).get("models", {})
    listed = [folder / models[key]["weights"] for key in ("best", "last_1") if key in models]
    for file in (*listed, *sorted(folder.glob("*.pth"), key=_preference, reverse=True)):
        if file.is_file():
            return str(file)
    raise OdetError(
        "This run folder holds no checkpoint.",
        code="missing-checkpoint",
        where=str(folder),
        remedy="Wait for the run to save one, or name a checkpoint's file.",
    )


def _preference(file: Path) -> tuple[bool, int]:
    number = re.search(r"\d+$", file.stem)
    return file.name.startswith("best_"), int(number[0]) if number else 0
