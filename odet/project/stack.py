"""Describe the MMDetection and MMCV that run, for the terminal, the report and the run's files."""

import hashlib
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from odet.diagnostics.findings import Finding, some_of
from odet.diagnostics.releases import changed_files
from odet.project.generation import PACKAGES, generation

Stack = dict[str, dict[str, Any]]
"""The `version` and `path` of each framework. A fork also has `changed_files` and `digest`."""

_TITLES = {"mmdet": "MMDetection", "mmcv": "MMCV", "mmengine": "MMEngine"}


def running_stack() -> Stack:
    """It lacks a framework that has not been imported."""
    stack: Stack = {}
    for name in PACKAGES[generation()]:
        if file := getattr(module := sys.modules.get(name), "__file__", None):
            package = Path(file).resolve().parent
            stack[name] = {"version": getattr(module, "__version__", None), "path": str(package)}
            if name == "mmdet":
                stack[name] |= _changes(package)
    return stack


def _changes(package: Path) -> dict[str, Any]:
    if not (files := changed_files(package)):
        return {}
    content = b"".join(file.read_bytes().replace(b"\r\n", b"\n") for file in files)
    return {
        "changed_files": [file.relative_to(package).as_posix() for file in files],
        "digest": hashlib.sha256(content).hexdigest()[:16],
    }


def stack_text(stack: Stack) -> str:
    return " ".join(f"Using {_description(name, about)}." for name, about in stack.items())


def _description(name: str, about: Mapping[str, Any]) -> str:
    text = f"{_TITLES[name]} {about['version']} from {about['path']}"
    if files := about.get("changed_files"):
        # Nearly every fork adds a line to some `__init__.py`, which says little.
        telling = sorted(files, key=lambda file: file.endswith("__init__.py"))
        count = f"{len(files)} files differ" if len(files) > 1 else "1 file differs"
        text += f", where {count} from the releases: {some_of(telling, 3)}"
    return text


def compare_stacks(recorded: Stack, where: str) -> list[Finding]:
    """Warn if the code that runs is not what made a checkpoint. Its place may have changed."""
    findings = []
    for name, now in running_stack().items():
        then = recorded.get(name, now)
        if any(then.get(key) != now.get(key) for key in ("version", "digest")):
            is_edited = then["path"] == now["path"] and then["version"] == now["version"]
            message = (
                f"The code in {now['path']} has been edited since this was trained."
                if is_edited
                else f"This was trained with {_description(name, then)}.\n"
                f"It is now opened with {_description(name, now)}."
            )
            remedy = "Results may differ. To get the same, run odet in a copy of that code."
            findings.append(Finding("other-stack", "warning", where, message, remedy))
    return findings
