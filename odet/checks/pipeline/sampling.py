"""Draw many samples through each split's pipeline, at its real size, and keep a record of it.

Nothing is judged here. Only a crash is reported at once, through `context.on_crash`.
"""

import math
import random
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, cycle, islice
from typing import Any, Literal, TypeVar

import numpy as np
import torch

from odet.checks.context import Context
from odet.checks.pipeline.hard_images import Box, HardImage, HardImages, choose_hard_images
from odet.checks.pipeline.provenance import Provenance, explain_collation
from odet.checks.pipeline.recording import Draw, Recorder, TransformRecord
from odet.checks.pipeline.samples import SampleView, broken_rules, copy_of, describe_types
from odet.config.budgets import budgets_of
from odet.config.sections import Section
from odet.config.settings import batch_size
from odet.config.splits import outermost, pad_divisor
from odet.data.built_datasets import Draws, image_file_at, label_names, locate
from odet.diagnostics.bisection import Result, smallest_undoing
from odet.diagnostics.findings import OdetError
from odet.diagnostics.tracebacks import naming_the_image, place_of_crash
from odet.diagnostics.user_code import is_user_code
from odet.distributed.ranks import from_main
from odet.framework import framework
from odet.seeding import seed_host

T = TypeVar("T")

# What each of the budget's `pipeline_draws` is worth: pixels, summed over a pipeline's transforms,
# and then pixels and calls for the user's transforms alone. Either part takes about 10 ms of CPU.
_PIXELS_PER_DRAW = 1_500_000
_PIXELS_ALONE_PER_DRAW = 1_000_000
_CALLS_ALONE_PER_DRAW = 10 / 3
_STOCK_SHARE = 0.2  # The framework's own transforms have no rare branches.
_VALIDATION_SHARE = 0.25

_MOST_TRANSFORMS_IN_FULL = 4
_SAMPLES_KEPT = 12
_SHAPES_BATCHED = 4
_MOST_LINES = 4
_MOST_ODD_BOXES = 16
_TYPICAL_BATCH = 2
_STEERED_POSITIONS = 4
_STEERING_CANDIDATES = 5000
_STEERINGS = 2 * _STEERED_POSITIONS  # A low and a high number at each position.


@dataclass
class SplitRecord:
    """What one split's pipeline did."""

    name: Literal["train", "val"]
    sections: list[Section]
    dataset: Any
    transforms: list[TransformRecord] = field(default_factory=list)
    samples: list[tuple[HardImage, Any]] = field(default_factory=list)
    """The first few hard images, as they came out."""
    draws: int = 0
    shapes: set[tuple[int, ...]] = field(default_factory=set)
    """The channels, height and width of the images that came out."""
    gave_empty_sample: bool = False
    provenance: Provenance = field(default_factory=Provenance)
    """Of the first sample that came out."""
    of_each_shape: dict[Any, tuple[Draw, Any]] = field(default_factory=dict)
    """A few samples that differ in their keys or their image's shape."""


@dataclass(frozen=True)
class PipelineRecord:
    """What the pipelines did. Checks find it in `context.pipelines`."""

    train: SplitRecord
    val: SplitRecord | None
    picks: list[HardImage]
    """The hard images of the training split."""
    gives_empty_samples: bool
    """Whether the real run will train on samples without boxes."""
    may_give_empty_samples: bool
    """Whether a training transform drops boxes, with nothing to stop it dropping them all."""

    @property
    def samples(self) -> list[tuple[HardImage, Any]]:
        return self.train.samples

    @property
    def typical_draws(self) -> Draws:
        size = len(self.train.dataset)
        indexes = random.Random(0).sample(range(size), min(size, _TYPICAL_BATCH))
        return Draws("train", tuple((index, 0) for index in (indexes * 2)[:_TYPICAL_BATCH]))

    @property
    def shapes(self) -> set[tuple[int, ...]]:
        return self.train.shapes | (self.val.shapes if self.val else set())

    @property
    def transforms(self) -> list[TransformRecord]:
        return self.train.transforms + (self.val.transforms if self.val else [])


def record_pipelines(root: Section, context: Context) -> PipelineRecord:
    datasets = context.datasets
    hard = from_main(lambda: search_hard_images(datasets.train, "training", context))
    train = SplitRecord("train", outermost(root, "train"), datasets.train)
    classes = len(label_names(datasets.train))
    with context.running_experiment():
        _Sampler(train, "training", classes, context).run(hard.picks, share=1)
    among = "" if hard.is_complete else f", with the hardest of {len(hard.box_counts):,} images"
    context.not_tested(f"the training pipeline beyond {train.draws:,} draws{among}")
    gives_empty, may_give_empty = from_main(lambda: _chance_of_empty_samples(train))

    val = None
    if datasets.val is not None:
        val_hard = search_hard_images(datasets.val, "validation", context)
        val = SplitRecord("val", outermost(root, "val"), datasets.val)
        extremes = [pick for pick in val_hard.picks if pick.is_extreme]
        with context.running_experiment():
            _Sampler(val, "validation", 0, context).run(extremes, share=_VALIDATION_SHARE)
    return PipelineRecord(train, val, hard.picks, gives_empty, may_give_empty)


def redraw(dataset: Any, draws: Draws) -> Any:
    """The batch that `draws` names."""
    samples = []
    for index, seed in draws.indexes_and_seeds:
        seed_host(seed)
        samples.append(dataset[index])
    return framework().collate(samples)


def search_hard_images(dataset: Any, split: str, context: Context) -> HardImages:
    """Choose a split's hard images, and list as not tested whatever cut the search short."""
    hard = choose_hard_images(dataset, budgets_of(context.config).time_limit, context.findings)
    if hard.reached_time_limit:
        _report_time_limit(f"the rest of the search for hard {split} images", context)
    if hard.read_error:
        cause = hard.read_error.splitlines()[0]
        context.not_tested(f"whether some {split} images are hard: their annotations gave {cause}")
    return hard


def _chance_of_empty_samples(split: SplitRecord) -> tuple[bool, bool]:
    """Whether samples without boxes are certain, and whether they are possible."""
    is_certain, is_possible = split.gave_empty_sample, False
    for record in split.transforms:
        is_certain |= bool(getattr(record.transform, "allow_negative_crop", False))
        # A stock transform that must keep a box either rejects the sample or tries again.
        keeps_a_box = record.counts.rejections or hasattr(record.transform, "min_ious")
        is_possible |= record.counts.boxes_out < record.counts.boxes_in and not keeps_a_box
    return is_certain, is_possible


class _Sampler:
    """Draws the samples of one split, and fills in its record."""

    def __init__(self, split: SplitRecord, name: str, classes: int, context: Context) -> None:
        self._split, self._name, self._context = split, name, context
        self._budgets, self._recorder = budgets_of(context.config), Recorder(classes)
        self._crashed_at: set[str] = set()

    def run(self, picks: list[HardImage], share: float) -> None:
        """`share` is the part of the budget that this split gets."""
        extremes = [pick for pick in picks if pick.is_extreme]
        with self._recorder.attached(self._split.sections, self._split.dataset) as transforms:
            records = self._split.transforms = list(self._recorder.records.values())
            users = [record for record in records if is_user_code(record.transform)]
            self._draw_typical(picks, len(extremes), share * (1 if users else _STOCK_SHARE))
            with framework().at_largest_scale(transforms) as has_several_scales:
                what = f"the {self._name} pipeline at its largest scale"
                for pick in within_time_limit(
                    extremes if has_several_scales else (), what, self._context
                ):
                    self._draw(Draw(pick.index, self._split.draws, is_typical=False))
            if (share_of_each := _MOST_TRANSFORMS_IN_FULL / max(len(users), 1)) < 1:
                self._context.not_tested(
                    f"rare branches of your {len(users)} {self._name} transforms: they share the "
                    f"experiments of {_MOST_TRANSFORMS_IN_FULL}"
                )
            for record in users:
                record.share = min(share_of_each, 1)
                self._call_alone(record, share / len(users))
        self._make_mixed_batch()

    def _make_mixed_batch(self) -> None:
        """The few images of an attempt may all be alike, which hides what cannot be batched."""
        split = self._split
        chosen, split.of_each_shape = list(split.of_each_shape.values()), {}
        size = batch_size(self._context.config, split.name)
        if (
            not chosen or self._context.runs_script
        ):  # A script may have its own way to make batches.
            return
        draws, samples = zip(*chosen[:size], strict=True)
        try:
            framework().collate(list(samples))
        except Exception as error:
            why = "\n".join(islice(explain_collation(list(samples), split.provenance), _MOST_LINES))
            self._context.on_crash(error, why, self._named(*draws))

    def _named(self, *draws: Draw) -> Draws:
        return Draws(self._split.name, tuple((draw.index, draw.seed) for draw in draws))

    def _draw_typical(self, picks: list[HardImage], required: int, share: float) -> None:
        """Draw the hard images, and then others with a hard one again after every three."""
        size, most = len(self._split.dataset), self._budgets.pipeline_draws
        others = cycle(random.Random(0).sample(range(size), min(size, most)))
        mixed = chain.from_iterable((pick.index, *islice(others, 3)) for pick in cycle(picks))
        count = most if self._budgets.pipeline_seconds else math.ceil(most * share)
        indexes = chain((pick.index for pick in picks), islice(mixed, count))
        allowed = self._within_budget(enumerate(indexes), required, share, _PIXELS_PER_DRAW)
        for number, index in within_time_limit(
            allowed, f"more {self._name} samples", self._context
        ):
            if number < len(picks):
                self._draw_hard(picks[number])
            else:
                self._draw(Draw(index, self._split.draws))

    def _draw_hard(self, pick: HardImage) -> None:
        stored, draw = self._stored_annotations(pick.index), Draw(pick.index, self._split.draws)
        sample = self._draw(draw)
        if sample is not None and len(self._split.samples) < _SAMPLES_KEPT:
            self._split.samples.append((pick, sample))
        is_intact = all(map(np.array_equal, stored, self._stored_annotations(pick.index)))
        if draw.last_user_output and not is_intact:
            draw.last_user_output[0].changes_annotations = True

    def _stored_annotations(self, index: int) -> list[np.ndarray]:
        source, inner = locate(self._split.dataset, index)
        infos = getattr(source, "data_infos", None)
        stored = infos[inner].get("ann", {}) if infos and isinstance(infos[inner], dict) else {}
        return [np.array(stored.get(key, ())) for key in ("bboxes", "labels")]

    def _draw(self, draw: Draw) -> Any:
        """The sample, or None after a crash."""
        split, self._recorder.draw = self._split, draw
        split.draws += 1
        seed_host(draw.seed)
        try:
            with naming_the_image():
                sample = split.dataset[draw.index]
        except Exception as error:
            if isinstance(error, OdetError) and error.finding.code == "empty-split":
                raise  # The pipeline rejects every sample, so further draws would be in vain.
            boxes = list(self._blame_boxes(draw, place_of_crash(error)))
            # If a box is the cause, no setting need be searched for one.
            to_search = None if boxes else self._named(draw)
            self._context.on_crash(error, "\n".join([draw.explain(error), *boxes]), to_search)
            return None
        draw.note_overwritten_arrays()
        view = SampleView.of(sample)
        if not split.of_each_shape:
            split.provenance = draw.provenance
        if len(split.of_each_shape) < _SHAPES_BATCHED:
            names = tuple(sample) if isinstance(sample, dict) else ()
            form = names, getattr(view.pixels, "shape", None), len(view.corners)
            split.of_each_shape.setdefault(form, (draw, sample))
        if view.pixels is not None and view.pixels.ndim == 3 and view.is_formatted:
            height, width, channels = view.pixels.shape
            unit = pad_divisor(self._context.config)
            split.shapes.add((channels, *(-(-side // unit) * unit for side in (height, width))))
        split.gave_empty_sample |= view.boxes is not None and view.boxes.size == 0
        for rule in broken_rules(view, self._recorder.classes):
            if rule in draw.violations:
                record, text = draw.violations[rule]
                record.violations.setdefault(rule, (text, image_file_at(split.dataset, draw.index)))
        return sample

    def _blame_boxes(self, failed: Draw, place: str) -> Iterator[str]:
        """Draw the same sample again without its odd boxes, by halves."""
        if place in self._crashed_at or not failed.is_typical:
            return
        self._crashed_at.add(place)

        def try_without(boxes: list[Box]) -> Result:
            draw = Draw(failed.index, failed.seed, is_typical=False, boxes_left_out=boxes)
            self._recorder.draw = draw
            seed_host(failed.seed)
            try:
                self._split.dataset[failed.index]
            except Exception as error:
                return Result.FAILS if place_of_crash(error) == place else Result.UNCLEAR
            return Result.WORKS

        for box in smallest_undoing(list(failed.odd_boxes)[:_MOST_ODD_BOXES], try_without):
            corners = ", ".join(f"{value:g}" for value in box)
            yield f"It works without the box [{corners}], which {failed.odd_boxes[box]}."

    def _call_alone(self, record: TransformRecord, share: float) -> None:
        """Look for a transform's rare branches. A new kind of output is sent down the pipeline."""
        # With a whole share, each steering meets each input.
        required = math.ceil(_STEERINGS * len(record.inputs) * record.share)
        most = max(round(self._budgets.pipeline_draws * _CALLS_ALONE_PER_DRAW), required)
        calls = zip(range(most), cycle(record.inputs))
        allowed = self._within_budget(calls, required, share, _PIXELS_ALONE_PER_DRAW)
        what, place = f"more calls of {record.name}", f"In {record.name}, at {record.key}."
        kinds = set()
        for number, (origin, sample) in within_time_limit(allowed, what, self._context):
            given, result = copy_of(sample), None
            if number < 2 * required:
                steer_generators(number // len(record.inputs))
            else:
                seed_host(number)
            with self._context.running_experiment(place), naming_the_image():
                result = record.transform(given)
            view = SampleView.of(result)
            self._recorder.pixels_handled += max(
                SampleView.of(sample).pixel_count, view.pixel_count
            )
            kind = describe_types(result), frozenset(broken_rules(view, self._recorder.classes))
            if result is not None and kind not in kinds:
                kinds.add(kind)
                forced = Draw(origin.index, origin.seed, is_typical=False)
                forced.substitutes[record] = result
                self._draw(forced)

    def _within_budget(
        self, items: Iterable[T], required: int, share: float, pixels_per_draw: int
    ) -> Iterator[T]:
        """The first `required` items, and then more until a share of the budget is spent."""
        seconds = self._budgets.pipeline_seconds

        def spent() -> float:
            return time.monotonic() if seconds else self._recorder.pixels_handled

        end = spent() + share * (seconds or self._budgets.pipeline_draws * pixels_per_draw)
        for number, item in enumerate(items):
            if number >= required and spent() > end:
                return
            yield item


def within_time_limit(items: Iterable[T], what: str, context: Context) -> Iterator[T]:
    """The items, until the time limit is reached. The report then lists `what` as not tested."""
    budgets = budgets_of(context.config)
    deadline = time.monotonic() + max(budgets.time_limit, budgets.pipeline_seconds or 0)
    for item in items:
        if time.monotonic() > deadline:
            _report_time_limit(what, context)
            return
        yield item


def _report_time_limit(what: str, context: Context) -> None:
    limit = budgets_of(context.config).time_limit
    context.not_tested(f"{what}: the time limit of {limit} s was reached (debug_config.time_limit)")


def steer_generators(seed: int) -> None:
    """Seed the global generators so that one of their next few numbers is extreme.

    That number is the lowest or highest of some thousands, so a branch like `if rand() < 0.001` is
    taken. Successive seeds go through the positions, and the two directions. Each state is one that
    a real run may reach.
    """
    position, wants_high = divmod(seed % _STEERINGS, 2)
    extreme = np.argmax if wants_high else np.argmin

    candidates = np.random.RandomState(seed).random_sample(_STEERING_CANDIDATES)
    np.random.seed(seed)
    np.random.random_sample(int(extreme(candidates[position:])))
    # Python's generator is the same Mersenne Twister as NumPy's.
    state = np.random.get_state(legacy=False)["state"]
    random.setstate((3, (*state["key"].tolist(), state["pos"]), None))

    generator = torch.default_generator
    candidates = torch.rand(_STEERING_CANDIDATES, generator=generator.manual_seed(seed)).numpy()
    torch.rand(int(extreme(candidates[position:])), generator=generator.manual_seed(seed))
