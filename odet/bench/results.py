"""What a benchmark measured, what limits the run, and how to make it faster."""

import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch

from odet.bench.preparing import Experiment, Workload
from odet.bench.timing import Timing
from odet.checks.model.gpu_memory import MemoryPrediction
from odet.config.keys import keys
from odet.engine.speed.precision import cpu_has_bf16
from odet.project.generation import generation
from odet.reporting.terminal import say, show_columns, show_list

FORMAT_VERSION = 1

_TITLES = {"loader": "loader alone", "model": "model alone", "both": "both together"}

_MAX_WAITING_SHARE = 0.2
"""The loader is the bottleneck if a step spends more than this share of its time waiting."""


@dataclass(kw_only=True)
class Results:
    device: str
    hardware: str
    batch_size: int
    workload: Workload | None
    settings: list[str]
    """The names of the speed settings that are on."""
    image_size: tuple[int, int] = (0, 0)
    """Height and width of the replayed training batch."""
    timings: dict[str, Timing] = field(default_factory=dict)
    transforms: dict[str, float] = field(default_factory=dict)
    """Seconds per image, by the name of the transform."""
    peak_memory: int | None = None
    largest_batch: int | None = None
    gpu_memory: MemoryPrediction | None = None
    bottleneck: str | None = None
    advice: list[str] = field(default_factory=list)

    @property
    def estimate(self) -> dict[str, float] | None:
        """The seconds that the whole run would spend on `training` and on `evaluation`."""
        if self.workload is None:
            return None
        images = self.workload.evaluated_images
        return {
            "training": self.workload.steps * self.timings["both"].batch_cost,
            "evaluation": images and images / self.timings["inference"].ips,
        }

    def to_dict(self) -> dict[str, Any]:
        values = {name: value for name, value in vars(self).items() if name != "workload"}
        values["picture_size"] = values.pop("image_size")  # The key's released name.
        values["gpu_memory"] = self.gpu_memory and self.gpu_memory.to_dict()
        values["timings"] = {name: timing.to_dict() for name, timing in self.timings.items()}
        return {"version": FORMAT_VERSION, **values, "estimate": self.estimate}

    def show(self) -> None:
        if self.transforms:
            say("")
            total = sum(self.transforms.values())
            rows = ([n, _ms(each), f"{each / total:.0%}"] for n, each in self.transforms.items())
            show_columns(["transform", "ms per image", "share"], rows)
        height, width = self.image_size
        settings = f", with {', '.join(self.settings)}" if self.settings else ""
        say(f"\nOn {self.hardware}{settings}. The replayed batch is {width}x{height}.")
        show_columns(
            ["", "steps", "images per step", "reader ms", "batch ms", "images/s"],
            ([_TITLES.get(name, name), *_cells(timing)] for name, timing in self.timings.items()),
        )
        say("")
        if self.peak_memory:
            say(f"Peak memory in training: {self.peak_memory / 2**30:.2f} GiB.")
        if self.largest_batch is not None:
            say(f"With the most demanding images, a batch of up to {self.largest_batch} fits.")
        if (estimate := self.estimate) and self.workload:
            whole, evaluating = map(_duration, (sum(estimate.values()), estimate["evaluation"]))
            steps = f"{self.workload.steps:,} steps"
            say(
                f"The whole run of {steps} would take about {whole}, {evaluating} of it "
                "to evaluate."
            )
        if self.gpu_memory:
            show_list("Predicted GPU memory", self.gpu_memory.lines())
        if self.bottleneck:
            show_list(f"The bottleneck is the {self.bottleneck}.", self.advice)
        elif self.advice:
            show_list("For a faster model:", self.advice)


def _cells(timing: Timing) -> list[str]:
    counts = str(timing.steps), f"{timing.images / timing.steps:.3g}"
    return [*counts, _ms(timing.reader_cost), _ms(timing.batch_cost), f"{timing.ips:,.2f}"]


def _ms(seconds: float) -> str:
    return f"{seconds * 1000:,.1f}"


def _duration(seconds: float) -> timedelta:
    return timedelta(seconds=round(seconds))


def advise(results: Results, experiment: Experiment) -> tuple[str | None, list[str]]:
    """The bottleneck and what to try. With synthetic data, the bottleneck is unknown."""
    if (estimate := results.estimate) is None:
        return None, list(_model_advice(results, experiment))
    if estimate["evaluation"] > estimate["training"]:
        return "evaluation", list(_evaluation_advice(experiment))
    both = results.timings["both"]
    if both.reader_cost > _MAX_WAITING_SHARE * both.batch_cost:
        return "loader", list(_loader_advice(results, experiment))
    return "model", list(_model_advice(results, experiment))


def _evaluation_advice(experiment: Experiment) -> Iterator[str]:
    yield f"Evaluate less often: -o {keys().evaluation_schedule}.{keys().evaluation_interval}=N."
    if experiment.device.type != "cpu":
        yield f"Evaluate in larger batches: -o {keys().val_batch_size}=N."


def _loader_advice(results: Results, experiment: Experiment) -> Iterator[str]:
    seconds_per_image = sum(results.transforms.values())
    slowest = max(results.transforms, key=results.transforms.__getitem__)
    yield f"{results.transforms[slowest] / seconds_per_image:.0%} of its time goes to {slowest}."
    if experiment.could_use_fast_loader:
        yield "Try --fast-loader, which supports this pipeline."
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    busy_cores = torch.get_num_threads() if experiment.device.type == "cpu" else 1
    workers = min(int(seconds_per_image * results.timings["model"].ips) + 1, cores - busy_cores)
    if workers > experiment.train_loader.num_workers:
        yield f"There are free cores for more workers: -o {keys().workers}={workers}."
    elif not experiment.could_use_fast_loader:
        yield "Store the images at a smaller size, or use a machine with more cores."


def _model_advice(results: Results, experiment: Experiment) -> Iterator[str]:
    on_cpu, extras = experiment.device.type == "cpu", experiment.extras
    if experiment.is_in_fp32 and (not on_cpu or cpu_has_bf16()):
        yield "Try --amp, which computes in half precision."
    if not (on_cpu or experiment.is_in_fp32 or extras.channels_last):
        yield "Try -o odet_config.channels_last=True, which suits half precision."
    if not (on_cpu or extras.compile):
        yield "Try --compile, which fuses small kernels."
    if (results.largest_batch or 0) >= 2 * results.batch_size:
        yield f"There is room for a larger batch: -o {keys().batch_size}=N, with --auto-scale-lr."
    if generation() == 2 and not extras.multigrid and experiment.runner.by_epoch:
        yield "Try --multigrid, which takes fewer steps and may cost some accuracy."
