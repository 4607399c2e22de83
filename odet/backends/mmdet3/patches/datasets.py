"""Let MMDetection's datasets read files as the checks do, and let a config ask for a subset."""

import os
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from mmcv.transforms import loading
from mmdet.datasets import CocoDataset, XMLDataset
from mmdet.datasets.api_wrappers import COCO
from mmengine.dataset import BaseDataset, base_dataset
from mmengine.fileio import list_from_file
from mmengine.registry import DATASETS, build_from_cfg

from odet.backends.common import images
from odet.backends.common.available import is_stock, replace_stock
from odet.backends.common.coco import build_index, reading_mended
from odet.backends.common.subsets import LimitedRejections, build_subset
from odet.data.annotations import ImageRecord, Instance
from odet.data.formats.coco import match_categories
from odet.data.formats.voc import VocFolders
from odet.data.images import measure
from odet.data.names import FileFinder, normalise_name
from odet.data.problems import FaultTally
from odet.diagnostics.findings import OdetError

_stock_category_ids = COCO.get_cat_ids
_stock_parse_coco = CocoDataset.parse_data_info
_stock_load_voc = XMLDataset.load_data_list
_stock_serialize = BaseDataset._serialize_data


def install() -> None:
    # In place, not as registered subclasses: users derive from the stock classes.
    replace_stock(COCO, __init__=reading_mended(COCO.__init__), get_cat_ids=_category_ids)
    replace_stock(CocoDataset, parse_data_info=_parse_coco)
    replace_stock(XMLDataset, load_data_list=_load_voc)
    BaseDataset._serialize_data = _serialize
    base_dataset.list_from_file = _list_from_file
    images.limit_decoding(loading)
    for registry in (DATASETS, *DATASETS.children.values()):  # Later children inherit it.
        registry.build_func = partial(build_subset, build_from_cfg, _keep_few_boxes)


def _category_ids(self: COCO, cat_names: Any = (), *args: Any, **kwargs: Any) -> list[Any]:
    if isinstance(cat_names, list | tuple) and match_categories(self.dataset, cat_names):
        build_index(self)
    return _stock_category_ids(self, cat_names, *args, **kwargs)


def _parse_coco(self: CocoDataset, raw_data_info: dict[str, Any]) -> Any:
    if (index := getattr(self, "coco", None)) is not None:  # It is deleted after the last image.
        if not hasattr(index, "finder"):
            index.finder = FileFinder(self.data_prefix["img"])
            self.category_names = tuple(index.cats[one]["name"] for one in self.cat_ids)
        info = raw_data_info["raw_img_info"]
        if name := index.finder.find(info["file_name"]):
            size = info.get("width", 0), info.get("height", 0)
            measure(image := ImageRecord(name, *size, file=index.finder.path(name)))
            info.update(file_name=name, width=image.width, height=image.height)
    return _stock_parse_coco(self, raw_data_info)


def _load_voc(self: XMLDataset) -> list[dict[str, Any]]:
    if self.backend_args or not is_stock(type(self), "parse_data_info", "_parse_instance_info"):
        return _stock_load_voc(self)
    root, tally = Path(self.sub_data_root), FaultTally()
    folders = VocFolders(root / self.ann_subdir, root / self.img_subdir)
    listed = folders.read_list(Path(self.ann_file), tally)
    for problem in tally.problems(self.ann_file):
        raise OdetError.of(problem)
    self.cat2label = {name: label for label, name in enumerate(self.metainfo["classes"])}
    labels = {normalise_name(name): label for name, label in self.cat2label.items()}
    return [
        {
            "img_path": str(root / self.img_subdir / image.name),
            "img_id": os.path.relpath(str(image.source), root / self.ann_subdir)[: -len(".xml")],
            "xml_path": str(image.source),
            "height": image.height,
            "width": image.width,
            "instances": [
                _voc_instance(one, labels[one.class_name], self.bbox_min_size)
                for one in image.instances
                if one.class_name in labels
            ],
        }
        for image in listed
    ]


def _voc_instance(instance: Instance, label: int, least_side: float | None) -> dict[str, Any]:
    """With MMDetection's convention: corners are cut to whole pixels, and count from 1."""
    left, top, right, bottom = box = [int(value) - 1 for value in instance.corners]
    is_small = least_side is not None and min(right - left, bottom - top) < least_side
    return {"ignore_flag": int(instance.difficult or is_small), "bbox": box, "bbox_label": label}


def _serialize(self: BaseDataset) -> tuple[np.ndarray, np.ndarray]:
    """With no images, the stock method ends in "need at least one array to concatenate"."""
    if not self.data_list:
        return np.zeros(0, np.uint8), np.zeros(0, np.int64)
    return _stock_serialize(self)


def _list_from_file(filename: str) -> list[str]:
    """MMEngine's own reader takes a BOM or a blank line for a name."""
    lines = list_from_file(filename, encoding="utf-8-sig")
    return [line.strip() for line in lines if line.strip()]


def keep_images(source: Any, kept: list[int]) -> None:
    source.get_subset_(kept)
    source.is_subset = True  # A metric must then not count the other images as missed.


def limit_redraws(source: Any) -> None:
    if hasattr(source, "prepare_data"):
        source.prepare_data = LimitedRejections(source, "prepare_data")


def _keep_few_boxes(source: Any, count: int) -> None:
    source.get_data_info = partial(_with_first_boxes, source, count)


def _with_first_boxes(source: Any, count: int, idx: int) -> dict[str, Any]:
    info = type(source).get_data_info(source, idx)
    if "instances" in info and "segments_info" not in info:  # Those give the masks.
        usable = sorted(info["instances"], key=lambda one: one.get("ignore_flag", 0))
        info["instances"] = usable[:count]
    return info
