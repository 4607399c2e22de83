"""Take the measurements, on the runner that a real run would have."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from copy import deepcopy
from itertools import islice, repeat
from pathlib import Path
from typing import Any

import torch

from odet.bench.advice import advise
from odet.bench.loading import from_the_start, time_loader, time_transforms
from odet.bench.memory import largest_batch, peak_bytes
from odet.bench.preparing import Subject, prepare
from odet.bench.request import Request
from odet.bench.results import Results
from odet.bench.timing import Span, Timing
from odet.cluster.devices import hardware_name
from odet.config.extras import SPEED_SWITCHES
from odet.config.load import Loaded
from odet.reporting.log import logging_to
from odet.reporting.terminal import say
from odet.runs.options import Options
from odet.runs.profiling import Profiler
from odet.runs.session import real_session


class _Measured(BaseException):
    """Leaves the runner's loop."""


def measure(loaded: Loaded, request: Request, options: Options, folder: Path) -> Results:
    with (
        real_session(loaded.cfg, options, download=False) as device,
        logging_to(None, "INFO"),
        tempfile.TemporaryDirectory(prefix="odet-bench-") as scratch,
        ExitStack() as stack,
    ):
        subject = prepare(loaded, device, Path(scratch), generates=request.generated_inputs)
        bench = _Bench(subject, request)
        if options.profile:
            profiler = stack.enter_context(closing(Profiler(options.profile, device, folder)))
            bench.profiled = profiler, options.profile.batch_range[1]
        return bench.run()


class _Bench:
    profiled: tuple[Profiler, int] | None = None
    """With the number of steps that it needs."""

    def __init__(self, subject: Subject, request: Request) -> None:
        self._subject, self._runner, self._loader = subject, subject.runner, subject.loader
        self._has_data, self._device = not request.generated_inputs, subject.device
        self._span = Span.on(self._device, request.warmup, request.steps, subject.extras.compile)
        self._results = Results(
            device=str(self._device),
            hardware=hardware_name(self._device),
            batch_size=self._loader.batch_size or 1,
            workload=subject.workload,
            settings=[
                *["amp"] * subject.extras.uses_amp,
                *(name for name in SPEED_SWITCHES if getattr(subject.extras, name)),
            ],
        )

    def run(self) -> Results:
        results, runner, loader = self._results, self._runner, self._loader
        # One long epoch, in which a short data set repeats.
        needed = 2 * self._span.longest + loader.num_workers + (self.profiled or (0, 0))[1] + 1
        loader.steps_per_epoch = max(len(loader), needed)
        runner._max_iters = runner.max_iters and max(runner.max_iters, needed)
        if self._has_data:
            say("Timing the loader.")
            results.transforms = time_transforms(loader, self._span)
            results.timings["loader"] = time_loader(loader, self._span)
        loader.understudy = self._training_batches
        with suppress(_Measured):
            runner.run_workflow()
        self._time_inference()
        if self._device.type == "cuda" and runner.optimizer_hook:
            say("Looking for the largest batch.")
            runner.model.train()
            results.largest_batch = largest_batch(runner)
        results.bottleneck, results.advice = advise(results, self._subject)
        return results

    def _training_batches(self) -> Iterator[Any]:
        # Past the end, where multigrid is at full size.
        batch = self._loader.batch_at(len(self._loader) * (self._runner.max_epochs or 1))
        self._results.picture_size = tuple(self._runner.model.unpack(batch)["img"].shape[-2:])
        replayed = map(_fresh, repeat(batch))
        yield from self._timed("model", replayed)
        if self._has_data:
            yield from self._timed("both", from_the_start(self._loader))
        self._results.peak_memory = peak_bytes(self._device)
        if self.profiled:
            profiler, steps = self.profiled
            batches = from_the_start(self._loader) if self._has_data else replayed
            profiler.reach(0)
            for done, batch in enumerate(islice(batches, steps), 1):
                yield batch
                profiler.reach(done)
        raise _Measured

    @torch.no_grad()
    def _time_inference(self) -> None:
        if (loader := self._subject.scored) is not None:
            model = self._runner.model.eval()
            for batch in self._timed("inference", map(_fresh, repeat(loader.batch_at(0)))):
                model(return_loss=False, rescale=True, **batch)

    def _timed(self, name: str, batches: Iterator[Any]) -> Iterator[Any]:
        say(f"Timing {'the model' if name == 'model' else name}.")
        self._results.timings[name] = timing = Timing(self._span, self._device)
        return timing.over(batches)


def _fresh(batch: dict[str, Any]) -> dict[str, Any]:
    """Models may write into their boxes and metas. Copying the pixels would cost time."""
    return {key: value if key == "img" else deepcopy(value) for key, value in batch.items()}
