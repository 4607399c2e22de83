"""What all of odet's stored files have in common."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from odet.findings import OdetError


@contextmanager
def written_whole(path: Path, writer: object = "") -> Iterator[Path]:
    """Yield a file to write in place of `path`. A reader sees the old or the new, never a part.

    Where several may write the same file at once, each gives its own `writer`.
    """
    partial = path.with_name(f".{path.name}{writer}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def require_known_version(content: Mapping[str, Any], newest: int, file: str | Path) -> None:
    if content.get("version", newest) > newest:
        raise OdetError(
            f"Its format is version {content['version']}; this odet reads {newest}.",
            code="newer-format",
            where=str(file),
            remedy="Upgrade odet.",
        )
