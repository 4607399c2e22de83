"""Check the pixel values that the model gets in training and in evaluation."""

from collections.abc import Iterator
from itertools import takewhile

import numpy as np

from odet.checks.config.pipelines import (
    ONLY_TEST,
    Pipeline,
    check_evaluated,
    compare_with_training,
    is_stock,
    pipelines,
)
from odet.checks.context import Context
from odet.config.sections import Section
from odet.diagnostics.findings import Finding
from odet.diagnostics.registry import Code, register_check
from odet.project.generation import generation

_IDENTITY = {"mean": 0.0, "std": 1.0}
_TOLERANCE = 0.05  # Of a standard deviation. The zoo has two roundings of the same means.
_PIXEL_STD = 58


@register_check(
    stage="config",
    codes={
        "bad-normalisation/twice": Code(
            f"A pipeline subtracts the mean from its images twice. {ONLY_TEST}",
            example="A second `Normalize`, added to a pipeline that had one.",
            fix="Remove one of the two.",
        ),
        "bad-normalisation/unit-range": Code(
            "`Normalize` has statistics for pixels from 0 to 1, but the pixels go up to 255. "
            + ONLY_TEST,
            example="torchvision's `mean=[0.485, 0.456, 0.406]`.",
            fix="Multiply `mean` and `std` by 255.",
        ),
        "bad-normalisation/missing": Code(
            "No pipeline normalises, but the backbone's weights, from `torchvision://` or "
            "`open-mmlab://`, were trained on normalised images.",
            example="A pretrained ResNet with YOLOX's pipeline, which has no `Normalize`.",
            fix="Add `Normalize` to every pipeline, before `Pad`.",
        ),
        "pipeline-mismatch/normalisation": Code(
            "Training and evaluation normalise with different statistics, or only one of them "
            f"normalises. {ONLY_TEST}",
            example="A new `mean` in the training pipeline alone.",
            fix="Use the same `Normalize` in both.",
        ),
        "pipeline-mismatch/colour": Code(
            f"Training and evaluation differ in channel order or in `color_type`. {ONLY_TEST}",
            example="`to_rgb=False` in the test pipeline alone.",
            fix="Give both the same `to_rgb`, `channel_order` and `color_type`.",
        ),
    },
)
def check_normalisation(context: Context) -> list[Finding]:
    root = context.config
    # The first comparison that finds a fault is the last, because the others would repeat it.
    return (
        [finding for pipeline in pipelines(root, "train") for finding in _check_alone(pipeline)]
        or check_evaluated(root, _check_alone)
        or compare_with_training(root, _compare)
        or list(_check_backbone_input(root))
    )


def _check_alone(pipeline: Pipeline) -> Iterator[Finding]:
    steps = _normalisers(pipeline)
    # A step that subtracts no mean may only be scaling the pixels to 0..1 for the next one.
    centring = [step for step in steps if (abs(_statistic(step, "mean")) > 0).any()]
    if len(centring) > 1:
        yield Finding(
            "bad-normalisation/twice",
            "warning",
            centring[1].key,
            f"The images are normalised twice: {centring[0].key} has done it already.",
            "Remove one of the two.",
        )
    elif steps and all(map(is_stock, takewhile(lambda s: s is not steps[0], pipeline.steps))):
        mean, std = (_statistic(steps[0], name).max() for name in _IDENTITY)
        if std < 1 or (0 < mean <= 1 and std <= 1):
            yield Finding(
                "bad-normalisation/unit-range",
                "warning",
                steps[0].key_of("mean"),
                "These statistics are for pixels from 0 to 1, but pixels go up to 255 here.",
                "Multiply mean and std by 255.",
            )


def _check_backbone_input(root: Section) -> Iterator[Finding]:
    weights = [str(init.get("checkpoint")) for init in root.sections("model.backbone.init_cfg")]
    # All the classifiers that these two publish expect normalised images.
    if not any(name.startswith(("torchvision:", "open-mmlab:")) for name in weights):
        return
    model_normalises = any(part.get("mean") is not None for part in root.walk("model"))
    for pipeline in pipelines(root, "train")[:1]:
        if not (_normalisers(pipeline) or pipeline.custom_types or model_normalises):
            yield Finding(
                "bad-normalisation/missing",
                "warning",
                pipeline.key,
                "It has no Normalize, but the backbone's weights were trained with one.",
                "Add it to every pipeline, before Pad."
                if generation() == 2
                else "Give model.data_preprocessor a mean and a std.",
            )


def _compare(training: Pipeline, evaluation: Pipeline) -> Iterator[Finding]:
    yield from _compare_colour_types(training, evaluation)
    if max(len(_normalisers(training)), len(_normalisers(evaluation))) > 1:
        return
    trained, evaluated = (next(iter(_normalisers(one)), None) for one in (training, evaluation))
    differing = [name for name in _IDENTITY if _differs(trained, evaluated, name)]
    if trained and evaluated:
        for name in differing[:1]:
            yield Finding(
                "pipeline-mismatch/normalisation",
                "warning",
                evaluated.key_of(name),
                f"It is {evaluated.get(name)} here, but {trained.get(name)} in {trained.key}.",
                "Give both the same mean and std.",
            )
    elif present := trained or evaluated:
        having, lacking = (training, evaluation) if trained else (evaluation, training)
        if lacking.custom_types - having.custom_types:
            return  # One of those steps may normalise too.
        if differing:
            yield Finding(
                "pipeline-mismatch/normalisation",
                "warning",
                lacking.key,
                f"It has no Normalize, but the other pipeline has one, at {present.key}.",
                "Normalise in the same way in training and evaluation.",
            )
            return
    in_training, in_evaluation = _channel_order(training), _channel_order(evaluation)
    if in_training != in_evaluation and training.custom_types == evaluation.custom_types:
        yield Finding(
            "pipeline-mismatch/colour",
            "warning",
            evaluated.key_of("to_rgb") if evaluated else evaluation.key,
            f"The model gets {in_evaluation} here, but {in_training} in training.",
            "Give both the same to_rgb, and the same channel_order.",
        )


def _compare_colour_types(training: Pipeline, evaluation: Pipeline) -> Iterator[Finding]:
    loaders = (one.with_role("image loader")[:1] for one in (training, evaluation))
    for trained, evaluated in zip(*loaders, strict=False):
        expected, got = (str(loader.get("color_type", "color")) for loader in (trained, evaluated))
        if expected.partition("_")[0] != got.partition("_")[0]:  # As in color_ignore_orientation.
            yield Finding(
                "pipeline-mismatch/colour",
                "warning",
                evaluated.key_of("color_type"),
                f"Images are loaded as {got!r} here, but as {expected!r} in {trained.key}.",
                "Give both the same color_type.",
            )


def _normalisers(pipeline: Pipeline) -> list[Section]:
    """An image passes only one of several alternatives, such as AutoAugment's policies."""
    found = pipeline.with_role("normalize")
    alternatives = [step for step in found if ".policies." in step.key]
    of_model = [one for one in [pipeline.preprocessor] if one.get("mean") is not None]
    return [step for step in found if step not in alternatives[1:]] + of_model


def _statistic(step: Section | None, name: str) -> np.ndarray:
    """A step's mean or std by channel. It is NaN if the config gives no numbers for it."""
    try:
        values = np.asarray(_IDENTITY[name] if step is None else step.get(name), dtype=float)
    except (TypeError, ValueError):
        return np.array([np.nan])
    return values.ravel() if values.size else np.array([np.nan])


def _differs(trained: Section | None, evaluated: Section | None, name: str) -> bool:
    one, other = _statistic(trained, name), _statistic(evaluated, name)
    if len({one.size, other.size} - {1}) > 1:  # They are for different numbers of channels.
        return True
    return bool((abs(one - other) > _TOLERANCE * (_PIXEL_STD if name == "mean" else one)).any())


def _channel_order(pipeline: Pipeline) -> str:
    loaders = pipeline.with_role("image loader")
    swaps = sum(loader.get("channel_order") == "rgb" for loader in loaders[:1])
    swaps += sum(bool(step.get("to_rgb", True)) for step in _normalisers(pipeline))
    return "RGB" if swaps % 2 else "BGR"
