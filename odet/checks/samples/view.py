"""A sample's picture and objects as arrays, at any point of a pipeline."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from mmcv.parallel import DataContainer

_THINNING = 5


@dataclass(frozen=True)
class View:
    """Whatever the sample lacks, or holds in a form of the user's own, is None."""

    pixels: np.ndarray | None
    """Height, width, and perhaps channels."""
    boxes: np.ndarray | None
    labels: np.ndarray | None
    masks: Any
    facts: dict[str, Any]
    """Such as `img_shape` and `scale_factor`."""
    is_formatted: bool

    @classmethod
    def of(cls, sample: Any) -> Self:
        sample = sample if isinstance(sample, dict) else {}
        picture, masks = _bare(sample.get("img")), _bare(sample.get("gt_masks"))
        pixels, is_formatted = _array(picture), isinstance(picture, torch.Tensor)
        if pixels is not None and is_formatted and pixels.ndim == 3:
            pixels = pixels.transpose(1, 2, 0)
        facts = _bare(sample.get("img_metas", sample))
        return cls(
            pixels if pixels is not None and pixels.ndim in (2, 3) else None,
            _array(_bare(sample.get("gt_bboxes"))),
            _array(_bare(sample.get("gt_labels"))),
            masks if hasattr(masks, "height") else None,
            facts if isinstance(facts, dict) else {},
            is_formatted,
        )

    @property
    def corners(self) -> np.ndarray:
        """The boxes, if they have the usual form."""
        is_usual = self.boxes is not None and self.boxes.ndim == 2 and self.boxes.shape[1] == 4
        return self.boxes if self.boxes is not None and is_usual else np.zeros((0, 4))

    @property
    def thinned(self) -> np.ndarray:
        """Enough of the pixels to judge them by."""
        return np.zeros(0) if self.pixels is None else self.pixels[::_THINNING, ::_THINNING]

    @property
    def usual_colour(self) -> np.ndarray:
        """Of the picture without its padding."""
        height, width = (-(-side // _THINNING) for side in self.facts["img_shape"][:2])
        return np.median(np.atleast_3d(self.thinned[:height, :width]), axis=(0, 1))


def _bare(value: Any) -> Any:
    """A test pipeline gives a list, with an entry for each augmentation."""
    if isinstance(value, list) and value and not np.isscalar(value[0]):
        value = value[0] if not isinstance(value[0], list) else None
    return value.data if isinstance(value, DataContainer) else value


def _array(value: Any) -> np.ndarray | None:
    if isinstance(value, torch.Tensor):
        value = value.detach().numpy()
    return value if isinstance(value, np.ndarray) and value.dtype.kind in "biuf" else None
