"""Read and write PASCAL VOC. Corners are taken as written, with no shift by one pixel."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lxml import etree

from odet.data.annotations import Annotations, Box, ImageRecord, Instance
from odet.data.images import measure
from odet.data.names import IMAGE_SUFFIXES, FileFinder, normalise_name
from odet.data.parsing import is_set, number, numbered_lines, parse_xml, side, unreadable
from odet.data.problems import BAD_RECORD, BROKEN_FILE, MISSING_FILE, ROTATED, FaultTally
from odet.diagnostics.findings import OdetError

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_SUFFIXES = "|".join(map(re.escape, (*IMAGE_SUFFIXES, ".xml", ".json")))
# A list's line may be a file's name, PaddleX's pair of files, or a name and a class's flag.
_LISTED = re.compile(rf"(?:.+?(?:{_SUFFIXES})\s+)?(.+?)(?:{_SUFFIXES}|\s+-?[01])?", re.IGNORECASE)


def read_voc_file(file: Path, tally: FaultTally) -> ImageRecord:
    """The image has the declared name and size, and is not looked for on disk."""
    root = parse_xml(file)
    if root.tag == "annotations" and root.find("meta") is not None:
        remedy = "Convert it with `odet convert`, or give it to a recipe as dataset_dir."
        raise unreadable(file, "It is in CVAT's own format, and not PASCAL VOC.", remedy)
    size = side(root.findtext("size/width")), side(root.findtext("size/height"))
    image = ImageRecord(normalise_name(root.findtext("filename") or ""), *size, source=str(file))
    for entry in root.findall("object") + root.findall("objects/object"):
        name, place = normalise_name(entry.findtext("name") or ""), f"line {entry.sourceline}"
        difficult = is_set(entry.findtext("difficult"))
        if number(entry.findtext("attributes/attribute[name='rotation']/value")):  # CVAT's.
            tally.add(ROTATED, f"{file}, {place}", image)
        for corners in _boxes(entry, name):
            if isinstance(corners, str):
                tally.add(BAD_RECORD, f"{file}, {place}: {corners}", image)
            else:
                instance = Instance.between(name, corners, place=place, difficult=difficult)
                image.instances.append(instance)
    return image


def _boxes(entry: etree._Element, name: str) -> Iterator[Box | str]:
    """The corners of each of an object's boxes, or what is wrong with it."""
    boxes = entry.findall("bndbox")
    if not name:
        yield "the object has no <name>"
    elif not boxes:
        is_rotated = entry.find("robndbox") is not None
        yield "rotated boxes are not read" if is_rotated else "the object has no <bndbox>"
    for box in boxes if name else ():
        texts = [box.findtext(corner) for corner in _CORNERS]
        corners: Any = tuple(map(number, texts))
        if None in corners:
            wrong = corners.index(None)
            state = "missing" if texts[wrong] is None else f"{texts[wrong]!r}, not a number"
            yield f"<{_CORNERS[wrong]}> of <bndbox> is {state}"
        else:
            yield corners


def listed_name(line: str) -> str:
    """The annotation file that a list's line means, without its suffix."""
    return match[1] if (match := _LISTED.fullmatch(line)) else line


class VocFolders:
    """The two folders that `XMLDataset` reads."""

    def __init__(self, annotations: Path, images: Path) -> None:
        self._annotations, self._images = FileFinder(annotations), FileFinder(images)

    def read(self, line: str, tally: FaultTally) -> ImageRecord:
        """The image that a list's line names."""
        found = self._annotations.find(f"{line}.xml") or self._annotations.find(
            f"{listed_name(line)}.xml"
        )
        if found is None:
            raise FileNotFoundError(self._annotations.path(f"{line}.xml"))
        image, stem = read_voc_file(Path(self._annotations.path(found)), tally), found[:-4]
        # The XML's own name goes first: <filename> is often stale after files were renamed.
        name = self._images.find_image(stem) or self._images.find(image.name)
        image.name, image.file = name or f"{stem}.jpg", name and self._images.path(name)
        measure(image)
        return image

    def read_list(self, file: Path, tally: FaultTally) -> list[ImageRecord]:
        images = []
        for line_number, line in numbered_lines(file):
            try:
                images.append(self.read(line, tally))
            except FileNotFoundError as error:
                tally.add(MISSING_FILE, f"line {line_number}: {error}")
            except OdetError as error:
                tally.add(BROKEN_FILE, str(error))
        return images


def write_voc(
    annotations: Annotations, folder: Path, split_file: Path, images: str | None = None
) -> None:
    """Write an XML file for each image into `folder`, and list them in `split_file`.

    If `images` is given, each file has it as its `<folder>`.
    """
    folder.mkdir(parents=True, exist_ok=True)
    names = [Path(image.name).stem for image in annotations.images]
    for name, image in zip(names, annotations.images, strict=True):
        content = etree.tostring(_element(image, images), encoding="utf-8", pretty_print=True)
        (folder / f"{name}.xml").write_bytes(content)
    split_file.write_text("".join(f"{name}\n" for name in names), encoding="utf-8")


def _element(image: ImageRecord, folder: str | None) -> etree._Element:
    root = etree.Element("annotation")
    if folder is not None:
        _add_fields(root, folder=folder)
    _add_fields(root, filename=image.name)
    _add_fields(etree.SubElement(root, "size"), width=image.width, height=image.height, depth=3)
    for instance in image.instances:
        entry = etree.SubElement(root, "object")
        _add_fields(entry, name=instance.class_name, difficult=int(instance.difficult))
        # Many readers take a corner with int(), which refuses "12.0".
        values = (int(one) if float(one).is_integer() else one for one in instance.corners)
        corners = dict(zip(_CORNERS, values, strict=True))
        _add_fields(etree.SubElement(entry, "bndbox"), **corners)
    return root


def _add_fields(parent: etree._Element, **fields: object) -> None:
    for tag, value in fields.items():
        etree.SubElement(parent, tag).text = str(value)
