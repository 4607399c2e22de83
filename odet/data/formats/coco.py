"""The COCO format."""

import json
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec
from msgspec import Raw, Struct

from odet.data.annotations import Annotations, Instance, Picture, Record
from odet.data.formats.faults import BAD_RECORD, NAMESAKES, ROTATED
from odet.data.masks import mask_area, mask_corners
from odet.data.names import fold, tidy
from odet.data.parsing import is_set, number, parse_json, side, unreadable
from odet.data.problems import Kind, Tally
from odet.findings import OdetError

SHARED_ANNOTATION_ID = Kind(
    "duplicate-id",
    "error",
    "Annotation ids that stand more than once",
    "Give each annotation its own id. `odet convert` numbers them afresh.",
)
_SHARED_PICTURE_ID = Kind(
    "duplicate-id",
    "warning",
    "Pictures with another's id, of which only the last is used and gets the boxes of all",
    "Give each picture its own id. Files that were merged need new ids first.",
)
_SHARED_CATEGORY_ID = Kind(
    "duplicate-id",
    "error",
    "Categories with another's id",
    "Give each category its own id.",
)
_NAMELESS = Kind("bad-record", "warning", "Categories with an empty name", "Name them.")
_UNKNOWN_PICTURE = Kind(
    "unknown-id",
    "warning",
    "Annotations that are dropped, since `images` has no such id",
    "Add the pictures to `images`, or correct `image_id`.",
)
_UNKNOWN_CATEGORY = Kind(
    "unknown-id",
    "warning",
    "Annotations that are dropped, since `categories` has no such id",
    "Add the categories, or correct `category_id`: one list may count from 0 and the other from 1.",
)
_WRONG_AREA = Kind(
    "wrong-area",
    "warning",
    "Annotations whose `area` cannot be that of their box",
    "Give it in square pixels, or leave it out. Scores for small and large objects go by it.",
)
_SMALL_AREA = 100  # Square pixels. Below it, rounding may explain any area.

_Scalar = int | float | str | bool | None
_Segmentation = TypeVar("_Segmentation")
_Target = TypeVar("_Target")


class _Annotation(Struct, Generic[_Segmentation], gc=False):
    id: _Scalar = None
    image_id: _Scalar = None
    category_id: _Scalar = None
    bbox: tuple[float | None, ...] | None = None
    segmentation: _Segmentation = None  # type: ignore[assignment]
    iscrowd: _Scalar = None
    ignore: _Scalar = None
    area: Any = None
    attributes: Any = None


class _Image(Struct, gc=False):
    id: _Scalar = None
    file_name: str | None = None
    width: _Scalar = None
    height: _Scalar = None


class _Category(Struct):
    id: int | float | str
    name: int | float | str


class _File(Struct, Generic[_Segmentation]):
    images: list[_Image]
    annotations: list[_Annotation[_Segmentation]] | None = None
    categories: list[_Category] | None = None


class NoObjectsError(OdetError):
    """The file is of COCO's kind, but holds captions or panoptic segments."""


def read_coco(file: Path, tally: Tally, *, keep_records: bool = False) -> Annotations:
    """Without `keep_records`, polygons stay text: they are most of the time and memory."""
    return interpret(parse_json(file, Any if keep_records else _File[Raw]), file, tally)


def interpret(document: Any, file: Path, tally: Tally) -> Annotations:
    """From a parsed file. Given plain values, the result points to their records."""
    if isinstance(document, _File):
        content, document = document, {}
    else:
        try:
            content = msgspec.convert(document, _File[Any], strict=False)
        except msgspec.ValidationError as error:
            remedy = "A COCO file is an object with lists of images, annotations and categories."
            raise unreadable(file, f"It is not in the COCO format: {error}.", remedy) from None
    records = content.annotations or []
    if records and all(record.category_id is None and not record.bbox for record in records):
        remedy = "Name a file of object instances, not one of captions or panoptic segments."
        raise NoObjectsError.of(unreadable(file, "Its annotations have no boxes.", remedy).finding)
    names = _class_names(content.categories or [], tally)
    pictures = _pictures(content.images, document.get("images"), tally)
    _count_shared_ids(records, tally)
    _count_wrong_areas(records, tally)
    classes = _merge_namesakes(names, records, tally)
    _add_instances(records, document.get("annotations"), _ById(pictures), _ById(names), tally)
    return Annotations(classes, list(pictures.values()), document)


def id_key(value: _Scalar) -> _Scalar:
    """The same for 7, 7.0 and "7"."""
    if isinstance(value, str):
        value = value.strip()
        return int(value) if value.removeprefix("-").isdecimal() and len(value) < 40 else value
    return int(value) if isinstance(value, float) and value.is_integer() else value


class _ById(dict[_Scalar, _Target | None]):
    """Finds an id that is quoted in one place and not in another."""

    def __init__(self, targets: dict[_Scalar, _Target]) -> None:
        super().__init__({id_key(key): target for key, target in targets.items()} | targets)

    def __missing__(self, key: _Scalar) -> _Target | None:
        return self.get(id_key(key))


def _class_names(categories: list[_Category], tally: Tally) -> dict[_Scalar, str]:
    names: dict[_Scalar, str] = {}
    for category in categories:
        name = tidy(category.name)
        if not name:
            tally.add(_NAMELESS, f"id {category.id}")
        if (earlier := names.setdefault(id_key(category.id), name)) != name:
            tally.add(_SHARED_CATEGORY_ID, f"id {category.id}: {earlier!r} and {name!r}")
    return names


def _merge_namesakes(
    names: dict[_Scalar, str], records: list[_Annotation[Any]], tally: Tally
) -> list[str]:
    """Each name once: where it first has boxes, so that an empty parent gives up its place."""
    shared = [name for name, count in Counter(names.values()).items() if count > 1]
    used = {id_key(key) for key in {record.category_id for record in records}} if shared else set()
    kept = dict(names)
    for name in shared:
        keys = [key for key in names if names[key] == name]
        states = (f"id {key} ({'with' if key in used else 'no'} boxes)" for key in keys)
        tally.add(NAMESAKES, f"{name!r}: {', '.join(states)}")
        keys.remove(next((key for key in keys if key in used), keys[-1]))
        for key in keys:
            del kept[key]
    return list(kept.values())


def _pictures(
    images: list[_Image], originals: list[Record] | None, tally: Tally
) -> dict[_Scalar, Picture]:
    pictures: dict[_Scalar, Picture] = {}
    for index, image in enumerate(images):
        if image.id is None or not image.file_name:
            tally.add(BAD_RECORD, f"images[{index}] lacks its `id` or its `file_name`")
            continue
        picture = Picture(image.file_name, side(image.width), side(image.height))
        picture.record = originals[index] if originals else None
        key: _Scalar = image.id
        if isinstance(key, str) and str(id_key(key)) == key:  # "007" may be another than 7.
            key = id_key(key)
        if key in pictures and fold(pictures[key].name) != fold(picture.name):
            tally.add(_SHARED_PICTURE_ID, f"id {key}: {pictures[key].name} and {picture.name}")
        pictures[key] = picture
    return pictures


def _count_shared_ids(records: list[_Annotation[Any]], tally: Tally) -> None:
    ids = [record.id for record in records]
    if len(set(ids)) == len(ids):
        return
    counts = Counter(ids)
    shared: dict[_Scalar, list[str]] = {
        key: [] for key, count in counts.items() if count > 1 and key is not None
    }
    for index, record in enumerate(records if shared else ()):
        if record.id in shared and len(shared[record.id]) < 3:
            shared[record.id].append(f"annotations[{index}] (image_id {record.image_id})")
    for key, places in shared.items():
        tally.add(SHARED_ANNOTATION_ID, f"id {key}: {', '.join(places)}")


def _count_wrong_areas(records: list[_Annotation[Any]], tally: Tally) -> None:
    wrong = [
        f"annotation {record.id}: area {area}, in a box of {box[2]:g}x{box[3]:g}"
        for record in records
        if type(area := record.area) in (int, float)
        if (box := record.bbox) and len(box) == 4 and box[2] and box[3]
        if (room := box[2] * box[3]) > _SMALL_AREA and (0 < area <= 1 or area > 2 * room)
    ]
    for text in wrong:
        tally.add(_WRONG_AREA.unless_rare(len(wrong), len(records)), text)


def _add_instances(
    records: list[_Annotation[Any]],
    originals: list[Record] | None,
    pictures: _ById[Picture],
    names: _ById[str],
    tally: Tally,
) -> None:
    records.reverse()
    for index in range(len(records)):
        record = records.pop()  # So that its memory serves the next instance.
        place = f"[{index}]" if record.id is None else record.id
        picture, name = pictures[record.image_id], names[record.category_id]
        if record.image_id is None or record.category_id is None:
            tally.add(BAD_RECORD, f"annotation {place} lacks its `image_id` or its `category_id`")
        elif picture is None:
            tally.add(_UNKNOWN_PICTURE, f"annotation {place}: image_id {record.image_id!r}")
        elif name is None:
            text = f"annotation {place} of {picture.name}: category_id {record.category_id!r}"
            tally.add(_UNKNOWN_CATEGORY, text, picture)
        else:
            box: Any = record.bbox
            instance = Instance(name, box, record.segmentation, place)
            if not box and (corners := mask_corners(instance.mask)):
                instance.box = Instance.between(name, corners).box
            elif not box or len(box) != 4 or None in box:
                text = f"annotation {place} of {picture.name}: `bbox` is not four numbers: {box}"
                tally.add(BAD_RECORD, text, picture)
                continue
            if record.iscrowd or record.ignore:
                instance.crowd, instance.ignored = is_set(record.iscrowd), is_set(record.ignore)
            if type(record.attributes) is dict and number(record.attributes.get("rotation")):
                tally.add(ROTATED, f"annotation {place} of {picture.name}", picture)  # CVAT's.
            if originals:
                instance.record = originals[index]
            picture.instances.append(instance)


def geometry(instance: Instance) -> Record:
    """What MMDetection and its scoring need of each annotation, besides the ids."""
    area = number((instance.record or {}).get("area")) or 0
    if area <= 0:  # Many tools write 0, for which training would drop the box.
        area = mask_area(instance.mask) or instance.box[2] * instance.box[3]
    fields = {"bbox": list(instance.box), "area": area, "iscrowd": int(instance.crowd)}
    if "ignore" in (instance.record or ()):
        fields["ignore"] = int(instance.ignored)
    return fields


def write_coco(annotations: Annotations, file: Path) -> None:
    # In ASCII, which stock MMDetection reads in any locale.
    file.write_text(json.dumps(coco_document(annotations)), encoding="ascii")


def coco_document(annotations: Annotations) -> Record:
    """Ids start at 1, because COCO scoring takes a match with id 0 for no match."""
    category_ids = {name: number for number, name in enumerate(annotations.classes, 1)}
    images: list[Record] = []
    records: list[Record] = []
    for image_id, picture in enumerate(annotations.pictures, 1):
        size = {"width": picture.width, "height": picture.height}
        images.append({**(picture.record or {}), "id": image_id, "file_name": picture.name, **size})
        for instance in picture.instances:
            ids = {"image_id": image_id, "category_id": category_ids[instance.class_name]}
            records.append(_record(instance, {"id": len(records) + 1, **ids}))
    categories = _categories(category_ids, annotations.document.get("categories") or ())
    lists = {"images": images, "annotations": records, "categories": categories}
    return {"info": {}, **annotations.document, **lists}


def _record(instance: Instance, ids: Record) -> Record:
    record = {**(instance.record or {}), **ids, **geometry(instance)}
    record["segmentation"] = instance.mask or []
    return record | {"difficult": 1} if instance.difficult else record


def _categories(ids: dict[str, int], originals: Iterable[Record]) -> list[Record]:
    by_name = {tidy(category["name"]): category for category in originals}
    return [{**by_name.get(name, {}), "id": number, "name": name} for name, number in ids.items()]
