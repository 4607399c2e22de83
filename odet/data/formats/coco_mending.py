"""Make a parsed COCO file, in memory, what pycocotools takes for granted.

The values come from odet's reader, so that training reads just what the checks read.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from odet.data.annotations import Annotations, Record
from odet.data.formats.coco import geometry, id_key, interpret
from odet.data.names import tidy
from odet.data.parsing import parse_json
from odet.data.problems import Tally
from odet.findings import OdetError


def load_mended(file: Path) -> Any:
    document = parse_json(file)
    try:
        annotations = interpret(document, file, Tally())
    except OdetError:
        return document  # A dialect, which the data set that opened it may know.
    document.setdefault("info", {})
    _mend_ids([picture.record or {} for picture in annotations.pictures])
    _mend_ids(document.get("categories") or [])
    _mend_records(annotations)
    records = document.get("annotations") or []
    for record in records:  # MMDetection looks at it even in a record that it then drops.
        record.setdefault("area", 0)
    _number_from_one(records)
    return document


def _mend_ids(records: Sequence[Record]) -> None:
    """Numbers where all are numbers, and otherwise text. Scoring cannot take a mixture."""
    keys = [id_key(record["id"]) for record in records]
    are_numbers = all(isinstance(key, int) for key in keys) and not any(
        isinstance(record["id"], str) and record["id"].strip() != str(key)  # Such as "007".
        for record, key in zip(records, keys, strict=True)
    )
    for record, key in zip(records, keys, strict=True):
        record["id"] = key if are_numbers else str(record["id"])


def _mend_records(annotations: Annotations) -> None:
    categories = annotations.document.get("categories") or []
    category_ids = {id_key(category["id"]): category["id"] for category in categories}
    for picture in annotations.pictures:
        assert picture.record is not None
        picture.record.update(width=picture.width, height=picture.height)
        for instance in picture.instances:
            record = instance.record
            assert record is not None
            record.update(geometry(instance), image_id=picture.record["id"])
            record["category_id"] = category_ids[id_key(record["category_id"])]
    mended = {id(picture.record) for picture in annotations.pictures}
    images = annotations.document["images"]
    images[:] = [image for image in images if id(image) in mended or not image.get("file_name")]


def _number_from_one(records: Sequence[Record]) -> None:
    """Scoring takes id 0 for no match, and fails on text. Ids that were shared stay shared."""
    if all(type(record.get("id")) is int and record["id"] > 0 for record in records):
        return
    numbers: dict[Any, int] = {}
    for record in records:
        key = object() if record.get("id") is None else record["id"]
        record["id"] = numbers.setdefault(key, len(numbers) + 1)


def match_categories(document: Record, wanted: Iterable[Any]) -> bool:
    """Leave one category for each wanted name, spelt as it is wanted. Returns if any changed."""
    spellings = [(tidy(name), name) for name in wanted]
    changed = False
    for key, name in spellings:
        namesakes = [c for c in document.get("categories", ()) if tidy(c["name"]) == key]
        # A name that is wanted twice stands for two classes.
        if len(namesakes) > 1 and sum(other == key for other, _ in spellings) == 1:
            namesakes, changed = [_merge(document, namesakes)], True
        if len(namesakes) == 1 and namesakes[0]["name"] != name:
            namesakes[0]["name"], changed = name, True
    return changed


def _merge(document: Record, namesakes: list[Record]) -> Record:
    ids = {category["id"] for category in namesakes}
    records = [r for r in document.get("annotations", ()) if r["category_id"] in ids]
    used = {record["category_id"] for record in records}
    kept = next((category for category in namesakes if category["id"] in used), namesakes[-1])
    for record in records:
        record["category_id"] = kept["id"]
    document["categories"] = [c for c in document["categories"] if c is kept or c["id"] not in ids]
    return kept
