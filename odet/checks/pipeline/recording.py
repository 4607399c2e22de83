"""Wrap the transforms of a built pipeline, and record what each one does to the samples."""

import math
from collections.abc import Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from odet.checks.pipeline.hard_images import Box, box_oddities
from odet.checks.pipeline.provenance import Provenance
from odet.checks.pipeline.samples import Rule, SampleView, broken_rules, copy_of, describe_types
from odet.config.components import role_classes
from odet.config.sections import Section
from odet.data.built_datasets import built_layers, with_pipelines
from odet.diagnostics.user_code import is_user_code
from odet.framework import framework

_INPUTS_KEPT = 4
_MOST_PIXELS_KEPT = 60_000_000  # Under a gigabyte, even as floats.
_MOST_ARRAYS_WATCHED = 40
_DARK_BELOW = 16


@dataclass
class Counts:
    calls: int = 0
    rejections: int = 0
    boxes_in: int = 0
    boxes_out: int = 0
    new_images: int = 0
    """Calls on a sample with boxes that replaced its image, as a crop does and a filter not."""
    dark_images: int = 0
    padded_flips: int = 0


@dataclass(eq=False)
class TransformRecord:
    """What the transform at one key of the config did, over all draws."""

    transform: Any
    key: str
    counts: Counts = field(default_factory=Counts)
    violations: dict[Rule, tuple[str, str]] = field(default_factory=dict)
    """For each rule that it broke and nothing mended: what it returned, and for which image."""
    inputs: list[tuple["Draw", Any]] = field(default_factory=list)
    """Copies of the first few samples that it got. Only the user's transforms have them."""
    overwritten: set[str] = field(default_factory=set)
    """The keys of the arrays that it returned and later transforms changed in place."""
    changes_annotations: bool = False
    share: float = 1.0
    """How much of the usual number of experiments it gets."""
    pixel_gains: list[float] = field(default_factory=list)
    """For each typical call, the factor by which it changed the largest pixel value."""

    @property
    def name(self) -> str:
        return type(self.transform).__name__

    def __str__(self) -> str:
        return f"{self.name}, at {self.key}"


@dataclass(eq=False)
class Draw:
    """One sample's way through the pipeline."""

    index: int = 0
    seed: int = 0
    is_typical: bool = True
    """False if a rare case was forced. It would distort the counts, so it is left out of them."""
    substitutes: dict[TransformRecord, Any] = field(default_factory=dict)
    """A sample that a transform is to return once, instead of being called."""
    violations: dict[Rule, tuple[TransformRecord, str]] = field(default_factory=dict)
    """For each rule, the last transform that broke it, and what that returned."""
    provenance: Provenance = field(default_factory=Provenance)
    running: list[tuple[TransformRecord, Any]] = field(default_factory=list)
    """The transforms that have not returned yet, outermost first, each with its input."""
    odd_boxes: dict[Box, str] = field(default_factory=dict)
    """Those that were loaded, each with what is odd about it."""
    boxes_left_out: Container[Box] = ()
    last_user_output: tuple[TransformRecord, str] | None = None
    """The last of the user's transforms to run, and the types that it returned."""
    user_arrays: list[tuple[TransformRecord, str, Any, Any]] = field(default_factory=list)
    """Each array that one of the user's transforms returned, with its key and a copy."""

    def note_overwritten_arrays(self) -> None:
        for record, key, array, copy in self.user_arrays:
            if not np.array_equal(array, copy):
                record.overwritten.add(key)
        self.user_arrays.clear()

    def explain(self, error: Exception) -> str:
        """Where the draw crashed, and which earlier transform may be the cause."""
        crashed_in, given = self.running[-1] if self.running else (None, None)
        lines = [f"In {crashed_in}.", *self.provenance.explain_crash(error, given)]
        lines = lines if crashed_in else []
        lines += [f"{one.name} returned {text}." for one, text in self.violations.values()]
        if len(lines) <= 1 and self.last_user_output and self.last_user_output[0] is not crashed_in:
            record, types = self.last_user_output
            lines.append(f"Before it, {record.name} returned {types}.")
        return "\n".join(lines)


@dataclass
class Recorder:
    """Collects the records of one split's transforms. Set `draw` before each draw."""

    classes: int = 0
    """The number of classes, or 0 if labels are not to be checked."""
    fill_colour: tuple[int, ...] | None = None
    """If it is set, each image is filled with this colour as soon as it is loaded."""
    draw: Draw = field(default_factory=Draw)
    records: dict[str, TransformRecord] = field(default_factory=dict)
    """By config key, in running order. A dataset with several files has several copies of each."""
    pixels_handled: int = 0
    pixels_kept: int = 0

    def has_room_for(self, record: TransformRecord) -> bool:
        """Whether to keep another input. A transform's first goes before any one's second."""
        most = _MOST_PIXELS_KEPT // (4 if record.inputs else 1)
        return len(record.inputs) < _INPUTS_KEPT and self.pixels_kept < most

    @contextmanager
    def attached(self, sections: list[Section], dataset: Any) -> Iterator[list[Any]]:
        """Wrap all transforms of a split, nested ones too. Yields the bare transforms."""
        places = [
            (steps, position, steps[position], key)
            for section, part in with_pipelines(sections, dataset)
            for steps, position, key in _places(part.pipeline, section.key_of("pipeline"))
        ]
        for steps, position, transform, key in places:
            record = self.records.setdefault(key, TransformRecord(transform, key))
            steps[position] = _RecordedTransform(transform, record, self)
        try:
            yield [transform for _, _, transform, _ in places]
        finally:
            for steps, position, transform, _ in places:
                steps[position] = transform


def nested_transforms(dataset: Any) -> list[Any]:
    """All transforms of a dataset's pipelines, those inside other transforms included."""
    pipelines = (getattr(layer, "pipeline", None) for layer in built_layers(dataset))
    return [steps[position] for one in pipelines for steps, position, _ in _places(one, "")]


def _places(holder: Any, key: str) -> Iterator[tuple[list[Any], int, str]]:
    """The list that holds each transform, its position there, and its config key."""
    steps = holder if isinstance(holder, list) else getattr(holder, "transforms", None)
    if not isinstance(steps, list):
        return
    for position, step in enumerate(steps):
        # Another library's transform does not take a sample, so it is left alone.
        if type(step).__module__.partition(".")[0] in framework().PACKAGES or is_user_code(step):
            yield steps, position, f"{key}.{position}"
            yield from _places(getattr(step, "transforms", None), f"{key}.{position}.transforms")


class _RecordedTransform:
    def __init__(self, transform: Any, record: TransformRecord, recorder: Recorder) -> None:
        self._transform, self._record, self._recorder = transform, record, recorder
        self._is_users = is_user_code(transform)
        self.config_key = record.key

    def __getattr__(self, name: str) -> Any:
        # A copy that is being made has no transform yet.
        return getattr(vars(self).get("_transform"), name)

    def __call__(self, sample: Any) -> Any:
        record, recorder, draw = self._record, self._recorder, self._recorder.draw
        # The transform may change the sample in place, so its input is read first.
        before = SampleView.of(sample)
        already_broken = broken_rules(before, recorder.classes)
        if self._is_users and recorder.has_room_for(record):
            record.inputs.append((draw, copy_of(sample)))
            recorder.pixels_kept += before.pixel_count
        draw.provenance.note_input(sample, str(draw.running[-1][0]) if draw.running else None)
        pixels_before = draw.provenance.summary_of("img")
        draw.running.append((record, sample))  # After a crash, it stays there.
        is_substituted = record in draw.substitutes
        result = draw.substitutes.pop(record) if is_substituted else self._transform(sample)
        draw.running.pop()
        if isinstance(self._transform, role_classes("annotation loader")):
            _sift_boxes(result, draw)
        after = SampleView.of(result)
        recorder.pixels_handled += max(before.pixel_count, after.pixel_count)
        if draw.is_typical:
            self._count(before, after, is_rejected=result is None)
        if result is None:
            return None
        if recorder.fill_colour and before.pixels is None and after.pixels is not None:
            colour = np.resize(recorder.fill_colour, after.pixels.shape[2:])
            result["img"] = np.full_like(after.pixels, colour)
        self._note_violations(after, already_broken)
        draw.provenance.note_output(result, str(record))
        pixels = draw.provenance.summary_of("img")
        if draw.is_typical and pixels and pixels.magnitude and pixels_before:
            record.pixel_gains.append(pixels.magnitude / (pixels_before.magnitude or math.inf))
        if self._is_users:
            draw.last_user_output = record, describe_types(result)
            keys = _keys(result) if len(draw.user_arrays) < _MOST_ARRAYS_WATCHED else set()
            arrays = (key for key in keys if type(result[key]) is np.ndarray)
            draw.user_arrays += [(record, key, result[key], result[key].copy()) for key in arrays]
        return result

    def _count(self, before: SampleView, after: SampleView, *, is_rejected: bool) -> None:
        counts = self._record.counts
        counts.calls += 1
        counts.rejections += is_rejected
        if is_rejected or after.boxes is not None:
            counts.boxes_in += len(before.corners)
            counts.boxes_out += len(after.corners)
            counts.new_images += not is_rejected and after.pixels is not before.pixels
        if before.pixels is None and after.pixels is not None and after.pixels.dtype == np.uint8:
            counts.dark_images += bool(after.pixels.max() < _DARK_BELOW)
        if isinstance(self._transform, role_classes("flip")):
            counts.padded_flips += _has_flipped_padding(after)

    def _note_violations(self, after: SampleView, already_broken: dict[Rule, str]) -> None:
        violations, key = self._recorder.draw.violations, self._record.key
        for rule, text in broken_rules(after, self._recorder.classes).items():
            is_by_nested = rule in violations and violations[rule][0].key.startswith(f"{key}.")
            applies = self._is_users or rule.applies_to_stock
            if applies and rule not in already_broken and not is_by_nested:
                violations[rule] = self._record, text


def _sift_boxes(sample: Any, draw: Draw) -> None:
    """Note the odd boxes that have been loaded, and take out those that the draw goes without."""
    view = SampleView.of(sample)
    if view.pixels is None or view.labels is None or len(view.labels) != len(view.corners):
        return
    boxes = [tuple(box) for box in view.corners.tolist()]
    for oddity, has_it in box_oddities(view.corners, *view.pixels.shape[1::-1]).items():
        for index in np.flatnonzero(has_it):
            draw.odd_boxes.setdefault(boxes[index], oddity)
    kept = np.flatnonzero([box not in draw.boxes_left_out for box in boxes])
    if len(kept) < len(boxes):
        framework().keep_objects(sample, kept)


def _has_flipped_padding(view: SampleView) -> bool:
    """RandomFlip mirrors the whole image, but mirrors its boxes within `img_shape`."""
    # With `border`, the padding is on record, and the head uses that to undo the flip.
    if not view.metadata.get("flip") or view.pixels is None or "border" in view.metadata:
        return False
    axes = {"horizontal": [1], "vertical": [0]}.get(view.metadata["flip_direction"], [0, 1])
    return any(view.pixels.shape[axis] > view.metadata["img_shape"][axis] for axis in axes)


def _keys(sample: Any) -> set[str]:
    return set(sample) if isinstance(sample, dict) else set()
