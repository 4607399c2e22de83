"""Fix MMDetection's datasets, and let a dataset's config ask for a subset."""

from collections.abc import Callable
from functools import partial
from typing import Any

import mmcv
import numpy as np
from mmcv.utils import build_from_cfg
from mmdet.datasets import builder, custom

from odet.backends.mmdet2.available import class_or_empty, replace_stock
from odet.backends.mmdet2.patches import PatchedModule
from odet.diagnostics.findings import OdetError

VOCDataset: Any = class_or_empty("datasets.VOCDataset")
_EVALUATED_BY_INDEX = tuple(
    class_or_empty(f"datasets.{name}") for name in ("CocoPanopticDataset", "LVISDataset")
)

# The attributes of a dataset that have one entry for each image. A COCO evaluation takes its
# ground truth from `img_ids`, so the images that are dropped do not count as missed.
_PER_IMAGE = ("data_infos", "img_ids", "proposals", "flag")
_IMAGES_SEARCHED = 200
_REJECTIONS_IN_A_ROW = 300


def install() -> None:
    # In place, not as registered subclasses: users derive from the stock classes.
    replace_stock(VOCDataset, __init__=_init_voc)
    # A subclass with a constructor of its own may be older than this setting.
    custom.CustomDataset.seg_suffix = ".png"
    custom.mmcv = PatchedModule(mmcv, list_from_file=_list_from_file)
    builder.build_from_cfg = build_subset


def _init_voc(self: VOCDataset, **kwargs: Any) -> None:
    """The stock class refuses a folder with no year in its path. Only 2007 has its own AP."""
    super(VOCDataset, self).__init__(**kwargs)
    self.year = 2007 if "VOC2007" in self.img_prefix else 2012


def _list_from_file(filename: str) -> list[str]:
    """MMCV's own reader takes a BOM or a blank line for a name."""
    lines = mmcv.list_from_file(filename, encoding="utf-8-sig")
    return [line.strip() for line in lines if line.strip()]


def build_subset(cfg: dict[str, Any], registry: Any, default_args: Any = None) -> Any:
    """Build any dataset, honouring the keys that a rehearsal and the debug flags add."""
    if not cfg.keys() & {"max_pictures", "max_boxes", "read_as"}:
        return build_from_cfg(cfg, registry, default_args)
    cfg = dict(cfg)
    max_images, max_boxes = cfg.pop("max_pictures", None), cfg.pop("max_boxes", None)
    if reader := cfg.pop("read_as", None):
        cfg["type"] = _reading_as(registry.get(reader), registry.get(cfg["type"]) or cfg["type"])
    dataset = build_from_cfg(cfg, registry, default_args)
    if max_images is not None:
        keep_few_images(dataset, max_images)
    if max_boxes is not None:
        keep_few_boxes(dataset, max_boxes)
    return dataset


def _reading_as(base: Any, cls: Any) -> Callable[..., Any]:
    """A builder of `cls` with `base`'s `load_annotations`. A new subclass could not be pickled."""

    def build(**settings: Any) -> Any:
        dataset = cls.__new__(cls)
        dataset.load_annotations = partial(base.load_annotations, dataset)
        dataset.__init__(**settings)
        return dataset

    return build


def keep_few_images(dataset: Any, count: int) -> None:
    """Keep `count` of the first images, preferring those with boxes."""
    if not hasattr(dataset, "data_infos"):
        raise OdetError(
            "LESS_DATA cannot cut a dataset that has no `data_infos` list.",
            code="cannot-cut-data",
            where=type(dataset).__name__,
            remedy="Derive the class from CustomDataset, or set LESS_DATA=0 and LESS_BBOXES=0.",
        )
    total = len(dataset.data_infos)
    candidates = range(min(total, max(count, _IMAGES_SEARCHED)))
    keep_images(dataset, sorted(sorted(candidates, key=partial(_is_empty, dataset))[:count]))
    limit_redraws(dataset)


def keep_images(dataset: Any, kept: list[int]) -> None:
    total = len(dataset.data_infos)
    for name in _PER_IMAGE:
        entries = getattr(dataset, name, None)
        if isinstance(entries, np.ndarray):
            setattr(dataset, name, entries[kept])
        elif entries is not None and len(entries) == total:
            setattr(dataset, name, [entries[index] for index in kept])
    if isinstance(dataset, _EVALUATED_BY_INDEX) and dataset.test_mode:
        _cut_index(dataset.coco, set(dataset.img_ids))


def _cut_index(index: Any, ids: set[Any]) -> None:
    """Panoptic and LVIS evaluation go by the images in the index, not by `img_ids`."""
    for by_image in (index.imgs, index.img_ann_map):
        for other in by_image.keys() - ids:
            del by_image[other]


def limit_redraws(dataset: Any) -> None:
    """Make the dataset give up if its pipeline rejects every sample. MMDetection tries for ever."""
    if hasattr(dataset, "prepare_train_img"):
        dataset.prepare_train_img = _LimitedRejections(dataset)


class _LimitedRejections:
    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._in_a_row = 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        sample = type(self._dataset).prepare_train_img(self._dataset, *args, **kwargs)
        self._in_a_row = 0 if sample is not None else self._in_a_row + 1
        if self._in_a_row >= _REJECTIONS_IN_A_ROW:
            raise OdetError(
                f"The pipeline rejected {self._in_a_row} samples in a row.",
                code="empty-split",
                where="data.train",
                remedy="Loosen the filter or crop that leaves no box.",
            )
        return sample


def _is_empty(dataset: Any, index: int) -> bool:
    try:
        return len(dataset.get_ann_info(index)["bboxes"]) == 0
    except KeyError:  # A test split may have no annotations at all.
        return True


def keep_few_boxes(dataset: Any, count: int) -> None:
    """Make every image show its first `count` boxes only, with their labels and masks."""
    dataset.get_ann_info = partial(_first_boxes, dataset, count)


def _first_boxes(dataset: Any, count: int, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
    annotation = type(dataset).get_ann_info(dataset, *args, **kwargs)
    total = len(annotation["bboxes"])
    if any(len(annotation[key]) != total for key in ("labels", "masks") if key in annotation):
        return annotation  # They do not pair with boxes by position, as with panoptic segments.
    return {
        key: value[:count] if _is_per_box(key, value, total) else value
        for key, value in annotation.items()
    }


def _is_per_box(key: str, value: Any, boxes: int) -> bool:
    listed = isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim > 0)
    return listed and len(value) == boxes and not key.endswith("_ignore")
