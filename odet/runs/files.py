"""Write the small files of a run."""

import json
import tempfile
from pathlib import Path
from typing import Any

from odet.findings import OdetError


def make_writable_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder):
            pass
    except OSError as error:
        raise OdetError(
            f"The work folder cannot be written: {error.strerror}.",
            code="unwritable-folder",
            where=str(folder),
            remedy="Choose another with --work-dir, or with work_dir in the config.",
        ) from None


def write_text(path: Path, text: str) -> None:
    """A reader sees the old content or the new, never a part."""
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(text, encoding="utf-8", newline="\n")
    partial.replace(path)


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False, default=str) + "\n")
