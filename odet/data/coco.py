"""The COCO format."""

import json
from pathlib import Path
from typing import Any

from odet.data.annotations import Annotations, Instance


def write_coco(annotations: Annotations, file: Path) -> None:
    # Ids start at 1, because COCO scoring takes a match with id 0 for no match.
    category_ids = {name: number for number, name in enumerate(annotations.classes, 1)}
    images: list[dict[str, Any]] = []
    records: list[dict[str, Any]] = []
    for image_id, picture in enumerate(annotations.pictures, 1):
        size = {"width": picture.width, "height": picture.height}
        images.append({"id": image_id, "file_name": picture.file_name, **size})
        for instance in picture.instances:
            ids = {"image_id": image_id, "category_id": category_ids[instance.class_name]}
            records.append({"id": len(records) + 1, **ids, **_geometry(instance)})
    categories = [{"id": number, "name": name} for name, number in category_ids.items()]
    content = {"info": {}, "images": images, "annotations": records, "categories": categories}
    file.write_text(json.dumps(content), encoding="utf-8")


def _geometry(instance: Instance) -> dict[str, Any]:
    left, top, right, bottom = instance.box
    polygon = [coordinate for point in instance.outline for coordinate in point]
    return {
        "bbox": [left, top, right - left, bottom - top],
        "area": (right - left) * (bottom - top),
        "iscrowd": 0,
        "segmentation": [polygon] if polygon else [],
    }
