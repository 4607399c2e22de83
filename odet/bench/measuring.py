"""Take the measurements of `odet bench`: times, peak memory and the largest batch that fits."""

import gc
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from copy import deepcopy
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from odet.bench import BenchRequest
from odet.bench.preparing import Experiment, build_experiment
from odet.bench.results import Results, advise
from odet.bench.timing import StepBudget, Timing, from_the_start, time_loader, time_transforms
from odet.checks.model.gpu_memory import MemoryPrediction
from odet.checks.pipeline.hard_images import choose_hard_images
from odet.checks.pipeline.samples import SampleView
from odet.config.extras import SPEED_SWITCHES
from odet.config.load import Loaded, copy_config
from odet.config.splits import used_splits
from odet.distributed.devices import hardware_name
from odet.engine.loader import Loader
from odet.engine.log import logging_to
from odet.framework import Config, framework
from odet.rehearsal.full_size import take_full_size_steps, unpredictable
from odet.reporting.terminal import say, show_finding
from odet.runtime.options import Options
from odet.runtime.session import real_session
from odet.training.profiler import Profiler

_SAMPLES_PER_IMAGE = 8  # A pipeline may choose sizes at random, so one sample is not enough.
_MAX_BATCH_SIZE = 1024
_ANNOUNCEMENTS = {
    "model": "Timing the model.",
    "both": "Timing the loader and the model together.",
    "inference": "Timing inference.",
}


def measure(loaded: Loaded, request: BenchRequest, options: Options, folder: Path) -> Results:
    """`folder` gets the profiler's trace, if one is asked for."""
    with (
        real_session(loaded.cfg, options, download=False) as device,
        logging_to(None, "INFO"),
        tempfile.TemporaryDirectory(prefix="odet-bench-") as scratch,
    ):
        as_written = copy_config(loaded.cfg)
        experiment = build_experiment(
            loaded, device, Path(scratch), synthetic_data=request.synthetic_data
        )
        if options.profile:
            with closing(Profiler(options.profile, device, folder)) as profiler:
                steps = options.profile.batch_range[1]
                results = _Benchmark(experiment, request, profiler, steps).run()
        else:
            results = _Benchmark(experiment, request).run()
        if options.gpu_memory or (options.device is None and device.type == "cpu"):
            splits = used_splits(as_written) if request.synthetic_data else []
            results.gpu_memory = _predicted(as_written, Path(scratch), splits, options.gpu_memory)
        return results


def _predicted(
    cfg: Config, scratch: Path, synthetic_splits: Sequence[str], card_gb: float | None
) -> MemoryPrediction | None:
    say("Predicting the memory on a GPU.")
    try:
        record = take_full_size_steps(cfg, scratch, world_size=1, synthetic_splits=synthetic_splits)
    except Exception as error:  # The timings are still worth having.
        show_finding(unpredictable(error, is_wanted=True))
        return None
    return MemoryPrediction(record, card_gb)


class _Benchmark:
    def __init__(
        self,
        experiment: Experiment,
        request: BenchRequest,
        profiler: Profiler | None = None,
        profiled_steps: int = 0,
    ) -> None:
        self._experiment, self._device = experiment, experiment.device
        self._runner, self._loader = experiment.runner, experiment.train_loader
        self._profiler, self._profiled_steps = profiler, profiled_steps
        self._has_data, extras = not request.synthetic_data, experiment.extras
        self._budget = StepBudget.on(self._device, request.warmup, request.steps, extras.compile)
        switches = [name for name in SPEED_SWITCHES if getattr(extras, name)]
        self._results = Results(
            device=str(self._device),
            hardware=hardware_name(self._device),
            batch_size=self._loader.batch_size or 1,
            workload=experiment.workload,
            settings=["amp", *switches] if extras.uses_amp else switches,
        )

    def run(self) -> Results:
        results, runner, loader = self._results, self._runner, self._loader
        timed_steps = 2 * self._budget.max_steps + loader.num_workers
        runner.lengthen_epoch(timed_steps + self._profiled_steps + 1)
        if self._has_data:
            say("Timing the loader.")
            results.transforms = time_transforms(loader, self._budget)
            results.timings["loader"] = time_loader(loader, self._budget)
        runner.train_on(self._training_batches())
        self._time_inference()
        if self._device.type == "cuda" and runner.can_be_probed:
            say("Looking for the largest batch.")
            runner.model.train()
            results.largest_batch = largest_batch(runner)
        results.bottleneck, results.advice = advise(results, self._experiment)
        return results

    def _training_batches(self) -> Iterator[Any]:
        """The runner takes a step between two batches, so timing the batches times the steps."""
        # A batch from the end of the schedule, where multigrid uses the full size.
        batch = self._loader.batch_at(len(self._loader) * (self._runner.max_epochs or 1))
        parts = framework().batch_parts(self._runner.wrapped_model.unpack(deepcopy(batch)))
        self._results.image_size = tuple(parts["img"].shape[-2:])
        yield from self._timed("model", _replayed(batch))
        if self._has_data:
            yield from self._timed("both", from_the_start(self._loader))
        self._results.peak_memory = _peak_bytes(self._device)
        if self._profiler:
            batches = from_the_start(self._loader) if self._has_data else _replayed(batch)
            self._profiler.advance_to(0)
            for done, batch in enumerate(islice(batches, self._profiled_steps), 1):
                yield batch
                self._profiler.advance_to(done)

    @torch.no_grad()
    def _time_inference(self) -> None:
        if (loader := self._experiment.val_loader) is not None:
            model = self._runner.wrapped_model.eval()
            for batch in self._timed("inference", _replayed(loader.batch_at(0))):
                model.detect_in(batch)

    def _timed(self, name: str, batches: Iterator[Any]) -> Iterator[Any]:
        say(_ANNOUNCEMENTS[name])
        self._results.timings[name] = timing = Timing(self._budget, self._device)
        return timing.over(batches)


def _replayed(batch: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Endless copies, as a model may change its boxes and metas. Pixels are shared to save time."""
    while True:
        yield framework().with_own_annotations(batch)


def _peak_bytes(device: torch.device) -> int | None:
    """The peak memory of the tensors on an accelerator, or of the whole process on a CPU."""
    backend: Any = torch.get_device_module(device)
    if device.type != "cpu":
        records_peak = hasattr(backend, "max_memory_allocated")
        return backend.max_memory_allocated() if records_peak else backend.driver_allocated_memory()
    if sys.platform == "win32":
        return None
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def largest_batch(runner: Any) -> int:
    """The largest batch of the most demanding images for which a step fits in memory.

    Call it after a few steps, so that the optimizer has allocated its state. It doubles the size
    until a step fails, and then bisects.
    """
    most_boxes, most_pixels = _most_demanding_samples(runner.train_loader)
    good, bad = 0, None
    while good < _MAX_BATCH_SIZE and good + 1 != bad:
        size = max(good * 2, 1) if bad is None else (good + bad) // 2
        if _fits(runner, most_boxes, most_pixels, size):
            good = size
        else:
            bad = size
            gc.collect()  # The failed step's graph is held by its traceback.
        torch.cuda.empty_cache()
    return good


def _most_demanding_samples(loader: Loader) -> tuple[Any, Any]:
    """The sample with the most boxes, and the one with the most pixels."""
    indices = [pick.index for pick in choose_hard_images(loader.dataset).picks if pick.is_extreme]
    draws = [(index, seed) for index in indices for seed in range(_SAMPLES_PER_IMAGE)]
    sizes = {draw: _boxes_and_pixels(loader.sample_of(draw)) for draw in draws}
    most_boxes = max(draws, key=lambda draw: sizes[draw])
    most_pixels = max(draws, key=lambda draw: sizes[draw][::-1])
    return loader.sample_of(most_boxes), loader.sample_of(most_pixels)


def _boxes_and_pixels(sample: dict[str, Any]) -> tuple[int, int]:
    view = SampleView.of(sample)
    height, width = view.metadata.get("pad_shape", view.unpadded_size)[:2]
    return len(view.corners), int(height * width)


def _fits(runner: Any, most_boxes: Any, most_pixels: Any, size: int) -> bool:
    # A batch is padded to its largest image, so one large image makes all of them as large.
    mixed = [most_pixels, *[most_boxes] * (size - 1)]
    try:
        for samples in [mixed] if size > 1 else [[most_pixels], [most_boxes]]:
            batch = runner.train_loader.collate_fn(samples)
            runner.loss_of(runner.wrapped_model.unpack(batch)).backward()
    except torch.OutOfMemoryError:
        return False
    finally:
        runner.model.zero_grad()
    return True
