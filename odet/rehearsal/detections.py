"""Give an untrained model's results a detection of every class.

With no detections MMDetection skips scoring, which would hide every fault in it.
"""

from typing import Any

import numpy as np
from pycocotools import mask as mask_codec

from odet.engine.datasets import built_sources

_SIDE = 8
_WEAK_BOX = np.array([[0, 0, _SIDE, _SIDE, 1e-3]], dtype=np.float32)


def plant_detections(dataset: Any, results: list[Any]) -> None:
    """Fill the gaps in the first result of each source, since each is scored on its own."""
    first = 0
    for source in built_sources(dataset):
        if first < len(results) and getattr(source, "data_infos", None):
            _plant(results[first], source.data_infos[0])
        first += len(source)


def _plant(result: Any, picture: dict[str, Any]) -> None:
    boxes, masks = result if isinstance(result, tuple) else (result, None)
    masks, mask_scores = masks if isinstance(masks, tuple) else (masks, None)
    if not isinstance(boxes, list):
        return  # Proposals and panoptic maps are never empty.
    for label, found in enumerate(boxes):
        if len(found) > 0:
            continue
        boxes[label] = _WEAK_BOX.copy()
        if masks is not None:
            masks[label] = [_corner_mask(picture["height"], picture["width"])]
        if mask_scores is not None:
            mask_scores[label] = _WEAK_BOX[:, 4]


def _corner_mask(height: int, width: int) -> Any:
    (encoded,) = mask_codec.frPyObjects([[0, 0, _SIDE, 0, _SIDE, _SIDE, 0, _SIDE]], height, width)
    return encoded
