"""Write splits, with their images, as a folder in COCO's, YOLO's or PASCAL VOC's layout.

In each layout the file that lists a split comes last, so that a folder with it is complete.
"""

import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from msgspec.structs import replace

from odet.data.annotations import Annotations, ImageRecord, Instance
from odet.data.formats.coco import write_coco
from odet.data.formats.voc import write_voc
from odet.data.formats.yolo import has_outline, write_data_yaml, write_yolo_file
from odet.data.images import is_embedded, open_image
from odet.data.names import fold, path_parts, printable

CLASSES_FILE = "classes.txt"

Splits = Mapping[str, Annotations]


@dataclass(frozen=True)
class Target:
    """The new folder, and how images get there."""

    folder: Path
    links: bool
    advance: Callable[[], None]

    def place(self, image: ImageRecord, subfolder: Path) -> None:
        if image.file is not None:
            (target := self.folder / subfolder / image.name).parent.mkdir(
                parents=True, exist_ok=True
            )
            if self.links and not is_embedded(image.file):
                target.symlink_to(Path(image.file).resolve())
            else:
                with open_image(image.file) as source, target.open("xb") as copy:
                    shutil.copyfileobj(source, copy)
        self.advance()

    def write_classes(self, splits: Splits) -> None:
        text = "".join(f"{name}\n" for name in _classes(splits))
        (self.folder / CLASSES_FILE).write_text(text, encoding="utf-8")


@dataclass(frozen=True)
class Written:
    splits: dict[str, Annotations]
    """What the folder holds."""
    places: dict[str, tuple[Path, Path]]
    """Each split's annotations and images."""
    changes: dict[str, int]
    """What the format could not hold, each with the number of objects."""


def write_coco_folder(splits: Splits, target: Target) -> Written:
    places = {s: (Path("annotations", f"instances_{s}.json"), Path("images", s)) for s in splits}
    placed = {s: _placed(one, target, places[s][1], _Names()) for s, one in splits.items()}
    target.write_classes(splits)
    (target.folder / "annotations").mkdir()
    for split, annotations in placed.items():
        write_coco(annotations, target.folder / places[split][0])
    difficult = sum(one.difficult for one in _instances(splits))
    change = "boxes are marked `difficult`. As COCO data, they are ordinary boxes."
    return Written(placed, places, {change: difficult})


def write_yolo_folder(splits: Splits, target: Target) -> Written:
    """Ultralytics' layout. It has polygons only if every object is one: they cannot be mixed."""
    kept = _with_instances(splits, lambda one: None if one.crowd or one.ignored else one)
    instances = _instances(kept)
    as_polygons = all(map(has_outline, instances))
    places = {split: (Path("labels", split), Path("images", split)) for split in splits}
    labels = {name: label for label, name in enumerate(_classes(splits))}
    for split, (label_folder, image_folder) in places.items():
        kept[split] = _placed(kept[split], target, image_folder, _Names(by_stem=True))
        for image in kept[split].images:
            file = (target.folder / label_folder / image.name).with_suffix(".txt")
            write_yolo_file(file, image, labels, as_polygons=as_polygons)
    write_data_yaml(target.folder / "data.yaml", [*labels], {s: places[s][1] for s in splits})
    changes = {
        "crowds and ignored boxes or regions are left out, since YOLO has none.": (
            len(_instances(splits)) - len(instances) + _ignored_regions(splits)
        ),
        "boxes are marked `difficult`. As YOLO data, they are ordinary boxes.": (
            sum(one.difficult for one in instances)
        ),
        "masks are left out, since not every object is a single polygon.": (
            0 if as_polygons else sum(bool(one.mask) for one in instances)
        ),
    }
    return Written(kept, places, changes)


def write_voc_folder(splits: Splits, target: Target) -> Written:
    """All splits share one folder of images, which has no subfolders."""
    marked = _with_instances(
        splits, lambda one: replace(one, difficult=one.difficult or one.crowd or one.ignored)
    )
    places = {s: (Path("ImageSets", "Main", f"{s}.txt"), Path("JPEGImages")) for s in splits}
    names = _Names(by_stem=True, is_flat=True)
    placed = {s: _placed(one, target, places[s][1], names) for s, one in marked.items()}
    target.write_classes(splits)
    (target.folder / "ImageSets" / "Main").mkdir(parents=True)
    for split, annotations in placed.items():
        write_voc(annotations, target.folder / "Annotations", target.folder / places[split][0])
    changes = {
        "crowds and ignored boxes are marked `difficult`, the nearest that VOC has.": (
            sum(one.crowd or one.ignored for one in _instances(splits))
        ),
        "ignored regions are left out.": _ignored_regions(splits),
        "masks are left out.": sum(bool(one.mask) for one in _instances(splits)),
    }
    return Written(placed, places, changes)


WRITERS = {"coco": write_coco_folder, "yolo": write_yolo_folder, "voc": write_voc_folder}


class _Names:
    """Gives names that stay inside the folder, and are unique even where letter case is ignored.

    With `by_stem` they differ without their suffixes too, as the names of label files must.
    """

    def __init__(self, *, by_stem: bool = False, is_flat: bool = False) -> None:
        self._by_stem, self._is_flat = by_stem, is_flat
        self._taken: set[str] = set()

    def take(self, wanted: str) -> str:
        parts = path_parts(wanted) or ["image"]
        if wanted.startswith(("/", "\\")) or ".." in parts or ":" in parts[0]:
            parts = [parts[-1].replace("..", "_")]
        if self._is_flat:  # The name also has to be one line of a list.
            parts = [printable("_".join(parts)).replace("\\", "_")]
        first = name = PurePosixPath(*parts)
        number = 1
        while (key := fold(str(name.with_suffix("") if self._by_stem else name))) in self._taken:
            number += 1
            name = first.with_stem(f"{first.stem}_{number}")
        self._taken.add(key)
        return str(name)


def _placed(annotations: Annotations, target: Target, folder: Path, names: _Names) -> Annotations:
    """Put the images into `folder`, and return the annotations with their new names."""
    images = [replace(image, name=names.take(image.name)) for image in annotations.images]
    (target.folder / folder).mkdir(parents=True, exist_ok=True)
    for image in images:
        target.place(image, folder)
    return replace(annotations, images=images)


def _with_instances(
    splits: Splits, change: Callable[[Instance], Instance | None]
) -> dict[str, Annotations]:
    """The splits with each object changed, or left out where `change` gives None."""

    def changed(image: ImageRecord) -> ImageRecord:
        return replace(image, instances=[*filter(None, map(change, image.instances))])

    return {name: replace(one, images=[*map(changed, one.images)]) for name, one in splits.items()}


def _classes(splits: Splits) -> list[str]:
    return next(iter(splits.values())).classes


def _instances(splits: Splits) -> list[Instance]:
    return [one for split in splits.values() for image in split.images for one in image.instances]


def _ignored_regions(splits: Splits) -> int:
    return sum(len(image.ignored_regions) for split in splits.values() for image in split.images)
