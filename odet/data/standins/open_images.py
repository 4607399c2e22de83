"""Stand-ins for OpenImages, whose boxes are shares of the picture, and for its challenge."""

import csv
import json
import pickle
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from odet.data.annotations import Annotations, Picture
from odet.data.standins.drawing import Order, Settings


def write_v6(order: Order) -> Settings:
    annotations, folder = order.draw(), order.folder
    boxes, present = [], []
    for picture in annotations.pictures:
        for label, left, top, right, bottom in _objects(order, picture):
            present.append([Path(picture.name).stem, "drawn", _code(label), 1])
            boxes.append([*present[-1], left, right, top, bottom, 0, 0, 0, 0, 0])
    tree = {"Subcategory": [{"LabelName": _code(label)} for label in range(len(order.classes))]}
    (hierarchy := folder / "hierarchy.json").write_text(json.dumps(tree), encoding="ascii")
    file = _table(folder / "boxes.csv", [["ImageID"], *boxes])
    return _settings(order, annotations, file, hierarchy, present)


def write_challenge(order: Order) -> Settings:
    annotations, folder = order.draw(), order.folder
    lines, present = [], []
    for picture in annotations.pictures:
        lines += [picture.name, "0", str(len(picture.instances))]
        for label, *corners in _objects(order, picture):
            lines.append(" ".join(map(str, [label + 1, *corners, 0])))
            present.append([Path(picture.name).stem, _code(label), 1])
    (file := folder / "boxes.txt").write_text("\n".join(lines), encoding="utf-8")
    with (hierarchy := folder / "hierarchy.np").open("wb") as stream:
        np.save(stream, np.eye(len(order.classes) + 1))
    return _settings(order, annotations, file, hierarchy, present)


def _settings(
    order: Order, annotations: Annotations, file: Path, hierarchy: Path, present: list[list[Any]]
) -> Settings:
    names = ([_code(label), name, label + 1] for label, name in enumerate(order.classes))
    sizes = [
        {"filename": p.name, "ori_shape": (p.height, p.width, 3)} for p in annotations.pictures
    ]
    (metas := order.folder / "metas.pkl").write_bytes(pickle.dumps(sizes))
    return order.settings(annotations, file) | {
        "label_file": str(_table(order.folder / "classes.csv", names)),
        "hierarchy_file": str(hierarchy),
        "image_level_ann_file": str(_table(order.folder / "present.csv", [["ImageID"], *present])),
        "meta_file": str(metas),
    }


def _objects(order: Order, picture: Picture) -> Iterator[list[Any]]:
    for instance in picture.instances:
        shares = np.divide(instance.corners, [picture.width, picture.height] * 2)
        yield [order.classes.index(instance.class_name), *shares.tolist()]


def _code(label: int) -> str:
    return f"/m/{label}"


def _table(file: Path, rows: Iterable[list[Any]]) -> Path:
    with file.open("w", newline="", encoding="utf-8") as stream:
        csv.writer(stream).writerows(rows)
    return file
