"""Profile a span of steps with torch.profiler: a table on the terminal, and a trace file."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile, supported_activities

from odet.config.profiling import FLAG, ProfilerOptions
from odet.diagnostics.findings import UsageError
from odet.distributed.devices import synchronize
from odet.engine.hooks import EngineHook
from odet.reporting.terminal import say, show_columns
from odet.storage.mount import file_for_writing, make_writable_folder
from odet.storage.odps import on_bucket

TRACE_FILE = "trace.json"

_ROWS = 20
_COLUMNS: dict[str, Callable[[list[float]], float]] = {
    "calls": len,
    "total": sum,
    "ave": fmean,
    "min": min,
    "max": max,
}


@contextmanager
def profiling(
    runner: Any, options: ProfilerOptions | None, folder: Path, max_iters: int | None
) -> Iterator[None]:
    """Profile rank 0 of the run that takes place inside."""
    if options is None or runner.rank != 0:
        yield
        return
    start, end = options.batch_range
    steps = min(runner.total_steps, max_iters or runner.total_steps)
    if not (runner.iter < end and start < steps):
        message = f"The run goes from step {runner.iter:,} to {steps:,}."
        raise UsageError(message, where=FLAG, remedy="Give a batch_range within that.")
    with closing(Profiler(options, runner.wrapped_model.output_device, folder)) as profiler:
        if options.exit_on_finished:
            say(f"The run stops after its profile, with max_iters set to {steps:,}.", "yellow")
        runner.register_hook(_ProfilerHook(profiler), "BELOW_NORMAL")  # Before any evaluation.
        yield


class Profiler:
    def __init__(self, options: ProfilerOptions, device: torch.device, folder: Path) -> None:
        """The trace goes to `folder`, unless the options name a file."""
        self._options, self._device = options, device
        self._device_activities = supported_activities() - {ProfilerActivity.CPU}
        if device.type == "cpu" or options.state == "CPU":
            self._device_activities = set()
        if options.state == "GPU" and not self._device_activities:
            raise UsageError(f"The run is on {device}.", where=FLAG, remedy="Leave state=GPU out.")
        named = options.profile_path and Path(options.profile_path.replace("\\", "/")).expanduser()
        file = on_bucket(named or folder / TRACE_FILE)
        self._file = file / TRACE_FILE if file.is_dir() else file
        make_writable_folder(self._file.parent)
        self._running: profile | None = None
        self._first = self._done = 0

    def advance_to(self, steps_done: int) -> None:
        """Call it between steps. It starts and stops the profiler at the ends of the span."""
        start, end = self._options.batch_range
        self._done = steps_done
        if self._running is None and start <= steps_done < end:
            self._start()
        elif self._running is not None and steps_done >= end:
            self._finish(self._running)

    def finish(self) -> None:
        """Show what was recorded, if the run ends inside the span."""
        if self._running is not None:
            self._finish(self._running)

    def close(self) -> None:
        """A process that exits with a profiler running crashes."""
        running, self._running = self._running, None
        if running is not None:
            running.stop()

    def _start(self) -> None:
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # It logs the lack of a GPU as an error.
        level = self._options.tracer_option
        synchronize(self._device)
        self._first = self._done
        self._running = profile(
            activities=self._device_activities
            if self._options.state == "GPU"
            else {ProfilerActivity.CPU, *self._device_activities},
            record_shapes=level != "Default",
            with_stack=level == "AllOpDetail",
            profile_memory=level == "AllOpDetail",
        )
        self._running.start()

    def _finish(self, running: profile) -> None:
        synchronize(self._device)
        self.close()
        with file_for_writing(self._file) as file:
            running.export_chrome_trace(str(file))
        where = self._device if self._device_activities else "cpu"
        say(f"Steps {self._first + 1} to {self._done}, in ms on {where}, without nested calls:")
        show_columns(["operator", *_COLUMNS], self._rows(running.events() or ()))
        say(f"Wrote {self._file}, which Perfetto or chrome://tracing opens.")

    def _rows(self, events: Any) -> list[list[str]]:
        times = defaultdict(list)
        for event in events:
            spent = (
                event.self_device_time_total
                if self._device_activities
                else event.self_cpu_time_total
            )
            if spent:
                times[f"{event.name} {event.input_shapes or ''}".strip()].append(spent / 1000)
        ranking = _COLUMNS[self._options.sorted_key]
        names = sorted(times, key=lambda name: -ranking(times[name]))[:_ROWS]
        return [
            [name, *(f"{round(of(times[name]), 3):,}" for of in _COLUMNS.values())]
            for name in names
        ]


class _ProfilerHook(EngineHook):
    def __init__(self, profiler: Profiler) -> None:
        self._profiler = profiler

    def before_run(self, runner: Any) -> None:
        self._profiler.advance_to(runner.iter)

    def after_train_iter(self, runner: Any) -> None:
        self._profiler.advance_to(runner.iter + 1)

    def after_run(self, runner: Any) -> None:
        self._profiler.finish()
