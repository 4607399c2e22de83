"""Rehearse many configs, or one config many times, each in a process of its own.

So no rehearsal can disturb another, and the frameworks are imported only once.
"""

import multiprocessing
import os
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from odet.config.files import resolve
from odet.config.preview import preview
from odet.config.settings import default_work_dir
from odet.diagnostics.findings import Finding, OdetError, some_of
from odet.diagnostics.releases import is_stock_installed
from odet.diagnostics.user_code import place
from odet.distributed.spawn import start_method
from odet.framework import setup
from odet.project.generation import (
    Generation,
    choose_generation,
    default_generation,
    put_frameworks_on_path,
)
from odet.project.layout import FRAMEWORKS, own_copy
from odet.project.sources import python_files
from odet.rehearsal import run_rehearsal
from odet.rehearsal.report import Outcome
from odet.reporting.terminal import say, show_finding
from odet.runtime.loading import config_name, file_and_generation
from odet.runtime.options import Options

_SECONDS_TO_CLEAN_UP = 10
_SECONDS_BETWEEN_LOOKS = 0.25

_Stamps = dict[Path, tuple[int, int]]


def rehearse_each(configs: Sequence[str], options: Options) -> Iterator[Outcome]:
    _import_what_cannot_change(configs)
    namesakes: Counter[str] = Counter()
    for config in configs:
        namesakes[name := config_name(config)] += 1
        folder = name if namesakes[name] == 1 else f"{name}.{namesakes[name]}"
        if shared := options.work_dir or options.overrides.get("work_dir"):
            work_dir: Path | None = Path(shared, folder)
        else:
            work_dir = None if folder == name else default_work_dir(folder)
        with _RehearsalProcess(config, is_quiet=True) as process:
            yield process.rehearse(partial(replace, options, work_dir=work_dir))


def rehearse_on_each_save(
    config: str, options: Callable[[], Options], on_save: Callable[[], None]
) -> Iterator[Outcome]:
    """Never ends. `options` is called in each new process, because it may import the project."""
    _import_what_cannot_change([config])
    stamps = None
    while True:
        with _RehearsalProcess(
            config, is_quiet=False
        ) as process:  # It gets ready while the user edits.
            if stamps is not None:
                say("\nWaiting for a file to be saved. Ctrl-C stops.", "bold")
                say(f"\nSaved: {some_of(place(str(one)) for one in _next_saved(config, stamps))}")
                on_save()
            stamps = _stamps(config, stamps or ())
            yield process.rehearse(options)


def import_all() -> None:
    """What every rehearsal imports, so that processes forked from this one have it."""
    # Asked in the usual way whether there is a GPU, CUDA would not work after a fork.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    setup()
    from odet.checks import import_builtin_checks
    from odet.rehearsal import page, run  # noqa: F401

    import_builtin_checks()
    import_module("torch._dynamo")  # Every optimizer imports it.


def _import_what_cannot_change(configs: Sequence[str]) -> None:
    """A fork of a framework is the project's code, which each rehearsal must read anew."""
    generations = set(map(_generation_of, configs)) - {None}
    if is_shared := len(generations) == 1 and not any(map(own_copy, FRAMEWORKS)):
        choose_generation(generations.pop(), configs[0])
        put_frameworks_on_path()
    if is_shared and is_stock_installed():
        import_all()
    else:
        import_module("torchvision")


def _generation_of(config: str) -> Generation | None:
    try:
        return file_and_generation(config)[2] or default_generation()
    except OdetError:  # The rehearsal reports what is wrong with the config.
        return None


def _stamps(config: str, earlier: Iterable[Path]) -> _Stamps:
    """The `earlier` files stay, because a config with a syntax error does not show its bases."""
    files = [resolve(config), *earlier, *python_files()]
    with suppress(OdetError, OSError):  # The rehearsal reports what is wrong with the config.
        files += (resolve(file.name) for file in preview(resolve(config)).lineage())
    stamps = {}
    for file in files:
        with suppress(FileNotFoundError):  # Editors save by replacing a file.
            stamps[file.absolute()] = (status := file.stat()).st_mtime_ns, status.st_size
    return stamps


def _next_saved(config: str, before: _Stamps) -> list[Path]:
    """Wait until some files differ from `before`, and have stopped changing."""
    now = before
    while True:
        time.sleep(_SECONDS_BETWEEN_LOOKS)
        earlier, now = now, _stamps(config, before)
        if now == earlier and now != before:
            return [file for file in before | now if before.get(file) != now.get(file)]


class _RehearsalProcess:
    """A process that imports what it can, waits for one config, and rehearses it."""

    def __init__(self, config: str, *, is_quiet: bool) -> None:
        context: Any = multiprocessing.get_context(start_method())
        self._config, self._is_quiet, self._has_begun = config, is_quiet, False
        self._pipe, self._other_end = context.Pipe()
        self._process = context.Process(
            target=_serve, args=(self._other_end, os.getpid(), config, is_quiet)
        )

    def __enter__(self) -> "_RehearsalProcess":
        self._process.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._process.join(_SECONDS_TO_CLEAN_UP * self._has_begun)  # Ctrl-C has reached it too.
        self._process.terminate()
        self._process.join()

    def rehearse(self, options: Callable[[], Options]) -> Outcome:
        config, start, self._has_begun = self._config, time.perf_counter(), True
        self._pipe.send(options)
        # Not until the pipe closes: the loader workers of a killed process hold it open.
        while self._process.is_alive() and not self._pipe.poll(0.1):
            pass
        if self._pipe.poll():
            return self._pipe.recv()
        death = _death(config, self._process.exitcode)
        if not self._is_quiet:
            show_finding(death)
        return Outcome(config, "fail", [death], time.perf_counter() - start, None)


def _serve(pipe: Connection, parent: int, config: str, is_quiet: bool) -> None:
    if is_quiet:
        # The log file has it all. Python's streams go too: on a Windows console, they bypass files.
        sys.stdout = sys.stderr = nowhere = Path(os.devnull).open("w", encoding="utf-8")  # noqa: SIM115
        for descriptor in (1, 2):
            os.dup2(nowhere.fileno(), descriptor)
    # Python would take the bytecode of a file for that of a second save in the same second.
    sys.dont_write_bytecode = True
    with suppress(KeyboardInterrupt):  # The parent says so.
        _import_what_cannot_change([config])
        while not pipe.poll(1):
            if os.getppid() != parent:
                return
        options, start = pipe.recv(), time.perf_counter()
        try:
            pipe.send(Outcome.of(config, run_rehearsal(config, options()), start))
        except OdetError as error:
            show_finding(error.finding)
            pipe.send(Outcome(config, "fail", [error.finding], time.perf_counter() - start, None))


def _death(config: str, status: int | None) -> Finding:
    how = f"by {signal.Signals(-status).name}" if status and status < 0 else f"with status {status}"
    remedy = "Rehearse it alone to see why. SIGKILL mostly means that memory ran out."
    return Finding("crash", "error", config, f"Its process ended {how}, with no report.", remedy)
