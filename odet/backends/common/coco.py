"""Read COCO files as the checks do, evaluate them fast, and keep each class's AP."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import hotcoco
import numpy as np
from pycocotools import cocoeval

from odet.data.formats.coco import load_mended
from odet.data.parsing import garbage_collection_paused
from odet.engine.hooks import keep_class_metric

_stock_summarize = cocoeval.COCOeval.summarize


def reading_mended(stock_init: Callable[..., None]) -> Callable[..., None]:
    """A constructor for the COCO index that reads its file with odet's reader."""

    def init(self: Any, annotation_file: str | None = None) -> None:
        stock_init(self)
        if annotation_file is not None:
            with garbage_collection_paused():
                self.dataset = load_mended(Path(annotation_file))
                build_index(self)

    return init


def build_index(coco: Any) -> None:
    coco.createIndex()
    coco.img_ann_map, coco.cat_img_map = coco.imgToAnns, coco.catToImgs


def cut_index(index: Any, ids: set[Any]) -> None:
    """Panoptic and LVIS evaluation go by the images in the index, not by `img_ids`."""
    for by_image in (index.imgs, index.img_ann_map):
        for other in by_image.keys() - ids:
            del by_image[other]


def summarize(self: cocoeval.COCOeval) -> None:
    # On NumPy 2, pycocotools crashes on `iou_thrs` unless it is an array.
    self.params.iouThrs = np.asarray(self.params.iouThrs)
    _stock_summarize(self)
    _keep_coco_metrics(self)


def _keep_coco_metrics(evaluator: cocoeval.COCOeval) -> None:
    settings = evaluator.params
    if not settings.useCats or settings.iouType not in ("bbox", "segm"):
        return
    names = [evaluator.cocoGt.cats[category]["name"] for category in settings.catIds]
    limits, precision = list(settings.maxDets), np.asarray(evaluator.eval["precision"])
    # As pycocotools' summary has it: mAP is for 100 detections, AP50 for the largest limit.
    if 100 in limits:
        keep_class_metric(
            f"{settings.iouType}_mAP", names, _means(precision[..., 0, limits.index(100)])
        )
    at_half = precision[np.asarray(settings.iouThrs) == 0.5]
    keep_class_metric(f"{settings.iouType}_mAP_50", names, _means(at_half[..., 0, -1]))


def _means(precision: np.ndarray) -> Iterator[float | None]:
    for of_class in np.moveaxis(precision, -1, 0):
        yield float(of_class[of_class > -1].mean()) if (of_class > -1).any() else None


def keeping_voc_metrics(
    eval_map: Callable[..., Any], results: Any, truth: Any, **settings: Any
) -> tuple[Any, Sequence[Any]]:
    mean, by_class = eval_map(results, truth, **settings)
    if not settings.get("scale_ranges"):
        names = settings.get("dataset")
        keep_class_metric(
            f"AP{int(settings.get('iou_thr', 0.5) * 100):02d}",
            names if isinstance(names, list | tuple) else range(len(by_class)),
            (float(one["ap"]) if one["num_gts"] else None for one in by_class),
        )
    return mean, by_class


@dataclass(frozen=True)
class Boxes:
    """Detections as one array."""

    image_ids: Sequence[Any]
    category_ids: Sequence[Any]
    rows: np.ndarray
    """Image, x, y, width, height, score and category. Image and category index the two lists."""

    @classmethod
    def of(cls, dataset: Any, results: list[list[np.ndarray]]) -> "Boxes":
        counts = np.array([list(map(len, result)) for result in results])
        found = [boxes for result in results for boxes in result if len(boxes)]
        boxes = np.concatenate(found or [np.empty((0, 5))]).astype(float)
        images, labels = np.divmod(np.arange(counts.size).repeat(counts.ravel()), counts.shape[1])
        columns = images, boxes[:, :2], boxes[:, 2:4] - boxes[:, :2], boxes[:, 4], labels
        return cls(dataset.img_ids, dataset.cat_ids, np.column_stack(columns))

    def loaded(self) -> "Boxes":
        if not len(self.rows):
            raise IndexError  # How MMDetection learns from pycocotools that nothing was detected.
        return self


class COCOeval(cocoeval.COCOeval):
    """Matches with hotcoco. Ids become indices, so any id that pycocotools accepts will do."""

    def evaluate(self) -> None:
        ours = self.params
        ours.imgIds, ours.maxDets = sorted(set(ours.imgIds)), sorted(ours.maxDets)
        ours.catIds = sorted(set(ours.catIds)) if ours.useCats else ours.catIds
        self._images = {key: place for place, key in enumerate(ours.imgIds)}
        self._categories = {key: place for place, key in enumerate(ours.catIds)}
        truth = self._converted(self.cocoGt)
        self._hotcoco = hotcoco.COCOeval(truth, self._detections(truth), ours.iouType)
        theirs = self._hotcoco.params
        theirs.max_dets, theirs.use_cats = ours.maxDets, bool(ours.useCats)
        theirs.iou_thrs = np.ravel(ours.iouThrs).tolist()
        self._hotcoco.evaluate()

    def accumulate(self) -> None:
        self._hotcoco.accumulate()
        self.eval = self._hotcoco.eval

    def _detections(self, truth: hotcoco.COCO) -> hotcoco.COCO:
        found = self.cocoDt
        if not isinstance(found, Boxes):
            return self._converted(found)
        rows = found.rows.copy()
        images = [self._images[key] for key in found.image_ids]
        categories = [self._categories[key] for key in found.category_ids]
        rows[:, 0] = np.take(images, rows[:, 0].astype(int))
        rows[:, -1] = np.take(categories, rows[:, -1].astype(int))
        return truth.load_res(rows)

    def _converted(self, source: Any) -> hotcoco.COCO:
        listed = source.loadAnns(source.getAnnIds(self.params.imgIds, self.params.catIds))
        return hotcoco.COCO(
            {
                "images": [self._image(key) for key in self._images],
                "categories": [{"id": n, "name": str(n)} for n in self._categories.values()],
                "annotations": [self._record(source, *one) for one in enumerate(listed, 1)],
            }
        )

    def _image(self, key: Any) -> dict[str, Any]:
        size = {side: int(self.cocoGt.imgs[key].get(side) or 0) for side in ("width", "height")}
        return {"id": self._images[key], **size}

    def _record(self, source: Any, number: int, record: dict[str, Any]) -> dict[str, Any]:
        converted = {
            "id": number,
            "image_id": self._images[record["image_id"]],
            "category_id": self._categories[record["category_id"]],
            "area": float(record["area"]),
            "iscrowd": int(bool(record.get("iscrowd"))),
        }
        if "score" in record and source is self.cocoDt:
            converted["score"] = float(record["score"])
        if self.params.iouType == "segm":
            return converted | {"segmentation": source.annToRLE(record)}
        return converted | {"bbox": list(map(float, record["bbox"]))}


def ragged_array(values: Any, **settings: Any) -> np.ndarray:
    """The recall metric puts matrices of different sizes in one array, which NumPy now refuses."""
    if not (isinstance(values, list) and values and np.ndim(values[0]) == 2):
        return np.array(values, **settings)
    return np.fromiter(values, object, len(values))
