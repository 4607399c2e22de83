"""Pictures of diamonds, with the maps and proposals that some models read beside them."""

import itertools
import pickle
import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageColor, ImageDraw

from odet.data.annotations import Annotations, Instance, Picture

Settings = dict[str, str]

_WIDTH, _HEIGHT = 320, 240
_SHAPES_A_PICTURE = 3
_PROPOSALS_A_SHAPE = 8


@dataclass(frozen=True)
class Order:
    """What one data set needs."""

    folder: Path
    classes: Sequence[str]
    count: int
    things: int | None = None
    """How many of the first classes have instances, in panoptic data."""
    img_subdir: str = "JPEGImages"
    ann_subdir: str = "Annotations"
    seg_suffix: str = ".png"

    def draw(
        self, folder: Path | None = None, classes: Sequence[str] = (), name: str | None = None
    ) -> Annotations:
        return draw_standins(folder or self.folder, classes or self.classes, self.count, name=name)

    def map_name(self, picture: Picture) -> str:
        return picture.name.removesuffix(".jpg") + self.seg_suffix

    def settings(self, annotations: Annotations, file: Path) -> Settings:
        """Those of any data set. It also writes the stuff maps and proposals that they name."""
        maps, proposals = self.folder / "stuff", self.folder / "proposals.pkl"
        for picture in annotations.pictures:
            (target := maps / self.map_name(picture)).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(instance_map(picture).clip(max=1)).save(target)
        proposals.write_bytes(pickle.dumps(list(map(_proposals, annotations.pictures))))
        return {
            "ann_file": str(file),
            "img_prefix": str(self.folder),
            "seg_prefix": str(maps),
            "proposal_file": str(proposals),
        }


def draw_standins(
    folder: Path, classes: Sequence[str], count: int, seed: int = 0, *, name: str | None = None
) -> Annotations:
    """Draw `count` JPEG pictures, with a colour a class. `name` has a field for their number."""
    name = name or f"standin_{seed}_{{}}.jpg"
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    rng = random.Random(seed)
    labels = itertools.cycle(range(len(classes)))
    pictures = []
    for number in range(count):
        canvas = Image.new("RGB", (_WIDTH, _HEIGHT), (rng.randrange(40, 90),) * 3)
        instances = []
        for label in itertools.islice(labels, _SHAPES_A_PICTURE):
            instances.append(_diamond(classes[label], rng))
            colour = ImageColor.getrgb(f"hsl({360 * label // len(classes)}, 80%, 60%)")
            ImageDraw.Draw(canvas).polygon(instances[-1].mask[0], fill=colour)
        canvas.save(folder / name.format(number))
        pictures.append(Picture(name.format(number), _WIDTH, _HEIGHT, instances))
    return Annotations(list(classes), pictures)


def instance_map(picture: Picture) -> np.ndarray:
    """Which instance shows at each pixel, counting from 1."""
    canvas = Image.new("L", (picture.width, picture.height))
    for number, instance in enumerate(picture.instances, 1):
        ImageDraw.Draw(canvas).polygon(instance.mask[0], fill=number)
    return np.asarray(canvas)


def _proposals(picture: Picture) -> np.ndarray:
    """Scored boxes, from those on the shapes to those well beside them."""
    boxes = np.array([instance.corners for instance in picture.instances])
    moved = np.concatenate([boxes + 6 * step for step in range(_PROPOSALS_A_SHAPE)])
    inside = moved.clip(max=[picture.width, picture.height] * 2)
    return np.column_stack([inside, np.linspace(1, 0, len(inside))]).astype(np.float32)


def _diamond(class_name: str, rng: random.Random) -> Instance:
    width, height = rng.randrange(50, 130, 2), rng.randrange(50, 130, 2)
    left, top = rng.randrange(1, _WIDTH - width), rng.randrange(1, _HEIGHT - height)
    right, bottom, x, y = left + width, top + height, left + width // 2, top + height // 2
    return Instance.outlined(class_name, [[x, top, right, y, x, bottom, left, y]])
