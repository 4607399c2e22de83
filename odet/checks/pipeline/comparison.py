"""Compare what the training and validation pipelines do to images, where the config cannot tell."""

from collections.abc import Iterator
from itertools import cycle
from math import log
from statistics import median
from typing import Literal

import numpy as np

from odet.checks.context import Context
from odet.checks.pipeline.recording import Recorder, TransformRecord
from odet.checks.pipeline.samples import SampleView
from odet.checks.pipeline.sampling import SplitRecord
from odet.checks.pipeline.transforms import SEEDS, experiment
from odet.config.keys import keys
from odet.diagnostics.findings import Finding
from odet.diagnostics.registry import Code, register_check
from odet.diagnostics.tracebacks import describe
from odet.seeding import seed_host

_LARGEST_PIXEL_RATIO = 8
_TEST_COLOUR = (50, 120, 210)
_TRAINING_DRAWS = 9
_TOLERANCE = 0.05  # As a fraction of the largest channel.


@register_check(
    stage="pipeline",
    codes={
        "pipeline-mismatch/observed": Code(
            "Images come out of the training and validation pipelines with different pixel values.",
            example="A transform that divides the image by 255, in the training pipeline only.",
            fix="Prepare images in the same way in both pipelines.",
        )
    },
    rehearsal_only=True,
)
def check_pipelines_agree(context: Context) -> Iterator[Finding]:
    train, val = context.pipelines.train, context.pipelines.val
    if val is None:
        return
    one, other = _largest_pixel(train), _largest_pixel(val)
    if min(one, other) > 0 and max(one / other, other / one) > _LARGEST_PIXEL_RATIO:
        message = f"Pixels reach {one:.3g} in training, but {other:.3g} in validation."
        if record := _one_sided_scaling(train, val, one / other):
            factor = median(record.pixel_gains)
            yield _mismatch(f"{message} {record.name} multiplies them by {factor:.3g}.", record.key)
        else:
            yield _mismatch(message)
    elif any(record.inputs for record in context.pipelines.transforms):  # One is the user's.
        yield from _compare_colours(context, train, val)


def _one_sided_scaling(
    train: SplitRecord, val: SplitRecord, ratio: float
) -> TransformRecord | None:
    """The transform, on either side, that accounts best for the `ratio` of their pixels."""

    def gains(split: SplitRecord) -> dict[TransformRecord, float]:
        scaling = (one for one in split.transforms if one.pixel_gains)
        return {one: log(gain) for one in scaling if (gain := median(one.pixel_gains)) > 0}

    left_over: dict[TransformRecord, float] = {}
    for split, other, sign in ((train, val, 1), (val, train, -1)):
        names = {record.name for record in other.transforms}
        for record, gain in gains(split).items():
            if record.name not in names and not hasattr(record.transform, "transforms"):
                left_over[record] = abs(log(ratio) - sign * gain)
    best = min(left_over, key=left_over.__getitem__, default=None)
    return best if best and left_over[best] < log(_LARGEST_PIXEL_RATIO) else None


def _largest_pixel(split: SplitRecord) -> float:
    images = (SampleView.of(sample).subsampled for _, sample in split.samples)
    return max((float(abs(pixels).max()) for pixels in images if pixels.size), default=0)


def _compare_colours(context: Context, train: SplitRecord, val: SplitRecord) -> Iterator[Finding]:
    """Send an image of one colour through both. Some training draw should give what val gives."""
    trained, evaluated = _colours(context, train, _TRAINING_DRAWS), _colours(context, val, 1)
    shapes = {colour.shape for colour in trained + evaluated}
    is_comparable = trained and evaluated and len(shapes) == 1
    if is_comparable and any(_is_near(colour, evaluated[0]) for colour in trained):
        return
    one_sided = [
        _mismatch(f"{record.name} changes every image's colours, but not in {lacking}.", record.key)
        for split, other, lacking in ((train, val, "validation"), (val, train, "training"))
        for record in split.transforms
        if record.name not in {counterpart.name for counterpart in other.transforms}
        and _effect_on_pixels(context, record) == "constant"
    ]
    yield from one_sided
    if is_comparable and not one_sided and all(_is_near(one, trained[0]) for one in trained):
        first, second = (np.array2string(one[0], precision=2) for one in (trained, evaluated))
        yield _mismatch(f"One colour becomes {first} in training, but {second} in validation.")


def _colours(context: Context, split: SplitRecord, draws: int) -> list[np.ndarray]:
    """What the model gets for an image of the test colour, in each of a few draws."""
    colours = []
    with Recorder(fill_colour=_TEST_COLOUR).attached(split.sections, split.dataset):
        for seed, (pick, _) in zip(range(draws), cycle(split.samples)):
            seed_host(seed)
            try:
                sample = split.dataset[pick.index]
            except Exception as error:  # A pipeline may rightly refuse such an image.
                cause = describe(error).splitlines()[0]
                context.not_tested(f"the pipelines' colours: an image of one colour gave {cause}")
                break
            colours.append(SampleView.of(sample).median_colour)
    return [colour for colour in colours if colour is not None]


def _is_near(colour: np.ndarray, other: np.ndarray) -> bool:
    return bool(abs(colour - other).max() <= _TOLERANCE * abs(other).max())


def _mismatch(message: str, key: str | None = None) -> Finding:
    key = key or f"{keys().dataset('val')}.pipeline"
    remedy = "Prepare images in the same way in both pipelines."
    return Finding("pipeline-mismatch/observed", "warning", key, message, remedy)


@register_check(
    stage="pipeline",
    codes={
        "random-scoring/user-transform": Code(
            "Your transform in the validation pipeline is random, so the metrics are random too.",
            example="A noise augmentation that was copied from the training pipeline.",
            fix="Take it out of the validation pipeline.",
        )
    },
    rehearsal_only=True,
)
def check_validation_is_repeatable(context: Context) -> Iterator[Finding]:
    for record in context.pipelines.val.transforms if context.pipelines.val else ():
        if _effect_on_pixels(context, record) == "random":
            message = f"{record.name} is random, so the metrics would be random too."
            remedy = "Take it out of the validation pipeline."
            yield Finding("random-scoring/user-transform", "warning", record.key, message, remedy)


def _effect_on_pixels(
    context: Context, record: TransformRecord
) -> Literal["random", "constant"] | None:
    """How a transform changes an image's values. None if it does not, or if it only moves them."""
    given = SampleView.of(record.inputs[0][1]).pixels if record.inputs else None
    if given is None:
        return None
    results = list(
        experiment(
            context, record, "changes colours", lambda call, one: SampleView.of(call(one)).pixels
        )
    )
    if len(results) < SEEDS:
        return None
    if not all(np.array_equal(results[0], result) for result in results[1:]):
        return "random"
    if results[0].shape != given.shape:
        return None
    before, after = (np.atleast_3d(one).mean((0, 1), float) for one in (given, results[0]))
    return None if np.allclose(before, after, rtol=0.01, atol=0.01) else "constant"
