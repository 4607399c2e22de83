"""Write detections as a COCO file, one image at a time."""

import json
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Self

import numpy as np
from pycocotools import mask as mask_codec

from odet.data.annotations import Record
from odet.data.detections import Detections
from odet.data.formats.coco import read_coco
from odet.data.names import fold, normalise_name, path_parts
from odet.data.problems import FaultTally
from odet.diagnostics.findings import OdetError
from odet.storage.files import written_whole

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Ids:
    """The COCO id of each image file, and of each label."""

    images: dict[Path, Any]
    categories: list[Any]

    @classmethod
    def counted(cls, files: Sequence[Path], classes: Sequence[str]) -> Self:
        return cls({file: n for n, file in enumerate(files, 1)}, [*range(1, len(classes) + 1)])

    @classmethod
    def of_file(cls, source: Path, files: Sequence[Path], classes: Sequence[str]) -> Self:
        """Take the ids from a COCO file, so that the detections can be evaluated against it."""
        document = read_coco(source, FaultTally(), keep_records=True).document
        images = {tuple(map(fold, path_parts(i["file_name"]))): i["id"] for i in document["images"]}
        categories = {
            normalise_name(one["name"]): one["id"] for one in document.get("categories", ())
        }

        def require(found: Any, what: str) -> Any:
            if found is None:
                remedy = "Give the annotations of these images and classes."
                message = f"It does not list {what}."
                raise OdetError(
                    message, code="unknown-id/ids-from", where=str(source), remedy=remedy
                )
            return found

        def id_of(file: Path) -> Any:
            parts = tuple(map(fold, file.absolute().parts))
            ids = (images[parts[start:]] for start in range(len(parts)) if parts[start:] in images)
            return require(next(ids, None), str(file))

        of_classes = [
            require(categories.get(normalise_name(name)), f"the class {name!r}") for name in classes
        ]
        return cls({file: id_of(file) for file in files}, of_classes)


class PredictionWriter:
    def __init__(self, ids: Ids, images: IO[str], annotations: IO[str]) -> None:
        self._ids, self._images, self._annotations = ids, images, annotations
        self.images = self.frames = self.detections = 0

    def add(self, file: Path, name: str, size: tuple[int, int], found: Detections) -> None:
        image = {"id": self._ids.images[file], "file_name": name}
        self._add(image, size, found)
        self.images += 1

    def add_frame(
        self, name: str, index: int, seconds: float, size: tuple[int, int], found: Detections
    ) -> None:
        """A frame of a video is an image of its own. The ids of frames follow those of files."""
        image = {"id": len(self._ids.images) + self.frames + 1, "file_name": name}
        self._add(image | {"frame": index, "time": seconds}, size, found)
        self.frames += 1

    def _add(self, image: Record, size: tuple[int, int], found: Detections) -> None:
        sides = {"width": size[0], "height": size[1]}
        _append(self._images, image | sides, self.images + self.frames)
        for row, (left, top, right, bottom) in enumerate(found.boxes.tolist()):
            record = {
                "id": self.detections + 1,
                "image_id": image["id"],
                "category_id": self._ids.categories[found.labels[row]],
                "bbox": [left, top, right - left, bottom - top],
                "score": float(found.scores[row]),
                "area": (right - left) * (bottom - top),
                "iscrowd": 0,
            }
            shape = _run_lengths(found.masks[row]) if found.masks else {}
            _append(self._annotations, record | shape, self.detections)
            self.detections += 1


def _append(stream: IO[str], record: Record, earlier: int) -> None:
    stream.write(",\n" * bool(earlier) + json.dumps(record))


def _run_lengths(mask: np.ndarray) -> Record:
    encoded = mask_codec.encode(np.asfortranarray(mask, np.uint8))
    segmentation = {"size": encoded["size"], "counts": encoded["counts"].decode()}
    return {"segmentation": segmentation, "area": int(mask_codec.area(encoded))}


@contextmanager
def writing_predictions(
    file: Path, ids: Ids, classes: Sequence[str], about: Record
) -> Iterator[PredictionWriter]:
    """The file appears only once it is complete."""
    info = json.dumps({"odet": {"version": FORMAT_VERSION, **about}})
    categories = [
        {"id": key, "name": name} for key, name in zip(ids.categories, classes, strict=True)
    ]
    with (
        written_whole(file) as partial,
        partial.open("w", encoding="ascii") as stream,
        tempfile.TemporaryFile("w+", encoding="ascii") as annotations,
    ):
        stream.write(f'{{"info": {info},\n"categories": {json.dumps(categories)},\n"images": [\n')
        yield PredictionWriter(ids, stream, annotations)
        stream.write('],\n"annotations": [\n')
        annotations.seek(0)
        shutil.copyfileobj(annotations, stream)
        stream.write("]}\n")
