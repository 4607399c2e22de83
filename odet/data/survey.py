"""Inspect many pictures: in parallel, within a budget, and once for each state of a file."""

import math
import os
import sqlite3
import time
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import platformdirs
from msgspec import DecodeError, msgpack

from odet.data.pictures import Facts, inspect

CACHE_FILE = "pictures-1.sqlite"  # The number is the format's version.
_THREADS = min(16, 2 * (os.cpu_count() or 1))  # The decoders release the interpreter's lock.
_COMMIT_EVERY = 500

_Stamp = tuple[bytes, int, int]
"""A file's path, size and time."""


def users_cache() -> Path:
    return platformdirs.user_cache_path("odet") / CACHE_FILE


def survey(
    files: Sequence[str],
    caches: Sequence[Path],
    seconds: float = math.inf,
    advance: Callable[[], None] = lambda: None,
) -> dict[str, Facts]:
    """The facts of the files that `seconds` allow, in their order. New ones go to `caches[0]`."""
    deadline = time.monotonic() + seconds
    found: dict[str, Facts] = {}
    running: deque[tuple[str, _Stamp | None, Future[Facts]]] = deque()

    def finish_oldest() -> None:
        file, stamp, future = running.popleft()
        found[file] = future.result()
        if stamp and found[file].fault != "unreadable":  # That may be the disk's passing fault.
            cache.put(stamp, found[file])
        advance()

    with (
        closing(_Cache(caches)) as cache,
        warnings.catch_warnings(action="ignore"),  # Pillow's, of large pictures and odd tags.
        ThreadPoolExecutor(_THREADS) as pool,
    ):
        for file in files:
            if time.monotonic() > deadline:
                break
            stamp = _stamp(file)
            if stamp and (facts := cache.get(stamp)):
                found[file] = facts
                advance()
                continue
            running.append((file, stamp, pool.submit(inspect, file)))
            if len(running) > 2 * _THREADS:
                finish_oldest()
        while running:
            finish_oldest()
    return found


def _stamp(file: str) -> _Stamp | None:
    path = Path(file).absolute()
    with suppress(OSError):
        status = path.stat()
        return os.fsencode(path), status.st_size, status.st_mtime_ns
    return None


class _Cache:
    """It only saves time, so no fault of its own ever stops a check."""

    def __init__(self, files: Sequence[Path]) -> None:
        self._pending: list[tuple[bytes, int, int, bytes]] = []
        self._writable: sqlite3.Connection | None = None
        self._readable: list[sqlite3.Connection] = []
        for file in files:
            with suppress(OSError, sqlite3.Error):
                self._open(file, for_writing=file == files[0])

    def _open(self, file: Path, *, for_writing: bool) -> None:
        if for_writing:
            file.parent.mkdir(parents=True, exist_ok=True)
        mode = "rwc" if for_writing else "ro"
        connection = sqlite3.connect(f"{file.absolute().as_uri()}?mode={mode}", 0.2, uri=True)
        self._readable.append(connection)
        if for_writing:
            connection.execute(
                "CREATE TABLE IF NOT EXISTS pictures (path PRIMARY KEY, size, time, facts)"
            )
            self._writable = connection

    def get(self, stamp: _Stamp) -> Facts | None:
        query = "SELECT facts FROM pictures WHERE path = ? AND size = ? AND time = ?"
        for connection in self._readable:
            with suppress(sqlite3.Error, DecodeError):
                if row := connection.execute(query, stamp).fetchone():
                    return msgpack.decode(row[0], type=Facts)
        return None

    def put(self, stamp: _Stamp, facts: Facts) -> None:
        self._pending.append((*stamp, msgpack.encode(facts)))
        if len(self._pending) >= _COMMIT_EVERY:
            self._commit()

    def close(self) -> None:
        self._commit()
        for connection in self._readable:
            connection.close()

    def _commit(self) -> None:
        rows, self._pending = self._pending, []
        if self._writable is not None:
            with suppress(sqlite3.Error), self._writable:
                self._writable.executemany("REPLACE INTO pictures VALUES (?, ?, ?, ?)", rows)
