"""Annotations by way of a built data set, for the classes that read files in their own way."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from mmdet.datasets import OpenImagesDataset

from odet.config.sections import Section
from odet.data.annotations import Annotations, Instance, Picture
from odet.data.finder import Finder
from odet.data.names import tidy
from odet.data.parsing import side
from odet.data.pictures import measure
from odet.engine.datasets import known_labels


def read_built(dataset: Any, steps: list[Section]) -> Annotations | None:
    """None if the data set does not hold its pictures and boxes as `CustomDataset` does."""
    infos = getattr(dataset, "data_infos", None)
    if not isinstance(infos, list) or not all(map(_is_plain, infos)):
        return None
    classes = [tidy(name) for name in known_labels(dataset)]
    finder = Finder(dataset.img_prefix or "")
    in_fractions = isinstance(dataset, OpenImagesDataset) or any(
        step.get("denorm_bbox") for step in steps
    )
    pictures = []
    for index, info in enumerate(infos):
        picture = Picture(info["filename"], side(info.get("width")), side(info.get("height")))
        file = finder.path(picture.name)  # The class will not look for another spelling.
        if finder.find(picture.name) == picture.name or Path(file).is_file():
            picture.file = file
        measure(picture)
        if (instances := _instances(dataset, index, classes)) is None:
            return None
        picture.instances = instances
        if in_fractions:
            _scale(picture)
        pictures.append(picture)
    return Annotations(list(dict.fromkeys(classes)), pictures)


def _is_plain(info: Any) -> bool:
    return isinstance(info, Mapping) and isinstance(info.get("filename"), str)


def _instances(dataset: Any, index: int, classes: list[str]) -> list[Instance] | None:
    try:
        annotation = dataset.get_ann_info(index)
        boxes, labels = np.asarray(annotation["bboxes"], float), np.asarray(annotation["labels"])
    except (KeyError, TypeError):  # A split may have no annotations at all.
        return None
    if len(boxes) == 0:
        return []
    is_plain = boxes.shape[1:] == (4,) and labels.shape == boxes.shape[:1]
    if not (is_plain and set(labels.tolist()) <= set(range(len(classes)))):
        return None
    return [
        Instance.between(classes[int(label)], corners, place=f"[{place}]")
        for place, (corners, label) in enumerate(zip(boxes.tolist(), labels.tolist(), strict=True))
    ]


def _scale(picture: Picture) -> None:
    for instance in picture.instances:
        (x, y, width, height), across, down = instance.box, picture.width, picture.height
        instance.box = x * across, y * down, width * across, height * down
