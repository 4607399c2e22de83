"""Generate images and annotations, so that a rehearsal can run without the real data.

Each `write_*` function writes one dataset class's format, and returns the config settings for it.
"""

import csv
import itertools
import json
import pickle
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageColor, ImageDraw
from pycocotools import mask as mask_codec

from odet.data.annotations import Annotations, ImageRecord, Instance, Record
from odet.data.formats.coco import write_coco
from odet.data.formats.voc import write_voc

COCO_FILE = "annotations.json"
Settings = dict[str, str]


class Scene(NamedTuple):
    width: int
    height: int
    objects: int


_USUAL_SCENE = Scene(320, 240, 3)
# For memory: COCO's most crowded training image, and images that fill a batch in each direction.
EXTREME_SCENES = (Scene(640, 384, 93), Scene(640, 240, 3), Scene(640, 624, 3))
_PROPOSALS_PER_SHAPE = 8

# The numbers by which Cityscapes' own evaluation knows its classes.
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


@dataclass(frozen=True)
class SyntheticSpec:
    """The synthetic dataset to generate: where, with which classes, and how many images."""

    folder: Path
    classes: Sequence[str]
    count: int
    things: int | None = None
    """How many of the first classes have instances, in panoptic data."""
    img_subdir: str = "JPEGImages"
    ann_subdir: str = "Annotations"
    seg_suffix: str = ".png"
    scenes: Sequence[Scene] = (_USUAL_SCENE,)

    def draw(
        self, folder: Path | None = None, classes: Sequence[str] = (), name: str | None = None
    ) -> Annotations:
        return draw_synthetic_images(
            folder or self.folder,
            classes or self.classes,
            self.count,
            name=name,
            scenes=self.scenes,
        )

    def map_name(self, image: ImageRecord) -> str:
        return image.name.removesuffix(".jpg") + self.seg_suffix

    def settings(self, annotations: Annotations, file: Path) -> Settings:
        """Write the stuff maps and proposals, and return the settings that any dataset takes."""
        maps, proposals = self.folder / "stuff", self.folder / "proposals.pkl"
        for image in annotations.images:
            (target := maps / self.map_name(image)).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(_instance_map(image).clip(max=1)).save(target)
        proposals.write_bytes(pickle.dumps(list(map(_proposals, annotations.images))))
        return {
            "ann_file": str(file),
            "img_prefix": str(self.folder),
            "seg_prefix": str(maps),
            "proposal_file": str(proposals),
        }


def draw_synthetic_images(
    folder: Path,
    classes: Sequence[str],
    count: int,
    seed: int = 0,
    *,
    name: str | None = None,
    scenes: Sequence[Scene] = (_USUAL_SCENE,),
) -> Annotations:
    """Draw `count` JPEG images, with one colour for each class. `name` has `{}` for a number."""
    name = name or f"synthetic_{seed}_{{}}.jpg"
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    rng = random.Random(seed)
    labels = itertools.cycle(range(len(classes)))
    images = []
    for number, scene in zip(range(count), itertools.cycle(scenes)):
        canvas = Image.new("RGB", scene[:2], (rng.randrange(40, 90),) * 3)
        instances = []
        for label in itertools.islice(labels, scene.objects):
            instances.append(_diamond(classes[label], scene, rng))
            colour = ImageColor.getrgb(f"hsl({360 * label // len(classes)}, 80%, 60%)")
            ImageDraw.Draw(canvas).polygon(instances[-1].mask[0], fill=colour)
        canvas.save(folder / name.format(number))
        images.append(ImageRecord(name.format(number), scene.width, scene.height, instances))
    return Annotations(list(classes), images)


def _instance_map(image: ImageRecord) -> np.ndarray:
    """Which instance shows at each pixel, counting from 1."""
    canvas = Image.new("L", (image.width, image.height))
    for number, instance in enumerate(image.instances, 1):
        ImageDraw.Draw(canvas).polygon(instance.mask[0], fill=number)
    return np.asarray(canvas)


def _proposals(image: ImageRecord) -> np.ndarray:
    """Boxes with scores, which range from exactly on the shapes to well beside them."""
    boxes = np.array([instance.corners for instance in image.instances])
    moved = np.concatenate([boxes + 6 * step for step in range(_PROPOSALS_PER_SHAPE)])
    inside = moved.clip(max=[image.width, image.height] * 2)
    return np.column_stack([inside, np.linspace(1, 0, len(inside))]).astype(np.float32)


def _diamond(class_name: str, scene: Scene, rng: random.Random) -> Instance:
    width, height = rng.randrange(50, 130, 2), rng.randrange(50, 130, 2)
    left, top = rng.randrange(1, scene.width - width), rng.randrange(1, scene.height - height)
    right, bottom, x, y = left + width, top + height, left + width // 2, top + height // 2
    # As floats, because early releases of MMDetection cannot resize a polygon of integers.
    outline = list(map(float, (x, top, right, y, x, bottom, left, y)))
    return Instance.outlined(class_name, [outline])


def write_plain(spec: SyntheticSpec) -> Settings:
    return _as_coco(spec, spec.draw())


def write_lvis(spec: SyntheticSpec) -> Settings:
    annotations = spec.draw()
    for image in annotations.images:
        unknowns: Record = {"neg_category_ids": [], "not_exhaustive_category_ids": []}
        image.record = {"coco_url": image.name, **unknowns}
    annotations.document["categories"] = [
        {"name": name, "frequency": "rcf"[label % 3]} for label, name in enumerate(spec.classes)
    ]
    return _as_coco(spec, annotations)


def write_cityscapes(spec: SyntheticSpec) -> Settings:
    """Also writes the instance maps that the Cityscapes metric looks for beside the images."""
    images, truth = spec.folder / "leftImg8bit" / "split", spec.folder / "gtFine" / "split"
    annotations = spec.draw(images, name="town/town_000000_{:06d}_leftImg8bit.jpg")
    settings = spec.settings(annotations, file := spec.folder / "annotations.json")
    (truth / "town").mkdir(parents=True)
    for image in annotations.images:
        image.record = {"segm_file": str(Path(image.name).with_suffix(spec.seg_suffix))}
        ids = [_CITYSCAPES_IDS.get(one.class_name, 0) * 1000 for one in image.instances]
        values = np.array([_CITYSCAPES_ROAD, *np.add(ids, range(len(ids)))], np.uint16)
        shown = _instance_map(image)
        for number, instance in enumerate(image.instances, 1):  # Only its visible part.
            runs = mask_codec.encode(np.asfortranarray(shown == number))
            instance.segmentation = runs | {"counts": runs["counts"].decode()}
        name = image.name.replace("leftImg8bit.jpg", "gtFine_instanceIds.png")
        Image.fromarray(values[shown]).save(truth / name)
    write_coco(annotations, file)
    return settings | {"img_prefix": str(images)}


def write_panoptic(spec: SyntheticSpec) -> Settings:
    """The shapes are things, and the background is the last class, which is stuff."""
    things = spec.classes[: spec.things]
    annotations = spec.draw(classes=things)
    settings = _as_coco(spec, annotations)
    document = json.loads(Path(settings["ann_file"]).read_bytes())
    document["categories"] = [
        {"id": label + 1, "name": name, "isthing": int(label < len(things))}
        for label, name in enumerate(spec.classes)
    ]
    document["annotations"] = []
    (maps := spec.folder / "panoptic").mkdir()
    for record, image in zip(document["images"], annotations.images, strict=True):
        ids, name = _instance_map(image) + 1, Path(image.name).with_suffix(".png").name
        # A segment's id is its colour, with red as the lowest byte.
        Image.fromarray(np.dstack([ids, 0 * ids, 0 * ids])).save(maps / name)
        categories = [
            len(spec.classes),
            *(things.index(one.class_name) + 1 for one in image.instances),
        ]
        segments = [
            _segment(ids, number, categories[number - 1]) for number in np.unique(ids).tolist()
        ]
        record = {"image_id": record["id"], "file_name": name, "segments_info": segments}
        document["annotations"].append(record)
    (file := spec.folder / "panoptic.json").write_text(json.dumps(document), encoding="ascii")
    instances = {"ins_ann_file": settings["ann_file"]}
    return settings | instances | {"ann_file": str(file), "seg_prefix": str(maps)}


def _segment(ids: np.ndarray, number: int, category: int) -> Record:
    ys, xs = np.nonzero(ids == number)
    box = [int(value) for value in (xs.min(), ys.min(), np.ptp(xs) + 1, np.ptp(ys) + 1)]
    return {"id": number, "category_id": category, "bbox": box, "area": len(xs), "iscrowd": 0}


def _as_coco(spec: SyntheticSpec, annotations: Annotations) -> Settings:
    write_coco(annotations, file := spec.folder / COCO_FILE)
    return spec.settings(annotations, file)


def write_xml(spec: SyntheticSpec) -> Settings:
    annotations, file = spec.draw(spec.folder / spec.img_subdir), spec.folder / "split.txt"
    write_voc(annotations, spec.folder / spec.ann_subdir, file, spec.img_subdir)
    return spec.settings(annotations, file)


def write_arrays(spec: SyntheticSpec) -> Settings:
    """What MMDetection calls its middle format, which `CustomDataset` reads."""
    annotations = spec.draw()
    infos = [
        {
            "filename": image.name,
            "width": image.width,
            "height": image.height,
            "ann": {
                "bboxes": np.array([one.corners for one in image.instances], np.float32),
                "labels": np.array([spec.classes.index(one.class_name) for one in image.instances]),
                "masks": [one.mask for one in image.instances],
                "seg_map": spec.map_name(image),
            },
        }
        for image in annotations.images
    ]
    (file := spec.folder / "annotations.pkl").write_bytes(pickle.dumps(infos))
    return spec.settings(annotations, file)


def write_data_list(spec: SyntheticSpec) -> Settings:
    """The format that MMEngine's `BaseDataset` reads."""
    annotations = spec.draw()
    listed = [
        {
            "img_path": image.name,
            "img_id": number,
            "width": image.width,
            "height": image.height,
            "instances": [
                {
                    "bbox": list(map(float, one.corners)),
                    "bbox_label": spec.classes.index(one.class_name),
                    "ignore_flag": 0,
                }
                for one in image.instances
            ],
        }
        for number, image in enumerate(annotations.images)
    ]
    content = {"metainfo": {"classes": spec.classes}, "data_list": listed}
    (file := spec.folder / "annotations.json").write_text(json.dumps(content), encoding="utf-8")
    return spec.settings(annotations, file)


def write_crowdhuman(spec: SyntheticSpec) -> Settings:
    annotations, lines = spec.draw(), []
    for image in annotations.images:
        kinds = ("fbox", "vbox", "hbox")
        boxes = [
            {"tag": "person", "extra": {}, **{kind: list(map(int, one.box)) for kind in kinds}}
            for one in image.instances
        ]
        lines.append(json.dumps({"ID": Path(image.name).stem, "gtboxes": boxes}) + "\n")
    (file := spec.folder / "annotations.odgt").write_text("".join(lines), encoding="utf-8")
    sizes = {Path(image.name).stem: (image.height, image.width) for image in annotations.images}
    (size_file := spec.folder / "sizes.json").write_text(json.dumps(sizes), encoding="ascii")
    return spec.settings(annotations, file) | {"extra_ann_file": str(size_file)}


def write_v6(spec: SyntheticSpec) -> Settings:
    """The format of Open Images V6."""
    annotations, folder = spec.draw(), spec.folder
    boxes, present = [], []
    for image in annotations.images:
        for label, left, top, right, bottom in _open_images_objects(spec, image):
            present.append([Path(image.name).stem, "drawn", _open_images_label(label), 1])
            boxes.append([*present[-1], left, right, top, bottom, 0, 0, 0, 0, 0])
    tree = {
        "Subcategory": [
            {"LabelName": _open_images_label(label)} for label in range(len(spec.classes))
        ]
    }
    (hierarchy := folder / "hierarchy.json").write_text(json.dumps(tree), encoding="ascii")
    file = _write_csv(folder / "boxes.csv", [["ImageID"], *boxes])
    return _open_images_settings(spec, annotations, file, hierarchy, present)


def write_challenge(spec: SyntheticSpec) -> Settings:
    """The format of the Open Images Challenge."""
    annotations, folder = spec.draw(), spec.folder
    lines, present = [], []
    for image in annotations.images:
        lines += [image.name, "0", str(len(image.instances))]
        for label, *corners in _open_images_objects(spec, image):
            lines.append(" ".join(map(str, [label + 1, *corners, 0])))
            present.append([Path(image.name).stem, _open_images_label(label), 1])
    (file := folder / "boxes.txt").write_text("\n".join(lines), encoding="utf-8")
    with (hierarchy := folder / "hierarchy.np").open("wb") as stream:
        np.save(stream, np.eye(len(spec.classes) + 1))
    return _open_images_settings(spec, annotations, file, hierarchy, present)


def _open_images_settings(
    spec: SyntheticSpec,
    annotations: Annotations,
    file: Path,
    hierarchy: Path,
    present: list[list[Any]],
) -> Settings:
    names = (
        [_open_images_label(label), name, label + 1] for label, name in enumerate(spec.classes)
    )
    sizes = [
        {"filename": one.name, "ori_shape": (one.height, one.width, 3)}
        for one in annotations.images
    ]
    (metas := spec.folder / "metas.pkl").write_bytes(pickle.dumps(sizes))
    return spec.settings(annotations, file) | {
        "label_file": str(_write_csv(spec.folder / "classes.csv", names)),
        "hierarchy_file": str(hierarchy),
        "image_level_ann_file": str(
            _write_csv(spec.folder / "present.csv", [["ImageID"], *present])
        ),
        "meta_file": str(metas),
    }


def _open_images_objects(spec: SyntheticSpec, image: ImageRecord) -> Iterator[list[Any]]:
    for instance in image.instances:
        shares = np.divide(instance.corners, [image.width, image.height] * 2)
        yield [spec.classes.index(instance.class_name), *shares.tolist()]


def _open_images_label(label: int) -> str:
    return f"/m/{label}"


def _write_csv(file: Path, rows: Iterable[list[Any]]) -> Path:
    with file.open("w", newline="", encoding="utf-8") as stream:
        csv.writer(stream).writerows(rows)
    return file
