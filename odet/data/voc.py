"""The PASCAL VOC format."""

from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, SubElement

from odet.data.annotations import Annotations, Picture

_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def write_voc(annotations: Annotations, folder: Path, split_file: Path) -> None:
    """Write an XML file a picture into `folder`, and list them in `split_file`."""
    folder.mkdir(parents=True, exist_ok=True)
    names = [Path(picture.file_name).stem for picture in annotations.pictures]
    for name, picture in zip(names, annotations.pictures, strict=True):
        ElementTree(_element(picture)).write(folder / f"{name}.xml", encoding="utf-8")
    split_file.write_text("".join(f"{name}\n" for name in names), encoding="utf-8")


def _element(picture: Picture) -> Element:
    root = Element("annotation")
    _add_fields(root, filename=picture.file_name)
    _add_fields(SubElement(root, "size"), width=picture.width, height=picture.height, depth=3)
    for instance in picture.instances:
        entry = SubElement(root, "object")
        _add_fields(entry, name=instance.class_name, difficult=0)
        _add_fields(SubElement(entry, "bndbox"), **dict(zip(_CORNERS, instance.box, strict=True)))
    return root


def _add_fields(parent: Element, **fields: object) -> None:
    for tag, value in fields.items():
        SubElement(parent, tag).text = str(value)
