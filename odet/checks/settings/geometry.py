"""The shapes and sizes that the model is trained on, and those that it is scored on."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from mmdet.datasets.pipelines import MultiScaleFlipAug, Pad, RandomCrop, Resize

from odet.checks.settings.pipelines import Pipeline, against_training, is_stock, mismatch
from odet.config.sections import Section
from odet.findings import Finding

_VERY_DIFFERENT = 1.95


def check_geometry(root: Section) -> Iterator[Finding]:
    for compare in (_compare_shapes, _compare_sizes, _compare_padding):
        yield from against_training(root, compare)


def _compare_shapes(training: Pipeline, scored: Pipeline) -> Iterator[Finding]:
    if any(step.get("scale_factor") for step in scored.of_kind(MultiScaleFlipAug)):
        return  # A factor keeps any shape, and such models train on square crops.
    trained = {bool(step.get("keep_ratio", True)) for step in training.of_kind(Resize)}
    for step in scored.of_kind(Resize):
        keeps = bool(step.get("keep_ratio", True))
        if trained == {not keeps}:
            message = f"It is {keeps}, but {not keeps} in {training.key}: objects change shape."
            yield mismatch(step.key_of("keep_ratio"), message, "Give both the same keep_ratio.")


def _compare_sizes(training: Pipeline, scored: Pipeline) -> Iterator[Finding]:
    resizes = training.of_kind(Resize)
    # After a crop, or in the user's own step, the scale says little of an object's size.
    crops = [training.steps.index(step) for step in training.of_kind(RandomCrop)]
    if not resizes or (crops and crops[0] < training.steps.index(resizes[0])):
        return
    if any(_may_resize(step) for step in training.steps + scored.steps if not is_stock(step)):
        return
    trained = [size for step in resizes for size in _sizes(step)]
    for step in scored.of_kind(MultiScaleFlipAug)[:1]:
        if not (trained and (sizes := _sizes(step)) and scored.of_kind(Resize)):
            continue
        smaller, larger = min(trained) / max(sizes), min(sizes) / max(trained)
        if max(smaller, larger) >= _VERY_DIFFERENT:
            how = f"{smaller:.1f} times smaller" if smaller > 1 else f"{larger:.1f} times larger"
            message = f"At {step.get('img_scale')}, objects are {how} than after {resizes[-1].key}."
            yield mismatch(step.key_of("img_scale"), message, "Score at a size that is trained on.")


def _may_resize(step: Section) -> bool:
    names = (str(name) for part in step.walk() for name in part.values)
    return any(word in name for name in names for word in ("scale", "size", "height"))


def _sizes(step: Section) -> list[float]:
    """The widths that a step may give to a picture of 4 by 3."""
    scale: Any = step.get("img_scale", [])
    scales = [scale] if scale and not isinstance(scale[0], list | tuple) else scale
    widths = [
        min(max(one), min(one) * 4 / 3)
        if step.get("keep_ratio", True)
        else math.sqrt(one[0] * one[1] * 4 / 3)
        for one in scales
    ]
    return [width * ratio for width in widths for ratio in step.get("ratio_range", [1])]


def _compare_padding(training: Pipeline, scored: Pipeline) -> Iterator[Finding]:
    pads = scored.of_kind(Pad)
    for step in training.of_kind(Pad)[-1:]:
        divisor = step.get("size_divisor", 1)
        if scored.own_types or divisor == 1 or any(_pads_to(pad, divisor) for pad in pads):
            continue
        if not _stretches_to(scored, divisor):
            message = f"It does not pad pictures to a multiple of {divisor}, as {step.key} does."
            remedy = f'Use dict(type="Pad", size_divisor={divisor}) here too.'
            yield mismatch(pads[-1].key if pads else scored.key, message, remedy)


def _pads_to(pad: Section, divisor: int) -> bool:
    sides = pad.get("size") or [pad.get("size_divisor", divisor)]
    return all(side % divisor == 0 for side in sides)


def _stretches_to(scored: Pipeline, divisor: int) -> bool:
    """Whether every picture has such a size already."""
    scales = [step.get("img_scale", [1]) for step in scored.of_kind(MultiScaleFlipAug)]
    stretches = any(not step.get("keep_ratio", True) for step in scored.of_kind(Resize))
    return stretches and not (np.asarray(scales) % divisor).any()
