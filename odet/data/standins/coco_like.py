"""Stand-ins in COCO's format and in its dialects."""

import json
from pathlib import Path

import numpy as np
from PIL import Image
from pycocotools import mask as mask_codec

from odet.data.annotations import Annotations, Record
from odet.data.formats.coco import write_coco
from odet.data.standins.drawing import Order, Settings, instance_map

# The numbers by which Cityscapes' own scoring knows its classes.
_CITYSCAPES_IDS = {
    "person": 24,
    "rider": 25,
    "car": 26,
    "truck": 27,
    "bus": 28,
    "train": 31,
    "motorcycle": 32,
    "bicycle": 33,
}
_CITYSCAPES_ROAD = 7


def write_plain(order: Order) -> Settings:
    return _finish(order, order.draw())


def write_lvis(order: Order) -> Settings:
    annotations = order.draw()
    for picture in annotations.pictures:
        unknowns: Record = {"neg_category_ids": [], "not_exhaustive_category_ids": []}
        picture.record = {"coco_url": picture.name, **unknowns}
    annotations.document["categories"] = [
        {"name": name, "frequency": "rcf"[label % 3]} for label, name in enumerate(order.classes)
    ]
    return _finish(order, annotations)


def write_cityscapes(order: Order) -> Settings:
    """With the tree of instance maps that its own metric looks for beside the pictures."""
    pictures, truth = order.folder / "leftImg8bit" / "split", order.folder / "gtFine" / "split"
    annotations = order.draw(pictures, name="town/town_000000_{:06d}_leftImg8bit.jpg")
    settings = order.settings(annotations, file := order.folder / "annotations.json")
    (truth / "town").mkdir(parents=True)
    for picture in annotations.pictures:
        picture.record = {"segm_file": str(Path(picture.name).with_suffix(order.seg_suffix))}
        ids = [_CITYSCAPES_IDS.get(one.class_name, 0) * 1000 for one in picture.instances]
        values = np.array([_CITYSCAPES_ROAD, *np.add(ids, range(len(ids)))], np.uint16)
        shown = instance_map(picture)
        for number, instance in enumerate(picture.instances, 1):  # Less what others hide of it.
            runs = mask_codec.encode(np.asfortranarray(shown == number))
            instance.segmentation = runs | {"counts": runs["counts"].decode()}
        name = picture.name.replace("leftImg8bit.jpg", "gtFine_instanceIds.png")
        Image.fromarray(values[shown]).save(truth / name)
    write_coco(annotations, file)
    return settings | {"img_prefix": str(pictures)}


def write_panoptic(order: Order) -> Settings:
    """The shapes are things, and the background is the last class, which is stuff."""
    things = order.classes[: order.things]
    annotations = order.draw(classes=things)
    settings = _finish(order, annotations)
    document = json.loads(Path(settings["ann_file"]).read_bytes())
    document["categories"] = [
        {"id": label + 1, "name": name, "isthing": int(label < len(things))}
        for label, name in enumerate(order.classes)
    ]
    document["annotations"] = []
    (maps := order.folder / "panoptic").mkdir()
    for image, picture in zip(document["images"], annotations.pictures, strict=True):
        ids, name = instance_map(picture) + 1, Path(picture.name).with_suffix(".png").name
        # A segment's id is its colour, with red as the lowest byte.
        Image.fromarray(np.dstack([ids, 0 * ids, 0 * ids])).save(maps / name)
        categories = [
            len(order.classes),
            *(things.index(one.class_name) + 1 for one in picture.instances),
        ]
        segments = [
            _segment(ids, number, categories[number - 1]) for number in np.unique(ids).tolist()
        ]
        record = {"image_id": image["id"], "file_name": name, "segments_info": segments}
        document["annotations"].append(record)
    (file := order.folder / "panoptic.json").write_text(json.dumps(document), encoding="ascii")
    instances = {"ins_ann_file": settings["ann_file"]}
    return settings | instances | {"ann_file": str(file), "seg_prefix": str(maps)}


def _segment(ids: np.ndarray, number: int, category: int) -> Record:
    ys, xs = np.nonzero(ids == number)
    box = [int(value) for value in (xs.min(), ys.min(), np.ptp(xs) + 1, np.ptp(ys) + 1)]
    return {"id": number, "category_id": category, "bbox": box, "area": len(xs), "iscrowd": 0}


def _finish(order: Order, annotations: Annotations) -> Settings:
    write_coco(annotations, file := order.folder / "annotations.json")
    return order.settings(annotations, file)
