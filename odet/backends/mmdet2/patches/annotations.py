"""Let MMDetection's datasets read ordinary files, through the readers that the checks use."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from mmdet.datasets import CocoDataset
from pycocotools import coco as pycocotools

from odet.backends.common.available import class_or_empty, find, is_stock, replace_stock
from odet.backends.common.coco import build_index, reading_mended
from odet.data.annotations import ImageRecord, Instance
from odet.data.formats.coco import match_categories
from odet.data.formats.voc import VocFolders, read_voc_file
from odet.data.images import measure
from odet.data.names import FileFinder, normalise_name
from odet.data.problems import FaultTally
from odet.diagnostics.findings import OdetError

COCO: Any = find("datasets.coco.COCO") or pycocotools.COCO
XMLDataset: Any = class_or_empty("datasets.XMLDataset")

_stock_load_coco = CocoDataset.load_annotations


def install() -> None:
    # In place, not as registered subclasses: users derive from the stock classes.
    replace_stock(COCO, __init__=reading_mended(COCO.__init__))
    replace_stock(CocoDataset, load_annotations=_load_coco)
    readers = {
        "load_annotations": _load_voc,
        "_filter_imgs": _images_to_train_on,
        "get_ann_info": _voc_annotation,
        "get_cat_ids": _voc_labels,
    }
    if is_stock(XMLDataset, *readers):
        # Early releases have no settings for these folders.
        XMLDataset.img_subdir, XMLDataset.ann_subdir = "JPEGImages", "Annotations"
        replace_stock(XMLDataset, **readers)


def _load_coco(self: CocoDataset, ann_file: str) -> list[dict[str, Any]]:
    infos = _stock_load_coco(self, ann_file)
    if self.CLASSES and match_categories(self.coco.dataset, self.CLASSES):
        build_index(self.coco)
        self.cat_ids = self.coco.get_cat_ids(cat_names=self.CLASSES)
        self.cat2label = {category: label for label, category in enumerate(self.cat_ids)}
    finder = FileFinder(self.img_prefix or "")
    for info in infos:
        if name := finder.find(info["filename"]):
            size = info.get("width", 0), info.get("height", 0)
            measure(image := ImageRecord(name, *size, file=finder.path(name)))
            info.update(filename=name, width=image.width, height=image.height)
    return infos


def _load_voc(self: XMLDataset, ann_file: str) -> list[dict[str, Any]]:
    folder, tally = Path(self.img_prefix, self.ann_subdir), FaultTally()
    folders = VocFolders(folder, Path(self.img_prefix, self.img_subdir))
    images = folders.read_list(Path(ann_file), tally)
    _raise_problems(tally, ann_file)
    return [
        {
            "id": os.path.relpath(str(image.source), folder)[: -len(".xml")],
            "filename": str(Path(self.img_subdir, image.name)),
            "width": image.width,
            "height": image.height,
            "xml_file": image.source,
        }
        for image in images
    ]


def _raise_problems(tally: FaultTally, where: str) -> None:
    for problem in tally.problems(where):
        raise OdetError.of(problem)


def _labelled(self: XMLDataset, index: int) -> list[tuple[int, Instance]]:
    """The objects of an image that belong to the dataset's classes, each with its label."""
    info, tally = self.data_infos[index], FaultTally()
    # A subclass's `load_annotations` may give only the id.
    file = info.get("xml_file") or Path(self.img_prefix, self.ann_subdir, f"{info['id']}.xml")
    instances = read_voc_file(Path(file), tally).instances
    _raise_problems(tally, str(file))
    # The filter runs before there is a `cat2label`.
    by_name = getattr(self, "cat2label", None) or dict.fromkeys(self.CLASSES, 0)
    labels = {normalise_name(name): label for name, label in by_name.items()}
    return [(labels[each.class_name], each) for each in instances if each.class_name in labels]


def _images_to_train_on(self: XMLDataset, min_size: int = 32) -> list[int]:
    return [
        index
        for index, info in enumerate(self.data_infos)
        if min(info["width"], info["height"]) >= min_size
        and (not self.filter_empty_gt or _labelled(self, index))
    ]


def _voc_labels(self: XMLDataset, idx: int) -> list[int]:
    return [label for label, _ in _labelled(self, idx)]


def _voc_annotation(self: XMLDataset, idx: int) -> dict[str, Any]:
    """With MMDetection's convention: corners are cut to whole pixels, and count from 1."""
    objects = _labelled(self, idx)
    labels = np.array([label for label, _ in objects], np.int64)
    corners = np.trunc([instance.corners for _, instance in objects]).reshape(-1, 4)
    boxes = (corners - 1).astype(np.float32)
    ignored = np.array([instance.difficult for _, instance in objects], bool)
    if self.min_size:
        ignored |= (boxes[:, 2:] - boxes[:, :2] < self.min_size).any(axis=1)
    return {
        "bboxes": boxes[~ignored],
        "labels": labels[~ignored],
        "bboxes_ignore": boxes[ignored],
        "labels_ignore": labels[ignored],
    }
