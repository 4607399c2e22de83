"""Take steps at the real batch size and the largest real image size, without computing them.

They show what shrinking hides: how much GPU memory the run needs, and which numbers outgrow half
precision. `odet bench` takes them too.
"""

import gc
import math
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.functional import pad
from torch.nn.modules.module import register_module_forward_pre_hook

from odet.checks.pipeline.hard_images import choose_hard_images
from odet.checks.pipeline.recording import nested_transforms
from odet.checks.pipeline.samples import SampleView
from odet.checks.records import ASSIGNER, MemoryRecord
from odet.config.extras import SECTION
from odet.config.keys import keys
from odet.config.load import copy_config
from odet.config.sections import Section
from odet.config.settings import batch_size, resume_holders
from odet.config.splits import is_evaluated
from odet.data.built_datasets import Datasets
from odet.diagnostics.findings import Finding
from odet.diagnostics.tracebacks import describe, first_cause, place_of_crash
from odet.engine.build import Build
from odet.engine.debug_flags import confine_outputs, local_norms
from odet.engine.hooks import EngineHook
from odet.engine.nan_guard import is_finite
from odet.engine.norms import norms_restored
from odet.engine.runner import Runner
from odet.framework import Config, framework
from odet.rehearsal.collector import FindingCollector
from odet.rehearsal.data import use_synthetic_data
from odet.rehearsal.gpu import some_virtual_gpu
from odet.rehearsal.omissions import skip_absent_weights, skip_unfit_hooks
from odet.rehearsal.shrink import keep_weak_detections
from odet.seeding import seed_host
from odet.storage.loading import absent_weights_skipped
from odet.virtual_gpu.memory import MemoryCounter
from odet.virtual_gpu.placement import is_in_backward_pass

_WEIGHTS = "the weights"
# A pipeline may crop or choose its policy at random. Each mask adds to the cost of a draw.
_MOST_DRAWS, _MOST_BOXES_DRAWN, _DRAWS_OF_ONE_SHAPE = 24, 200, 5
_LARGEST_BATCH_TRIED = 8  # Memory grows in a straight line from there.
_FRAMES_SEARCHED = 12


class _OutOfBatches(BaseException):
    """Leaves the training loop. It is not an `Exception`, so that no handler catches it."""


class GivenBatchesRunner(Runner):
    """Runs the real training loop, with its hooks, on the batches that it is given."""

    def lengthen_epoch(self, steps: int) -> None:
        """Make room for this many steps in the first epoch. A short dataset then repeats."""
        self.train_loader.steps_per_epoch = max(len(self.train_loader), steps)
        self._max_iters = self.max_iters and max(self.max_iters, steps)

    def train_on(self, batches: Iterator[Any]) -> None:
        self._given_batches = batches
        with suppress(_OutOfBatches):
            self.run_workflow()

    def fetch_batches(self, phase: str) -> Iterator[Any]:
        yield from self._given_batches
        raise _OutOfBatches


def drop_all_but_training_steps(root: Section, scratch: Path) -> None:
    root.drop("workflow")
    for key in (keys().checkpoint, keys().log):
        root.set(key, None)
    for section in resume_holders(root):
        section.drop("resume_from")
    root.ensure(SECTION).drop("max_iters")
    root.set("seed", root.get("seed", 0))
    confine_outputs(root, scratch / "run")


def take_full_size_steps(
    cfg: Config, scratch: Path, *, world_size: int, synthetic_splits: Sequence[str]
) -> MemoryRecord:
    """`cfg` is not shrunk, and stays unchanged. The splits that are named get COCO's extremes."""
    root = Section.of(cfg := copy_config(cfg))
    unreported = FindingCollector(cfg, stops_at_first_crash=True)  # The caller has said all this.
    for split in synthetic_splits:
        use_synthetic_data(root, split, scratch / "extremes", unreported, has_extremes=True)
    skip_unfit_hooks(root, unreported)
    root.drop("load_from")
    skip_absent_weights(root, unreported)
    drop_all_but_training_steps(root, scratch)
    keep_weak_detections(root)
    for name in ("compile", "fast_loader", "multigrid"):
        root.ensure(SECTION).drop(name)
    validates = is_evaluated(root)
    train = framework().build_training_split(cfg)
    val = framework().build_evaluation_split(cfg, "val") if validates else None
    sample = _most_demanding_sample(train, is_alone=batch_size(root) == 1)
    record = MemoryRecord(
        batch_size=batch_size(root),
        image_size=(_image_of(sample).shape[-2], _image_of(sample).shape[-1]),
        boxes=len(SampleView.of(sample).corners),
    )
    test_batch = val and _largest_test_batch(cfg, val)

    owners = _Owners()
    with some_virtual_gpu() as gpu, norms_restored(), ExitStack() as stack:
        local_norms(root)
        counter = stack.enter_context(MemoryCounter(gpu, owners.current))
        stack.enter_context(gpu.precision.reporting_overflow(record.findings))
        stack.enter_context(absent_weights_skipped(lambda name, why: None))  # They are reported.
        runner: Any = framework().build_runner(
            cfg, Datasets(train, None, None), gpu.device, Build(base=GivenBatchesRunner)
        )
        stack.enter_context(owners.following(runner))
        stack.enter_context(framework().at_its_most_demanding(runner.detector))
        runner.hooks.remove(runner.guard)  # Numbers that are not computed may well be NaN.
        runner.lengthen_epoch(len(_batch_sizes(record.batch_size)) + 2)
        runner.train_on(_measured_batches(runner, sample, counter, record))
        if test_batch:
            _measure_test(runner.wrapped_model, test_batch, counter, record)
        if world_size > 1:  # DistributedDataParallel keeps a second copy of every gradient.
            weights = (one for one in runner.model.parameters() if one.requires_grad)
            record.add_to_training("DDP's buckets", sum(weight.nbytes for weight in weights))
    return record


def unpredictable(error: Exception, *, is_wanted: bool) -> Finding:
    """For a crash in those steps, which may be due only to their made-up numbers."""
    return Finding(
        "gpu-memory/unknown",
        "warning" if is_wanted else "note",
        place_of_crash(error),
        "GPU memory and the range of fp16 are not tested, because a step at the real size gave "
        f"{describe(first_cause(error)).splitlines()[0]}",
        "That step computes no feature maps, so the real run may not have this fault.",
    )


def _batch_sizes(real: int) -> list[int]:
    size = min(real, _LARGEST_BATCH_TRIED)
    return [size // 2 if size >= 4 else size + 1, size]  # Batch norms may refuse a single image.


def _measured_batches(
    runner: Any, sample: Any, counter: MemoryCounter, record: MemoryRecord
) -> Iterator[Any]:
    """The runner takes a step between two batches. The first allocates the optimizer's state."""
    sizes = _batch_sizes(record.batch_size)
    for size in (min(sizes), *sizes):
        counter.take_peaks()
        yield framework().collate([framework().with_own_annotations(sample) for _ in range(size)])
        record.training_peaks[size] = counter.take_peaks()
        record.has_finite_loss &= is_finite(runner.outputs.get("loss", 0))


@torch.no_grad()
def _measure_test(model: Any, batch: Any, counter: MemoryCounter, record: MemoryRecord) -> None:
    gc.collect()
    counter.take_peaks()
    of_training = counter.live - Counter({_WEIGHTS: counter.live[_WEIGHTS]})
    model.eval().detect_in(batch)
    record.evaluation_peak = max(counter.take_peaks().values(), key=Counter.total)
    record.test_peak = record.evaluation_peak - of_training


def _draws(dataset: Any) -> Iterator[Any]:
    """Samples of the widest, the tallest and the most crowded image, at the largest scale."""
    picks = [pick for pick in choose_hard_images(dataset).picks if pick.is_extreme]
    wanted = [pick for pick in picks if pick.is_demanding] or picks[:1]
    with framework().at_largest_scale(nested_transforms(dataset)):
        for pick in wanted:
            shapes, boxes = set(), 0
            for seed in range(_MOST_DRAWS):
                seed_host(seed)
                yield (sample := dataset[pick.index])
                shapes.add(_image_of(sample).shape)
                boxes += len(SampleView.of(sample).corners)
                if boxes > _MOST_BOXES_DRAWN or (seed >= _DRAWS_OF_ONE_SHAPE and len(shapes) == 1):
                    break


def _image_of(sample: dict[str, Any]) -> torch.Tensor:
    return framework().sample_parts(sample)["img"]


def _most_demanding_sample(dataset: Any, *, is_alone: bool) -> dict[str, Any]:
    """The sample with the most boxes, padded as a batch with the largest images would pad it."""
    crowded, most, sizes = {}, -1, []
    for sample in _draws(dataset):
        sizes.append((tuple(_image_of(sample).shape[-2:]), _is_portrait(sample)))
        if (boxes := len(SampleView.of(sample).corners)) > most:
            crowded, most = sample, boxes
    height, width = _image_of(crowded).shape[-2:]
    # A batch takes only landscape or only portrait files, and is padded to its largest sides.
    turned = [size if kind == _is_portrait(crowded) else size[::-1] for size, kind in sizes]
    rows, columns = (max(sides) for sides in zip(*turned, strict=True))
    if is_alone:
        rows, columns = max(turned, key=math.prod)
        rows, columns = max(rows, height), max(columns, width)
    elif any((size[0] > size[1]) != kind for size, kind in sizes if size[0] != size[1]):
        rows = columns = max(rows, columns)  # Its crops turn images, and some will turn the widest.
    padded = pad(_image_of(crowded), (0, columns - width, 0, rows - height))
    return framework().with_image(crowded, padded)


def _is_portrait(sample: dict[str, Any]) -> bool:
    height, width = SampleView.of(sample).metadata.get("ori_shape", (0, 0))[:2]
    return height > width


def _largest_test_batch(cfg: Config, dataset: Any) -> Any:
    loader = framework().build_loader(cfg, "val", dataset)
    largest = max(_draws(dataset), key=lambda sample: _image_of(sample).numel())
    return framework().collate([largest] * (loader.batch_size or 1))


@dataclass(eq=False)
class _Owners(EngineHook):
    """Knows which part of the run is at work, so that memory can be charged to it."""

    _running: str = _WEIGHTS
    _parts: dict[nn.Module, str] = field(default_factory=dict)

    def current(self) -> str:
        if is_in_backward_pass():
            return "the backward pass"
        frame: Any = sys._getframe()
        for _ in range(_FRAMES_SEARCHED if self._running.startswith("model.") else 0):
            if (frame := frame.f_back).f_code.co_name == "assign":
                return ASSIGNER
        return self._running

    @contextmanager
    def following(self, runner: Any) -> Iterator[None]:
        for name, part in runner.detector.named_children():
            self._parts |= dict.fromkeys(part.modules(), f"model.{name}")
        runner.register_hook(self, "HIGHEST")
        for optimizer in runner.optimizers.values():
            optimizer.register_step_pre_hook(lambda *args: self._enter("the optimizer"))
            optimizer.register_step_post_hook(lambda *args: self._enter("hooks"))
        # A head's loss is no layer, but follows the head's layers.
        with register_module_forward_pre_hook(
            lambda layer, inputs: self._enter(self._parts.get(layer, self._running))
        ):
            yield

    def _enter(self, owner: str) -> None:
        self._running = owner

    def before_run(self, runner: Any) -> None:
        self._enter("hooks")

    def before_train_iter(self, runner: Any) -> None:
        self._enter("the batch")
