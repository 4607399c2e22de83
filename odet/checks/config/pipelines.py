"""Check that the evaluation pipelines suit evaluation, and match training's geometry."""

import inspect
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from odet.checks.config.schedule import surely_evaluates
from odet.checks.context import Context
from odet.config import splits
from odet.config.components import component_class, has_role, is_frameworks, role_class
from odet.config.keys import keys
from odet.config.sections import Section, is_within, same
from odet.config.splits import numbers_in
from odet.diagnostics.findings import Finding
from odet.diagnostics.registry import Code, register_check
from odet.framework import ComponentRole
from odet.project.generation import generation

ONLY_TEST = "This is a note if only the test split has it."
"""The end of the summary of each code that `check_evaluated` gives."""

# The methods in which a dataset could add annotations to an evaluated sample.
_SAMPLE_METHODS = ("__getitem__", "prepare_test_img", "pre_pipeline")
_MAX_SCALE_RATIO = 1.95


@dataclass(frozen=True)
class Pipeline:
    """All that the images of one dataset pass through, its wrappers' steps included."""

    source: Section
    steps: list[Section]
    preprocessor: Section
    """The part of the model that follows the steps. It is empty in MMDetection 2."""

    @property
    def key(self) -> str:
        return self.source.key_of("pipeline")

    def with_role(self, role: ComponentRole) -> list[Section]:
        return [step for step in self.steps if has_role(step.values, role)]

    @property
    def sizing(self) -> list[Section]:
        """The steps that give an evaluated image its size."""
        return self.with_role("test-time augmentation") or self.with_role("resize")

    @property
    def custom_types(self) -> set[str]:
        """The steps that are not the framework's, and so may do anything."""
        return {str(step.get("type")) for step in self.steps if not is_stock(step)}


def is_stock(step: Section) -> bool:
    cls = component_class(step.values, "transform")
    if cls is None or cls is role_class("albumentations"):
        return False
    return is_frameworks(cls)


def pipelines(root: Section, split: str) -> list[Pipeline]:
    found = []
    for source in splits.sources(root, split):
        passed = [
            dataset
            for dataset in splits.datasets(root, split)
            if is_within(source.key, dataset.key)
            and str(dataset.get("type")) not in splits.PLAIN_WRAPPERS
        ]
        steps = [step for dataset in passed for step in _steps(dataset.sections("pipeline"))]
        found += [Pipeline(source, steps, splits.preprocessor(root))] if steps else []
    return found


def _steps(sections: list[Section]) -> Iterator[Section]:
    for step in sections:
        yield step
        if not has_role(step.values, "albumentations"):  # Its transforms are another library's.
            yield from _steps(step.sections("transforms") + step.sections("policies"))


def check_evaluated(root: Section, check: Callable[[Pipeline], Iterator[Finding]]) -> list[Finding]:
    """Apply a check to the validation pipelines, or else to the test pipelines.

    Training never reads the test split, so a fault that only it has is a note.
    """
    in_val, in_test = (
        [finding for pipeline in pipelines(root, split) for finding in check(pipeline)]
        for split in ("val", "test")
    )
    if root.get("no_validate"):
        in_val = []
    return in_val or [replace(finding, severity="note") for finding in in_test]


def compare_with_training(
    root: Section, compare: Callable[[Pipeline, Pipeline], Iterator[Finding]]
) -> list[Finding]:
    """An evaluation pipeline is sound if it agrees with any of the training pipelines."""

    def check(evaluation: Pipeline) -> Iterator[Finding]:
        outcomes = [list(compare(training, evaluation)) for training in pipelines(root, "train")]
        yield from min(outcomes, key=len, default=[])

    return check_evaluated(root, check)


@register_check(
    stage="config",
    codes={
        "training-pipeline": Code(
            "An evaluation pipeline loads annotations, which crashes the first evaluation. This is "
            f"an error, or a warning if the run may never evaluate. {ONLY_TEST}",
            example="`val=dict(pipeline=train_pipeline)`",
            fix="Give that split the test pipeline.",
        ),
        "random-scoring/augmentation": Code(
            "An evaluation pipeline has a random augmentation, which makes the metrics wrong. "
            + ONLY_TEST,
            example="`PhotoMetricDistortion` in `test_pipeline`.",
            fix="Use it only in the training pipeline.",
        ),
        "pipeline-mismatch/flip": Code(
            "Test-time augmentation asks for flipped images, but no step flips them, so half of "
            f"the detections are mirrored. {ONLY_TEST}",
            example="`MultiScaleFlipAug` with `flip=True` and no `RandomFlip`.",
            fix='Add `dict(type="RandomFlip")` to its transforms.',
        ),
    },
)
def check_evaluation_pipelines(context: Context) -> list[Finding]:
    return check_evaluated(context.config, partial(_check_evaluation_pipeline, context.config))


def _check_evaluation_pipeline(root: Section, evaluation: Pipeline) -> Iterator[Finding]:
    if generation() == 2 and _needs_annotations(evaluation):
        yield Finding(
            "training-pipeline",
            "error" if surely_evaluates(root) else "warning",
            evaluation.key,
            "It loads annotations, as a training pipeline does. Images come without them during "
            "evaluation, so the first evaluation would crash.",
            "Give it the test pipeline.",
        )
        return
    yield from _check_flipping(evaluation)
    trained = [step.values for one in pipelines(root, "train") for step in one.steps]
    for step in evaluation.steps:
        # A step of the user's may have a switch for evaluation, unless it is set up as in training.
        is_known = is_stock(step) or any(same(step.values, other) for other in trained)
        if is_known and _is_random(step, evaluation):
            yield Finding(
                "random-scoring/augmentation",
                "warning",
                step.key,
                f"{step.get('type')} changes images at random, so the metrics would be wrong.",
                "Use it only in the training pipeline.",
            )


def _needs_annotations(evaluation: Pipeline) -> bool:
    """Whether it loads annotations that no code of the user's could have supplied."""
    cls, base = (
        component_class(evaluation.source.values, "dataset"),
        role_class("annotated dataset"),
    )
    if any(getattr(cls, name, None) is not getattr(base, name) for name in _SAMPLE_METHODS):
        return False
    for step in evaluation.with_role("annotation loader")[:1]:
        is_stock_so_far = all(map(is_stock, evaluation.steps[: evaluation.steps.index(step) + 1]))
        return is_stock_so_far and bool(step.get("with_bbox", True) or step.get("with_label", True))
    return False


def _check_flipping(evaluation: Pipeline) -> Iterator[Finding]:
    """MultiScaleFlipAug only asks for a flip, and the detections are flipped back in any case."""
    if evaluation.custom_types or evaluation.with_role("flip"):
        return
    for step in evaluation.with_role("test-time augmentation"):
        if step.get("flip"):
            yield Finding(
                "pipeline-mismatch/flip",
                "warning",
                step.key_of("flip"),
                "No step flips the image, so half of the detections would be mirrored.",
                'Add dict(type="RandomFlip") to its transforms.',
            )


def _is_random(step: Section, evaluation: Pipeline) -> bool:
    cls = component_class(step.values, "transform")
    if cls is None or step.get("test_mode") or same(step.get("prob"), 0):
        return False
    # Test-time augmentation chooses the size and the flip for the steps inside it.
    wrappers = evaluation.with_role("test-time augmentation")
    is_wrapped = any(is_within(step.key, wrapper.key) for wrapper in wrappers)
    if has_role(step.values, "flip"):
        return not is_wrapped and bool(step.get(keys().flip_probability))
    if has_role(step.values, "resize"):
        return not is_wrapped and bool(
            step.get("ratio_range") or (generation() == 3 and splits.sizes_of(step)[2:])
        )
    methods = (inspect.unwrap(method) for base in cls.__mro__ for method in vars(base).values())
    return any("random" in getattr(getattr(m, "__code__", None), "co_names", ()) for m in methods)


@register_check(
    stage="config",
    codes={
        "pipeline-mismatch/aspect-ratio": Code(
            "Only one of training and evaluation keeps the aspect ratio, so objects change shape. "
            + ONLY_TEST,
            example="`keep_ratio=False` in the test pipeline alone.",
            fix="Give `Resize` the same `keep_ratio` in both.",
        ),
        "pipeline-mismatch/scale": Code(
            f"Images are evaluated at twice or half of any size in training. {ONLY_TEST}",
            example="Training at `(416, 256)`, with the base's `(1333, 800)` left for evaluation.",
            fix="Evaluate at an `img_scale` that is used in training.",
        ),
        "pipeline-mismatch/padding": Code(
            f"Only training pads images to a multiple of the model's stride. {ONLY_TEST}",
            example='`dict(type="Pad", size_divisor=32)` in the training pipeline alone.',
            fix="Add the same `Pad` to the test pipeline.",
        ),
    },
)
def check_geometry(context: Context) -> Iterator[Finding]:
    for compare in (_compare_aspect_ratios, _compare_scales, _compare_padding):
        yield from compare_with_training(context.config, compare)


def _compare_aspect_ratios(training: Pipeline, evaluation: Pipeline) -> Iterator[Finding]:
    if any(step.get("scale_factor") for step in evaluation.with_role("test-time augmentation")):
        return  # A factor keeps any shape, and such models train on square crops.
    trained = {
        bool(step.get("keep_ratio", keys().keeps_ratio)) for step in training.with_role("resize")
    }
    for step in evaluation.with_role("resize"):
        keeps = bool(step.get("keep_ratio", keys().keeps_ratio))
        if trained == {not keeps}:
            yield Finding(
                "pipeline-mismatch/aspect-ratio",
                "warning",
                step.key_of("keep_ratio"),
                f"It is {keeps} here, but {not keeps} in {training.key}, so objects change shape.",
                "Give both the same keep_ratio.",
            )


def _compare_scales(training: Pipeline, evaluation: Pipeline) -> Iterator[Finding]:
    resizes = training.with_role("resize")
    # After a crop, a mosaic or the user's own resize, the scale says little of an object's size.
    mosaics = [step for step in training.steps if step.get("img_scale") and step not in resizes]
    crops = sorted(map(training.steps.index, (*training.with_role("crop"), *mosaics)))
    if not resizes or (crops and crops[0] < training.steps.index(resizes[0])):
        return
    if any(_may_resize(step) for step in training.steps + evaluation.steps if not is_stock(step)):
        return
    trained = [width for step in resizes for width in _widths(step)]
    for step in evaluation.sizing[:1]:
        if not (trained and (widths := _widths(step)) and evaluation.with_role("resize")):
            continue
        smaller, larger = min(trained) / max(widths), min(widths) / max(trained)
        if max(smaller, larger) >= _MAX_SCALE_RATIO:
            how = f"{smaller:.1f} times smaller" if smaller > 1 else f"{larger:.1f} times larger"
            yield Finding(
                "pipeline-mismatch/scale",
                "warning",
                step.key_of(splits.size_setting(step)),
                f"At {step.get(splits.size_setting(step))}, objects are {how} than after "
                f"{resizes[-1].key}.",
                "Evaluate at a size that is used in training.",
            )


def _may_resize(step: Section) -> bool:
    names = (str(name) for part in step.walk() for name in part.values)
    return any(word in name for name in names for word in ("scale", "size", "height"))


def _widths(step: Section) -> list[float]:
    """The widths that a step may give to an image with an aspect ratio of 4 to 3."""
    sides = splits.sizes_of(step)
    widths = [
        min(max(size), min(size) * 4 / 3)
        if step.get("keep_ratio", keys().keeps_ratio)
        else math.sqrt(math.prod(size) * 4 / 3)
        for size in zip(sides[::2], sides[1::2], strict=False)
        if min(size) > 0
    ]
    ratios = numbers_in(step.get("ratio_range")) or [1]
    return [width * ratio for width in widths for ratio in ratios if ratio > 0]


def _compare_padding(training: Pipeline, evaluation: Pipeline) -> Iterator[Finding]:
    pads = evaluation.with_role("pad")
    for step in training.with_role("pad")[-1:]:
        divisor = step.number("size_divisor", 1)
        is_left_to_model = evaluation.preprocessor.get("pad_size_divisor", 1) % divisor == 0
        if evaluation.custom_types or not divisor > 1 or is_left_to_model:
            continue
        if not (any(_pads_to(pad, divisor) for pad in pads) or _resizes_to(evaluation, divisor)):
            yield Finding(
                "pipeline-mismatch/padding",
                "warning",
                pads[-1].key if pads else evaluation.key,
                f"It does not pad images to a multiple of {divisor}, as {step.key} does.",
                f'Use dict(type="Pad", size_divisor={divisor}) here too.',
            )


def _pads_to(pad: Section, divisor: float) -> bool:
    return _are_multiples(pad.get("size") or [pad.get("size_divisor")], divisor)


def _resizes_to(evaluation: Pipeline, divisor: float) -> bool:
    """Whether every image is stretched to a multiple of the divisor, and so needs no padding."""
    scales = [step.get(splits.size_setting(step), 1) for step in evaluation.sizing]
    stretches = any(
        not step.get("keep_ratio", keys().keeps_ratio) for step in evaluation.with_role("resize")
    )
    return stretches and _are_multiples(scales, divisor)


def _are_multiples(sizes: Any, divisor: float) -> bool:
    return all(side % divisor == 0 for side in numbers_in(sizes))


@register_check(
    stage="config",
    codes={
        "box-convention/albumentations": Code(
            "`Albu` is told that boxes have another format than the pipeline's, which is corners.",
            example="`format='coco'` in `bbox_params`, because the annotations are COCO's.",
            fix="Write `format='pascal_voc'`, whatever format the annotations have.",
        )
    },
)
def check_albumentations_get_corners(context: Context) -> Iterator[Finding]:
    for pipeline in pipelines(context.config, "train"):
        for step in pipeline.with_role("albumentations"):
            settings = step.child("bbox_params")
            is_own = pipeline.custom_types != {str(step.get("type"))}  # It may convert them.
            if (given := settings.get("format", "pascal_voc")) != "pascal_voc" and not is_own:
                message = f"It is {given!r}, but in a pipeline boxes are always two corners."
                remedy = "Write format='pascal_voc'."
                code = "box-convention/albumentations"
                yield Finding(code, "error", settings.key_of("format"), message, remedy)
