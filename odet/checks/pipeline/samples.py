"""Read a sample at any point of a pipeline, and check the samples that were drawn."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch

from odet.checks.context import Context
from odet.config.components import role_classes
from odet.config.keys import keys
from odet.data.built_datasets import built_sources
from odet.diagnostics.findings import Finding, Severity
from odet.diagnostics.registry import Code, register_check
from odet.diagnostics.user_code import is_user_code, place_of
from odet.framework import framework
from odet.project.generation import generation

if TYPE_CHECKING:
    from odet.checks.pipeline.recording import TransformRecord

_STRIDE = 5
_Finder = Callable[["SampleView", int], str | None]
"""Given a sample and the number of classes, describes what breaks a rule, if anything does."""


def copy_of(sample: Any) -> Any:
    """A sample may hold its whole dataset, for a mosaic to take images from. That is shared."""
    values = sample.values() if isinstance(sample, dict) else ()
    datasets = (one for one in values if isinstance(one, torch.utils.data.Dataset))
    return deepcopy(sample, {id(dataset): dataset for dataset in datasets})


@dataclass(frozen=True)
class SampleView:
    """The parts of a sample. One that is missing, or has a form of the user's own, is None."""

    pixels: np.ndarray | None
    """Height, width, and perhaps channels."""
    boxes: np.ndarray | None
    labels: np.ndarray | None
    masks: Any
    metadata: dict[str, Any]
    """The image's metadata, such as `img_shape` and `scale_factor`."""
    is_formatted: bool
    """Whether the image has become a tensor."""

    @classmethod
    def of(cls, sample: Any) -> Self:
        parts = framework().sample_parts(sample if isinstance(sample, dict) else {})
        image, masks, metadata = parts["img"], parts["gt_masks"], parts["img_metas"]
        pixels, is_formatted = _as_array(image), isinstance(image, torch.Tensor)
        if pixels is not None and is_formatted and pixels.ndim == 3:
            pixels = pixels.transpose(1, 2, 0)
        return cls(
            pixels if pixels is not None and pixels.ndim in (2, 3) else None,
            _as_array(parts["gt_bboxes"]),
            _as_array(parts["gt_labels"]),
            masks if hasattr(masks, "height") else None,
            metadata if isinstance(metadata, dict) else {},
            is_formatted,
        )

    @property
    def corners(self) -> np.ndarray:
        """The boxes if they have the shape (N, 4), and otherwise none."""
        is_usual = self.boxes is not None and self.boxes.ndim == 2 and self.boxes.shape[1] == 4
        return self.boxes if self.boxes is not None and is_usual else np.zeros((0, 4))

    @property
    def subsampled(self) -> np.ndarray:
        """A grid of the pixels, which is enough to judge them by."""
        return np.zeros(0) if self.pixels is None else self.pixels[::_STRIDE, ::_STRIDE]

    @property
    def unpadded_size(self) -> tuple[int, ...]:
        """The height and width that `img_shape` states."""
        return tuple(self.metadata.get("img_shape", ()))[:2]

    @property
    def median_colour(self) -> np.ndarray | None:
        if self.pixels is None or len(self.unpadded_size) != 2:
            return None
        height, width = self.unpadded_size
        return np.median(np.atleast_3d(self.pixels[:height:_STRIDE, :width:_STRIDE]), axis=(0, 1))

    @property
    def pixel_count(self) -> int:
        """The measure of work. A pixel of a bitmap mask takes an eighth of the time."""
        in_image = 0 if self.pixels is None else self.pixels.shape[0] * self.pixels.shape[1]
        return in_image + getattr(getattr(self.masks, "masks", None), "size", 0) // 8


def _as_array(value: Any) -> np.ndarray | None:
    if isinstance(value, torch.Tensor):
        value = value.detach().numpy()
    return value if isinstance(value, np.ndarray) and value.dtype.kind in "biuf" else None


def describe_types(sample: Any) -> str:
    """The types of a sample's image and ground truth, without their sizes."""
    if not isinstance(sample, dict):
        return f"a {type(sample).__name__}, not a dict"
    shown = (key for key in sample if key == "img" or "gt_" in key)
    return ", ".join(f"{key}: {_describe_type(sample[key])}" for key in shown)


def _describe_type(value: Any) -> str:
    if not hasattr(value, "strides"):
        return type(value).__name__
    remarks = ["empty"] * (value.size == 0) + ["negative strides"] * (min(value.strides or [0]) < 0)
    channels = [f"{value.shape[2]} channels"] if value.ndim == 3 and value.shape[2] < 9 else []
    return " ".join([f"{value.ndim}-D", str(value.dtype), *channels, *remarks])


@register_check(
    stage="pipeline",
    codes={
        "bad-sample/count-mismatch": Code(
            "A transform returns different numbers of boxes, labels and masks.",
            example="A filter that drops rows of `gt_bboxes`, but not of `gt_labels`.",
            fix="Index `gt_bboxes`, `gt_labels` and `gt_masks` alike.",
            is_fatal=True,
        ),
        "bad-sample/wrong-type": Code(
            "A transform returns an array of a type or shape that the model cannot take.",
            example='`results["img"] * np.ones(3)`, which makes the image float64.',
            fix="Keep images and boxes float32, labels int64, and the boxes' shape (N, 4).",
            is_fatal=True,
        ),
        "bad-sample/not-finite": Code(
            "A transform returns pixels or boxes that are NaN or infinite.",
            example='`np.log(results["img"])`, for an image that has a black pixel.',
            fix="Look for a division by zero, or the logarithm or root of a negative number.",
            is_fatal=True,
        ),
        "bad-sample/label-range": Code(
            "A transform returns a label that no class has.",
            example='`results["gt_labels"] + 1`',
            fix="Count labels from 0, and keep them below the number of classes.",
            is_fatal=True,
        ),
        "bad-sample/mask-size": Code(
            "A transform returns masks whose size is not the image's.",
            example="A resize that handles `img` and `gt_bboxes`, but not `gt_masks`.",
            fix="Resize, crop and pad `gt_masks` with the image.",
        ),
        "bad-sample/invalid-box": Code(
            "Your transform returns a box that is inverted, empty or outside the image.",
            example="A flip that mirrors x1 and x2, but does not swap them.",
            fix="Clip the boxes, and drop the empty ones together with their labels.",
        ),
        "bad-sample/misplaced-masks": Code(
            "Your transform returns a mask that lies outside its box.",
            example="A flip that handles `img` and `gt_bboxes`, but not `gt_masks`.",
            fix="Move `gt_masks` as the boxes are moved.",
        ),
        "bad-sample/image-shape": Code(
            "Your transform returns an image that is smaller than its `img_shape` says.",
            example="A crop that does not update `img_shape`.",
            fix="Set `img_shape`, because anchors and the clipping of boxes depend on it.",
        ),
        "bad-sample/blank-image": Code(
            "Your transform returns an image of one colour.",
            example="`(img / 255).astype(np.uint8)`",
            fix="Look for fractions that are cast to integers.",
        ),
    },
    rehearsal_only=True,
)
def check_samples_keep_the_rules(context: Context) -> Iterator[Finding]:
    for record in context.pipelines.transforms:
        for rule, (text, image) in record.violations.items():
            culprit, where = record.name, record.key
            # The framework's loader only hands on what the user's dataset gives it.
            if (own := _users_source_behind(record, context)) is not None:
                culprit, where = f"{type(own).__name__}, through {record.name},", place_of(own)
            message = f"{culprit} returns {text}. One such sample came from {image}."
            yield Finding(rule.code, rule.severity, where, message, rule.remedy)


def _users_source_behind(record: "TransformRecord", context: Context) -> Any:
    transform, split = record.transform, str(keys().split_of(record.key))
    if is_user_code(transform) or not isinstance(transform, role_classes("annotation loader")):
        return None
    return next(filter(is_user_code, built_sources(getattr(context.datasets, split))), None)


@dataclass(frozen=True, eq=False)
class Rule:
    """Something that must hold for every sample. It is tested before and after each transform."""

    find: _Finder
    code: str
    severity: Severity
    remedy: str

    @property
    def applies_to_stock(self) -> bool:
        """A stock transform may rightly break a lesser rule, given odd annotations or settings."""
        return self.severity == "error"


_RULES: list[Rule] = []


def broken_rules(view: SampleView, classes: int) -> dict[Rule, str]:
    return {rule: text for rule in _RULES if (text := rule.find(view, classes))}


def _rule(code: str, severity: Severity, remedy: str) -> Callable[[_Finder], _Finder]:
    def register(find: _Finder) -> _Finder:
        _RULES.append(Rule(find, code, severity, remedy))
        return find

    return register


@_rule("bad-sample/count-mismatch", "error", "Index gt_bboxes, gt_labels and gt_masks alike.")
def _count_mismatch(view: SampleView, classes: int) -> str | None:
    parts = {"boxes": view.boxes, "labels": view.labels, "masks": view.masks}
    sized = {name: part for name, part in parts.items() if getattr(part, "ndim", part is not None)}
    counts = {name: len(part) for name, part in sized.items()}
    listing = ", ".join(f"{count} {name}" for name, count in counts.items())
    return listing if len(set(counts.values())) > 1 else None


@_rule("bad-sample/wrong-type", "error", "Keep the shape (N, 4), even for one box or none.")
def _wrong_box_shape(view: SampleView, classes: int) -> str | None:
    if view.boxes is None or view.boxes.ndim == 2:
        return None
    return f"boxes of shape {view.boxes.shape}"


@_rule(
    "bad-sample/not-finite", "error", "Look for a division by 0, or a log or root of a negative."
)
def _not_finite(view: SampleView, classes: int) -> str | None:
    parts = {"boxes": view.corners, "pixels": view.subsampled}
    wrong = (name for name, part in parts.items() if not np.isfinite(part).all())
    return next((f"{name} that are NaN or infinite" for name in wrong), None)


@_rule(
    "bad-sample/label-range", "error", "Count labels from 0, up to the number of classes less 1."
)
def _label_out_of_range(view: SampleView, classes: int) -> str | None:
    if view.labels is None or not classes:
        return None
    wrong = view.labels[(view.labels < 0) | (view.labels >= classes)]
    return f"the label {wrong[0]}, but there are {classes} classes" if wrong.size else None


@_rule("bad-sample/wrong-type", "error", "Convert them with .astype(np.int64).")
def _wrong_label_type(view: SampleView, classes: int) -> str | None:
    if view.labels is None or view.labels.size == 0 or view.labels.dtype == np.int64:
        return None
    return f"labels of type {view.labels.dtype}"


@_rule("bad-sample/wrong-type", "error", "Convert them with .astype(np.float32).")
def _double_precision(view: SampleView, classes: int) -> str | None:
    pixels = view.pixels if generation() == 2 else None  # Otherwise the model converts them.
    parts = {"pixels": pixels, "boxes": view.boxes if view.corners.size else None}
    doubles = (name for name, part in parts.items() if getattr(part, "dtype", "") == np.float64)
    return next((f"{name} of type float64" for name in doubles), None)


@_rule("bad-sample/mask-size", "error", "Resize, crop and pad gt_masks with the image.")
def _wrong_mask_size(view: SampleView, classes: int) -> str | None:
    if view.pixels is None or view.masks is None or not len(view.masks):
        return None
    (height, width), masks = view.pixels.shape[:2], view.masks
    # Masks need not be padded with the image, and those for evaluation are not resized with it.
    on_disk = () if classes else tuple(view.metadata.get("ori_shape", ()))[:2]
    if (masks.height, masks.width) in ((height, width), view.unpadded_size, on_disk):
        return None
    return f"masks of {masks.width}x{masks.height} for an image of {width}x{height}"


@_rule(
    "bad-sample/invalid-box", "warning", "Clip the boxes, and drop empty ones with their labels."
)
def _invalid_box(view: SampleView, classes: int) -> str | None:
    start, end = view.corners[:, :2], view.corners[:, 2:]
    size = (np.inf, np.inf) if view.pixels is None else view.pixels.shape[1::-1]
    wrong = view.corners[((end <= start) | (end <= 0) | (start >= size)).any(axis=1)]
    if len(wrong) == 0:
        return None
    box = [round(float(value), 1) for value in wrong[0]]
    return f"the box {box}, which is inverted, empty or outside the image"


@_rule("bad-sample/misplaced-masks", "warning", "Move gt_masks as the boxes are moved.")
def _misplaced_mask(view: SampleView, classes: int) -> str | None:
    if view.masks is None or not 0 < len(view.masks) == len(view.corners):
        return None
    largest = int((view.corners[:, 2:] - view.corners[:, :2]).prod(axis=1).argmax())
    box, extent = view.corners[largest], _extent(view.masks[largest])
    # A crop may leave little of a mask, but all of that lies within its box.
    margin = 0.1 * (box[2:] - box[:2]).max() + 2
    is_inside = ((extent[:2] > box[:2] - margin) & (extent[2:] < box[2:] + margin)).all()
    if is_inside or not extent.any():
        return None
    return f"a mask at {extent.astype(int).tolist()} for the box {box.astype(int).tolist()}"


def _extent(one_mask: Any) -> np.ndarray:
    if hasattr(one_mask, "get_bboxes") and generation() == 2:
        return one_mask.get_bboxes()[0]
    pixels = one_mask.to_ndarray()[0]  # Earlier releases lack that method, and later ones differ.
    rows, columns = (np.flatnonzero(pixels.any(axis=axis)) for axis in (1, 0))
    return np.array([columns[0], rows[0], columns[-1] + 1, rows[-1] + 1] if len(rows) else [0] * 4)


@_rule("bad-sample/image-shape", "warning", "Set img_shape, on which anchors and clipping depend.")
def _wrong_image_shape(view: SampleView, classes: int) -> str | None:
    if view.pixels is None or len(stated := view.unpadded_size) != 2:
        return None
    height, width = view.pixels.shape[:2]
    if height >= stated[0] and width >= stated[1]:
        return None
    return f"an image of {width}x{height}, while img_shape says {stated[1]}x{stated[0]}"


@_rule("bad-sample/blank-image", "warning", "Look for fractions that are cast to integers.")
def _blank_image(view: SampleView, classes: int) -> str | None:
    pixels = view.subsampled
    is_blank = pixels.size > 100 and (pixels == pixels[0, 0]).all()
    return "an image of one colour" if is_blank else None


@register_check(
    stage="pipeline",
    codes={
        "bad-sample/rejected-samples": Code(
            "A transform returns None for most samples, so the run trains on few of the images.",
            example="A `__call__` that ends without `return results`.",
            fix="Return the sample, or loosen the condition that rejects it.",
        ),
        "bad-sample/lost-boxes": Code(
            "A transform drops most boxes. The model learns those objects as background.",
            example="`FilterAnnotations` with a `min_gt_bbox_wh` that most boxes are below.",
            fix="Loosen the transform's condition.",
        ),
    },
    rehearsal_only=True,
)
def check_little_is_dropped(context: Context) -> Iterator[Finding]:
    for record in context.pipelines.transforms:
        counts = record.counts
        # A crop cuts objects away with their boxes, so it may keep far fewer than a filter.
        least_kept = 0.1 if counts.new_images else 0.6
        if counts.calls >= 10 and counts.rejections > 0.8 * counts.calls:
            message = f"{record.name} rejects {counts.rejections} of {counts.calls} samples."
            remedy = "End it with `return results`, or loosen the condition that returns None."
            yield Finding("bad-sample/rejected-samples", "warning", record.key, message, remedy)
        elif counts.boxes_in >= 20 and counts.boxes_out < least_kept * counts.boxes_in:
            message = f"{record.name} keeps {counts.boxes_out} of {counts.boxes_in} boxes."
            remedy = "Loosen its condition: an object that loses its box is learnt as background."
            yield Finding("bad-sample/lost-boxes", "warning", record.key, message, remedy)


@register_check(
    stage="pipeline",
    codes={
        "bad-sample/dark-images": Code(
            "Nearly all images are almost black once they are loaded.",
            example="16-bit PNG files whose values use only the low 10 bits.",
            fix="Scale the files' values up, because only their top 8 bits are read.",
        )
    },
    rehearsal_only=True,
)
def check_images_are_not_dark(context: Context) -> Iterator[Finding]:
    for record in context.pipelines.transforms:
        if record.counts.calls >= 3 and record.counts.dark_images > 0.9 * record.counts.calls:
            message = f"{record.name} loads images that are almost black."
            remedy = "Only the top 8 bits of a 16-bit file are read. Scale the values up."
            yield Finding("bad-sample/dark-images", "warning", record.key, message, remedy)


@register_check(
    stage="pipeline",
    codes={
        "bad-sample/flip-after-pad": Code(
            "A padded image is flipped with its padding, but its boxes as if it had none.",
            example="`RandomFlip` after `Pad`.",
            fix="Put the flip before `Pad`.",
        )
    },
    rehearsal_only=True,
)
def check_flips_come_before_padding(context: Context) -> Iterator[Finding]:
    for record in context.pipelines.transforms:
        if record.counts.padded_flips:
            message = f"{record.name} flips a padded image, but its boxes as if it had no padding."
            remedy = "Put it before Pad."
            yield Finding("bad-sample/flip-after-pad", "warning", record.key, message, remedy)
