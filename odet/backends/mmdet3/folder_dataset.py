"""`odet.FolderDataset` reads a folder in any format, and `odet.FolderMetric` evaluates on it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from mmdet.datasets import CocoDataset
from mmdet.datasets.api_wrappers import COCO
from mmdet.evaluation import CocoMetric, VOCMetric
from mmengine.registry import DATASETS, METRICS, Registry

from odet.backends.common.folders import category_names, index_folder
from odet.config.settings import VOC_METRICS
from odet.data.annotations import Record
from odet.diagnostics.findings import OdetError


@Registry("dataset", parent=DATASETS, scope="odet").register_module()
class FolderDataset(CocoDataset):
    """`ann_file` is the folder. `data_prefix.img` is needed only if its images are elsewhere."""

    METAINFO: Mapping[str, Any] = {}
    data_prefix: dict[str, str]

    def __init__(
        self,
        *,
        folder_split: Mapping[str, Any] | None = None,
        data_prefix: Mapping[str, str] | None = None,
        **more: Any,
    ) -> None:
        self._folder_split = folder_split and dict(folder_split)
        # A wrapper copies `metainfo` as it is built, so that must be complete by then.
        super().__init__(data_prefix=data_prefix or {}, **more | {"lazy_init": False})

    def load_data_list(self) -> list[Record]:
        coco, place = COCO(), (self.ann_file, self.data_prefix.get("img"), self._folder_split)
        self.data_prefix = {"img": index_folder(coco, *place, self._metainfo.get("classes"))}
        classes = tuple(self._metainfo.get("classes") or category_names(coco))
        self._metainfo.update(classes=classes, folder=place)  # A metric gets nothing but this.
        self.cat_ids, self.cat_img_map = list(coco.cats)[: len(classes)], coco.cat_img_map
        self.cat2label = {category: label for label, category in enumerate(self.cat_ids)}
        return [self._parsed(image, coco.img_ann_map[key]) for key, image in coco.imgs.items()]

    def _parsed(self, image: Record, records: list[Record]) -> Record:
        raw = {"raw_img_info": image | {"img_id": image["id"]}, "raw_ann_info": records}
        info = self.parse_data_info(raw)
        for instance in (one for one in info["instances"] if one["ignore_flag"]):
            instance.setdefault("mask", [])  # An ignored region has none, even among masks.
        return info


@Registry("metric", parent=METRICS, scope="odet").register_module()
class FolderMetric(CocoMetric):
    """COCO's and VOC's metrics, against the annotations of the dataset that is evaluated.

    Each value has the name that MMDetection's own metric would give it.
    """

    default_prefix = ""

    def __init__(self, metric: str | Sequence[str] = "bbox", **of_coco: Any) -> None:
        self._names = [metric] if isinstance(metric, str) else list(metric)
        super().__init__(metric=[one for one in self._names if one not in VOC_METRICS], **of_coco)

    @property
    def dataset_meta(self) -> Any:
        return self._dataset_meta

    @dataset_meta.setter
    def dataset_meta(self, about: Mapping[str, Any]) -> None:
        if "folder" not in about:
            raise OdetError(
                "It takes the ground truth from an odet.FolderDataset, and this split is none.",
                code="bad-config",
                where="odet.FolderMetric",
                remedy="Evaluate other datasets with their own metric, such as CocoMetric.",
            )
        self._dataset_meta, self._coco_api = about, COCO()
        folder, images, part = about["folder"]
        index_folder(self._coco_api, folder, images, part, about["classes"])
        self.cat_ids = list(self._coco_api.cats)[: len(about["classes"])]

    def compute_metrics(self, results: list[Any]) -> dict[str, float]:
        of_coco = super().compute_metrics(results) if self.metrics or self.format_only else None
        if of_coco is not None and not of_coco:
            return {}  # Nothing was detected. With VOC's values alone, the run would miss the rest.
        values: dict[str, float] = {}
        for name in self._names:
            if name in VOC_METRICS:
                voc = VOCMetric(metric=name, eval_mode="area")
                voc.dataset_meta = self.dataset_meta
                found = voc.compute_metrics([self._as_voc(result) for _, result in results])
                values |= self._named(found, VOCMetric)
            else:
                values |= self._named(of_coco or {}, CocoMetric)
        return values

    def _named(self, values: Mapping[str, float], stock: Any) -> dict[str, float]:
        prefix = "" if self.prefix else f"{stock.default_prefix}/"  # MMEngine adds the config's.
        return {prefix + name: value for name, value in values.items()}

    def _as_voc(self, result: Record) -> tuple[Record, list[np.ndarray]]:
        """An image's ground truth, and its detections by class."""
        listed = self._coco_api.img_ann_map[result["img_id"]]
        records = [one for one in listed if one["category_id"] in self.cat_ids]
        boxes = np.array([one["bbox"] for one in records], np.float32).reshape(-1, 4)
        boxes[:, 2:] += boxes[:, :2]
        labels = np.array([self.cat_ids.index(one["category_id"]) for one in records], int)
        ignored = np.array([one["iscrowd"] for one in records], bool)
        truth = {"bboxes": boxes[~ignored], "labels": labels[~ignored]}
        truth |= {"bboxes_ignore": boxes[ignored], "labels_ignore": labels[ignored]}
        rows = np.column_stack([result["bboxes"], result["scores"]])
        return truth, [rows[result["labels"] == label] for label in range(len(self.cat_ids))]
