"""Score COCO data with hotcoco. Tables and summaries stay MMDetection's and pycocotools'."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any

import hotcoco
import mmcv
import numpy as np
from mmdet.datasets import CocoDataset, api_wrappers, coco

_stock_evaluate = CocoDataset.evaluate
_SERIALISERS = ("format_results", "results2json", "_det2json", "xyxy2xywh", "evaluate_det_segm")
_STOCK_SERIALISERS = [getattr(CocoDataset, name) for name in _SERIALISERS]


def install() -> None:
    coco.COCOeval = COCOeval
    coco.mmcv = _MMCVPassingBoxes()
    CocoDataset.evaluate = _evaluate


@dataclass(frozen=True)
class _Boxes:
    """Detections as one array."""

    picture_ids: Sequence[Any]
    category_ids: Sequence[Any]
    rows: np.ndarray
    """Picture, x, y, width, height, score and category. Those two are places in the lists."""

    @classmethod
    def of(cls, dataset: CocoDataset, results: list[list[np.ndarray]]) -> "_Boxes":
        counts = np.array([list(map(len, result)) for result in results])
        found = [boxes for result in results for boxes in result if len(boxes)]
        boxes = np.concatenate(found or [np.empty((0, 5))]).astype(float)
        pictures, labels = np.divmod(np.arange(counts.size).repeat(counts.ravel()), counts.shape[1])
        columns = pictures, boxes[:, :2], boxes[:, 2:4] - boxes[:, :2], boxes[:, 4], labels
        return cls(dataset.img_ids, dataset.cat_ids, np.column_stack(columns))

    def loaded(self) -> "_Boxes":
        if not len(self.rows):
            raise IndexError  # How MMDetection learns from pycocotools that nothing was detected.
        return self


def _evaluate(
    self: CocoDataset,
    results: list[Any],
    metric: str | list[str] = "bbox",
    logger: Any = None,
    jsonfile_prefix: str | None = None,
    *settings: Any,
    **more: Any,
) -> dict[str, Any]:
    """Boxes that nobody wants as a file skip the way through JSON, which takes most of the time."""
    is_stock = [getattr(type(self), name) for name in _SERIALISERS] == _STOCK_SERIALISERS
    if is_stock and jsonfile_prefix is None and _are_boxes(results):
        self = _without_files(self)
    return _stock_evaluate(self, results, metric, logger, jsonfile_prefix, *settings, **more)


def _are_boxes(results: list[Any]) -> bool:
    return all(isinstance(one, list) and len(one) == len(results[0]) for one in results)


def _without_files(dataset: CocoDataset) -> CocoDataset:
    double = copy(dataset)
    double.coco = copy(dataset.coco)
    double.coco.loadRes = _Boxes.loaded
    double.results2json = lambda results, prefix: dict.fromkeys(
        ("bbox", "proposal"), _Boxes.of(double, results)
    )
    return double


class _MMCVPassingBoxes:
    """`mmcv` as the COCO data set sees it."""

    def __getattr__(self, name: str) -> Any:
        return getattr(mmcv, name)

    @staticmethod
    def load(file: Any, **settings: Any) -> Any:
        return file if isinstance(file, _Boxes) else mmcv.load(file, **settings)


class COCOeval(api_wrappers.COCOeval):
    """hotcoco sees ids as places in sorted lists, so any that pycocotools takes will do."""

    def evaluate(self) -> None:
        ours = self.params
        ours.imgIds, ours.maxDets = sorted(set(ours.imgIds)), sorted(ours.maxDets)
        ours.catIds = sorted(set(ours.catIds)) if ours.useCats else ours.catIds
        self._pictures = {key: place for place, key in enumerate(ours.imgIds)}
        self._categories = {key: place for place, key in enumerate(ours.catIds)}
        truth = self._converted(self.cocoGt)
        self._scoring = hotcoco.COCOeval(truth, self._detections(truth), ours.iouType)
        theirs = self._scoring.params
        theirs.max_dets, theirs.use_cats = ours.maxDets, bool(ours.useCats)
        theirs.iou_thrs = np.ravel(ours.iouThrs).tolist()
        self._scoring.evaluate()

    def accumulate(self) -> None:
        self._scoring.accumulate()
        self.eval = self._scoring.eval

    def _detections(self, truth: hotcoco.COCO) -> hotcoco.COCO:
        found = self.cocoDt
        if not isinstance(found, _Boxes):
            return self._converted(found)
        rows = found.rows.copy()
        pictures = [self._pictures[key] for key in found.picture_ids]
        categories = [self._categories[key] for key in found.category_ids]
        rows[:, 0] = np.take(pictures, rows[:, 0].astype(int))
        rows[:, -1] = np.take(categories, rows[:, -1].astype(int))
        return truth.load_res(rows)

    def _converted(self, source: Any) -> hotcoco.COCO:
        listed = source.loadAnns(source.getAnnIds(self.params.imgIds, self.params.catIds))
        return hotcoco.COCO(
            {
                "images": [self._picture(key) for key in self._pictures],
                "categories": [{"id": n, "name": str(n)} for n in self._categories.values()],
                "annotations": [self._record(source, *one) for one in enumerate(listed, 1)],
            }
        )

    def _picture(self, key: Any) -> dict[str, Any]:
        size = {side: int(self.cocoGt.imgs[key].get(side) or 0) for side in ("width", "height")}
        return {"id": self._pictures[key], **size}

    def _record(self, source: Any, number: int, record: dict[str, Any]) -> dict[str, Any]:
        converted = {
            "id": number,
            "image_id": self._pictures[record["image_id"]],
            "category_id": self._categories[record["category_id"]],
            "area": float(record["area"]),
            "iscrowd": int(bool(record.get("iscrowd"))),
        }
        if "score" in record and source is self.cocoDt:
            converted["score"] = float(record["score"])
        if self.params.iouType == "segm":
            return converted | {"segmentation": source.annToRLE(record)}
        return converted | {"bbox": list(map(float, record["bbox"]))}
