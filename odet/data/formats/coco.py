"""Read and write the COCO format, and normalise a COCO file for pycocotools.

Normalising uses the same reader as the checks, so training sees exactly what they checked.
"""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Generic, TypeVar

import msgspec
import numpy as np
from msgspec import Raw, Struct
from PIL import Image
from pycocotools import mask as mask_codec

from odet.data.annotations import Annotations, Box, ImageRecord, Instance, Record, extent
from odet.data.limits import MOST_PIXELS
from odet.data.names import fold, normalise_name
from odet.data.parsing import is_set, number, parse_json, side, unreadable
from odet.data.problems import BAD_RECORD, ROTATED, SHARED_CLASS_NAME, FaultTally, FaultType
from odet.diagnostics.findings import OdetError

SHARED_ANNOTATION_ID = FaultType(
    "duplicate-id/annotation",
    "error",
    "Annotation ids that are used more than once",
    "Give each annotation its own id. `odet convert` numbers them afresh.",
)
_SHARED_IMAGE_ID = FaultType(
    "duplicate-id/image",
    "warning",
    "Images that share an id, so that the last one gets the boxes of all",
    "Give each image its own id. Files that were merged need new ids first.",
)
_SHARED_CATEGORY_ID = FaultType(
    "duplicate-id/category",
    "error",
    "Categories that share an id",
    "Give each category its own id.",
)
_NAMELESS = FaultType(
    "bad-record/unnamed-category", "warning", "Categories with an empty name", "Name them."
)
_UNKNOWN_IMAGE = FaultType(
    "unknown-id/image",
    "warning",
    "Annotations that are dropped, since `images` has no such id",
    "Add the images to `images`, or correct `image_id`.",
)
_UNKNOWN_CATEGORY = FaultType(
    "unknown-id/category",
    "warning",
    "Annotations that are dropped, since `categories` has no such id",
    "Add the categories, or correct `category_id`: one list may count from 0 and the other from 1.",
)
_WRONG_AREA = FaultType(
    "wrong-area",
    "warning",
    "Annotations whose `area` cannot be that of their box",
    "Give it in square pixels, or leave it out. The metrics by object size depend on it.",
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


def read_coco(file: Path, tally: FaultTally, *, keep_records: bool = False) -> Annotations:
    """Without `keep_records`, polygons stay JSON text, which saves most time and memory."""
    return _read_document(parse_json(file, Any if keep_records else _File[Raw]), file, tally)


def _read_document(document: Any, file: Path, tally: FaultTally) -> Annotations:
    """Read a parsed file. Given plain values, each image and object keeps its `record`."""
    if isinstance(document, _File):
        content, document = document, {}
    else:
        try:
            content = msgspec.convert(document, _File[Any], strict=False)
        except (msgspec.ValidationError, UnicodeEncodeError) as error:
            remedy = "A COCO file is an object with lists of images, annotations and categories."
            raise unreadable(file, f"It is not in the COCO format: {error}.", remedy) from None
    records = content.annotations or []
    if records and all(record.category_id is None and not record.bbox for record in records):
        remedy = "Name a file of object instances, not one of captions or panoptic segments."
        raise NoObjectsError.of(unreadable(file, "Its annotations have no boxes.", remedy).finding)
    names = _class_names(content.categories or [], tally)
    images = _images(content.images, document.get("images"), tally)
    _count_shared_ids(records, tally)
    _count_wrong_areas(records, tally)
    classes = _unique_names(names, records, tally)
    _add_instances(records, document.get("annotations"), _ById(images), _ById(names), tally)
    return Annotations(classes, list(images.values()), document)


def _id_key(value: _Scalar) -> _Scalar:
    """The same for 7, 7.0 and "7"."""
    if isinstance(value, str):
        value = value.strip()
        return int(value) if value.removeprefix("-").isdecimal() and len(value) < 40 else value
    return int(value) if isinstance(value, float) and value.is_integer() else value


class _ById(dict[_Scalar, _Target | None]):
    """Finds an id that is quoted in one place and not in another."""

    def __init__(self, targets: dict[_Scalar, _Target]) -> None:
        super().__init__({_id_key(key): target for key, target in targets.items()} | targets)

    def __missing__(self, key: _Scalar) -> _Target | None:
        return self.get(_id_key(key))


def _class_names(categories: list[_Category], tally: FaultTally) -> dict[_Scalar, str]:
    names: dict[_Scalar, str] = {}
    for category in categories:
        name = normalise_name(category.name)
        if not name:
            tally.add(_NAMELESS, f"id {category.id}")
        if (earlier := names.setdefault(_id_key(category.id), name)) != name:
            tally.add(_SHARED_CATEGORY_ID, f"id {category.id}: {earlier!r} and {name!r}")
    return names


def _unique_names(
    names: dict[_Scalar, str], records: list[_Annotation[Any]], tally: FaultTally
) -> list[str]:
    """Each name once, at the first of its categories that has boxes, and not an empty parent."""
    shared = [name for name, count in Counter(names.values()).items() if count > 1]
    used = {_id_key(key) for key in {record.category_id for record in records}} if shared else set()
    kept = dict(names)
    for name in shared:
        keys = [key for key in names if names[key] == name]
        states = (f"id {key} ({'with' if key in used else 'no'} boxes)" for key in keys)
        tally.add(SHARED_CLASS_NAME, f"{name!r}: {', '.join(states)}")
        keys.remove(next((key for key in keys if key in used), keys[-1]))
        for key in keys:
            del kept[key]
    return list(kept.values())


def _images(
    entries: list[_Image], originals: list[Record] | None, tally: FaultTally
) -> dict[_Scalar, ImageRecord]:
    images: dict[_Scalar, ImageRecord] = {}
    for index, entry in enumerate(entries):
        if entry.id is None or not entry.file_name:
            lacking = _lacking(id=entry.id, file_name=entry.file_name or None)
            tally.add(BAD_RECORD, f"images[{index}] lacks {lacking}")
            continue
        image = ImageRecord(entry.file_name, side(entry.width), side(entry.height))
        image.record = originals[index] if originals else None
        key: _Scalar = entry.id
        if isinstance(key, str) and str(_id_key(key)) == key:  # "007" and 7 may be two ids.
            key = _id_key(key)
        if key in images and fold(images[key].name) != fold(image.name):
            tally.add(_SHARED_IMAGE_ID, f"id {key}: {images[key].name} and {image.name}")
        images[key] = image
    return images


def _lacking(**fields: object) -> str:
    return " and ".join(f"its `{name}`" for name, value in fields.items() if value is None)


def _count_shared_ids(records: list[_Annotation[Any]], tally: FaultTally) -> None:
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


def _count_wrong_areas(records: list[_Annotation[Any]], tally: FaultTally) -> None:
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
    images: _ById[ImageRecord],
    names: _ById[str],
    tally: FaultTally,
) -> None:
    records.reverse()
    for index in range(len(records)):
        record = records.pop()  # Free each record as its instance is made.
        place = f"[{index}]" if record.id is None else record.id
        image, name = images[record.image_id], names[record.category_id]
        if record.image_id is None or record.category_id is None:
            lacking = _lacking(image_id=record.image_id, category_id=record.category_id)
            tally.add(BAD_RECORD, f"annotation {place} lacks {lacking}")
        elif image is None:
            tally.add(_UNKNOWN_IMAGE, f"annotation {place}: image_id {record.image_id!r}")
        elif name is None:
            text = f"annotation {place} of {image.name}: category_id {record.category_id!r}"
            tally.add(_UNKNOWN_CATEGORY, text, image)
        else:
            box: Any = record.bbox
            instance = Instance(name, box, record.segmentation, place)
            if not box and (corners := mask_corners(instance.mask)):
                instance.box = Instance.between(name, corners).box
            elif not box or len(box) != 4 or None in box:
                text = f"annotation {place} of {image.name}: `bbox` is not four numbers: {box}"
                tally.add(BAD_RECORD, text, image)
                continue
            if record.iscrowd or record.ignore:
                instance.crowd, instance.ignored = is_set(record.iscrowd), is_set(record.ignore)
            if type(record.attributes) is dict and number(record.attributes.get("rotation")):
                tally.add(ROTATED, f"annotation {place} of {image.name}", image)  # CVAT's.
            if originals:
                instance.record = originals[index]
            image.instances.append(instance)


def _geometry(instance: Instance) -> Record:
    """What MMDetection and COCO evaluation need of each annotation, besides the ids."""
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
    """Ids start at 1, because COCO evaluation reads a match with id 0 as no match."""
    category_ids = {name: number for number, name in enumerate(annotations.classes, 1)}
    images: list[Record] = []
    records: list[Record] = []
    for image_id, image in enumerate(annotations.images, 1):
        size = {"width": image.width, "height": image.height}
        images.append({**(image.record or {}), "id": image_id, "file_name": image.name, **size})
        regions = product(annotations.classes, image.ignored_regions)
        for instance in [*image.instances, *(Instance(*one, crowd=True) for one in regions)]:
            ids = {"image_id": image_id, "category_id": category_ids[instance.class_name]}
            records.append(_record(instance, {"id": len(records) + 1, **ids}))
    categories = _categories(category_ids, annotations.document.get("categories") or ())
    lists = {"images": images, "annotations": records, "categories": categories}
    return {"info": {}, **annotations.document, **lists}


def _record(instance: Instance, ids: Record) -> Record:
    record = {**(instance.record or {}), **ids, **_geometry(instance)}
    record["segmentation"] = instance.mask or []
    return record | {"difficult": 1} if instance.difficult else record


def _categories(ids: dict[str, int], originals: Iterable[Record]) -> list[Record]:
    by_name = {normalise_name(category["name"]): category for category in originals}
    return [{**by_name.get(name, {}), "id": number, "name": name} for name, number in ids.items()]


def load_mended(file: Path) -> Any:
    """The file's content, with the ids, sizes and areas that pycocotools and MMDetection need."""
    document = parse_json(file)
    try:
        annotations = _read_document(document, file, FaultTally())
    except OdetError:
        return document  # The dataset that opened it may know this dialect.
    document.setdefault("info", {})
    _normalise_ids([image.record or {} for image in annotations.images])
    _normalise_ids(document.get("categories") or [])
    _normalise_records(annotations)
    records = document.get("annotations") or []
    for record in records:  # MMDetection looks at it even in a record that it then drops.
        record.setdefault("area", 0)
    _number_from_one(records)
    return document


def _normalise_ids(records: Sequence[Record]) -> None:
    """Make all ids numbers if possible, or else all text. Evaluation fails on a mixture."""
    keys = [_id_key(record["id"]) for record in records]
    are_numbers = all(isinstance(key, int) for key in keys) and not any(
        isinstance(record["id"], str) and record["id"].strip() != str(key)  # Such as "007".
        for record, key in zip(records, keys, strict=True)
    )
    for record, key in zip(records, keys, strict=True):
        record["id"] = key if are_numbers else str(record["id"])


def _normalise_records(annotations: Annotations) -> None:
    categories = annotations.document.get("categories") or []
    category_ids = {_id_key(category["id"]): category["id"] for category in categories}
    for image in annotations.images:
        assert image.record is not None
        image.record.update(width=image.width, height=image.height)
        for instance in image.instances:
            record = instance.record
            assert record is not None
            record.update(_geometry(instance), image_id=image.record["id"])
            record["category_id"] = category_ids[_id_key(record["category_id"])]
    kept = {id(image.record) for image in annotations.images}
    images = annotations.document["images"]
    images[:] = [image for image in images if id(image) in kept or not image.get("file_name")]


def _number_from_one(records: Sequence[Record]) -> None:
    """Evaluation reads id 0 as no match, and fails on text. Ids that were shared stay shared."""
    if all(type(record.get("id")) is int and record["id"] > 0 for record in records):
        return
    numbers: dict[Any, int] = {}
    for record in records:
        key = object() if record.get("id") is None else record["id"]
        record["id"] = numbers.setdefault(key, len(numbers) + 1)


def match_categories(document: Record, wanted: Iterable[Any]) -> bool:
    """Leave one category for each wanted name, spelt that way. Returns whether any changed."""
    spellings = [(normalise_name(name), name) for name in wanted]
    changed, times_wanted = False, Counter(key for key, _ in spellings)
    by_name: dict[str, list[Record]] = {}
    for category in document.get("categories", ()):
        by_name.setdefault(normalise_name(category["name"]), []).append(category)
    for key, name in spellings:
        same_name = by_name.get(key, [])
        # A name that is wanted twice stands for two classes.
        if len(same_name) > 1 and times_wanted[key] == 1:
            same_name, changed = [_merge(document, same_name)], True
        if len(same_name) == 1 and same_name[0]["name"] != name:
            same_name[0]["name"], changed = name, True
    return changed


def _merge(document: Record, same_name: list[Record]) -> Record:
    ids = {category["id"] for category in same_name}
    records = [r for r in document.get("annotations", ()) if r["category_id"] in ids]
    used = {record["category_id"] for record in records}
    kept = next((category for category in same_name if category["id"] in used), same_name[-1])
    for record in records:
        record["category_id"] = kept["id"]
    document["categories"] = [c for c in document["categories"] if c is kept or c["id"] not in ids]
    return kept


_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**32)]


class RunLengths(msgspec.Struct):
    size: tuple[_Count, _Count]
    """Height, then width."""
    counts: list[_Count] | str

    def compressed(self) -> dict[str, Any]:
        fields = msgspec.structs.asdict(self)
        if isinstance(self.counts, str):
            return fields
        return mask_codec.frPyObjects(fields, *self.size)

    def corners(self) -> Box:
        left, top, width, height = mask_codec.toBbox(self.compressed()).tolist()
        return left, top, left + width, top + height


Mask = list[list[float]] | RunLengths | None


def masked_instance(
    name: str, patch: np.ndarray, left: int, top: int, image: ImageRecord
) -> Instance:
    """An object whose mask is given as an array the size of its box."""
    if not 0 < image.width * image.height <= MOST_PIXELS:
        raise ValueError("a mask needs a valid width and height of its image")
    if not (abs(left) < image.width and abs(top) < image.height):
        raise ValueError("the mask lies outside its image")
    canvas = Image.new("1", (image.width, image.height))
    canvas.paste(Image.fromarray(patch), (left, top))
    encoded = mask_codec.encode(np.asfortranarray(canvas, dtype=np.uint8))
    mask = {"size": encoded["size"], "counts": encoded["counts"].decode()}
    return Instance(name, (left, top, patch.shape[1], patch.shape[0]), mask)


def mask_corners(segmentation: Any) -> Box | None:
    mask = _valid_part(segmentation)
    return mask.corners() if isinstance(mask, RunLengths) else extent(mask) if mask else None


def mask_area(segmentation: Any) -> float:
    """In pixels; 0 if there is no valid mask."""
    mask = _valid_part(segmentation)
    if isinstance(mask, RunLengths):
        return float(mask_codec.area(mask.compressed()))
    return sum(map(_polygon_area, mask or ()))


def _valid_part(segmentation: Any) -> Mask:
    try:
        mask = msgspec.convert(segmentation, Mask)
    except (msgspec.ValidationError, UnicodeEncodeError):
        return None
    if isinstance(mask, RunLengths):
        return mask if mask.counts and all(mask.size) else None
    return [polygon for polygon in mask or () if len(polygon) >= 6 and len(polygon) % 2 == 0]


def _polygon_area(polygon: list[float]) -> float:
    xs, ys = polygon[0::2], polygon[1::2]
    return abs(sum(xs[i - 1] * ys[i] - xs[i] * ys[i - 1] for i in range(len(xs)))) / 2
