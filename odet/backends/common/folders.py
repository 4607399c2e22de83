"""Read a folder in any format and layout as a COCO index, for `odet.FolderDataset`."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import platformdirs

from odet.backends.common.coco import build_index
from odet.data.annotations import ImageRecord
from odet.data.formats.coco import coco_document
from odet.data.images import is_embedded, open_image
from odet.data.selection import read_split
from odet.diagnostics.findings import OdetError
from odet.storage.files import written_whole


def index_folder(
    coco: Any,
    folder: str,
    images: str | None,
    part: Mapping[str, Any] | None,
    classes: Sequence[str] | None,
) -> str:
    """Fill an empty index, with `classes` first. Returns the folder that its file names are in."""
    split = read_split(folder, images, part, classes)
    for problem in split.problems:
        if problem.severity == "error":
            raise OdetError.of(problem)
    coco.dataset = coco_document(split.annotations)
    files = [os.path.normpath(_file_of(image).absolute()) for image in split.annotations.images]
    top = os.path.commonpath([Path(file).parent for file in files]) if files else ""
    for info, file in zip(coco.dataset["images"], files, strict=True):
        info["file_name"] = Path(file).relative_to(top).as_posix()
    for record in coco.dataset["annotations"]:
        # Like a crowd, a difficult object is neither trained on nor counted as missed.
        record["iscrowd"] |= bool(record.get("difficult"))
    build_index(coco)
    return top


def category_names(coco: Any) -> tuple[str, ...]:
    return tuple(category["name"] for category in coco.cats.values())


def _file_of(image: ImageRecord) -> Path:
    """A pipeline loads files, so an image that is embedded in a LabelMe file is cached as one."""
    if image.file is None:
        expected = Path(image.sought_in, image.name)
        if image.instances:  # Training may leave out one without boxes, and then never misses it.
            message = "The annotations name this image, but it is not there."
            remedy = "Restore it, or take it out of the annotations."
            raise OdetError(message, code="missing-data/image", where=str(expected), remedy=remedy)
        return expected
    if not is_embedded(image.file):
        return Path(image.file)
    with open_image(image.file) as stream:
        content = stream.read()
    folder = platformdirs.user_cache_path("odet") / "embedded" / hashlib.sha256(content).hexdigest()
    if not (file := folder / Path(image.name.replace("\\", "/")).name).is_file():
        folder.mkdir(parents=True, exist_ok=True)
        with written_whole(file, os.getpid()) as partial:
            partial.write_bytes(content)
    return file
