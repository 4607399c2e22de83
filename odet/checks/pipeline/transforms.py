"""Check each of the user's transforms by calling it with images that are made for the purpose."""

import random
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch

from odet.checks.context import Context
from odet.checks.pipeline.recording import TransformRecord
from odet.checks.pipeline.samples import SampleView, copy_of
from odet.checks.pipeline.sampling import steer_generators, within_time_limit
from odet.config.keys import keys
from odet.diagnostics.findings import Finding
from odet.diagnostics.registry import Code, register_check
from odet.diagnostics.tracebacks import describe
from odet.framework import framework

T = TypeVar("T")
Call = Callable[[Any], Any]
"""Runs the transform on a copy of a sample. Returns None if the transform refuses the sample."""

SEEDS = 24
_GENERATORS = (np.random.RandomState, np.random.Generator, random.Random)

# Left, top, right and bottom, as fractions of the image. No flip or rotation maps it onto itself.
_RECTANGLE = np.array([0.12, 0.2, 0.42, 0.38], np.float32)
_LEAST_OVERLAP = 0.5
_LEAST_FILL = 0.9
_LEAST_SIDE = 8


def experiment(
    context: Context,
    record: TransformRecord,
    question: str,
    observe: Callable[[Call, Any], T | None],
    seeds: int = SEEDS,
) -> Iterator[T]:
    """Run `observe` on the transform and its first input for each seed, and yield what it sees.

    A transform may rightly refuse a generated image. If it refuses all, the report lists `question`
    as not tested. Only the user's transforms have inputs on record, so others yield nothing.
    """
    what = f"whether {record.name} {question}"
    refusals: list[str | None] = []

    def call(seed: int, sample: Any) -> Any:
        given = copy_of(sample)
        steer_generators(seed)
        try:
            result = record.transform(given)
        except Exception as error:
            refusals.append(describe(error).splitlines()[0])
            return None
        refusals.append("None" if result is None else None)
        return result

    seeds = min(seeds, max(round(SEEDS * record.share), 2))
    for seed in within_time_limit(range(seeds if record.inputs else 0), what, context):
        if (observation := observe(partial(call, seed), record.inputs[0][1])) is not None:
            yield observation
    if refusals and all(refusals):
        context.not_tested(f"{what}: it gave {refusals[0]} for every test image")


def _warning(code: str, record: TransformRecord, fault: str, remedy: str) -> Finding:
    return Finding(code, "warning", record.key, f"{record.name} {fault}.", remedy)


@register_check(
    stage="pipeline",
    codes={
        "bad-sample/misplaced-boxes": Code(
            "Your transform moves the objects in an image, and their boxes do not follow.",
            example='A flip that only sets `results["img"] = results["img"][::-1]`.',
            fix="Move the boxes with the image. In a test pipeline, update `scale_factor`.",
        )
    },
    rehearsal_only=True,
)
def check_boxes_follow_the_image(context: Context) -> Iterator[Finding]:
    for record in context.pipelines.transforms:
        observe = partial(_misplaced_box, is_test=keys().split_of(record.key) != "train")
        if fault := next(experiment(context, record, "moves boxes", observe), None):
            remedy = "Move the boxes with the image. In a test pipeline, update scale_factor."
            yield _warning("bad-sample/misplaced-boxes", record, fault, remedy)


def _misplaced_box(call: Call, sample: Any, *, is_test: bool) -> str | None:
    """Give it a black image with one bright rectangle, and see where that and its box end up."""
    if (generated := _with_one_rectangle(sample)) is None:
        return None
    before, after = SampleView.of(generated), SampleView.of(call(generated))
    if after.pixels is None:
        return None
    found, box = _find_rectangle(after.pixels), _expected_box(before, after, is_test=is_test)
    if found is None or box is None:
        return None
    # A crop may cut the rectangle, and leave its box to be clipped later.
    box = box.clip(0, np.tile(after.pixels.shape[1::-1], 2))
    if _iou(box, found) >= _LEAST_OVERLAP:
        return None
    claim = "its box is" if after.boxes is not None else "scale_factor puts it"
    found, box = found.astype(int).tolist(), box.astype(int).tolist()
    return f"returns an image with an object at {found}, while {claim} at {box}"


def _with_one_rectangle(sample: Any) -> Any | None:
    view = SampleView.of(sample)
    if view.pixels is None or view.is_formatted or "mix_results" in sample:
        return None
    if view.boxes is not None and not len(view.corners):
        return None
    box = _rectangle_in(view.pixels)
    left, top, right, bottom = box.astype(int)
    sample = sample | {"img": np.zeros_like(view.pixels)}
    sample["img"][top:bottom, left:right] = 200
    if view.boxes is not None:
        framework().keep_objects(sample, np.arange(1), box[None])
    return sample


def _rectangle_in(pixels: np.ndarray) -> np.ndarray:
    return (_RECTANGLE * np.tile(pixels.shape[1::-1], 2)).round().astype(np.float32)


def _expected_box(before: SampleView, after: SampleView, *, is_test: bool) -> np.ndarray | None:
    if before.boxes is not None:
        return after.corners[0] if len(after.corners) == 1 else None
    # A test pipeline has no boxes. Detections are mapped back by the metadata alone.
    if not is_test or after.metadata.get("flip") or before.pixels is None:
        return None
    old, new = (np.resize(view.metadata.get("scale_factor", 1.0), 4) for view in (before, after))
    # MMYOLO's convention for a letterbox: top, bottom, left and right.
    top, _, left, _ = np.resize(after.metadata.get("pad_param", 0), 4)
    return _rectangle_in(before.pixels) * new / old + (left, top) * 2


def _find_rectangle(pixels: np.ndarray) -> np.ndarray | None:
    """The corners of the one bright rectangle. None after noise, a rotation or a cut-out."""
    grey = np.einsum("hwc->hw", np.atleast_3d(pixels), dtype=float)  # Faster than `sum`.
    if not (grey.size and np.isfinite(grey).all()):
        return None
    is_bright = grey > (grey.min() + 3 * grey.max()) / 4
    rows, columns = (np.flatnonzero(is_bright.any(axis=axis)) for axis in (1, 0))
    if min(len(rows), len(columns)) < _LEAST_SIDE or is_bright.mean() > 0.5:
        return None
    corners = np.array([columns[0], rows[0], columns[-1] + 1, rows[-1] + 1], float)
    return corners if is_bright.sum() >= _LEAST_FILL * _area(corners) else None


def _area(box: np.ndarray) -> float:
    return float((box[2:] - box[:2]).clip(0).prod())


def _iou(one: np.ndarray, other: np.ndarray) -> float:
    shared = _area(np.concatenate([np.maximum(one, other)[:2], np.minimum(one, other)[2:]]))
    return shared / (_area(one) + _area(other) - shared)


@register_check(
    stage="pipeline",
    codes={
        "bad-sample/swapped-labels": Code(
            "Your transform reorders or drops boxes, so that they get the labels of other boxes.",
            example="Sorting `gt_bboxes` by area, and leaving `gt_labels` as they are.",
            fix="Index `gt_labels` as `gt_bboxes` is indexed.",
        )
    },
    rehearsal_only=True,
)
def check_labels_follow_their_boxes(context: Context) -> Iterator[Finding]:
    for record in context.pipelines.transforms:
        if any(experiment(context, record, "keeps labels with their boxes", _swaps_labels)):
            fault, remedy = "gives boxes the labels of others", "Index gt_labels as gt_bboxes is."
            yield _warning("bad-sample/swapped-labels", record, fault, remedy)


def _swaps_labels(call: Call, sample: Any) -> bool:
    if not (old := _labelled_boxes(sample)):
        return False
    new = _labelled_boxes(call(sample))
    boxes, labels = [box for box, _ in new], {label for _, label in new}
    # Labels alone may be mapped on purpose, so the boxes must have been reordered or dropped.
    is_reordered = boxes != [box for box, _ in old] and set(boxes) <= dict(old).keys()
    return is_reordered and not set(new) <= set(old) and labels <= set(dict(old).values())


def _labelled_boxes(sample: Any) -> list[tuple[bytes, int]]:
    view = SampleView.of(sample)
    if view.labels is None or view.labels.shape != (len(view.corners),):
        return []
    return list(zip(map(np.ndarray.tobytes, view.corners), view.labels.tolist(), strict=True))


@register_check(
    stage="pipeline",
    codes={
        "bad-sample/overflow": Code(
            "Your transform computes in 8 bits, so values wrap around at 0 and 255.",
            example='`results["img"] + np.uint8(40)`',
            fix="Compute in floats, and clip to 0..255 before casting back.",
        )
    },
    rehearsal_only=True,
)
def check_pixels_do_not_overflow(context: Context) -> Iterator[Finding]:
    for record in context.pipelines.transforms:
        if fault := next(experiment(context, record, "overflows 8 bits", _overflow), None):
            remedy = "8 bits overflow. Compute in floats, and clip to 0..255 before casting."
            yield _warning("bad-sample/overflow", record, fault, remedy)


def _overflow(call: Call, sample: Any) -> str | None:
    """Images of one grey level come out in the order of their levels, unless 8 bits overflow."""
    pixels = SampleView.of(sample).pixels
    if pixels is None or pixels.dtype != np.uint8:
        return None
    levels = []
    for grey in (2, 6, 126, 130, 249, 253):
        result = SampleView.of(call(sample | {"img": np.full_like(pixels, grey)})).subsampled
        levels.append(float(np.median(result)) if result.size else np.nan)
    dark, middle, bright = np.reshape(levels, (3, 2))
    is_rising = all(low < high for low, high in (dark, middle, bright))  # An inversion is not.
    if is_rising and (dark[0] > middle[1] or middle[0] > bright[1] or dark[0] > bright[1]):
        return f"turns the greys 2, 126 and 249 into {dark[0]:g}, {middle[0]:g} and {bright[0]:g}"
    return None


@register_check(
    stage="pipeline",
    codes={
        "bad-sample/seeding": Code(
            "Your transform seeds a global generator or keeps its own, so augmentations repeat.",
            example="`np.random.seed(0)` in `__call__`, or `self.rng = np.random.default_rng(0)`.",
            fix="Draw from `np.random`, `random` or `torch`, which odet seeds for each sample.",
        )
    },
    rehearsal_only=True,
)
def check_randomness(context: Context) -> Iterator[Finding]:
    for record in (record for record in context.pipelines.transforms if record.inputs):
        numbers = list(experiment(context, record, "seeds a generator", _next_numbers, seeds=2))
        if len(numbers) == 2 and np.equal(numbers[0], numbers[1]).any():
            fault = "seeds a global generator, so later transforms draw the same numbers every time"
            remedy = "Do not seed it. odet does that for each sample."
            yield _warning("bad-sample/seeding", record, fault, remedy)
        attributes = vars(record.transform).items()
        if own := [name for name, value in attributes if isinstance(value, _GENERATORS)]:
            fault = f"has its own generator, {own[0]}, which repeats in every worker and epoch"
            remedy = "Draw from np.random, which odet seeds for each sample."
            yield _warning("bad-sample/seeding", record, fault, remedy)


def _next_numbers(call: Call, sample: Any) -> tuple[float, ...]:
    call(sample)
    return np.random.random_sample(), random.random(), float(torch.rand((), dtype=torch.double))


@register_check(
    stage="pipeline",
    codes={
        "bad-sample/shared-arrays": Code(
            "An array that outlives the sample is changed in place, so the changes add up.",
            example="A cache that returns its own image, which `CutOut` then writes into.",
            fix="Return a copy of what you cache, and copy annotations before changing them.",
        )
    },
    rehearsal_only=True,
)
def check_arrays_are_not_shared(context: Context) -> Iterator[Finding]:
    for record in context.pipelines.transforms:
        if record.changes_annotations:
            fault = "changes the dataset's own annotations, which later epochs then start from"
            yield _warning("bad-sample/shared-arrays", record, fault, "Work on copies of them.")
        seeds = 1 if record.overwritten else 0
        for kept in experiment(context, record, "keeps arrays", _keys_of_kept_arrays, seeds):
            if names := " and ".join(sorted(kept & record.overwritten)):
                fault = f"returns the {names} that it keeps, and later transforms write into it"
                remedy = "Return a copy, or the changes add up with each epoch."
                yield _warning("bad-sample/shared-arrays", record, fault, remedy)


def _keys_of_kept_arrays(call: Call, sample: Any) -> set[str] | None:
    one, other = call(sample), call(sample)
    if not (isinstance(one, dict) and isinstance(other, dict)):
        return None
    arrays = (key for key in one if type(one[key]) is type(other.get(key)) is np.ndarray)
    return {key for key in arrays if np.may_share_memory(one[key], other[key])}
