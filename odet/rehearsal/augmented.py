"""Show training samples as the model sees them, with their boxes and masks, for the report."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np
from numpy.typing import NDArray

from odet.data.annotations import Instance
from odet.reporting.figures import Figure, draw
from odet.reporting.thumbnails import as_thumbnail, shrunk

if TYPE_CHECKING:  # They import torch, which the report of a broken config must not wait for.
    from odet.checks.pipeline.samples import SampleView
    from odet.checks.pipeline.sampling import PipelineRecord

_LONGEST_SIDE = 700
_MAX_MASKS = 100  # Per image.
_MAX_CONTOURS, _MAX_POINTS = 20, 300  # Per mask.
_TOLERANCES = (0.7, 1.5, 3, 6, 12, 25, 50)  # For simplifying a contour, in thumbnail pixels.


@dataclass(frozen=True, eq=False)  # Arrays have no plain equality.
class AugmentedSample:
    """A training sample after the pipeline, with its normalisation undone."""

    name: str
    reason: str
    """Why this one is shown, such as "most boxes"."""
    pixels: NDArray[np.uint8]
    """H x W x 3, BGR."""
    boxes: NDArray[np.floating]
    """N x 4 corners, in those pixels."""
    class_names: list[str]
    """One for each box."""
    masks: NDArray[np.bool_] | None = None
    """N x H x W."""
    dataset_classes: Sequence[str] = ()
    """All of them, which decide the colour of each."""


def figure_of(sample: AugmentedSample) -> Figure:
    size = sample.pixels.shape[1], sample.pixels.shape[0]
    instances = [
        Instance(name, (left, top, right - left, bottom - top))
        for name, (left, top, right, bottom) in zip(
            sample.class_names, sample.boxes.tolist(), strict=False
        )
        if np.isfinite([left, top, right, bottom]).all()
    ]
    drawing = draw(size, instances, None)
    if non_finite := int((~np.isfinite(sample.boxes)).any(axis=-1).sum()):
        drawing.omissions.append(f"Boxes that are not finite, and not drawn: {non_finite:,}.")
    if not all(size):
        return Figure(sample.name, size, drawing, None, "The image has no pixels", sample.reason)
    if sample.masks is not None:
        named = zip(sample.class_names, sample.masks[:_MAX_MASKS], strict=False)
        drawing = replace(drawing, masks=[(name, _outline(mask)) for name, mask in named])
    return Figure(sample.name, size, drawing, as_thumbnail(sample.pixels), "", sample.reason)


def _outline(mask: np.ndarray) -> str:
    """The mask's outline and holes, as an SVG path in percent of the image."""
    small = (shrunk(mask.astype(np.uint8) * 255) > 64).astype(np.uint8)
    contours, _ = cv2.findContours(small, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    contours = sorted(contours, key=cv2.contourArea, reverse=True)[:_MAX_CONTOURS]
    for tolerance in _TOLERANCES:
        simple = [cv2.approxPolyDP(contour, tolerance, closed=True) for contour in contours]
        if sum(map(len, simple)) <= _MAX_POINTS:
            break
    placed = (100 * (contour.reshape(-1, 2) + 0.5) / small.shape[::-1] for contour in simple)
    return "".join(f"M{' '.join(map('{:.1f}'.format, contour.ravel()))}Z" for contour in placed)


def augmented_images(trials: "PipelineRecord", class_names: Sequence[str]) -> list[AugmentedSample]:
    shown = (_as_augmented(sample, pick.reason, class_names) for pick, sample in trials.samples)
    return [image for image in shown if image is not None]


def _as_augmented(sample: Any, reason: str, names: Sequence[str]) -> AugmentedSample | None:
    from odet.checks.pipeline.samples import SampleView

    view = SampleView.of(sample)
    if view.pixels is None or view.pixels.size == 0:
        return None
    stride = math.ceil(max(view.pixels.shape[:2]) / _LONGEST_SIDE)
    pixels = _as_bgr(
        np.atleast_3d(view.pixels)[::stride, ::stride], view.metadata.get("img_norm_cfg")
    )
    boxes = view.corners
    labels = [] if view.labels is None else view.labels.ravel().tolist()
    named = [names[label] if label in range(len(names)) else str(label) for label in labels]
    return AugmentedSample(
        name=str(view.metadata.get("ori_filename", "")),
        reason=reason,
        pixels=pixels,
        boxes=boxes / stride,
        class_names=(named + ["?"] * len(boxes))[: len(boxes)],
        masks=_masks(view, stride, pixels.shape[:2]),
        dataset_classes=names,
    )


def _as_bgr(pixels: np.ndarray, norm: dict[str, Any] | None) -> np.ndarray:
    if norm and np.size(norm["mean"]) == np.size(norm["std"]) == pixels.shape[2]:
        pixels = pixels * norm["std"] + norm["mean"]
        pixels = pixels[..., ::-1] if norm["to_rgb"] else pixels
    pixels = np.nan_to_num(pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., [0, 0, 0]])
    if pixels.max() <= 10:  # Scaled by a transform of the user's.
        pixels = (pixels - pixels.min()) * 255.0 / (np.ptp(pixels) or 1)
    return pixels.clip(0, 255).astype(np.uint8)


def _masks(view: "SampleView", stride: int, size: tuple[int, ...]) -> np.ndarray | None:
    if view.masks is None or len(view.masks) != len(view.corners) or not len(view.masks):
        return None
    masks = view.masks.to_ndarray()[:, ::stride, ::stride][:, : size[0], : size[1]] > 0
    return np.pad(masks, [(0, 0), (0, size[0] - masks.shape[1]), (0, size[1] - masks.shape[2])])
