"""`odet.FolderDataset`: a dataset for a folder in any format and layout that odet can read."""

from collections.abc import Mapping
from typing import Any

from mmcv.utils import Registry
from mmdet.datasets import DATASETS, CocoDataset
from mmdet.datasets.custom import CustomDataset

from odet.backends.common.folders import category_names, index_folder
from odet.backends.mmdet2.patches.annotations import COCO
from odet.config.settings import VOC_METRICS
from odet.data.annotations import Record


@Registry("dataset", parent=DATASETS, scope="odet").register_module()
class FolderDataset(CocoDataset):
    """`ann_file` is the folder. `img_prefix` is needed only if its images are elsewhere."""

    CLASSES: Any = None
    PALETTE = None
    img_prefix: str

    def __init__(
        self, *args: Any, folder_split: Mapping[str, Any] | None = None, **more: Any
    ) -> None:
        self._folder_split = folder_split
        super().__init__(*args, **more)

    def load_annotations(self, ann_file: str) -> list[Record]:
        self.coco = COCO()
        place = ann_file, self.img_prefix, self._folder_split
        self.img_prefix = index_folder(self.coco, *place, self.CLASSES)
        self.CLASSES = tuple(self.CLASSES or category_names(self.coco))
        self.cat_ids = list(self.coco.cats)[: len(self.CLASSES)]
        self.cat2label = {category: label for label, category in enumerate(self.cat_ids)}
        self.img_ids = list(self.coco.imgs)
        return [info | {"filename": info["file_name"]} for info in self.coco.imgs.values()]

    def _parse_ann_info(self, img_info: Record, ann_info: list[Record]) -> Record:
        """Add `labels_ignore`, which the VOC metric needs to leave out difficult objects."""
        # A COCO evaluation marks each crowd as `ignore`, and does not undo that.
        crowds = [record | {"iscrowd": 0, "ignore": 0} for record in ann_info if record["iscrowd"]]
        ignored = super()._parse_ann_info(img_info, crowds)
        more = {"bboxes_ignore": ignored["bboxes"], "labels_ignore": ignored["labels"]}
        return super()._parse_ann_info(img_info, ann_info) | more

    def evaluate(
        self, results: list[Any], metric: Any = "bbox", logger: Any = None, **settings: Any
    ) -> dict[str, Any]:
        metrics = [metric] if isinstance(metric, str) else list(metric)
        of_voc = {key: settings.pop(key) for key in ("iou_thr", "scale_ranges") if key in settings}
        values: dict[str, Any] = {}
        for name in metrics:
            if name in VOC_METRICS:
                boxes = [one[0] if isinstance(one, tuple) else one for one in results]
                values |= CustomDataset.evaluate(self, boxes, name, logger, **of_voc)
            else:
                values |= super().evaluate(results, name, logger, **settings)
        return values
