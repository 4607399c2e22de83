"""Read and write YOLO labels: a line an object, in fractions of the image after EXIF rotation."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from odet.data.annotations import ImageRecord, Instance
from odet.data.names import role_of
from odet.data.parsing import number, numbered_lines
from odet.data.problems import BAD_RECORD, FaultTally, FaultType

_PIXELS = FaultType(
    "box-convention/pixels",
    "error",
    "Lines that are not in fractions of the image",
    "Divide x and width by the image's width, and y and height by its height.",
)
_UNKNOWN_LABEL = FaultType(
    "unknown-id/yolo-class",
    "error",
    "Lines whose class number is past the end of the class list",
    "Add the names to the list, or correct the numbers: they count from 0.",
)
_MORE_THAN_A_BOX = FaultType(
    "unsupported-shape/extra-values",
    "note",
    "Lines with a score or keypoints, of which only the box is read",
    "Nothing needs to change for detection.",
)
_LARGEST_FRACTION = 2.0  # A box may hang over the edge.
_DECIMALS = 2  # Of a pixel. Six decimals of a fraction leave noise below that.


@dataclass(frozen=True)
class Dialect:
    classes: list[str] | None
    """Without a list, a class is called by its number."""
    has_keypoints: bool = False


def is_label_line(line: str) -> bool:
    fields = _fields(line)
    return len(fields) >= 5 and all(number(field) is not None for field in fields[1:5])


def read_yolo_file(file: Path, image: ImageRecord, dialect: Dialect, tally: FaultTally) -> None:
    """Add the file's objects to an image that has its size."""
    for line_number, line in numbered_lines(file):
        if line.startswith("#"):
            continue
        where = f"{file}, line {line_number}"
        numbers: list[Any] = [number(field) for field in _fields(line)]
        label, *values = numbers or [None]
        if None in numbers or label is None or label < 0 or not label.is_integer():
            tally.add(BAD_RECORD, f"{where}: not a class number and coordinates: {line}", image)
            continue
        if dialect.classes is not None and label >= len(dialect.classes):
            tally.add(_UNKNOWN_LABEL, f"{where}: class {label:g} of {len(dialect.classes)}", image)
            continue
        if len(values) == 5 or (len(values) > 4 and (dialect.has_keypoints or _is_pose(values))):
            tally.add(_MORE_THAN_A_BOX, where)
            values = values[:4]
        if len(values) < 4 or len(values) % 2:
            tally.add(
                BAD_RECORD, f"{where}: {len(values)} coordinates make neither a box nor a polygon"
            )
        elif max(values) > _LARGEST_FRACTION:
            tally.add(_PIXELS, f"{where}: {line}", image)
        else:
            name = str(int(label)) if dialect.classes is None else dialect.classes[int(label)]
            image.instances.append(_instance(name, values, image, f"line {line_number}"))


def _fields(line: str) -> list[str]:
    """Commas separate the numbers, unless spaces do. Then they are decimal commas."""
    fields = [field.strip(",;") for field in line.split()]
    if len(fields) >= 5:
        return [field.replace(",", ".") for field in fields if field]
    return [field for field in re.split(r"[,;\s]+", line) if field]


def _is_pose(values: list[float]) -> bool:
    """Keypoints have a visibility flag as each third number. A polygon never has a 2 there."""
    flags = set(values[6::3])
    return len(values) % 3 == 1 and 2 in flags and flags <= {0, 1, 2}


def _instance(name: str, values: list[float], image: ImageRecord, place: str) -> Instance:
    is_box = len(values) == 4
    if is_box:
        x, y, width, height = values
        values = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
    sides = (image.width, image.height)
    pixels: Any = [round(value * sides[i % 2], _DECIMALS) + 0.0 for i, value in enumerate(values)]
    if is_box:
        return Instance.between(name, pixels, place=place)
    return Instance.outlined(name, [pixels], place=place)


def has_outline(instance: Instance) -> bool:
    """Whether its mask is one polygon, which is all that a line can hold."""
    return isinstance(mask := instance.mask, list) and len(mask) == 1 and len(mask[0]) >= 6


def write_yolo_file(
    file: Path, image: ImageRecord, labels: Mapping[str, int], *, as_polygons: bool
) -> None:
    """An image without objects gets an empty file, which marks it as background."""
    sides, lines = (image.width, image.height), []
    for instance in image.instances:
        left, top, width, height = instance.box
        box = left + width / 2, top + height / 2, width, height
        pixels = instance.mask[0] if as_polygons else box
        fractions = (f"{value / sides[index % 2]:.8f}" for index, value in enumerate(pixels))
        lines.append(f"{labels[instance.class_name]} {' '.join(fractions)}\n")
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(lines), encoding="ascii", newline="\n")


def write_data_yaml(file: Path, classes: Sequence[str], folders: Mapping[str, Path]) -> None:
    """`folders` has each split's images. Ultralytics knows only `train`, `val` and `test`."""
    settings: dict[str, Any] = {}
    for split, folder in folders.items():
        role = role_of(split)
        key = split if role is None or role in folders or role in settings else role
        settings[key] = folder.as_posix()
    settings["names"] = dict(enumerate(classes))
    file.write_text(yaml.safe_dump(settings, allow_unicode=True, sort_keys=False), encoding="utf-8")
