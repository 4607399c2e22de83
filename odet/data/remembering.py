"""Keep the folders that a run has read. It is entered before OpenCV is known to work."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from odet.data.splits import Split

Folders = dict[tuple[Path, Path | None], list[Split]]

_remembered: ContextVar[Folders | None] = ContextVar("folders", default=None)


@contextmanager
def remembering_folders() -> Iterator[None]:
    """A run asks for its folder's splits many times before it starts."""
    token = _remembered.set({})
    try:
        yield
    finally:
        _remembered.reset(token)


def known_folders() -> Folders:
    known = _remembered.get()
    return {} if known is None else known


def forget_folders() -> None:
    known_folders().clear()
