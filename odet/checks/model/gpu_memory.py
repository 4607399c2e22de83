"""Compare the GPU memory that the run is predicted to need with what its card has."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from odet.checks.context import Context
from odet.checks.records import ASSIGNER, MemoryRecord
from odet.config.components import component_class, parameter_names
from odet.config.extras import extras_of
from odet.config.keys import keys
from odet.config.sections import Section
from odet.diagnostics.findings import Finding
from odet.diagnostics.registry import Code, register_check
from odet.framework import framework

GIGABYTE = 2**30
CONTEXT_GB = 0.8
"""For CUDA's context and libraries, which torch does not count as allocated."""
FRAGMENTATION = 0.1
"""The share that the caching allocator holds beyond what is allocated."""
MARGIN = 0.15
"""Few predictions are more than this above the zoo's figures. See docs/benchmarks.md."""
_LARGE_ASSIGNMENT_GB = 4
_LARGEST_BATCH = 1024
_OWNERS_SHOWN = 5


@dataclass(frozen=True)
class MemoryPrediction:
    """Sizes are in gigabytes of 2**30 bytes, as cards are sold."""

    record: MemoryRecord
    card_gb: float | None

    @property
    def train_gb(self) -> float:
        return self.record.peak().total() / GIGABYTE

    @property
    def test_gb(self) -> float | None:
        return self.record.test_peak.total() / GIGABYTE if self.record.test_peak else None

    @cached_property
    def largest_batch(self) -> int | None:
        if self.card_gb is None:
            return None
        sizes = range(1, _LARGEST_BATCH + 1)
        too_large = (n for n in sizes if not self.fits(self.record.peak(n).total() / GIGABYTE))
        return next(too_large, _LARGEST_BATCH + 1) - 1

    def fits(self, allocated_gb: float) -> bool:
        return with_allowance(allocated_gb) <= (self.card_gb or math.inf)

    def to_dict(self) -> dict[str, Any]:
        return {
            "train_gb": round(self.train_gb, 2),
            "test_gb": self.test_gb and round(self.test_gb, 2),
            "max_samples_per_gpu": self.largest_batch,
            "card_gb": self.card_gb,
            "needed_gb": round(with_allowance(self.train_gb), 2),
            "parts_gb": {name: round(size, 2) for name, size in _largest(self.record.peak())},
        }

    def lines(self) -> list[str]:
        record, largest = self.record, self.largest_batch
        parts = [f"{name} {size:.1f}" for name, size in _largest(record.peak())[:_OWNERS_SHOWN]]
        lines = [
            f"Training: {self.train_gb:.1f} GB, for {_batch_text(record)}.",
            f"At the peak, in GB: {', '.join(parts)}.",
            *([f"Testing: {self.test_gb:.1f} GB."] if self.test_gb else []),
        ]
        need = (
            f"With {CONTEXT_GB} GB for CUDA and {FRAGMENTATION:.0%} for fragmentation, the run "
            f"needs {with_allowance(self.train_gb):.1f}"
        )
        if largest is None:
            return [*lines, f"{need} GB. --gpu-memory GB gives the largest batch for a card."]
        fitting = f"The largest batch that fits is {largest}." if largest else "No batch size fits."
        return [*lines, f"{need} of the card's {self.card_gb:g} GB.", fitting]


def with_allowance(allocated_gb: float) -> float:
    return allocated_gb * (1 + FRAGMENTATION) + CONTEXT_GB


def _largest(owners: Counter[str]) -> list[tuple[str, float]]:
    sizes = ((name, size / GIGABYTE) for name, size in owners.most_common())
    return [(name, size) for name, size in sizes if size >= 0.005]


def _batch_text(record: MemoryRecord) -> str:
    height, width = record.image_size
    return f"a batch of {record.batch_size} at {width}x{height} with {record.boxes:,} boxes each"


@register_check(
    stage="memory",
    codes={
        "gpu-memory/too-little": Code(
            "The run is predicted to need more memory than `--gpu-memory` says that the card has. "
            "This is a warning if the excess is within the prediction's error.",
            example="`samples_per_gpu=8` at 1333x800, on a card of 11 GB.",
            fix="The finding lists what would help, such as a smaller batch, `--amp` or `with_cp`.",
        )
    },
)
def check_gpu_memory(context: Context) -> Iterator[Finding]:
    prediction = MemoryPrediction(context.memory, context.card_gb)
    if not prediction.fits(prediction.train_gb):
        is_certain = not prediction.fits(prediction.train_gb / (1 + MARGIN))
        doubt = [] if is_certain else ["That is within the prediction's error, so it may yet fit."]
        yield Finding(
            "gpu-memory/too-little",
            "error" if is_certain else "warning",
            keys().batch_size,
            "\n".join([*prediction.lines(), *doubt]),
            " ".join(remedies(prediction, context.config)),
        )


def remedies(prediction: MemoryPrediction, root: Section) -> Iterator[str]:
    record, largest = prediction.record, prediction.largest_batch
    peak = record.peak()
    if peak == record.evaluation_peak:
        yield "Evaluation needs the most: use smaller validation images or batches."
        return
    if _assignment_gb(record) * GIGABYTE > 0.2 * peak.total():
        yield _assigner_remedy(root)
    if largest:
        steps = math.ceil(record.batch_size / largest)
        setting = keys().batch_size.rpartition(".")[2]
        yield f"Set {setting}={largest}; accumulating {steps} steps makes up for that."
    if not (framework().asks_for_fp16(root) or extras_of(root).uses_amp):
        yield "--amp stores most activations in half the space."
    for backbone in root.sections("model.backbone"):
        cls = component_class(backbone.values, "model")
        if cls and "with_cp" in parameter_names(cls) and not backbone.get("with_cp"):
            size = peak["model.backbone"] / GIGABYTE
            yield f"model.backbone.with_cp=True frees most of the backbone's {size:.1f} GB."
    yield "Memory falls with the area of the images."


@register_check(
    stage="memory",
    codes={
        "gpu-memory/assigner": Code(
            "An image has so many boxes that matching them to anchors takes gigabytes by itself.",
            example="2,000 boxes on one image, against the 268,569 anchors of an RPN at 1333x800.",
            fix="Set the assigner's `gpu_assign_thr`, or cut such images into tiles.",
        )
    },
)
def check_assignment_memory(context: Context) -> Iterator[Finding]:
    size = _assignment_gb(context.memory)
    if context.card_gb is None and size > _LARGE_ASSIGNMENT_GB:
        yield Finding(
            "gpu-memory/assigner",
            "warning",
            next((one.key for one in _assigners(context.config)), "model.train_cfg"),
            f"For the image with {context.memory.boxes:,} boxes, the assigner's matrices would "
            f"take {size:.1f} GB of GPU memory.",
            f"{_assigner_remedy(context.config)} --gpu-memory GB says whether the run fits.",
        )


def _assignment_gb(record: MemoryRecord) -> float:
    steps = record.training_peaks.values()
    return max(peaks.get(ASSIGNER, Counter())[ASSIGNER] for peaks in steps) / GIGABYTE


def _assigners(root: Section) -> list[Section]:
    return [one for one in root.walk("model") if one.key.endswith(".assigner")]


def _assigner_remedy(root: Section) -> str:
    for assigner in _assigners(root):
        cls = component_class(assigner.values, "assigner")
        if cls and "gpu_assign_thr" in parameter_names(cls):
            return f"{assigner.key}.gpu_assign_thr=100 assigns crowded images on the CPU."
    return "The assigner's memory grows with an image's boxes, so cut crowded images into tiles."
