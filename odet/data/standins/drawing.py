"""Generated pictures, for rehearsing where the real data is not."""

import itertools
import random
from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageColor, ImageDraw

from odet.data.annotations import Annotations, Instance, Picture

_WIDTH, _HEIGHT = 320, 240
_SHAPES_A_PICTURE = 3


def draw_standins(folder: Path, classes: Sequence[str], count: int, seed: int = 0) -> Annotations:
    """Draw `count` JPEG pictures of diamonds, with a colour a class."""
    folder.mkdir(parents=True, exist_ok=True)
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
        name = f"standin_{seed}_{number}.jpg"
        canvas.save(folder / name)
        pictures.append(Picture(name, _WIDTH, _HEIGHT, instances))
    return Annotations(list(classes), pictures)


def _diamond(class_name: str, rng: random.Random) -> Instance:
    width, height = rng.randrange(50, 130, 2), rng.randrange(50, 130, 2)
    left, top = rng.randrange(1, _WIDTH - width), rng.randrange(1, _HEIGHT - height)
    right, bottom, x, y = left + width, top + height, left + width // 2, top + height // 2
    return Instance.outlined(class_name, [[x, top, right, y, x, bottom, left, y]])
