"""Write splits as a COCO folder that stands on its own."""

import shutil
from collections.abc import Callable, Mapping
from pathlib import Path, PurePosixPath

from msgspec.structs import replace

from odet.data.annotations import Annotations, Picture
from odet.data.formats.coco import write_coco
from odet.data.names import fold, path_parts
from odet.data.pictures import is_embedded, open_picture

CLASSES_FILE = "classes.txt"


def annotation_file(split: str) -> Path:
    return Path("annotations", f"instances_{split}.json")


def picture_folder(split: str) -> Path:
    return Path("images", split)


def export(
    splits: Mapping[str, Annotations], out: Path, advance: Callable[[], None], *, links: bool
) -> None:
    """The annotation files come last, so that a folder with them is whole."""
    placed = {}
    for split, annotations in splits.items():
        taken: set[str] = set()
        pictures = [replace(each, name=_free_name(each, taken)) for each in annotations.pictures]
        (out / picture_folder(split)).mkdir(parents=True)
        for picture in pictures:
            if picture.file is not None:
                _bring(picture.file, out / picture_folder(split) / picture.name, links=links)
            advance()
        placed[split] = replace(annotations, pictures=pictures)
    classes = next(iter(splits.values())).classes
    (out / CLASSES_FILE).write_text("".join(f"{name}\n" for name in classes), encoding="utf-8")
    for split, annotations in placed.items():
        (out / annotation_file(split)).parent.mkdir(exist_ok=True)
        write_coco(annotations, out / annotation_file(split))


def _free_name(picture: Picture, taken: set[str]) -> str:
    """One that stays inside the folder, and that no other picture has on any system."""
    parts = path_parts(picture.name) or ["picture"]
    is_inside = (
        not picture.name.startswith(("/", "\\")) and ".." not in parts and ":" not in parts[0]
    )
    first = name = PurePosixPath(*(parts if is_inside else [parts[-1].replace("..", "_")]))
    number = 1
    while fold(str(name)) in taken:
        number += 1
        name = first.with_stem(f"{first.stem}_{number}")
    taken.add(fold(str(name)))
    return str(name)


def _bring(file: str, target: Path, *, links: bool) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if links and not is_embedded(file):
        target.symlink_to(Path(file).resolve())
    else:
        with open_picture(file) as source, target.open("xb") as copy:
            shutil.copyfileobj(source, copy)
