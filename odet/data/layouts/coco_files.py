"""Find a folder's COCO files, and the pictures of each."""

import re
from pathlib import Path
from typing import Literal

from odet.data.annotations import Annotations
from odet.data.finder import Finder
from odet.data.formats.coco import NoObjectsError, read_coco
from odet.data.layouts.inventory import Inventory, head, nearest_first
from odet.data.names import fold, path_parts, stem_key
from odet.data.parsing import parse_json
from odet.data.pictures import measure
from odet.data.problems import Problem, Tally
from odet.data.splits import Split
from odet.findings import OdetError

_TELLING_KEY = re.compile(rb'"(?:(images|annotations)"\s*:\s*\[|(shapes|imagePath|imageData)")')
_NAMES_ASKED = 200


def json_format(file: Path) -> Literal["COCO", "LabelMe"] | None:
    start = head(file)
    if start.lstrip().startswith(b"[") or not (match := _TELLING_KEY.search(start)):
        return None
    return "COCO" if match[1] else "LabelMe"


def read_coco_files(inventory: Inventory, *, keep_records: bool) -> list[Split]:
    splits = []
    for file in inventory.files(".json"):
        if inventory.only not in (None, file) or (kind := json_format(file)) == "LabelMe":
            continue
        tally, annotations = Tally(), Annotations([], [])
        try:
            if kind is None and inventory.only is None:
                if not _is_a_sidecar(file, inventory):
                    parse_json(file)  # What is cut short at its start may have been annotations.
                    inventory.unread.append(file)
                continue
            annotations = read_coco(file, tally, keep_records=keep_records)
        except NoObjectsError:
            inventory.unread.append(file)
            continue
        except OdetError as error:
            problems = [Problem(error.finding)]
        else:
            find_pictures(annotations, inventory.finder(_folder_of(annotations, file, inventory)))
            problems = tally.problems(str(file))
        name, role = inventory.label(file.with_suffix("")), inventory.role(file)
        splits.append(Split(name, role, "COCO", str(file), annotations, problems))
    return splits


def find_pictures(annotations: Annotations, finder: Finder) -> None:
    for picture in annotations.pictures:
        if name := finder.find(picture.name):
            picture.name, picture.file = name, finder.path(name)
        measure(picture)


def _is_a_sidecar(file: Path, inventory: Inventory) -> bool:
    """Then it is LabelMe's to read, if its folder has others."""
    return stem_key(file.name) in inventory.folders_by_stem


def _folder_of(annotations: Annotations, file: Path, inventory: Inventory) -> Path:
    step = len(annotations.pictures) // _NAMES_ASKED + 1
    candidates = (
        _above(folder, path_parts(picture.name)[:-1])
        for picture in annotations.pictures[::step]
        for folder in inventory.folders_by_stem.get(stem_key(picture.name), ())
    )
    return next(iter(nearest_first(file, candidates)), file.parent)


def _above(folder: Path, named: list[str]) -> Path:
    """The folder from which a name's own folders lead to `folder`."""
    while named and fold(named.pop()) == fold(folder.name):
        folder = folder.parent
    return folder
